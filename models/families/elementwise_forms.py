"""Alternative forms of an elementwise call, each of which takes a different path in an exporter."""

from collections.abc import Iterator
from typing import Any

from opparity.models.families.elementwise_ops import (
    FIXED_CASE_OPERATORS,
    LAYERS,
    SPECIAL,
    OpSpec,
    Role,
    Trait,
)
from opparity.models.families.elementwise_specs import OPERAND_KEYS
from opparity.models.ids import Params

CallForm = tuple[str, Params]
"""A dtype, and the parameters that differ from those of the default call."""

MIXED_DTYPES = (("f32", "i64"), ("i64", "f32"), ("f16", "f32"), ("i32", "i64"), ("u8", "i32"))
"""The dtype pairs for calls whose operands differ in dtype."""

_SCALARS = (3, 1.5, True)
_SCALAR_PAIRS = ((1e-6, 1), (0, 2.5), (-1.0, 1.0), (False, True), (False, 2.5))
_DTYPE_CONVERSIONS = (("f16", "f32"), ("i32", "f32"), ("f32", "f16"), ("f32", "f64"))
_DYNAMIC_SHAPES = {"also": [(16, 9), (5, 20)]}
# These arguments are integers or flags by definition, so their type is not varied.
_DISCRETE_KEYS = ("dim", "keepdim", "equal_nan", "n", "p", "decimals")


def list_call_forms(op: OpSpec) -> Iterator[CallForm]:
    """Yield the call forms of `op`. Those that torch rejects are dropped from the suite later."""
    if op.namespace == SPECIAL and Role.COUNT in op.operands:
        return  # No exporter translates a polynomial or zeta, in any form.
    yield from _list_scalar_operand_forms(op)
    yield from _list_scalar_argument_forms(op)
    yield from _list_size_derived_forms(op)
    if op.name in LAYERS:
        for options in ({}, *op.options):
            yield "f32", {**options, "form": "layer"}
    if any("dim" in options for options in (op.required_args, *op.options)):
        for dim in (1, -2):
            yield "f32", {"dim": dim}
    if op.name in ("softmax", "softmin", "log_softmax"):
        for dtype, out_dtype in _DTYPE_CONVERSIONS:
            yield dtype, {"out_dtype": out_dtype}
    if Trait.ALIAS in op.traits:
        yield from _list_alias_forms(op)


def _list_scalar_operand_forms(op: OpSpec) -> Iterator[CallForm]:
    """Yield forms with a Python int, float or bool as an operand, for several tensor dtypes."""
    if len(op.operands) == 3:
        for dtype in ("f32", "i32"):
            for second, third in _SCALAR_PAIRS:
                yield dtype, {"second": second, "third": third}
            for operand_key in OPERAND_KEYS[1:]:
                yield from ((dtype, {operand_key: scalar}) for scalar in (1, 1.2, True))
        yield "f16", {"second": 1e-6, "third": 1}
        # Near cancellation exposes a constant or an intermediate that is rounded to 16 bits.
        yield "f16", {"third": 1.2, "second_data": "12to20", "data": "97to100"}
    if len(op.operands) != 2 or {Role.MASK, Role.WEIGHT} & set(op.operands):
        return
    rounding_options = [options for options in op.options if "rounding_mode" in options]
    for options in ({}, *rounding_options):
        for dtype, scalars in (("f32", (True,)), ("i32", _SCALARS), ("bool", _SCALARS)):
            yield from ((dtype, {**options, "second": scalar}) for scalar in scalars)
        for dtype, scalar in (("f32", 1.5), ("i32", 3), ("i32", 1.5)):
            yield dtype, {**options, "second": scalar, "form": "scalar_overload"}
    yield "u8", {"second": 3}
    yield "i32", {"first": 1.5}
    yield from ((dtype, {"second": 3, "form": "inplace"}) for dtype in ("f32", "i32"))
    if op.operator or op.name in FIXED_CASE_OPERATORS:
        for dtype in ("f32", "i32", "bool"):
            yield dtype, {"form": "operator"}
        for operand_key, scalar in (("first", 1.5), ("first", True), ("second", 3)):
            yield "i32", {operand_key: scalar, "form": "operator"}


def _list_scalar_argument_forms(op: OpSpec) -> Iterator[CallForm]:
    """Yield forms with each numeric argument as an int, float or bool, alone and with the rest."""
    numbers = {
        key: value
        for options in (op.required_args, *op.options)
        for key, value in options.items()
        if type(value) in (int, float) and key not in (*_DISCRETE_KEYS, *OPERAND_KEYS)
    }
    for key, value in numbers.items():
        for scalar in _get_scalars_by_type(value):
            yield from ((dtype, {key: scalar}) for dtype in ("f32", "i32"))
        yield "bool", {key: True}
    if len(numbers) > 1:
        for integer_key in numbers:
            floats = {key: _get_scalars_by_type(value)[1] for key, value in numbers.items()}
            yield "f32", floats | {integer_key: _get_scalars_by_type(numbers[integer_key])[0]}


def _get_scalars_by_type(value: Any) -> tuple[int, float, bool]:
    """Return an int, a float and a bool. The int and the float have the sign of `value`."""
    return (-2, -1.5, False) if value < 0 else (2, 1.5, True)


def _list_size_derived_forms(op: OpSpec) -> Iterator[CallForm]:
    """Yield forms in which an operand or an argument derives from a dynamic size."""
    keys = [key for options in (op.required_args, *op.options) for key in options]
    keys = [key for key in keys if key in ("alpha", "value", "max_val", "negative_slope")]
    if len(op.operands) > 1 and not {Role.MASK, Role.WEIGHT} & set(op.operands[1:]):
        keys.append(OPERAND_KEYS[len(op.operands) - 1])
    for key in dict.fromkeys(keys):
        lower_bound = {"second": 0} if key == "third" and op.name in ("clamp", "clip") else {}
        yield "i64", {**_DYNAMIC_SHAPES, **lower_bound, key: "width"}
        if Trait.ALIAS not in op.traits:
            yield "f32", {**_DYNAMIC_SHAPES, **lower_bound, key: "per_width"}


def _list_alias_forms(op: OpSpec) -> Iterator[CallForm]:
    """Yield the in-place, mixed-dtype and scalar forms that `elementwise` omits for aliases."""
    yield "f32", {"form": "inplace"}
    if len(op.operands) > 1:
        last_key = OPERAND_KEYS[len(op.operands) - 1]
        for main_dtype, other_dtype in MIXED_DTYPES:
            yield main_dtype, {f"{last_key}_dtype": other_dtype}
        for dtype in ("f32", "f16"):
            yield from ((dtype, {last_key: scalar}) for scalar in (3, -2.5))
