"""Ops that TensorRT refuses, written in plain torch with ops that it takes."""

from nbtrt.rewrites import (
    attention,
    complex_numbers,
    convolution,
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
