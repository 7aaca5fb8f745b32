"""Repairs for dtypes that an ONNX op does not accept, or that the exporter changes."""

from math import inf
from typing import Any

from opparity.export.repair import export_context
from opparity.export.repair.expression import (
    BFLOAT16,
    BOOL,
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT32,
    INT64,
    UINT8,
    Expr,
    make_constant,
    to_expr,
    upcast_low_precision,
    where,
)
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall, cast_arguments, promote_operands


@register_translation(
    "bfloat16",
    "acos acosh asin asinh atan atanh cos cosh sin sinh tan sinc special_sinc round round.decimals "
    "elu selu hardsigmoid hardswish mish softplus avg_pool1d avg_pool2d avg_pool3d "
    "_adaptive_avg_pool2d _adaptive_avg_pool3d grid_sampler grid_sampler_2d grid_sampler_3d "
    "group_norm native_group_norm instance_norm topk sort conv1d conv2d conv3d convolution einsum "
    "_unique _unique2 unique_dim cross_entropy_loss nll_loss hardtanh_backward",
    is_wrapper=True,
)
def translate_bfloat16(call: OpCall, *args: Any) -> Any:
    """Compute bfloat16 ops in float32, and cast the result back.

    Without this repair:
        Many ONNX ops do not accept bfloat16 below opset 22, and onnxruntime has no bfloat16 kernels
        for them at higher opsets. The repair computes them in float32.
    """
    return _translate_in_float32(call, args, BFLOAT16)


@register_translation(
    "float16-steps",
    "sinc special_sinc round.decimals lerp.Tensor hardtanh_backward",
    is_wrapper=True,
)
def translate_float16_steps(call: OpCall, *args: Any) -> Any:
    """Compute multi-step float16 ops in float32, and cast the result back.

    Without this repair:
        In `sinc`, `lerp` and `round` with `decimals`, constants and intermediate results are
        rounded to float16, where torch computes in float32. `hardtanh_backward` gives an invalid
        model.
    """
    if call.op == "lerp" and args[0].dtype == FLOAT16:
        weight = export_context.get_python_float(args[2])
        args = (*args[:2], args[2] if weight is None else make_constant(weight, FLOAT))
    return _translate_in_float32(call, args, FLOAT16)


def _translate_in_float32(call: OpCall, args: tuple[Any, ...], dtype: Any) -> Any:
    """Translate the call in float32 if its first argument has `dtype`, and cast the result back."""
    first_operand = args[1][0] if call.op == "einsum" else args[0]
    if first_operand.dtype != dtype:
        return call.translate_default()
    result = call.translate_default(*cast_arguments(args, dtype, FLOAT))
    if call.op == "native_group_norm":
        return [output.to(dtype) for output in result]
    # Any output after the first contains indices.
    return [result[0].to(dtype), *result[1:]] if isinstance(result, list) else result.to(dtype)


@register_translation(
    "integers-to-float",
    "angle special_erf special_erfc special_erfcx special_expm1 special_sinc",
    is_wrapper=True,
)
def translate_integers_as_float(call: OpCall, x: Expr) -> Any:
    """Cast an integer input to float32 before a floating-point function.

    Without this repair:
        `angle` and some `torch.special` functions receive integers without torch's conversion to
        float, which makes the model invalid.
    """
    return call.translate_default() if x.is_float else call.translate_default(x.to(FLOAT))


@register_translation("integer-divide", "divide.Tensor divide.Scalar")
def translate_integer_divide(call: OpCall, x: Any, y: Any) -> Any:
    """Promote the operands of `divide` to a common floating-point dtype.

    Without this repair:
        `divide` of integers truncates, where torch gives floats. Mixed dtypes give an invalid
        model.
    """
    if isinstance(x, Expr) and x.is_float and getattr(y, "dtype", x.dtype) == x.dtype:
        return call.translate_default()
    return call.translate_default(*promote_operands(x, y, to_float=True))


