"""Marker types for numbers derived from tensor sizes, which a call's id must omit."""

from collections.abc import Callable
from typing import Any

import torch

_ARITHMETIC_OPS = ["add", "sub", "mul", "floordiv", "truediv", "mod", "pow"]


class SizeInt(int):
    """An integer that depends on an input size. Arithmetic on it propagates the marker."""


class SizeFloat(float):
    """A float that depends on an input size, such as `1 / length`."""


def mark_as_size(value: Any) -> Any:
    """Mark an int, a float or a `torch.Size` as size-derived. Return other values unchanged."""
    if type(value) is torch.Size:
        return torch.Size(map(SizeInt, value))
    marker_type = {int: SizeInt, float: SizeFloat}.get(type(value))
    return value if marker_type is None else marker_type(value)


def is_size_derived(value: Any) -> bool:
    """Return whether `value` is a marked number, or a tuple or list that contains one."""
    if isinstance(value, tuple | list):
        return any(map(is_size_derived, value))
    return isinstance(value, SizeInt | SizeFloat)


def _wrap_operator(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: mark_as_size(method(*operands))


for _marker_type, _base_type in ((SizeInt, int), (SizeFloat, float)):
    for _name in ("neg", *_ARITHMETIC_OPS, *(f"r{op}" for op in _ARITHMETIC_OPS)):
        setattr(_marker_type, f"__{_name}__", _wrap_operator(getattr(_base_type, f"__{_name}__")))
