"""An op that TensorRT refuses in; the same result from ops that it takes out.

Each rewrite is plain torch, registered under `@rewrite`, and traced when the op is translated.
"""

from nbtrt.rewrites import (
    attention,
    complex_numbers,
    convolution,
    division,
    elementwise,
    fourier,
    indexing,
    pooling,
    reductions,
    resize,
    scans,
    scatter,
    sorting,
)

__all__ = [
    "attention",
    "complex_numbers",
    "convolution",
    "division",
    "elementwise",
    "fourier",
    "indexing",
    "pooling",
    "reductions",
    "resize",
    "scans",
    "scatter",
    "sorting",
]
