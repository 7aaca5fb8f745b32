"""Interception of torch calls through a `TorchFunctionMode`.

This module imports only torch, because `explain` copies its source into reproducer scripts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]
Handler = Callable[[Function, Sequence[Any], Mapping[str, Any]], Any]


@contextmanager
def intercept_calls(handler: Handler) -> Iterator[None]:
    """Pass each outermost torch call to `handler`, which must call it and return the result.

    Calls in the branches of a control-flow op such as `torch.cond` are intercepted too.
    """
    # Without force_eager, a control-flow op compiles its branches, including `handler`.
    with torch.compiler.set_stance("force_eager"), _HandlerMode(handler):
        yield


def is_control_flow(func: Function) -> bool:
    """Return whether `func` is a higher-order op, such as `torch.cond`."""
    return getattr(func, "namespace", None) == "higher_order"


class _HandlerMode(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(
        self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if is_control_flow(func):
            args = [partial(self._run_branch, arg) if callable(arg) else arg for arg in args]
        return self._handler(func, args, kwargs or {})

    def _run_branch(self, branch: Function, *args: Any) -> Any:
        with self:
            return branch(*args)
