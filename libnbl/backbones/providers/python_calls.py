"""Lists the torch functions that a module calls, since its code and tensors do not say all that it computes.

A setting can also reach the forward pass through a closure, a hook, or an object that the module holds. The calls and
their constant arguments show it by any of those routes, and unlike the features they are the same on every CPU.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from libnbl.backbones.torch_settings import exact_inference, own_random_numbers
from libnbl.hashing import digest_bytes


def digest_tensor(tensor: torch.Tensor) -> str:
    return digest_bytes(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)


def constant_calls(model: nn.Module, size: int, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Describe the calls that the module makes alike for two images of noise. It names any of `tensors` by its key."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    passes = [_Recorder(names) for _ in range(3)]  # The first pass lets the module fill any caches of its own.
    with exact_inference("cpu"), own_random_numbers(), torch.compiler.set_stance("force_eager"):
        for recorder in passes:
            # A study may stop before the layer that fails. If it does not, `Readout` reports the failure.
            with suppress(Exception), recorder:
                model(torch.randn(1, 3, size, size))
    repeated = set(passes[2].calls)
    return [call for call in passes[1].calls if call in repeated]


class _Recorder(TorchFunctionMode):
    """Writes down each torch function that is called within its block, with the arguments."""

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self.calls: list[str] = []
        self._names = names
        self._computed = WeakValueDictionary[int, torch.Tensor]()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.calls.append(repr([getattr(func, "__name__", ""), self._described([args, sorted(kwargs.items())])]))
        result = func(*args, **kwargs)
        for each in result if isinstance(result, list | tuple) else [result]:
            if isinstance(each, torch.Tensor):
                self._computed[id(each)] = each
        return result

    def _described(self, value: object) -> object:
        if isinstance(value, list | tuple):
            return [self._described(each) for each in value]
        if isinstance(value, torch.Tensor):
            return self._names.get(id(value)) or ("computed" if id(value) in self._computed else digest_tensor(value))
        if isinstance(value, np.ndarray | np.generic):
            return digest_bytes(value.tobytes())
        return value if isinstance(value, int | float | str | slice | torch.dtype) else None