@register_translation("integer-rounding", "ceil floor round trunc")
def translate_integer_rounding(call: OpCall, x: Expr) -> Any:
    """Translate the rounding of integers to Identity.

    Without this repair:
        `floor`, `ceil`, `round` and `trunc` of integers give an invalid model.
    """
    return call.translate_default() if x.is_float else x.op("Identity")


@register_translation("integer-finiteness", "isfinite isnan")
def translate_integer_finiteness(call: OpCall, x: Expr) -> Any:
    """Return all False for `isnan` of integers, and all True for `isfinite`.

    Without this repair:
        `isnan` and `isfinite` of integers give an invalid model.
    """
    if x.is_float:
        return call.translate_default()
    all_false = x.to(FLOAT).isnan
    return all_false if call.op == "isnan" else ~all_false


@register_translation("unsigned-bytes", "neg relu")
def translate_uint8_unary(call: OpCall, x: Expr) -> Any:
    """Compute `neg` of uint8 modulo 256, and translate `relu` of uint8 to Identity.

    Without this repair:
        `neg` and `relu` of uint8 give an invalid model.
    """
    if x.dtype != UINT8:
        return call.translate_default()
    # Compute in int32, because some runtimes saturate uint8 where torch wraps around.
    return ((256 - x.to(INT32)) % 256).to(UINT8) if call.op == "neg" else x.op("Identity")


@register_translation("unsigned-shift", "bitwise_left_shift.Tensor bitwise_right_shift.Tensor")
def translate_uint8_shift(call: OpCall, x: Expr, shift: Any) -> Any:
    """Translate a bit shift of uint8 directly to BitShift.

    Without this repair:
        A bit shift of uint8 gives int8.
    """
    if any(isinstance(operand, Expr) and operand.dtype != UINT8 for operand in (x, shift)):
        return call.translate_default()
    x, shift = promote_operands(x, shift)
    direction = "LEFT" if "left" in call.op else "RIGHT"
    return where(shift < 8, x.op("BitShift", shift, direction=direction), 0)


@register_translation(
    "bool-arithmetic",
    "add.Tensor clamp.Tensor clamp_max.Tensor clamp_min.Tensor heaviside",
    is_wrapper=True,
)
def translate_bool_arithmetic(call: OpCall, *args: Any) -> Any:
    """Compute ops on boolean operands in uint8.

    Without this repair:
        For booleans, one-sided clamps, `heaviside` and, in older torch releases, `add` give an
        invalid model.
    """
    operands = {name: x for name, x in call.arguments.items() if name != "alpha" and x is not None}
    if not all(isinstance(x, bool) or getattr(x, "dtype", None) == BOOL for x in operands.values()):
        return call.translate_default()
    uint8_operands = {name: to_expr(x, UINT8) for name, x in operands.items()}
    return call.translate_default(**uint8_operands).to(BOOL)


@register_translation("bool-where", "where.self masked_fill.Scalar masked_fill.Tensor")
def translate_bool_where(call: OpCall, *args: Any) -> Any:
    """Select between booleans with logical ops instead of Where.

    Without this repair:
        `where` and `masked_fill` of booleans have no kernel in onnxruntime.
    """
    mask, if_true, if_false = args if call.op == "where" else (args[1], args[2], args[0])
    if getattr(if_false, "dtype", None) != BOOL:
        return call.translate_default()
    return where(mask, to_expr(if_true, BOOL), if_false)


@register_translation("scalar-constant", "prims::scalar_tensor")
def translate_scalar_constant(call: OpCall, number: Any, dtype: Any, device: Any) -> Any:
    """Translate `prims.scalar_tensor` to a constant or a cast.

    Without this repair:
        `xlog1py` with a Python number has no translation.
    """
    return to_expr(number, FLOAT if dtype in (None, -1) else dtype)


