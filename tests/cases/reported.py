"""Small models of the kinds that people report as failing, or as silently wrong, in TensorRT."""

import functools

import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.cases.case import Case, ConvThen, case


@case
def adaptive_avg_pool_uneven_bins():
    """The output size does not divide the input size, so bins overlap and differ in width."""
    return Case(ConvThen(nn.AdaptiveAvgPool2d((4, 3))), (randn(2, 3, 11, 8),))


@case
def adaptive_avg_pool_dynamic_image():
    """The pooling window depends on a height and width known only at run time."""
    return Case(
        ConvThen(nn.AdaptiveAvgPool2d(2)),
        (randn(2, 3, 12, 16),),
        shapes={"x": "2,3,6:12:24,6:16:24"},
        others=[(randn(2, 3, 6, 24),), (randn(2, 3, 11, 9),)],
    )


@case
def avg_pool_ceil_mode_overhang():
    """With ceil_mode the last window counts real padding but not the part hanging past it."""
    pool = nn.AvgPool2d(4, stride=3, padding=1, ceil_mode=True, count_include_pad=True)
    return Case(ConvThen(pool), (randn(2, 3, 9, 12),))


@case
def max_unpool_from_given_indices():
    """Unpooling scatters by per-plane flat indices, passed in here as an int64 input."""

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 2, 3, padding=1)

        def forward(self, x, where):
            return self.conv(F.max_unpool2d(x, where, 2))

    def pooled():
        return F.max_pool2d(randn(2, 3, 8, 6), 2, return_indices=True)

    return Case(Decoder(), pooled(), others=[pooled()])


@case
def antialiased_downscale():
    """Antialiasing widens the filter; dropping the flag gives plausible but wrong pixels."""
    shrink = functools.partial(F.interpolate, size=(5, 6), mode="bilinear", antialias=True)
    return Case(ConvThen(shrink), (randn(2, 3, 16, 20),))


