"""The five problems that nbtrt exists to solve. Each must run wholly in TensorRT engines."""

import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.cases.case import Case, ConvThen, case

# --- 1. Pooling windows of 100,000 elements or more, which TensorRT refuses


@case
def adaptive_max_pool_global_384():
    return Case(ConvThen(nn.AdaptiveMaxPool2d(1)), (randn(1, 3, 384, 384),))


@case
def adaptive_max_pool_window_384():
    return Case(ConvThen(nn.AdaptiveMaxPool2d(2)), (randn(1, 3, 768, 768),))


@case
def max_pool_window_384():
    return Case(ConvThen(nn.MaxPool2d(384)), (randn(1, 3, 384, 384),))


@case
def adaptive_max_pool_uneven_bins():
    return Case(ConvThen(nn.AdaptiveMaxPool2d(7)), (randn(1, 3, 384, 384),))


@case
def adaptive_max_pool_dynamic_image():
    return Case(
        ConvThen(nn.AdaptiveMaxPool2d(3)),
        (randn(2, 3, 224, 224),),
        shapes={"x": "1:2:4,3,32:224:384,32:224:384"},
        others=[(randn(1, 3, 384, 384),), (randn(3, 3, 37, 100),)],
    )


# --- 2. Max pooling with indices, which TensorRT has no output for


@case
def max_pool_indices_with_ties():
    """After a ReLU many windows tie; torch picks the first maximum."""

    def pool(y):
        return F.max_pool2d(y.relu(), 3, 2, padding=1, ceil_mode=True, return_indices=True)

    return Case(ConvThen(pool), (randn(2, 3, 12, 15),))


@case
def max_pool_indices_dilated():
    return Case(ConvThen(nn.MaxPool2d(2, 1, dilation=2, return_indices=True)), (randn(2, 3, 9, 8),))


@case
def pool_then_unpool_dynamic_image():
    def round_trip(y):
        values, indices = F.max_pool2d(y, 2, return_indices=True)
        return F.max_unpool2d(values, indices, 2, output_size=y.shape[2:])

    return Case(
        ConvThen(round_trip),
        (randn(2, 3, 16, 16),),
        shapes={"x": "1:2:4,3,8:16:64,8:16:64"},
        others=[(randn(1, 3, 64, 8),), (randn(4, 3, 21, 35),)],
    )


# --- 3. interpolate with scale_factor and align_corners under dynamic shapes


class Resize(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return F.interpolate(x, **self.options)


def _resized(rank, **options):
    def at(size):
        return (randn(2, 3, *range(size, size + rank)),)

    shapes = {"x": "2,3" + ",4:12:32" * rank}
    return Case(Resize(**options), at(12), shapes=shapes, others=[at(4), at(10), at(30)])


@case
def linear_scale_align_corners():
    return _resized(1, scale_factor=2.3, mode="linear", align_corners=True)


@case
def bilinear_scale_align_corners():
    return _resized(2, scale_factor=1.7, mode="bilinear", align_corners=True)


@case
def trilinear_scale_align_corners():
    return _resized(3, scale_factor=1.5, mode="trilinear", align_corners=True)


@case
def nearest_fractional_scale():
    return _resized(2, scale_factor=0.7, mode="nearest")


# --- 4 and 5. Views and indexing across axis 0, which is not special


@case
def view_across_batch():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(1024, 5)

        def forward(self, x):
            return self.linear(x.view(1, 4, 256).view(1, 1024))

    return Case(Head(), (randn(4, 256),))


class Pick(nn.Module):
    def forward(self, x):
        return x[3], x[-1], x[1::2], x[torch.tensor([2, 0])]


@case
def index_axis_zero():
    return Case(Pick(), (randn(7, 3, 4),))


@case
def index_dynamic_axis_zero():
    others = [(randn(4, 3, 4),), (randn(16, 3, 4),)]
    return Case(Pick(), (randn(7, 3, 4),), shapes={"x": "4:7:16,3,4"}, others=others)
