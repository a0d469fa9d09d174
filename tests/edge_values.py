"""Every pointwise op of torch's, in an engine's graph, on the values at which arithmetic breaks."""

import math
import warnings

import torch
import torch.nn.functional as F

import nbtrt
from tests.helpers import Pair

ORDINARY = [0.1, 0.3, 0.5, 1 - 2**-24, 1, 1.5, 2, 2.5, 3, 7, 20, 50, 88, 100, 1e-3, 1e-5, 1e-8]
FLOATS = {
    "ordinary": [0.0, *ORDINARY, *(-v for v in ORDINARY)],
    "negative zero": [-0.0],
    "huge or tiny": [1e10, -1e10, 1e-20, -1e-20, 1e30, -1e30, 3e38, -3e38],
    "infinite": [math.inf, -math.inf],
    "NaN": [math.nan],
}
INTEGERS = {
    "ordinary": [0, 1, -1, 2, -2, 3, -3, 7, -7, 10],
    "huge or tiny": [2**24 + 1, -(2**24) - 1, 2**31 - 1, -(2**31) + 1],
}

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad erf erfc exp exp2 expm1 floor
frac isfinite isinf isnan isneginf isposinf log log10 log1p log2 logical_not logit nan_to_num neg
rad2deg reciprocal round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc"""
ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish
relu relu6 selu silu softplus softshrink softsign tanhshrink"""
BINARY = """add atan2 clamp_max clamp_min copysign div eq floor_divide fmax fmin fmod ge gt
heaviside hypot isclose le logaddexp logaddexp2 logical_and logical_or logical_xor lt maximum
minimum mul ne pow remainder sub xlogy"""
ON_INTEGERS = "add div eq floor_divide fmod ge lt maximum minimum mul remainder sub"


def unary(function):
    return lambda x, y: function(x)


OPS = {name: unary(getattr(torch, name)) for name in UNARY.split()}
OPS |= {name: unary(getattr(F, name)) for name in ACTIVATIONS.split()}
OPS |= {name: getattr(torch, name) for name in BINARY.split()}
OPS |= {
    "gelu tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "div trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "round decimals": lambda x, y: x.round(decimals=1),
    "lerp": lambda x, y: torch.lerp(x, y, 0.75),
    "clamp": lambda x, y: x.clamp(-1, 2),
    "clamp below": lambda x, y: x.clamp(min=-1),
    "clamp above": lambda x, y: x.clamp(max=2),
    "x % 2": lambda x, y: x % 2,
    "x // 2": lambda x, y: x // 2,
    "bool": lambda x, y: x.bool(),
    "x // 0.1": lambda x, y: x // 0.1,
    "x % 0.3": lambda x, y: x % 0.3,
    "x % -2": lambda x, y: x % -2,
    "7 % x": lambda x, y: 7 % x,
    "x ** 0.5": lambda x, y: x**0.5,
    "x ** 3": lambda x, y: x**3,
    "2 ** x": lambda x, y: 2**x,
}
OPS |= {f"integer {name}": getattr(torch, name) for name in ON_INTEGERS.split()}
OPS |= {"integer div trunc": OPS["div trunc"], "integer x ** 3": OPS["x ** 3"]}


def differences(name):
    """For each kind of value on which the op differs from torch's, one such case."""
    on_integers = name.startswith("integer")
    kinds = INTEGERS if on_integers else FLOATS
    values = torch.tensor([v for group in kinds.values() for v in group])
    ranks = torch.tensor([rank for rank, group in enumerate(kinds.values()) for _ in group])
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    pairs = torch.cartesian_prod(ranks, ranks)
    y = torch.where(y == 0, 1, y) if on_integers else y  # torch raises
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fast = nbtrt.convert(Pair(OPS[name]), (x, y), verify=False, runtime="onnxruntime")
    ours, theirs = fast(x, y), OPS[name](x, y)
    assert ours.dtype == theirs.dtype
    is_unary = torch.allclose(theirs, OPS[name](x, torch.ones_like(y)), equal_nan=True)
    worst = pairs[:, 0] if is_unary else pairs.amax(1)
    if theirs.is_floating_point():
        wrong = ~torch.isclose(ours, theirs, rtol=1e-4, atol=1e-6, equal_nan=True)
    else:
        wrong = ours != theirs
    return {
        kind: f"f({x[i]:g}, {y[i]:g}) is {ours[i]:g}, not {theirs[i]:g}"
        for rank, kind in enumerate(kinds)
        for i in (wrong & (worst == rank)).nonzero()[:1, 0].tolist()
    }
