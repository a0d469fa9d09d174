"""One attention layer, with its mask written in each of the ways that models write it."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa


def lower(x):
    return torch.ones(x.shape[-2], x.shape[-2], dtype=torch.bool).tril()


def scores(q, k):
    return q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5


def positions(x):
    return torch.arange(x.shape[-2])


def bias(visible, dtype=torch.float32, hidden=-torch.inf):
    return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, hidden)


# Each takes the layer, query, key, value, and which keys are not padding as [batch, 1, 1, length].
CAUSAL = {
    "flag": lambda _, q, k, v, keys: sdpa(q, k, v, is_causal=True),
    "tril": lambda _, q, k, v, keys: sdpa(q, k, v, lower(q)),
    "positions": lambda _, q, k, v, keys: sdpa(q, k, v, positions(k) <= positions(q)[:, None]),
    "bias": lambda _, q, k, v, keys: sdpa(q, k, v, bias(lower(q), q.dtype)),
    "padded": lambda _, q, k, v, keys: sdpa(q, k, v, keys & lower(q)),
    "grouped": lambda _, q, k, v, keys: sdpa(
        q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True
    ),
    "buffer": lambda layer, q, k, v, keys: (
        scores(q, k)
        .masked_fill(layer.lower[:, :, : q.shape[2], : q.shape[2]] == 0, -torch.inf)
        .softmax(-1)
        @ v
    ),
    "added": lambda _, q, k, v, keys: (
        (scores(q, k) + bias(lower(q), q.dtype, torch.finfo(q.dtype).min)).softmax(-1) @ v
    ),
}
OTHERS = {
    "plain": lambda _, q, k, v, keys: sdpa(q, k, v),
    "window": lambda _, q, k, v, keys: sdpa(q, k, v, lower(q).triu(-5)),
    "keys": lambda _, q, k, v, keys: sdpa(q, k, v, keys),
    "keys_as_bias": lambda _, q, k, v, keys: sdpa(q, k, v, bias(keys, q.dtype)),
    "both_sides": lambda _, q, k, v, keys: sdpa(q, k, v, keys & keys.transpose(-1, -2)),
    "strictly_earlier": lambda _, q, k, v, keys: sdpa(q, k, v, lower(q).tril(-1)),
    "second_half": lambda _, q, k, v, keys: sdpa(
        q, k, v, lower(q) | (positions(k) >= k.shape[2] // 2)
    ),
    "lowest_float": lambda _, q, k, v, keys: (
        (scores(q, k) + bias(keys, q.dtype, torch.finfo(q.dtype).min)).softmax(-1) @ v
    ),
    "buffer_end": lambda layer, q, k, v, keys: sdpa(
        q, k, v, layer.lower[:, :, -q.shape[2] :, -q.shape[2] :] > 0
    ),
    "two_fills": lambda _, q, k, v, keys: (
        scores(q, k).masked_fill(~lower(q), -torch.inf).masked_fill(~keys, -1e4).softmax(-1) @ v
    ),
}


class Attention(nn.Module):
    def __init__(self, form, longest=512, heads=4, size=32):
        super().__init__()
        self.attend, self.heads = (CAUSAL | OTHERS)[form], heads
        self.q, self.k, self.v, self.out = (nn.Linear(*[heads * size] * 2) for _ in range(4))
        if form.startswith("buffer"):
            self.register_buffer("lower", torch.ones(1, 1, longest, longest).tril())
        self.eval()

    def forward(self, x, mask):
        q, k, v = (
            f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = self.attend(self, q, k, v, mask[:, None, None].bool())
        return self.out(mixed.transpose(1, 2).flatten(2))


SHAPES = {"x": "batch=1:3:4,length=2:128:512,128", "mask": "batch,length"}


def padded(length):
    """Rows padded on the right, on the left, and wholly."""
    mask = torch.ones(3, length, dtype=torch.int64)
    mask[0, length // 2 :] = mask[1, : length // 2] = mask[2] = 0
    return torch.randn(3, length, 128), mask