@register_translation("float64-infinity", "isinf isneginf isposinf", for_edge_values=True)
def translate_float64_isinf(call: OpCall, x: Expr) -> Any:
    """Compare float64 values with infinity directly.

    Without this repair:
        `isinf`, `isposinf` and `isneginf` cast float64 to float32 first, so 1e200 counts as
        infinite.
    """
    if x.dtype != DOUBLE:
        return call.translate_default()
    return x.isinf if call.op == "isinf" else x.equals(inf if call.op == "isposinf" else -inf)


@register_translation("float64-scalar", "scalar_tensor")
def translate_float64_scalar(call: OpCall, number: Any, dtype: Any, *args: Any) -> Any:
    """Emit a float64 scalar constant at full precision.

    Without this repair:
        A float64 constant is rounded to float32, as are the bounds of `nan_to_num`.
    """
    return (
        make_constant(number, DOUBLE)
        if dtype == DOUBLE and type(number) is float
        else call.translate_default()
    )


@register_translation("exact-bounds", "hardtanh")
def translate_hardtanh(call: OpCall, x: Expr, *bounds: Any) -> Any:
    """Emit the bounds of `hardtanh` in the input's dtype if float32 cannot represent them.

    Without this repair:
        The bounds of `hardtanh` are rounded to float32, even for int32, int64 and float64 inputs.
    """
    scalar_bounds = [bound for bound in bounds if not isinstance(bound, Expr)]
    is_rounded = any(float(make_constant(bound, FLOAT).value) != bound for bound in scalar_bounds)
    if not (is_rounded and x.dtype in (INT32, INT64, DOUBLE)):
        return call.translate_default()
    return x.op("Clip", *(to_expr(bound, x.dtype) for bound in bounds))


@register_translation(
    "softmax-dtype",
    "softmax.int log_softmax.int special_softmax special_log_softmax",
    is_wrapper=True,
)
def translate_softmax_dtype(call: OpCall, x: Expr, dim: int, dtype: Any) -> Any:
    """Cast the input of a softmax to `dtype` before computing it.

    Without this repair:
        With a `dtype`, `softmax` and its variants cast their result, where torch casts their input.
        Integer inputs give an invalid model.
    """
    if dtype in (None, -1, x.dtype) or (x.dtype, dtype) == (FLOAT, DOUBLE):
        return call.translate_default()
    return call.translate_default(self=upcast_low_precision(x.to(dtype)))


@register_translation("abs-dtype", "abs")
def translate_abs_dtype(call: OpCall, x: Expr) -> Any:
    """Cast the result of `abs` back to its dtype before type promotion.

    Without this repair:
        As a model output, `abs` of a 16-bit float is float32.
    """
    return _translate_to_unpromoted_dtype(call, x)


@register_translation(
    "reduction-dtype",
    "sum sum.dim_IntList prod prod.dim_int cumsum cumprod amax amin "
    "all all.dim all.dims any any.dim any.dims mse_loss",
    is_wrapper=True,
)
def translate_reduction_dtype(call: OpCall, x: Expr, *args: Any) -> Any:
    """Cast the result of a reduction back to its dtype before type promotion.

    Without this repair:
        As a model output, a `sum`, `prod`, `cumsum`, `amax`, `amin` or `mse_loss` of 16-bit floats
        is float32, and `all` or `any` of uint8 is bool.
    """
    return _translate_to_unpromoted_dtype(call, x)


def _translate_to_unpromoted_dtype(call: OpCall, x: Expr) -> Any:
    """Translate the call, and cast its result to the dtype that `x` had before type promotion.

    The exporter promotes the input of these ops and casts the result back, but omits that second
    cast for a model output.
    """
    dtype = export_context.get_unpromoted_dtype(x.value)
    if (x.dtype, dtype) not in ((FLOAT, FLOAT16), (FLOAT, BFLOAT16), (BOOL, UINT8)):
        return call.translate_default()
    result = call.translate_default().to(dtype)
    result.value.dtype = dtype  # Otherwise the exporter declares the promoted dtype.
    return result
