"""Counters for the ops that call interception misses: those in TorchScript and other threads."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from opparity.models.torch_compat import TorchDispatchMode
from opparity.models.tracing.call_ids import get_canonical_op_name
from opparity.models.tracing.locations import ModuleStack


class ScriptedOpCounter(TorchDispatchMode):
    """A dispatch mode that counts the ops that run outside any intercepted Python call."""

    supports_higher_order_operators = True

    def __init__(self, counts: Counter[str], module_stack: ModuleStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_in_call = False
        self._counts, self._module_stack = counts, module_stack

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not self.is_in_call and func is not torch.ops.aten.lift_fresh.default:
            path_suffix = f" {self._module_stack.path}" if self._module_stack.path else ""
            self._counts[f"{get_canonical_op_name(func)} in TorchScript{path_suffix}"] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def count_thread_calls(counts: Counter[str]) -> Iterator[None]:
    """Add to `counts` the torch calls made by threads that start within this context."""

    def count_call(frame: FrameType, event: str, function: Any) -> None:
        is_torch_call = event == "c_call" and (
            isinstance(function.__self__, torch.Tensor)
            or function.__module__ in ("torch", "torch._C._nn", "torch._C._special")
        )
        if is_torch_call and hasattr(torch.ops.aten, function.__name__):
            counts[f"{function.__name__} in another thread"] += 1

    previous_profiler = threading.getprofile()
    threading.setprofile(count_call)
    try:
        yield
    finally:
        threading.setprofile(previous_profiler)
