"""Repairs of division, powers and other arithmetic."""

from typing import Any

from opparity.export.repair import export_context
from opparity.export.repair.expression import (
    BOOL,
    FLOAT16,
    INT16,
    INT32,
    INT64,
    UINT8,
    Expr,
    compute_in_float32,
    upcast_low_precision,
    where,
)
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall, promote_operands


def _compute_fmod(a: Expr, b: Expr) -> Expr:
    """Return `fmod(a, b)`, avoiding the cases in which runtimes compute Mod incorrectly."""
    if b.constant_value is None and (a.constant_value is not None or a.dims != b.dims):
        a = where(b.isnan, b, a)  # tract swaps the operands if it must broadcast the first.
    return where(abs(a) < abs(b), a, a.op("Mod", b, fmod=1))  # OpenVINO fails on b = inf.


@compute_in_float32
def _compute_remainder(a: Expr, b: Expr) -> Expr:
    remainder = _compute_fmod(a, b)
    return where(_has_opposite_sign(remainder, b), remainder + b, remainder)


def _has_opposite_sign(remainder: Expr, divisor: Expr) -> Expr:
    """Return the mask where `remainder` is nonzero and its sign differs from `divisor`'s."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


@compute_in_float32
def _floor_divide_floats(a: Expr, b: Expr) -> Expr:
    """Floor-divide via the exact remainder, because `floor(a / b)` can be off by one."""
    remainder = _compute_fmod(a, b)
    quotient = (a - remainder) / b - _has_opposite_sign(remainder, b).to(a.dtype)
    floor = quotient.op("Floor")
    return where(b.equals(0), a / b, floor + (quotient - floor > 0.5).to(a.dtype))


def _divide_integers(a: Expr, b: Expr, is_floor: bool) -> Expr:
    if not a.dtype.is_signed():
        return a / b
    if a.dtype == INT16:  # onnxruntime has no int16 Where kernel.
        return _divide_integers(a.to(INT32), b.to(INT32), is_floor).to(INT16)
    # Dividing the minimum integer by -1 overflows, which crashes the process on x86.
    is_minus_one = b.equals(-1)
    divisor = where(is_minus_one, 1, b)
    quotient = a / divisor
    if is_floor:
        quotient = quotient - _has_opposite_sign(a - quotient * divisor, b).to(a.dtype)
    return where(is_minus_one, -a, quotient)


@register_translation(
    "remainder", "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", for_edge_values=True
)
def translate_remainder(call: OpCall, a: Any, b: Any) -> Any:
    """Compute a float `remainder` from the exact `fmod`.

    Without this repair:
        The `remainder` of floats is computed from a rounded quotient, so it is wrong where the
        dividend is nearly a multiple of the divisor: `remainder(-7.5, -0.1)` gives 0.
    """
    a, b = promote_operands(a, b)
    return _compute_remainder(a, b) if a.is_float else call.translate_default()


@register_translation(
    "rounded-division",
    "floor_divide floor_divide.Scalar div.Tensor_mode div.Scalar_mode",
    for_edge_values=True,
)
def translate_rounded_division(
    call: OpCall, a: Any, b: Any, rounding_mode: str | None = "floor"
) -> Any:
    """Compute floor division of floats, and rounded division of integers, exactly.

    Without this repair:
        Floor division of floats is off by one near multiples of the divisor. Floor division of
        integers is computed in float32, and `-2**63 // -1` crashes the process.
    """
    a, b = promote_operands(a, b)
    if a.is_float:
        return _floor_divide_floats(a, b) if rounding_mode == "floor" else call.translate_default()
    return (
        call.translate_default()
        if rounding_mode is None
        else _divide_integers(a, b, rounding_mode == "floor")
    )


def _compute_integer_power(base: Expr, exponent: Expr) -> Expr:
    """Compute an integer power by repeated squaring, because runtimes compute Pow in floats."""
    dtype, bit_count = base.dtype, 8
    if dtype == UINT8:
        base, exponent = base.to(INT32), exponent.to(INT32)
    else:
        # For an exponent above 63, every base except 0, 1 and -1 overflows.
        bit_count, is_out_of_range = 6, (exponent < 0) | (exponent > 63)
        rounds_to_zero = (exponent < 0) & ~abs(base).equals(1)
        base = where(rounds_to_zero, 0, base)
        exponent = where(is_out_of_range, 62 + exponent % 2, exponent)
    result = base.coerce(1)
    for _ in range(bit_count):
        result = result * where((exponent % 2).equals(1), base, 1)
        # Avoid `base * base`, which tract computes with a floating-point kernel.
        base, exponent = base * (base - 1) + base, exponent / 2
        if dtype == UINT8:
            result, base = result % 256, base % 256
    return result.to(dtype)


@register_translation("power", "pow.Tensor_Tensor pow.Tensor_Scalar")
def translate_pow(call: OpCall, x: Expr, y: Any) -> Any:
    """Compute `pow` with torch's type promotion, exact integer powers and square roots.

    Without this repair:
        `pow` keeps the dtype of its base where torch promotes it, rounds large integers, and does
        not accept uint8. `x ** 0.5` of -inf gives inf, where torch gives NaN.
    """
    # torch uses a square root for these exponents, except in float16.
    if not isinstance(y, Expr) and y in (0.5, -0.5) and x.dtype != FLOAT16:
        return _compute_root_power(promote_operands(x, y)[0], y)
    if not isinstance(y, Expr) and x.dtype not in (BOOL, UINT8):
        return call.translate_default()
    base, exponent = promote_operands(x, y)
    if base.dtype == BOOL:
        return _compute_integer_power(base.to(INT64), exponent.to(INT64)).to(BOOL)
    return base.op("Pow", exponent) if base.is_float else _compute_integer_power(base, exponent)


@compute_in_float32
def _compute_root_power(x: Expr, exponent: float) -> Expr:
    """Return `x ** exponent` for an `exponent` of 0.5 or -0.5."""
    return x.op("Sqrt") if exponent > 0 else x.op("Sqrt").op("Reciprocal")


@register_translation("tiny-addend", "add.Tensor sub.Tensor", for_edge_values=True)
def translate_tiny_addend(call: OpCall, x: Any, y: Any, alpha: Any) -> Any:
    """Add a tiny constant with Sum, which the optimizer does not remove.

    Without this repair:
        The optimizer treats a constant of up to 1e-8 as zero, so it turns `x + 1e-8` into `x`.
    """
    number = y if isinstance(y, float) else 0
    if not (isinstance(x, Expr) and x.is_float and alpha == 1 and 0 < abs(number) <= 1.0001e-8):
        return call.translate_default()
    return x.op("Sum", number if call.op == "add" else -number)


@register_translation("float16-factor", "mul.Tensor div.Tensor")
def translate_float16_factor(call: OpCall, x: Any, y: Any) -> Any:
    """Multiply or divide in float32 if a Python float is outside float16's normal range.

    Without this repair:
        A Python number that multiplies or divides a float16 tensor is rounded to float16, so 1e6
        becomes inf.
    """
    number = export_context.get_python_float(y)
    if not number or 2**-14 <= abs(number) <= 65504 or getattr(x, "dtype", None) != FLOAT16:
        return call.translate_default()
    return call.translate_default(upcast_low_precision(x), number).to(FLOAT16)


@register_translation("addcdiv-order", "addcdiv")
def translate_addcdiv(call: OpCall, x: Expr, a: Expr, b: Expr, value: Any) -> Any:
    """Compute `addcdiv` in torch's order of operations.

    Without this repair:
        `addcdiv` multiplies by `value` after the division, and torch before it, so they overflow
        and underflow on different inputs.
    """
    return (
        call.translate_default()
        if value == 1
        else compute_in_float32(lambda x, a, b: x + a * value / b)(x, a, b)
    )


@register_translation("lerp", "lerp.Tensor lerp.Scalar", for_non_finite=True)
def translate_lerp(call: OpCall, start: Expr, end: Expr, weight: Any) -> Any:
    """Select the `lerp` formula by the magnitude of `weight`, as torch does.

    Without this repair:
        For a weight below -0.5, `lerp` uses a different formula from torch's, which gives different
        results for infinities.
    """
    if not isinstance(weight, Expr) and weight > -0.5:
        return call.translate_default()

    @compute_in_float32
    def interpolate(start: Expr, end: Expr, weight: Expr) -> Expr:
        is_small_weight = abs(weight) < 0.5
        return where(is_small_weight, weight, weight - 1) * (end - start) + where(
            is_small_weight, start, end
        )

    return interpolate(start, end, start.coerce(weight).to(start.dtype))
