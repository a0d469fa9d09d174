"""Every node that can bear it runs in bfloat16."""

import torch

from nbtrt.core.tolerance import Tolerance
from nbtrt.precision.narrowing import Narrowing
from nbtrt.precision.recipe import Recipe

RECIPE = Recipe(
    Tolerance(5e-2, 2e-1, slight=2e-1), lambda: Narrowing(torch.bfloat16), torch.bfloat16
)
