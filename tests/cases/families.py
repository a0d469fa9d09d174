"""Models whose inputs have rules of their own, which a derived input must keep."""

import torch
from torch import nn, rand, randint, randn

from tests.cases.case import Case, case


@case
def packed_lstm_unsorted_lengths():
    """Packing makes the steps of a two-way LSTM depend on the values of a lengths input."""

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.front = nn.Linear(6, 8)
            self.rnn = nn.LSTM(8, 5, batch_first=True, bidirectional=True)
            self.tags = nn.Linear(10, 3)

        def forward(self, x, lengths):
            rnn = nn.utils.rnn
            packed = rnn.pack_padded_sequence(self.front(x), lengths, True, enforce_sorted=False)
            steps, (last, _) = self.rnn(packed)
            return self.tags(rnn.pad_packed_sequence(steps, True)[0]), last

    def batch(width, *lengths):
        return randn(len(lengths), width, 6), torch.tensor(lengths)

    return Case(
        Tagger(),
        batch(7, 4, 7, 2),
        shapes={"x": "b=1:3:6,2:7:12,6", "lengths": "b=1:3:6"},
        others=[batch(7, 1, 3, 5), batch(2, 2), batch(12, 12, 1, 6, 6, 9, 3)],
    )


@case
def roi_align_varying_boxes():
    """RoIAlign with adaptive sampling, on a varying number of boxes, some past the image's edge."""
    from torchvision.ops import roi_align

    class BoxHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 4, 3, 2, 1)
            self.classify = nn.Linear(36, 5)

        def forward(self, x, boxes):
            return self.classify(roi_align(self.conv(x), boxes, 3, 0.5, aligned=True).flatten(1))

    def scene(count):
        corner = rand(count, 2) * 24 - 3
        boxes = [randint(2, (count, 1)).float(), corner, corner + 1 + rand(count, 2) * 16]
        return randn(2, 3, 24, 24), torch.cat(boxes, 1)

    return Case(BoxHead(), scene(6), shapes={"boxes": "1:6:20,5"}, others=[scene(1), scene(20)])


@case
def embedding_bag_offsets():
    """The offsets rise from 0, and stay within the indices."""

    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags, self.classify = nn.EmbeddingBag(50, 8), nn.Linear(8, 3)

        def forward(self, words, offsets):
            return self.classify(self.bags(words, offsets))

    def texts(count, *offsets):
        return randint(50, (count,)), torch.tensor(offsets)

    return Case(
        Bags(),
        texts(12, 0, 3, 7),
        shapes={"words": "2:12:40", "offsets": "1:3:8"},
        others=[texts(2, 0), texts(40, 0, 1, 1, 9, 20, 30, 35, 39)],
    )


@case
def quantisation_aware_with_zero_points():
    """A QAT model keeps fused observer and fake-quantise ops, with unsigned, asymmetric ranges."""
    from torch.ao import quantization as q

    net = nn.Sequential(
        q.QuantStub(), nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3), q.DeQuantStub()
    )
    net.qconfig = q.get_default_qat_qconfig("fbgemm")
    net = q.prepare_qat(net.train())
    with torch.no_grad():
        for _ in range(4):
            net(randn(4, 3, 8, 8))
    net.apply(q.disable_observer)
    return Case(net, (randn(2, 3, 8, 8),), others=[(randn(2, 3, 8, 8),), (3 * randn(2, 3, 8, 8),)])
