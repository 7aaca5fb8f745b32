"""Repairs of call forms that the exporter mishandles although it supports equivalent ones."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opparity.export.repair.expression import BOOL, Expr
from opparity.export.repair.registry import register_rewrite, register_translation
from opparity.export.repair.translation import OpCall, promote_operands

_BOUND_TYPES = {bool: bool, int: int, float: float, torch.SymFloat: float}
_REFLECTED_FUNCTIONS = ("rsub", "__rsub__", "__rfloordiv__")
_SMALL_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32)
_HAS_SATURATING_BOUNDS = not torch.zeros((), dtype=torch.uint8, device="cpu").clamp_min(-1)
"""Whether eager saturates an out-of-range bound. Older torch releases wrap or reject it."""


@register_translation(
    "alias-promotion",
    "subtract.Tensor subtract.Scalar multiply.Tensor multiply.Scalar greater.Tensor "
    "greater_equal.Tensor less.Tensor less_equal.Tensor",
    is_wrapper=True,
)
def translate_alias_promotion(call: OpCall, a: Any, b: Any, *args: Any) -> Any:
    """Promote the operands of alias ops to a common dtype.

    Without this repair:
        `multiply`, `subtract`, `greater` and similar aliases skip type promotion: `multiply(int32
        3, 0.5)` is an int32, and mixed dtypes give an invalid model.
    """
    x, y = promote_operands(a, b)
    if isinstance(a, Expr) and a.dtype == x.dtype and getattr(b, "dtype", x.dtype) == x.dtype:
        return call.translate_default()
    return call.translate_default(x, y if isinstance(b, Expr) or x.dtype == BOOL else b, *args)


@register_rewrite("mixed-bounds", "clamp clip clamp_ clip_")
def rewrite_mixed_bounds(
    func: Any, input: Tensor, min: Any = None, max: Any = None, **kwargs: Any
) -> Any:
    """Convert both bounds of a clamp to the same Python type.

    Without this repair:
        A clamp with one int bound and one float bound, as in `clamp(1e-6, 1)`, does not export.
    """
    bound_types = [_BOUND_TYPES.get(type(bound)) for bound in (min, max)]
    if None in bound_types or bound_types[0] is bound_types[1]:
        return None
    convert: Any = torch.sym_float if float in bound_types else int
    return func(input, convert(min), convert(max), **kwargs)


@register_rewrite(
    "wrapped-bound",
    "clamp clip clamp_ clip_ clamp_min clamp_min_ clamp_max clamp_max_ hardtanh hardtanh_",
    on_aten_ops=True,
)
def rewrite_out_of_range_bounds(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Saturate the bounds of a clamp to the range of the input's integer dtype.

    Without this repair:
        A bound outside the range of an integer dtype wraps around: `clamp(uint8 0, -1, 1)` is 1.
    """
    if not (
        _HAS_SATURATING_BOUNDS
        and isinstance(input, Tensor)
        and input.dtype in _SMALL_INTEGER_DTYPES
    ):
        return None
    limits = torch.iinfo(input.dtype)
    bounds = [bound for bound in (*args, *kwargs.values()) if type(bound) in (int, float)]
    has_float_result = float in map(type, bounds) and "hardtanh" not in func.__name__
    if has_float_result or all(limits.min <= bound <= limits.max for bound in bounds):
        return None

    def saturate_bound(value: Any) -> Any:
        return min(max(value, limits.min), limits.max) if type(value) in (int, float) else value

    return func(
        input,
        *map(saturate_bound, args),
        **{name: saturate_bound(value) for name, value in kwargs.items()},
    )


