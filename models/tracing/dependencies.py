"""Data-flow tracking: which calls each tensor of a run depends on."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from opparity.models.call_interceptor import Function
from opparity.models.nested_values import get_tensors
from opparity.models.tracing.tensor_copies import is_plain_tensor


class DependencyTracker:
    """A mapping from tensors to bit masks of the calls that they depend on.

    Masks are keyed by storage, so an in-place write through a view also updates its base.
    """

    def __init__(self) -> None:
        self._masks = WeakIdKeyDictionary()

    def get_mask(self, tensors: Iterable[torch.Tensor]) -> int:
        """Return the bitwise OR of the masks of `tensors`."""
        return reduce(or_, (self._masks.get(_get_storage_key(tensor), 0) for tensor in tensors), 0)

    def add_mask(self, tensors: Iterable[torch.Tensor], mask: int) -> None:
        """Set the bits of `mask` in the mask of each of `tensors`."""
        for key in map(_get_storage_key, tensors):
            self._masks[key] = self._masks.get(key, 0) | mask

    def set_mask(self, tensor: torch.Tensor, mask: int) -> None:
        """Replace the mask of `tensor` with `mask`."""
        self._masks[_get_storage_key(tensor)] = mask


def get_result_tensors(func: Function, args: Sequence[Any], result: Any) -> list[torch.Tensor]:
    """Return the tensors that a call computed. For `__setitem__`, that is the modified tensor."""
    return get_tensors(args[0] if func is torch.Tensor.__setitem__ else result)


def _get_storage_key(tensor: torch.Tensor) -> object:
    with torch.DisableTorchFunction():
        return tensor.untyped_storage() if is_plain_tensor(tensor) else tensor
