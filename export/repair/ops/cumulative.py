"""Repairs of cumulative ops, of which ONNX has only CumSum."""

from collections.abc import Callable
from typing import Any

from opparity.export.repair.expression import (
    BOOL,
    INT32,
    INT64,
    Expr,
    arange,
    upcast_low_precision,
    where,
)
from opparity.export.repair.formulas import log_add_exp
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall

_MAX_DYNAMIC_SIZE = 2**31
"""The assumed upper bound on the size of a dynamic axis."""

Tensors = list[Expr]


def _compute_prefix_scan(
    tensors: Tensors, x: Expr, dim: int, combine: Callable[[Tensors, Tensors], Tensors]
) -> Tensors:
    """Compute the inclusive prefix scan of `tensors` along `dim`, in `ceil(log2(size))` steps.

    Invariant: after the step with a given `offset`, each element is the combination of the
    `2 * offset` input elements that end at it.

    Args:
        tensors: The tensors to scan together.
        x: The op's input, which provides the static size of `dim`.
        dim: The axis to scan.
        combine: An associative function of the earlier and the later elements.
    """
    offset, size = 1, x.dims[dim] if x.dims and 0 not in x.dims else 0
    tensors = [tensor.op("Identity") for tensor in tensors]
    while offset < (_MAX_DYNAMIC_SIZE if size is None else size):
        earlier = [tensor.op("Slice", [0], [-offset], [dim]) for tensor in tensors]
        later = [tensor.op("Slice", [offset], [_MAX_DYNAMIC_SIZE], [dim]) for tensor in tensors]
        tensors = [
            tensor.op("Slice", [0], [offset], [dim]).op("Concat", combined, axis=dim)
            for tensor, combined in zip(tensors, combine(earlier, later), strict=True)
        ]
        offset *= 2
    return tensors


@register_translation("cumprod", "cumprod")
def translate_cumprod(call: OpCall, x: Expr, dim: int, dtype: Any) -> Any:
    """Compute `cumprod` as a prefix scan.

    Without this repair:
        `cumprod` has no translation.
    """
    x = x if dtype in (None, -1) else x.to(dtype)
    return _compute_prefix_scan([upcast_low_precision(x)], x, dim, lambda a, b: [a[0] * b[0]])[
        0
    ].to(x.dtype)


@register_translation("cummax-cummin", "cummax cummin")
def translate_cummax_cummin(call: OpCall, x: Expr, dim: int) -> Any:
    """Compute `cummax` and `cummin` as a prefix scan of values and indices.

    Without this repair:
        `cummax` and `cummin` have no translation.
    """

    def select_extremum(earlier: Tensors, later: Tensors) -> Tensors:
        a, b = earlier[0], later[0]
        selects_later = b >= a if call.op == "cummax" else b <= a
        if x.is_float and not call.finite:
            selects_later = b.isnan | (selects_later & ~a.isnan)
        return [
            where(selects_later, later_tensor, earlier_tensor)
            for later_tensor, earlier_tensor in zip(later, earlier, strict=True)
        ]

    if 0 in x.dims:
        return [x.op("Identity"), x.to(INT64).op("Identity")]
    rank = len(x.dims)
    shape = [-1 if axis == dim % rank else 1 for axis in range(rank)]
    indices = (
        arange(x.get_size(dim) if rank else 1).op("Reshape", shape).op("Expand", x.get_sizes())
    )
    values = x.to(INT32) if x.dtype == BOOL else upcast_low_precision(x)
    values, indices = _compute_prefix_scan([values, indices], x, dim, select_extremum)
    return [values.to(x.dtype), indices]


@register_translation("logcumsumexp", "logcumsumexp", for_edge_values=True)
def translate_logcumsumexp(call: OpCall, x: Expr, dim: int) -> Any:
    """Compute `logcumsumexp` as a prefix scan of `logaddexp`.

    Without this repair:
        `logcumsumexp` subtracts the maximum of the whole axis, so early terms underflow, and an
        infinity gives NaN.
    """
    results = _compute_prefix_scan(
        [upcast_low_precision(x)], x, dim, lambda a, b: [log_add_exp(a[0], b[0])]
    )
    return results[0].to(x.dtype)
