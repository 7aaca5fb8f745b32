"""A module wrapper for running and exporting an op without modifying it."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch

from opparity.models.case import Tensors
from opparity.models.nested_values import iterate_leaves

_LOCK_FACTORIES = {type(make_lock()): make_lock for make_lock in (threading.Lock, threading.RLock)}


class OpModule(torch.nn.Module):
    """A module that calls `op` and returns a flat tuple of tensors, as an ONNX graph does."""

    def __init__(self, op: Callable[..., Any]) -> None:
        super().__init__()
        self.op = op

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        """Return the op's flattened outputs, omitting None.

        The default dtype is restored afterward, so that an op which sets it affects no later case.
        """
        default_dtype = torch.get_default_dtype()
        try:
            outputs = [leaf for leaf in iterate_leaves(self.op(*inputs)) if leaf is not None]
        finally:
            if torch.get_default_dtype() is not default_dtype:
                torch.set_default_dtype(default_dtype)
        if type_names := [
            type(leaf).__name__ for leaf in outputs if not isinstance(leaf, torch.Tensor)
        ]:
            raise TypeError(f"the op returns a {type_names[0]}, but ONNX outputs must be tensors")
        return tuple(outputs)


def wrap_op(op: Callable[..., Any]) -> OpModule:
    """Wrap `op` in a module in evaluation mode, with copies of any parameters and buffers."""
    return OpModule(_copy_if_module(op)).eval()


def _copy_if_module(op: Callable[..., Any]) -> Callable[..., Any]:
    """Return a deep copy of `op` if it is a module, and `op` itself otherwise."""
    if not isinstance(op, torch.nn.Module):
        return op
    attributes = [value for module in op.modules() for value in vars(module).values()]
    # `deepcopy` raises on non-leaf tensors, such as those of weight_norm, and on locks.
    # Putting their replacements in its memo makes it skip them.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for value in attributes
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    memo |= {
        id(value): _LOCK_FACTORIES[type(value)]()
        for value in attributes
        if type(value) in _LOCK_FACTORIES
    }
    return copy.deepcopy(op, memo)
