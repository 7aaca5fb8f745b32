"""Repairs of matrix products and distances."""

from math import inf
from typing import Any

from opparity.export.repair.expression import (
    BOOL,
    INT8,
    INT16,
    INT64,
    UINT8,
    Expr,
    arange,
    make_constant,
    opset18,
    to_ir_value,
    upcast_low_precision,
)
from opparity.export.repair.extrema import reduce_extremum
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall, cast_arguments


@register_translation(
    "small-integer-product",
    "mm bmm matmul mv dot addmm addmv addr addbmm baddbmm linear bilinear",
    is_wrapper=True,
)
def translate_small_integer_product(call: OpCall, *args: Any) -> Any:
    """Compute a product of 8-bit or 16-bit integers or of booleans in int64, and cast it back.

    Without this repair:
        A matrix product of uint8, int8, int16 or booleans gives an invalid model.
    """
    dtypes = {x.dtype for x in args if isinstance(x, Expr)}
    if len(dtypes) > 1 or (dtype := args[0].dtype) not in (UINT8, INT8, INT16, BOOL):
        return call.translate_default()
    product = call.translate_default(*cast_arguments(args, dtype, INT64))
    # Some runtimes saturate a cast to uint8, where torch wraps around.
    return (product % 256 if dtype == UINT8 else product).to(dtype)


@register_translation("ignored-addend", "addmv addbmm baddbmm", for_non_finite=True)
def translate_ignored_addend(call: OpCall, x: Expr, *args: Any) -> Any:
    """Replace the addend with 0 if `beta` is 0.

    Without this repair:
        With `beta=0`, `baddbmm`, `addbmm` and `addmv` turn NaN or an infinity in the addend into
        NaN, where torch ignores the addend. It is often uninitialized memory.
    """
    if call.arguments["beta"] != 0:
        return call.translate_default()
    return call.translate_default(self=make_constant(0, x.dtype), beta=1)


@register_translation("einsum-ellipsis", "einsum")
def translate_einsum(call: OpCall, equation: str, operands: list[Expr], path: Any) -> Any:
    """Give every ellipsis the same number of axes, and sum them if the result has no ellipsis.

    Without this repair:
        `einsum` gives an invalid model if its ellipses stand for different numbers of axes, and
        fails to run if only its operands have one.
    """
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    ranks = {
        index: len(operands[index].dims) - len(term.replace("...", ""))
        for index, term in enumerate(terms)
        if "..." in term
    }
    max_rank = max(ranks.values(), default=0)
    sums_ellipsis = max_rank and arrow and "..." not in output
    if len(set(ranks.values())) <= 1 and not sums_ellipsis:
        return call.translate_default()
    operands = list(operands)
    for index, rank in ranks.items():
        start = terms[index].index("...")
        if rank < max_rank:
            axes = list(range(start, start + max_rank - rank))
            operands[index] = operands[index].op("Unsqueeze", axes)
    if not sums_ellipsis:
        return call.translate_default(equation, operands, path)
    result = call.translate_default(f"{inputs}->...{output}", operands, path)
    return Expr(result.value, operands[0].dtype).op("ReduceSum", list(range(max_rank)), keepdims=0)


@register_translation("cross-axis", "cross")
def translate_cross(call: OpCall, x: Expr, other: Expr, dim: int | None) -> Any:
    """Default to the first axis of size 3.

    Without this repair:
        Without `dim`, `cross` uses the last axis, where torch uses the first of size 3.
    """
    if dim is not None or 3 not in x.dims[:-1]:
        return call.translate_default()
    return call.translate_default(dim=x.dims.index(3))


@register_translation("determinant-outputs", "_linalg_det")
def translate_determinant(call: OpCall, x: Expr) -> Any:
    """Return the determinant as the first of the op's outputs.

    Without this repair:
        `aten._linalg_det`, which a decomposed `ExportedProgram` calls, gives an invalid model.
    """
    return [call.translate_default()]


def _compute_norm(differences: Expr, p: float, finite: bool) -> Expr:
    """Return the `p`-norm along the last axis."""
    magnitudes = abs(upcast_low_precision(differences))
    if p == inf:
        return reduce_extremum(magnitudes, [-1], False, True, finite).to(differences.dtype)
    if p in (1, 2):
        norm = magnitudes.op(f"ReduceL{p:.0f}", [-1], keepdims=0)
    elif p == 0:
        norm = magnitudes.op("Ceil").min(1).op("ReduceSum", [-1], keepdims=0)
    else:
        norm = magnitudes.op("Pow", p).op("ReduceSum", [-1], keepdims=0).op("Pow", 1 / p)
    return norm.to(differences.dtype)


@register_translation("cdist", "_cdist_forward")
def translate_cdist(call: OpCall, a: Expr, b: Expr, p: float, compute_mode: Any) -> Any:
    """Compute the norm of the difference of each pair of rows.

    Without this repair:
        `cdist` exports only where torch computes it as a matrix product.
    """
    return _compute_norm(a.op("Unsqueeze", [-2]) - b.op("Unsqueeze", [-3]), p, call.finite)


@register_translation("pdist", "_pdist_forward")
def translate_pdist(call: OpCall, x: Expr, p: float) -> Any:
    """Compute the norm of the difference of each row and each later row.

    Without this repair:
        `pdist` has no translation.
    """
    rows = arange(x.get_size(0))
    pairs = Expr(opset18.NonZero(to_ir_value(rows.op("Unsqueeze", [1]) < rows)), INT64)
    first, second = (x.op("Gather", pairs.op("Gather", side)) for side in (0, 1))
    return _compute_norm(first - second, p, call.finite)
