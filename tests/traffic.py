"""A stream of requests as a text service gets them: mostly single, and of skewed lengths."""

import pydoc_data.topics

import numpy as np


def requests(count, seed=0, longest=512):
    """Pairs of a batch size and a length."""
    draw = np.random.default_rng(seed)
    lengths = draw.lognormal(3.5, 0.8, count).round().clip(4, longest).astype(int).tolist()
    return list(zip(draw.choice([1, 1, 1, 1, 2, 4, 8, 32], count).tolist(), lengths, strict=True))


def sentences_in_requests(count, longest=96):
    """Each a list of passages of Python's language reference, with lengths in words."""
    words = [w for w in " ".join(pydoc_data.topics.topics.values()).split() if w.isalpha()]
    starts = iter(np.random.default_rng(0).integers(len(words) - longest, size=32 * count))
    return [
        [" ".join(words[next(starts) :][:length]) for _ in range(batch)]
        for batch, length in requests(count, longest=longest)
    ]
