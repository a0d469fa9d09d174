"""Crops of the photographs that scikit-image ships, normalised for ImageNet models."""

import skimage.data
import torch
from torchvision.transforms import v2

NAMES = ("astronaut", "chelsea", "coffee", "rocket")


def crops(count, seed):
    photographs = [
        torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) for name in NAMES
    ]
    prepare = v2.Compose(
        [
            v2.RandomResizedCrop(224, scale=(0.4, 1.0)),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return torch.stack([prepare(photographs[i % len(NAMES)]) for i in range(count)])