@register_rewrite(
    "number-first",
    "add sub subtract mul multiply div divide true_divide floor_divide "
    f"{' '.join(_REFLECTED_FUNCTIONS)}",
)
def rewrite_scalar_first_operand(func: Any, input: Any, other: Any, **kwargs: Any) -> Any:
    """Convert a leading Python number to a tensor, and promote the other operand.

    Without this repair:
        Arithmetic with a Python number as its first operand does not export, as in `torch.mul(2.5,
        x)`.
    """
    number, tensor = (other, input) if func.__name__ in _REFLECTED_FUNCTIONS else (input, other)
    if not (isinstance(number, int | float) and isinstance(tensor, Tensor)):
        return None
    dtype = torch.result_type(number, tensor)
    if func.__name__ in _REFLECTED_FUNCTIONS:
        return None if dtype == tensor.dtype else func(tensor.to(dtype), number, **kwargs)
    if dtype == tensor.dtype and not func.__name__.startswith(("add", "mul")):
        return None
    return func(torch.scalar_tensor(number, dtype=dtype), tensor.to(dtype), **kwargs)


@register_rewrite(
    "size-operand",
    "remainder __mod__ bitwise_and __and__ bitwise_or __or__ bitwise_xor __xor__ "
    "bitwise_left_shift __lshift__ bitwise_right_shift __rshift__",
)
def rewrite_size_operand(func: Any, input: Any, other: Any, **kwargs: Any) -> Any:
    """Convert a dynamic size operand to a tensor, and a shift operator to its torch function.

    Without this repair:
        A remainder or a bitwise op with a dynamic size as its second operand does not export, as in
        `x % x.shape[3]`. Neither do `<<` and `>>` of two tensors.
    """
    shift_functions = {
        "__lshift__": torch.bitwise_left_shift,
        "__rshift__": torch.bitwise_right_shift,
    }
    if isinstance(other, torch.SymInt) and isinstance(input, Tensor):
        other = torch.scalar_tensor(other, dtype=torch.result_type(input, 1))
    elif not (isinstance(other, Tensor) and func.__name__ in shift_functions):
        return None
    return shift_functions.get(func.__name__, func)(input, other, **kwargs)


@register_rewrite("size-exponent", "float_power", on_aten_ops=True)
def rewrite_size_exponent(func: Any, input: Any, exponent: Any, **kwargs: Any) -> Any:
    """Convert a symbolic exponent of `float_power` to a tensor.

    Without this repair:
        If the exponent of `float_power` is derived from a dynamic size, it is fixed to its value at
        export.
    """
    if not isinstance(exponent, torch.SymInt | torch.SymFloat):
        return None
    return func(input, torch.scalar_tensor(exponent, dtype=torch.float64), **kwargs)


@register_rewrite("growing-buffer", "")
def clone_model_inputs(model: torch.nn.Module, *inputs: Any) -> Any:
    """Clone the model's inputs, so that an `out=` call resizes a copy.

    Without this repair:
        A model input that is used as an `out=` buffer, and must gain axes, does not export.
    """
    # A forward pre-hook, not a rewrite: `RepairSet.translate_model` uses it to retry an export.
    return tree_map_only(Tensor, torch.clone, inputs)


@register_translation("rrelu", "rrelu_with_noise_functional")
def translate_rrelu(
    call: OpCall, x: Expr, noise: Expr, lower: float, upper: float, *args: Any
) -> Any:
    """Translate `rrelu` in evaluation mode to LeakyRelu with the mean slope.

    Without this repair:
        `rrelu` has no translation, even in evaluation mode.
    """
    if call.arguments["training"]:
        raise NotImplementedError("training=True draws random numbers; call model.eval() first")
    return [x.op("LeakyRelu", alpha=(lower + upper) / 2), noise.op("Identity")]


@register_translation("unbatched-fold", "im2col col2im")
def translate_unbatched_fold(call: OpCall, x: Expr, *args: Any) -> Any:
    """Add a temporary batch axis around an unbatched `unfold` or `fold`.

    Without this repair:
        `unfold` and `fold` of an input without a batch axis give an invalid model.
    """
    if len(x.dims) == (4 if call.op == "im2col" else 3):
        return call.translate_default()
    batched = x.op("Unsqueeze", [0]).with_dims([1, *x.dims])
    return call.translate_default(batched, *args).op("Squeeze", [0])
