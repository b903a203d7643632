"""Finds the GPU that this process was given, and moves a solver's features to it."""

import os
import warnings
from functools import cache

import torch

from libnbl.arrays import Floats, Tensor
from libnbl.backbones.encoder import LEAST_MULTIPLIES_FOR_A_GPU, Gpu
from libnbl.errors import first_line

# With this variable set, CPU tensors stand in for a GPU's, so that tests and benchmarks can follow a GPU's path.
STAND_IN = "NBL_STAND_IN_GPU"
_STAND_IN_MEMORY = 16 << 30


def has_gpu() -> bool:
    """Tell whether this machine shows a GPU, which torch may still be unable to use."""
    return bool(os.environ.get(STAND_IN) or torch.backends.mps.is_available() or torch.cuda.device_count())


@cache
def find_gpu() -> Gpu:
    """Describe this process's GPU, after computing on it: an old card is listed, and then has no kernels."""
    if os.environ.get(STAND_IN):
        return Gpu("stand-in GPU", "cpu", _STAND_IN_MEMORY)
    device = "mps" if torch.backends.mps.is_available() else "cuda"
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 1, 4, 4, dtype=torch.float32, device=device)
            torch.conv2d(ones @ ones, ones).item()
        if device == "mps":
            return Gpu("Apple GPU", device)  # It takes no fits, because the solver sums in float64.
        return Gpu(torch.cuda.get_device_name(), device, torch.cuda.mem_get_info()[0])
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        return Gpu(fault=first_line(error))


def on_gpu_if_worthwhile(features: Floats, class_count: int) -> Tensor:
    """Return the features on the GPU, or as they are if the problem is small."""
    if features.size * class_count < LEAST_MULTIPLIES_FOR_A_GPU:
        return features
    return on_gpu(features)


def on_gpu(values: Floats) -> Tensor:
    return torch.tensor(values, device=find_gpu().device)
