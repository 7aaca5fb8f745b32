"""Repairs of the handling of NaN, infinities and signed zeros."""

from math import inf, isnan, pi
from typing import Any

import torch

from opparity.export.repair import export_context
from opparity.export.repair.expression import (
    BOOL,
    FLOAT,
    UINT8,
    Expr,
    compute_in_float32,
    upcast_low_precision,
    where,
)
from opparity.export.repair.registry import register_translation
from opparity.export.repair.simplifications import PRELU_METADATA_KEY
from opparity.export.repair.translation import OpCall, promote_operands


@compute_in_float32
def _has_sign_bit(x: Expr) -> Expr:
    """Return the sign bit of `x`, except for NaN, whose sign no ONNX op before BitCast can read."""
    return (x < 0) | (x.op("Reciprocal") < 0) if x.is_float else x < 0


def _copy_sign(magnitude: Expr, x: Expr) -> Expr:
    # Multiply instead of selecting, because onnxruntime's Where turns -0.0 into 0.0.
    return magnitude * (1 - 2 * _has_sign_bit(x).to(magnitude.dtype))


@register_translation("signbit", "signbit", for_edge_values=True)
def translate_signbit(call: OpCall, x: Expr) -> Any:
    """Compute `signbit` from the signs of `x` and `1 / x`.

    Without this repair:
        `signbit(-0.0)` gives False, and a 0-d input gives an invalid model.
    """
    needs_repair = x.is_float or (not x.dims and x.dtype != BOOL)
    return _has_sign_bit(x) if needs_repair else call.translate_default()


@register_translation("copysign", "copysign.Tensor copysign.Scalar")
def translate_copysign(call: OpCall, x: Any, y: Any) -> Any:
    """Multiply `abs(x)` by the sign of `y`.

    Without this repair:
        `copysign` has no translation.
    """
    operands = promote_operands(x, y, to_float=True)
    return compute_in_float32(lambda x, y: _copy_sign(abs(x), y))(*operands)


@register_translation("atan2", "atan2", for_edge_values=True)
def translate_atan2(call: OpCall, y: Expr, x: Expr) -> Any:
    """Compute `atan2` from the first-quadrant angle and the sign bits of the operands.

    Without this repair:
        `atan2` gives wrong angles for NaN, infinities and zeros.
    """

    @compute_in_float32
    def compute_angle(y: Expr, x: Expr) -> Expr:
        slope = where(abs(y).equals(abs(x)), (abs(y) > 0).to(y.dtype), abs(y) / abs(x))
        acute_angle = slope.op("Atan")
        return _copy_sign(where(_has_sign_bit(x), pi - acute_angle, acute_angle), y)

    return compute_angle(*promote_operands(y, x, to_float=True))


@register_translation("angle-zero", "angle", for_edge_values=True)
def translate_angle_zero(call: OpCall, x: Expr) -> Any:
    """Return pi for `angle(-0.0)` if the installed torch does.

    Without this repair:
        `angle(-0.0)` gives 0, where torch 2.16 gives pi.
    """
    if not torch.tensor(-0.0, device="cpu").angle():  # Older torch releases also return 0.
        return call.translate_default()
    return where(_has_sign_bit(x), pi, upcast_low_precision(call.translate_default())).to(x.dtype)


@register_translation("angle-nan", "angle", for_non_finite=True)
def translate_angle_nan(call: OpCall, x: Expr) -> Any:
    """Propagate NaN through `angle`.

    Without this repair:
        `angle` of NaN gives 0, where torch gives NaN.
    """
    return compute_in_float32(lambda x: where(x.isnan, x, (x < 0).to(x.dtype) * pi))(x)


@register_translation("sign-nan", "sign", for_non_finite=True)
def translate_sign_nan(call: OpCall, x: Expr) -> Any:
    """Return 0 for the `sign` of NaN.

    Without this repair:
        `sign` of NaN gives NaN, where torch gives 0.
    """
    if not x.is_float or export_context.is_sign_multiplied_by_abs(x.value):
        return call.translate_default()
    return compute_in_float32(lambda x: where(x.isnan, 0, x.op("Sign")))(x)


@register_translation("heaviside-nan", "heaviside", for_non_finite=True)
def translate_heaviside_nan(call: OpCall, x: Expr, value_at_zero: Expr) -> Any:
    """Return 0 for the `heaviside` of NaN.

    Without this repair:
        `heaviside` of NaN gives 1, where torch gives 0.
    """
    if not x.is_float:
        return call.translate_default()

    @compute_in_float32
    def compute_heaviside(x: Expr, value: Expr) -> Expr:
        return where(x.equals(0), value, (x > 0).to(x.dtype))

    return compute_heaviside(x, value_at_zero)


