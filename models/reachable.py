"""Traversal of the objects that are reachable from an op, and copying of them to the CPU."""

import copy
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, cast

import torch
from torch.distributions import Distribution
from torch.nn import Module


def copy_to_cpu[Value](root: Value) -> Value:
    """Return a CPU copy of `root`, or `root` itself if it has no tensor on an accelerator."""
    values = find_reachable(root)  # The list keeps the objects alive, so no id is reused.
    is_on_cpu = all(x.is_cpu or x.is_meta for x in values if isinstance(x, torch.Tensor))
    return root if is_on_cpu else cast(Value, _copy_value(root, {}))


def _copy_value(value: Any, copies: dict[int, Any]) -> Any:
    """Copy the objects that `find_reachable` traverses, and share all others.

    `copies` maps the id of each visited object to its copy.
    """
    if id(value) not in copies:
        copy_child = partial(_copy_value, copies=copies)
        # Register the copy before populating it, so that a reference cycle resolves to it.
        copies[id(value)] = clone = _make_initial_copy(value, copy_child)
        if _is_user_function(value):
            clone.__globals__.update((k, copy_child(x)) for k, x in _get_globals(value).items())
            for cell, item in zip(clone.__closure__, _get_nonlocals(value), strict=True):
                cell.cell_contents = copy_child(item)
            clone.__defaults__ = copy_child(value.__defaults__)
            clone.__kwdefaults__ = copy_child(value.__kwdefaults__)
        elif isinstance(value, dict | list | deque):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                clone[key] = copy_child(item)
        elif _has_attributes(value):
            vars(clone).update((name, copy_child(item)) for name, item in vars(value).items())
    return copies[id(value)]


def _make_initial_copy(value: Any, copy_child: Callable[[Any], Any]) -> Any:
    """Return a complete copy of an immutable `value`, or a copy to populate for a mutable one."""
    match value:
        case torch.nn.Parameter(is_cpu=False):
            return torch.nn.Parameter(value.detach().cpu(), value.requires_grad)
        case torch.Tensor(is_cpu=False):
            return value.detach().cpu()
        case torch.device():
            return torch.device("cpu")
        case torch.jit.ScriptModule():
            return copy.deepcopy(value).cpu()
        case dict() | list() | deque():
            return copy.copy(value)
        case tuple():
            return getattr(type(value), "_make", type(value))(list(map(copy_child, value)))
        case MethodType():
            return MethodType(value.__func__, copy_child(value.__self__))
        case partial():
            args, keywords = copy_child(value.args), copy_child(value.keywords)
            return partial(copy_child(value.func), *args, **keywords)
        case FunctionType() if _is_user_function(value):
            cells = tuple(CellType() for _ in value.__code__.co_freevars)
            return FunctionType(value.__code__, dict(value.__globals__), closure=cells)
    return value.__new__(type(value)) if _has_attributes(value) else value


def find_reachable(root: Any, includes_callables: bool = True) -> list[Any]:
    """Return `root` and all objects reachable from it, in depth-first order.

    Args:
        root: The object to start from.
        includes_callables: Whether to descend into callables, such as modules and closures.
    """
    values, pending = {}, [root]
    while pending:
        if id(value := pending.pop()) not in values:
            values[id(value)] = value
            if includes_callables or not callable(value):
                pending += reversed(_get_children(value) or ())
    return list(values.values())


def _get_children(value: Any) -> list[Any] | None:
    """Return the objects that `value` refers to, or None if its type is not traversed."""
    if isinstance(value, dict | list | tuple | deque):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, torch.jit.ScriptModule):
        return [*value.parameters(), *value.buffers()]
    if _is_user_function(value):
        variables = *_get_globals(value).values(), *_get_nonlocals(value)
        return [*variables, value.__defaults__, value.__kwdefaults__]
    if _has_attributes(value):
        return list(vars(value).values())
    return [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())] or None


def is_user_object(value: Any) -> bool:
    """Return whether `value` stores user data in attributes, unlike a class, tensor or logger."""
    package = type(value).__module__.partition(".")[0]
    is_library = package == "torch" or package in sys.stdlib_module_names
    has_data = hasattr(value, "__dict__") and not isinstance(value, type | torch.Tensor)
    return has_data and (not is_library or isinstance(value, SimpleNamespace))


def _get_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that `function` may read. `inspect.getclosurevars` is ten times slower."""
    return {
        name: function.__globals__[name]
        for name in function.__code__.co_names
        if name in function.__globals__
    }


def _get_nonlocals(function: FunctionType) -> list[Any]:
    return [
        None if cell == CellType() else cell.cell_contents for cell in function.__closure__ or ()
    ]


def _is_user_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and str(value.__module__).partition(".")[0] != "torch"


def _has_attributes(value: Any) -> bool:
    is_scripted = isinstance(value, torch.jit.ScriptModule)
    return not is_scripted and (isinstance(value, Module | Distribution) or is_user_object(value))
