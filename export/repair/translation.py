"""Chaining of an op's repairs with its default translation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype

from opparity.export.repair import export_context
from opparity.export.repair.expression import FLOAT, Expr, to_expr, to_ir_value
from opparity.export.repair.registry import Repair


@dataclass
class OpCall:
    """The op call that a repair is translating."""

    op: str
    """The op's name, without namespace and overload."""
    arguments: dict[str, Any]
    """The arguments, keyed by their names in the op's schema."""
    finite: bool
    """Whether the operands are known to contain no NaN or infinity."""
    _translate_next: Callable[[Sequence[Any] | None], Any]
    default_result: Any = None
    """The result of `translate_default()` without arguments, if that was called.

    A repair that returns this object is not recorded as applied.
    """

    def translate_default(self, /, *arguments: Any, **overrides: Any) -> Any:
        """Translate the call with the op's remaining repairs, or else its default translation.

        Args:
            *arguments: Replacements for all of the op's arguments, in schema order.
            **overrides: Replacements for individual arguments, by schema name. With neither, the
                call's arguments are used unchanged.
        """
        if arguments or overrides:
            return self._translate_next(arguments or list((self.arguments | overrides).values()))
        self.default_result = self._translate_next(None)
        return self.default_result


def build_translation(
    op: Any, repairs: Sequence[Repair], finite: bool, on_applied: Callable[[str], None]
) -> Callable[..., Any]:
    """Return the `custom_translation_table` entry that chains `repairs` on `op`.

    Wrappers run first, then the other repairs in the given order. `on_applied` is called with the
    name of each repair that changes the translation.
    """
    op_name = op.overloadpacket.__name__
    ordered_repairs = sorted(repairs, key=lambda repair: not repair.is_wrapper)

    def translate(*args: Any, **kwargs: Any) -> Any:
        bound_arguments = export_context.bind_op_arguments(op, args, kwargs)
        operands = [value for value in bound_arguments.values() if isinstance(value, ir.Value)]
        is_finite = finite or all(map(export_context.is_finite, operands))
        active_repairs = [
            repair for repair in ordered_repairs if not (repair.for_non_finite and is_finite)
        ]

        def translate_from(index: int, arguments: Sequence[Any] | None) -> Any:
            """Run the repairs from `index` on. If `arguments` is None, use the original ones."""
            if index == len(active_repairs):
                default_args, default_kwargs = (
                    (args, kwargs)
                    if arguments is None
                    else export_context.unbind_op_arguments(op, _unwrap_values(arguments))
                )
                # Repairs only post-process results that have the first operand's dtype.
                dtype = getattr((arguments or args)[0], "dtype", None) or ir.DataType.UNDEFINED
                default_translation = export_context.get_default_translation(op)
                return _wrap_values(default_translation(*default_args, **default_kwargs), dtype)
            values = arguments or _wrap_values(list(bound_arguments.values()))
            named_values = dict(zip(bound_arguments, values, strict=True))
            call = OpCall(
                op_name,
                named_values,
                is_finite,
                lambda new_arguments: translate_from(index + 1, new_arguments or arguments),
            )
            result = active_repairs[index].function(call, *values)
            if result is not call.default_result:
                on_applied(active_repairs[index].name)
            return result

        return _unwrap_values(translate_from(0, None), set_dtype=False)

    translate.__name__ = f"repaired_{op.__name__.replace('.', '_')}"
    return translate


def _wrap_values(value: Any, default_dtype: ir.DataType = ir.DataType.UNDEFINED) -> Any:
    """Convert each `ir.Value` in `value` to an `Expr`, with `default_dtype` if it has no dtype."""
    if isinstance(value, ir.Value):
        return Expr(value, value.dtype or default_dtype)
    return (
        [_wrap_values(item, default_dtype) for item in value]
        if isinstance(value, tuple | list)
        else value
    )


def _unwrap_values(value: Any, set_dtype: bool = True) -> Any:
    """Convert each `Expr` in `value` to an `ir.Value`.

    Inputs of a default translation need `set_dtype`, because it reads their dtypes. The exporter
    infers the dtypes of results.
    """
    if isinstance(value, Expr):
        ir_value = to_ir_value(value)
        if set_dtype:
            ir_value.dtype = value.dtype
        return ir_value
    return (
        [_unwrap_values(item, set_dtype) for item in value]
        if isinstance(value, tuple | list)
        else value
    )


def promote_operands(*operands: Any, to_float: bool = False) -> list[Expr]:
    """Cast two operands to their `torch.result_type`.

    With `to_float`, an integer or boolean result type is replaced by float32.
    """
    examples = [
        torch.empty([1] * len(x.dims), dtype=to_torch_dtype(x.dtype)) if isinstance(x, Expr) else x
        for x in operands
    ]
    dtype = from_torch_dtype(torch.result_type(*examples))
    return [
        to_expr(x, FLOAT if to_float and not dtype.is_floating_point() else dtype) for x in operands
    ]


def cast_arguments(
    arguments: Sequence[Any], source_dtype: ir.DataType, target_dtype: ir.DataType
) -> list[Any]:
    """Cast each `Expr` of `source_dtype` in `arguments`, or in a list there, to `target_dtype`."""
    return [
        cast_arguments(x, source_dtype, target_dtype)
        if isinstance(x, list)
        else x.to(target_dtype)
        if isinstance(x, Expr) and x.dtype == source_dtype
        else x
        for x in arguments
    ]