@case
def pad_to_window_multiple():
    """Padding and a reshape are computed from dynamic sizes, and the padding may be zero."""

    def window_means(y):
        y = F.pad(y, (0, -y.shape[3] % 4, 0, -y.shape[2] % 4))
        n, c, h, w = y.shape
        return y.reshape(n, c, h // 4, 4, w // 4, 4).mean((3, 5))

    return Case(
        ConvThen(window_means),
        (randn(2, 3, 10, 13),),
        shapes={"x": "2,3,4:10:20,4:13:20"},
        others=[(randn(2, 3, 8, 16),), (randn(2, 3, 4, 19),)],
    )


@case
def bare_squeeze_dynamic_batch():
    """squeeze() with no axis also drops the batch axis when the batch happens to be 1."""
    return Case(
        ConvThen(lambda y: y.mean((2, 3), keepdim=True).squeeze()),
        (randn(2, 3, 6, 6),),
        shapes={"x": "1:2:8,3,6,6"},
        others=[(randn(5, 3, 6, 6),), (randn(1, 3, 6, 6),)],
    )


@case
def strided_slice_update_in_place():
    """Writes go through strided views and must show up in the tensor that is returned."""

    class Keypoints(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(5, 6)

        def forward(self, x, origin):
            points = self.head(x)
            points[:, 0::2] += origin[:, :1]
            points[:, 1::2] = points[:, 1::2].tanh() - origin[:, 1:]
            return points

    return Case(
        Keypoints(),
        (randn(3, 5), randn(3, 2)),
        shapes={"x": "batch=1:3:8,5", "origin": "batch=1:3:8,2"},
        others=[(randn(1, 5), randn(1, 2)), (randn(8, 5), randn(8, 2))],
    )


@case
def scatter_add_repeated_indices():
    """Repeated indices must accumulate, and there are more updates than target rows."""

    class SumByGroup(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(4, 4)

        def forward(self, x, group):
            rows = self.proj(x)
            return rows.new_zeros(3, 4).scatter_add_(0, group[:, None].expand(-1, 4), rows)

    return Case(
        SumByGroup(),
        (randn(7, 4), torch.tensor([0, 2, 2, 1, 0, 2, 0])),
        others=[(randn(7, 4), torch.ones(7, dtype=torch.int64))],
    )


@case
def remainder_of_huge_int64():
    """Hashing ids beyond 2**53, or negative ones, needs an exact integer remainder."""

    class HashedEmbedding(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(13, 4)

        def forward(self, ids):
            bucket = ids % 13
            return self.table(bucket), bucket

    return Case(
        HashedEmbedding(),
        (torch.tensor([2**62 + 3, 2**53 + 1, 2**31 + 7, 2**24 + 1, -5, 12]),),
        others=[(torch.tensor([-(2**61) - 9, 2**63 - 1, 0, -13, 14, 2**40 + 1]),)],
    )


@case
def float64_step_needs_its_precision():
    """Subtracting large float64 timestamps gives nonsense if they are narrowed to float32."""

    class Elapsed(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(4, 2)

        def forward(self, stamps):
            gaps = stamps[:, 1:] - stamps[:, :-1]
            return self.proj(gaps.float()), gaps

    return Case(Elapsed(), (1.7e9 + torch.rand(2, 5, dtype=torch.float64).cumsum(1),))


@case
def bool_inputs_and_outputs():
    """Bitwise operators and any() on bool inputs, with bool and integer outputs."""

    class Masks(nn.Module):
        def forward(self, seen, hidden):
            either = seen | hidden
            return either ^ (seen & ~hidden), (seen & hidden).any(1), either.sum(1)

    return Case(Masks(), (randn(4, 5) > 0.5, randn(4, 5) > 0.5))


@case
def boolean_mask_row_selection():
    """The number of output rows depends on the values, and may be zero."""

    class KeepPositive(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(4, 3)

        def forward(self, x):
            return self.proj(x[x[:, 0] > 0])

    return Case(
        KeepPositive(), (randn(9, 4),), others=[(randn(9, 4).abs(),), (-randn(9, 4).abs(),)]
    )


@case
def python_branch_on_item():
    """A Python `if` on .item() picks a layer; a trace would freeze the example's branch."""

    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.warm, self.cold = nn.Linear(4, 3), nn.Linear(4, 3)

        def forward(self, x):
            if x.mean().item() > 0:
                return self.warm(x)
            return self.cold(x)

    return Case(Router(), (randn(2, 4).abs(),), others=[(-randn(2, 4).abs(),)])


@case
def lstm_dynamic_batch_and_length():
    """The implicit zero state follows the dynamic batch, and the time axis must not unroll."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 5, batch_first=True, bidirectional=True)

        def forward(self, x):
            return self.lstm(x)

    return Case(
        Reader(),
        (randn(2, 6, 4),),
        shapes={"x": "1:2:4,2:6:12,4"},
        others=[(randn(1, 12, 4),), (randn(4, 3, 4),)],
    )


@case
def fft2_filter_between_convs():
    """Complex tensors live between two real layers, so a split must not cut through them."""

    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1)
            self.gain = nn.Parameter(torch.rand(8, 8))

        def forward(self, x):
            spectrum = torch.fft.fft2(self.before(x)) * self.gain
            return self.after(torch.fft.ifft2(spectrum).real)

    return Case(Spectral(), (randn(2, 3, 8, 8),))


@case
def grid_sample_volume():
    """grid_sample on a 5-D volume, where TensorRT has long handled only images."""

    class Warp(nn.Module):
        def __init__(self):
            super().__init__()
            self.flow = nn.Conv3d(2, 3, 1)

        def forward(self, x):
            return F.grid_sample(x, self.flow(x).movedim(1, -1), align_corners=False)

    return Case(Warp(), (randn(1, 2, 4, 5, 6),))


@case
def handwritten_norm_overflows_fp16():
    """Fine in float32, but in float16 the squares pass 65504 and the output turns to zeros."""

    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(8, 8)

        def forward(self, x):
            y = self.proj(x)
            y = y - y.mean(-1, keepdim=True)
            return y / (y.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    return Case(Norm(), (randn(3, 8) * 2000,))


@case
def attention_key_padding_mask():
    """A bool padding mask shares two dynamic axes with the tokens and turns into -inf."""

    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x, padding):
            return self.attention(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    def batch(*lengths):
        longest = max(lengths)
        padding = torch.arange(longest) >= torch.tensor(lengths)[:, None]
        return randn(len(lengths), longest, 8), padding

    return Case(
        Attend(),
        batch(5, 3),
        shapes={"x": "batch=1:2:4,seq=2:5:12,8", "padding": "batch=1:2:4,seq=2:5:12"},
        others=[batch(1, 12, 7), batch(2)],
    )


@case
def nested_dict_output():
    """The result is a dict holding a list; keys and nesting must survive conversion."""
    return Case(
        ConvThen(lambda y: {"heat": y[:, :1].sigmoid(), "extras": [y[:, 1:3], y.amax((2, 3))]}),
        (randn(2, 3, 5, 5),),
    )


@case
def python_int_input_changes():
    """A plain int picks a learned row; export freezes it, but a later call passes another."""

    class Styled(nn.Module):
        def __init__(self):
            super().__init__()
            self.styles = nn.Parameter(randn(5, 4))

        def forward(self, x, style):
            return x * self.styles[style]

    return Case(Styled(), (randn(2, 4), 2), others=[(randn(2, 4), 4)])


@case
def input_returned_as_output():
    """One output is the input itself, and another tensor is returned twice."""

    class PassAlong(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(4, 3)

        def forward(self, x):
            y = self.proj(x)
            return y, x, y

    return Case(PassAlong(), (randn(2, 4),))


@case
def buffer_updated_and_returned():
    """A buffer is changed in place and returned, so each call depends on the earlier ones."""

    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(4, 3).requires_grad_(False)
            self.register_buffer("level", torch.zeros(2, 3))

        def forward(self, x):
            return self.level.mul_(0.5).add_(self.proj(x))

    return Case(Smoother(), (randn(2, 4),), others=[(randn(2, 4),), (randn(2, 4),)])


@case
def non_contiguous_input():
    """Inputs are permuted or strided views; handing over the raw pointer scrambles them."""
    return Case(
        ConvThen(torch.relu),
        (randn(2, 5, 6, 3).permute(0, 3, 1, 2),),
        others=[(randn(2, 3, 5, 6),), (randn(2, 3, 5, 12)[..., ::2],)],
    )
