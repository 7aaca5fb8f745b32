"""Generation of Python source for torch calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import resolve_name

from opparity.models.call_interceptor import Function
from opparity.models.case_spec import format_literal


class SourceGenerationError(Exception):
    """A call that cannot be written as Python source."""


def format_torch_call(
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    format_tensor: Callable[[torch.Tensor], str],
    format_integer: Callable[[int], str] = str,
) -> str:
    """Return the Python source of `func(*args, **kwargs)`.

    Args:
        func: A torch function, tensor method, tensor property getter or ATen op.
        args: The positional arguments.
        kwargs: The keyword arguments.
        format_tensor: Returns the source of a tensor argument.
        format_integer: Returns the source of an `int` argument.

    Raises:
        SourceGenerationError: `func` is a custom op, or an argument has no literal form.
    """
    function_name = resolve_name(func)
    if function_name is None:
        # `resolve_name` omits some internal functions that torch.nn.functional wraps.
        function_name = f"{getattr(func, '__module__', '')}.{getattr(func, '__name__', '')}"
    if function_name.startswith(("aten.", "torch._ops.aten.")):
        function_name = f"torch.ops.{function_name.removeprefix('torch._ops.')}"
    elif not function_name.startswith("torch.") or function_name.startswith("torch._ops"):
        raise SourceGenerationError(f"custom op {function_name}")

    def format_value(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return format_tensor(value)
        if isinstance(value, int) and not isinstance(value, bool):
            return format_integer(value)
        if isinstance(value, slice):
            return f"slice{format_value((value.start, value.stop, value.step))}"
        if isinstance(value, list):
            return f"[{', '.join(map(format_value, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(format_value, value))}{',' if len(value) == 1 else ''})"
        return _format_scalar(value)

    arguments = [
        *map(format_value, args),
        *(f"{key}={format_value(value)}" for key, value in kwargs.items()),
    ]
    if function_name.endswith(".__get__"):
        return f"{arguments[0]}.{function_name.split('.')[-2]}"
    return f"{function_name}({', '.join(arguments)})"


def _format_scalar(value: Any) -> str:
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, float):
        return format_literal(float(value))
    if isinstance(value, np.generic):
        return format_literal(value.item())
    literal_types = bool | str | complex | torch.dtype | torch.layout | torch.memory_format | None
    if value is ... or isinstance(value, literal_types):
        return repr(value)
    raise SourceGenerationError(f"takes a {type(value).__name__}")
