"""Every node that can bear it runs in float16."""

import torch

from nbtrt.core.tolerance import Tolerance
from nbtrt.precision.narrowing import Narrowing
from nbtrt.precision.recipe import Recipe

RECIPE = Recipe(Tolerance(1e-2, 3e-2, slight=5e-2), lambda: Narrowing(torch.float16), torch.float16)