@register_translation(
    "one-sided-clamp", "clamp_min clamp_max clamp_min.Tensor clamp_max.Tensor", for_non_finite=True
)
def translate_one_sided_clamp(call: OpCall, x: Expr, bound: Any) -> Any:
    """Leave the open side of a one-sided clamp unbounded.

    Without this repair:
        `clamp_min` and `clamp_max` also clamp the infinity on their unbounded side, to the finite
        number of largest magnitude.
    """
    if not x.is_float or (isinstance(bound, Expr) and bound.dims):
        return call.translate_default()
    if not isinstance(bound, Expr) and not isnan(bound):
        # Prefer Clip, which runtimes fuse into a preceding convolution.
        return x.op("Clip", *((bound, inf) if call.op == "clamp_min" else (-inf, bound)))
    bound = x.coerce(bound).to(x.dtype)
    return x.max(bound) if call.op == "clamp_min" else x.min(bound)


@register_translation("logit-nan", "logit", for_non_finite=True)
def translate_logit_nan(call: OpCall, x: Expr, eps: float | None) -> Any:
    """Propagate NaN through `logit` with `eps`.

    Without this repair:
        `logit` with `eps` turns NaN into a number.
    """
    return call.translate_default() if eps is None else where(x.isnan, x, call.translate_default())


@register_translation("logit-bounds", "logit", is_wrapper=True)
def translate_logit_bounds(call: OpCall, x: Expr, eps: float | None) -> Any:
    """Apply the bounds of `logit` in torch's order if `eps` is above 0.5.

    Without this repair:
        `logit` with an `eps` above 0.5 clamps to the opposite bound from torch.
    """
    if eps is None or eps <= 0.5:
        return call.translate_default()
    return call.translate_default(where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)), None)


@register_translation("xlogy-nan", "xlogy.Tensor", for_non_finite=True)
def translate_xlogy_nan(call: OpCall, x: Expr, y: Expr) -> Any:
    """Propagate a NaN in `y` through `xlogy`.

    Without this repair:
        `xlogy(0, nan)` gives 0, where torch gives NaN.
    """
    x, y = promote_operands(x, y, to_float=True)
    # The default translation has an IsNaN, which corrupts other values on OpenVINO.
    return where(upcast_low_precision(x).equals(0) & ~y.isnan, 0, x * y.op("Log"))


@register_translation("prelu-nan", "prelu _prelu_kernel", for_non_finite=True)
def translate_prelu_nan(call: OpCall, x: Expr, weight: Expr) -> Any:
    """Expand `prelu` to a Where, which the optimizer reverts if the weight is finite.

    Without this repair:
        `prelu` of 0 with a non-finite weight gives 0 on onnxruntime, where torch gives NaN.
    """
    weight = weight.op("Reshape", [-1] + [1] * (len(x.dims) - 2) if x.dims else [])
    upcast = upcast_low_precision(x)
    result = where(upcast > 0, upcast, upcast * upcast_low_precision(weight))
    result.value.producer().metadata_props[PRELU_METADATA_KEY] = ""
    return result.to(x.dtype)


@register_translation("isclose", "isclose", for_edge_values=True)
def translate_isclose(
    call: OpCall, a: Expr, b: Expr, rtol: float, atol: float, equal_nan: bool
) -> Any:
    """Compute `isclose` in floats, adding `atol` with a Sum that the optimizer keeps.

    Without this repair:
        The optimizer removes the default `atol` of `isclose`. For integers, both tolerances are
        truncated.
    """
    if a.is_float and not 0 < atol <= 1.0001e-8:
        return call.translate_default()
    x, y = (
        upcast_low_precision(operand) if a.is_float else operand.to(FLOAT) for operand in (a, b)
    )
    error = abs(x - y)
    is_close = (error <= abs(y * rtol).op("Sum", atol)) & (error < inf)
    is_close = is_close | (x.equals(y) if a.is_float else a.equals(b))
    return is_close | (x.isnan & y.isnan) if equal_nan else is_close


@register_translation("fmax-fmin", "prims::fmax prims::fmin")
def translate_fmax_fmin(call: OpCall, a: Expr, b: Expr) -> Any:
    """Compute `fmax` and `fmin` with Max and Min, selecting the other operand for a NaN.

    Without this repair:
        `fmax` and `fmin` have no translation.
    """
    select_extremum = Expr.max if call.op == "fmax" else Expr.min
    if a.is_float:
        return where(a.isnan, b, where(b.isnan, a, select_extremum(a, b)))
    dtype = UINT8 if a.dtype == BOOL else a.dtype
    return select_extremum(a.to(dtype), b.to(dtype)).to(a.dtype)
