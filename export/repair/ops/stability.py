"""Repairs of translations that overflow, underflow or cancel where torch's kernels do not."""

from math import inf, log
from typing import Any

from opparity.export.repair import export_context, formulas
from opparity.export.repair.expression import (
    BFLOAT16,
    DOUBLE,
    FLOAT16,
    Expr,
    compute_in_float32,
    upcast_low_precision,
    where,
)
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall, promote_operands


@register_translation("log1p", "log1p", for_edge_values=True)
def translate_log1p(call: OpCall, x: Expr) -> Any:
    """Compute `log1p` with a rounding correction near 0.

    Without this repair:
        `log1p` is computed as `log(1 + x)`, which gives 0 for 1e-8. `xlog1py` depends on it.
    """

    @compute_in_float32
    def compute_log1p(x: Expr) -> Expr:
        return where(abs(x) < 0.5, formulas.log1p(x), (1 + x).op("Log"))

    return compute_log1p(x)


@register_translation("expm1", "expm1 special_expm1", for_edge_values=True)
def translate_expm1(call: OpCall, x: Expr) -> Any:
    """Compute `expm1` with a rounding correction near 0.

    Without this repair:
        `expm1` is computed as `exp(x) - 1`, which gives 0 for 1e-8.
    """
    return compute_in_float32(formulas.expm1)(x)


@register_translation("logsigmoid", "log_sigmoid", for_edge_values=True)
def translate_logsigmoid(call: OpCall, x: Expr) -> Any:
    """Compute `logsigmoid` as `min(x, 0) - log1p(exp(-abs(x)))`.

    Without this repair:
        `logsigmoid` is computed as the logarithm of a sigmoid that underflows, so it gives -inf
        below about -17.
    """
    return compute_in_float32(lambda x: x.min(0) - formulas.log1p((-abs(x)).op("Exp")))(x)


@register_translation("logaddexp", "logaddexp logaddexp2", for_edge_values=True)
def translate_logaddexp(call: OpCall, a: Expr, b: Expr) -> Any:
    """Compute `logaddexp` and `logaddexp2` relative to the larger operand.

    Without this repair:
        `logaddexp` and `logaddexp2` overflow in their exponentials: `logaddexp(100, 100)` gives
        inf.
    """
    scale = log(2) if call.op == "logaddexp2" else 1
    operands = promote_operands(a, b)
    return compute_in_float32(lambda a, b: formulas.log_add_exp(a, b, scale))(*operands)


@register_translation("half-logsumexp", "logsumexp")
def translate_half_logsumexp(call: OpCall, x: Expr, dims: Any, keepdim: bool) -> Any:
    """Compute the `logsumexp` of 16-bit floats in float32 at the affected opsets.

    Without this repair:
        At opsets 18 and 28, onnxruntime's `logsumexp` of 16-bit floats overflows, because it does
        not subtract the maximum first.
    """
    if x.dtype not in (FLOAT16, BFLOAT16) or export_context.get_current_opset() not in (18, 28):
        return call.translate_default()
    return call.translate_default(upcast_low_precision(x), dims, keepdim).to(x.dtype)


@register_translation("glu", "glu", for_edge_values=True)
def translate_glu(call: OpCall, x: Expr, dim: int) -> Any:
    """Compute the sigmoid in `glu` as `1 / (1 + exp(-gate))`.

    Without this repair:
        onnxruntime's sigmoid is exactly 0 at -18 and below, which affects `glu` when the other half
        of the input is large.
    """
    halves = x.op("Split", axis=dim, num_outputs=2).value
    value, gate = (upcast_low_precision(Expr(half, x.dtype)) for half in halves)
    sigmoid = 1 / (1 + (-gate).op("Exp"))
    # OpenVINO's Exp turns NaN into a number.
    return (value * (sigmoid if call.finite else where(gate.isnan, gate, sigmoid))).to(x.dtype)


@register_translation("float64-celu", "celu", for_edge_values=True)
def translate_float64_celu(call: OpCall, x: Expr, alpha: float) -> Any:
    """Compute `celu` of float64 from `expm1`, in float64.

    Without this repair:
        `celu` of float64 is computed in float32.
    """
    if x.dtype != DOUBLE:
        return call.translate_default()
    return where(x > 0, x, alpha * formulas.expm1(x / alpha))


@register_translation(
    "float64-log-softmax", "log_softmax.int special_log_softmax", for_non_finite=True
)
def translate_float64_log_softmax(call: OpCall, x: Expr, dim: int, dtype: Any) -> Any:
    """Expand `log_softmax` of float64 into its elementary ops.

    Without this repair:
        On onnxruntime, `log_softmax` of float64 gives numbers instead of NaN for a row that
        contains NaN or an infinity.
    """
    if x.dtype != DOUBLE or dtype not in (None, -1, DOUBLE) or not x.dims:
        return call.translate_default()
    shifted = x - x.op("ReduceMax", [dim])
    return shifted - shifted.op("Exp").op("ReduceSum", [dim]).op("Log")


@register_translation("hypot", "prims::hypot")
def translate_hypot(call: OpCall, a: Expr, b: Expr) -> Any:
    """Compute `hypot` from the ratio of the operands, which avoids overflow.

    Without this repair:
        `hypot` has no translation.
    """

    @compute_in_float32
    def compute_hypot(a: Expr, b: Expr) -> Expr:
        # Avoid Max and Min, which may not propagate NaN.
        is_a_larger = abs(a) > abs(b)
        larger, smaller = abs(where(is_a_larger, a, b)), abs(where(is_a_larger, b, a))
        # Some runtimes divide by multiplying by the reciprocal, which overflows for a subnormal.
        scale = where(larger < 2.0**-100, larger.coerce(2.0**100), 1)
        ratio = smaller * scale / where((larger * scale).equals(0), 1, larger * scale)
        return where(a.isinf | b.isinf, inf, larger * (1 + ratio * ratio).op("Sqrt"))

    return compute_hypot(a, b)
