"""Case ids for recorded calls, built from the op name, the dtypes and the named arguments.

An id contains no tensor size, so that a scan's baseline stays valid at other input sizes.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.overrides import resolve_name

from opparity.models.call_interceptor import Function
from opparity.models.case_spec import DTYPES
from opparity.models.families import FAMILY_BY_OP
from opparity.models.ids import format_id, unwrap_singletons
from opparity.models.nested_values import get_tensors
from opparity.models.tracing.signatures import get_signature
from opparity.models.tracing.sizes import is_size_derived

_OP_ALIASES = {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "floordiv": "floor_divide",
    "truediv": "div",
    "mod": "remainder",
    "pos": "positive",
    "log_sigmoid": "logsigmoid",
    "grid_sampler": "grid_sample",
}
# Outside a torch.nn layer, these arguments are often derived from tensor sizes in ways that
# `is_size_derived` cannot detect, such as through `len`.
_SIZE_PARAMETER_NAMES = frozenset(
    [
        "end",
        "indices",
        "index",
        "input",
        "length",
        "other",
        "output_size",
        "pad",
        "repeats",
        "self",
        "shape",
        "size",
        "sizes",
        "split_size",
        "split_size_or_sections",
        "start",
        "step",
        "stop",
    ]
)
_DTYPE_NAMES = {getattr(torch, name): short_name for short_name, (name, _) in DTYPES.items()}
_NO_DEFAULT = inspect.Parameter.empty

Parameters = list[tuple[str, Any]]
"""A function's parameters as (name, default value) pairs."""


@cache
def get_canonical_op_name(func: Function) -> str:
    """Return the name that all variants of an op share: `add` for `__radd__`, `add_` and `add`."""
    raw_name = _get_raw_name(func)
    name = raw_name.strip("_").removeprefix("special_").removesuffix("_with_indices")
    variants = [name, name[1:]] if raw_name.startswith("__") and name[:1] in "ri" else [name]
    candidates = (_OP_ALIASES.get(variant, variant) for variant in variants)
    return next((candidate for candidate in candidates if candidate in FAMILY_BY_OP), name)


def _get_raw_name(func: Function) -> str:
    name: str = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":  # An attribute access, such as `x.T`.
        return (resolve_name(func) or "attribute.").split(".")[-2]
    return name.partition(".")[0]


def format_dtype(dtype: torch.dtype) -> str:
    """Return the name of `dtype` in case ids, such as `f32`."""
    return _DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def build_call_id(
    func: Function, args: Sequence[Any], kwargs: Mapping[str, Any], is_in_nn_layer: bool
) -> str:
    """Return the case id of the call `func(*args, **kwargs)`.

    `is_in_nn_layer` is true if a `torch.nn` layer makes the call. Its arguments are then the
    layer's hyperparameters, so the id keeps them even if they are in `_SIZE_PARAMETER_NAMES`.
    """
    params: dict[str, Any] = {}
    dtypes = dict.fromkeys(format_dtype(x.dtype) for x in get_tensors((args, kwargs)))
    params |= zip(("dtype", "second_dtype", "third_dtype"), dtypes, strict=False)
    for name, value in _get_non_default_arguments(func, args, kwargs).items():
        is_number = not isinstance(value, str | bool | torch.dtype)
        if is_number and (
            is_size_derived(value) or (name in _SIZE_PARAMETER_NAMES and not is_in_nn_layer)
        ):
            continue
        if (id_value := _to_id_value(value)) is not None:
            params["to_dtype" if name == "dtype" and "dtype" in params else name] = id_value
    raw_name = _get_raw_name(func)
    if raw_name.startswith("__r") and raw_name != "__rshift__":
        params["form"] = "reflected"
    elif (raw_name.endswith("_") and not raw_name.endswith("__")) or params.pop("inplace", None):
        params["form"] = "inplace"
    if torch.is_autocast_enabled("cpu"):
        params["autocast"] = format_dtype(torch.get_autocast_dtype("cpu"))
    return format_id(get_canonical_op_name(func), unwrap_singletons(params)).removesuffix("/")


def _get_non_default_arguments(
    func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the non-tensor arguments that differ from their defaults, by parameter name."""
    parameters = _get_python_parameters(func) or _get_schema_parameters(func, args, kwargs)
    arguments = {name: value for (name, _), value in zip(parameters, args, strict=False)} | dict(
        kwargs
    )
    defaults = dict(parameters)
    return {
        name: value
        for name, value in arguments.items()
        if not get_tensors(value) and not _is_default(value, defaults.get(name, _NO_DEFAULT))
    }


def _is_default(value: Any, default: Any) -> bool:
    """Return whether `value` equals `default`, treating `1` and `[1, 1]` as equal."""

    def collect_reprs(argument: Any) -> set[str]:
        return set(map(repr, argument if isinstance(argument, tuple | list) else [argument]))

    return collect_reprs(value) == collect_reprs(default)


@cache
def _get_python_parameters(func: Function) -> Parameters:
    """Return the parameters of a Python function, or `[]` for a builtin, a wrapper or `*args`."""
    if not inspect.isfunction(func) or inspect.unwrap(func) is not func:
        return []
    parameters = get_signature(func).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return []
    return [(parameter.name, parameter.default) for parameter in parameters]


def _get_schema_parameters(
    func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Parameters:
    """Return the parameters of the first ATen overload that accepts `args` and `kwargs`."""
    for schema in _find_schemas(func):
        positional = [argument for argument in schema.arguments if not argument.kwarg_only]
        names = {argument.name for argument in schema.arguments} | {
            "input",
            "out",
            "return_indices",
        }
        can_bind = len(args) <= len(positional) and kwargs.keys() <= names
        if can_bind and all(map(_can_accept, positional, args, strict=False)):
            return [
                (
                    argument.name,
                    argument.default_value if argument.has_default_value() else _NO_DEFAULT,
                )
                for argument in schema.arguments
            ]
    return []


def _can_accept(parameter: Any, value: Any) -> bool:
    type_name = str(parameter.real_type)
    if get_tensors(value):
        return "Tensor" in type_name
    if isinstance(value, torch.dtype):
        return "ScalarType" in type_name
    if isinstance(value, tuple | list):
        return "List" in type_name
    return value is None or (
        "Tensor" not in type_name and isinstance(value, str) == ("str" in type_name)
    )


@cache
def _find_schemas(func: Function) -> list[Any]:
    raw_name, op = _get_raw_name(func), get_canonical_op_name(func)
    names = (raw_name.removeprefix("_"), op, f"{op}_with_indices")
    packets = [getattr(torch.ops.aten, name, None) for name in names if not name.startswith("_")]
    return [
        getattr(packet, overload)._schema
        for packet in packets
        if hasattr(packet, "overloads")
        for overload in packet.overloads()  # type: ignore[union-attr]
    ]


def _to_id_value(value: Any) -> Any:
    """Convert an argument to a parameter value of an id. Return None if an id cannot contain it."""
    if isinstance(value, tuple | list):
        is_flat = value and all(isinstance(item, int | float | None) for item in value)
        return tuple(map(_to_id_value, value)) if is_flat else None
    if isinstance(value, torch.dtype):
        return format_dtype(value)
    if isinstance(value, str):
        return "".join(char for char in value if char.isalnum() or char == "_") or None
    return int(value) if isinstance(value, int) else value if isinstance(value, float) else None
