"""Translations of ops that depend on the order of elements: sorts, medians and searches."""

from math import nan
from typing import Any

from opparity.export.repair.expression import (
    BOOL,
    INT32,
    INT64,
    Expr,
    arange,
    make_constant,
    make_vector,
    upcast_low_precision,
    where,
)
from opparity.export.repair.registry import register_rewrite, register_translation
from opparity.export.repair.tensors import (
    AXIS_END,
    fill_like,
    find_sort_order,
    reshape,
    slice_axis,
)
from opparity.export.repair.translation import OpCall, promote_operands


def _flatten(x: Expr) -> Expr:
    """Return `x` as a vector whose static shape is set."""
    size = make_constant(1, INT64)
    for axis in range(len(x.dims)):
        size *= x.get_size(axis)
    static_size = None if size.constant_value is None else int(size.constant_value)
    return reshape(x, [size]).with_dims([static_size])


def _select_sorted(x: Expr, order: Expr, positions: Expr, axis: int, keepdim: bool) -> list[Expr]:
    """Return the values and the indices of `x` at `positions` in its sorted `order`.

    `positions` is a scalar, or has the shape of `x` with a size of 1 along `axis`.
    """
    positions = fill_like(slice_axis(order, axis, 0, 1), positions)
    indices = order.op("GatherElements", positions, axis=axis)
    outputs = [x.op("GatherElements", indices, axis=axis), indices]
    return outputs if keepdim else [output.op("Squeeze", [axis]) for output in outputs]


def _get_scalar_result(x: Expr) -> list[Expr]:
    return [x.op("Identity"), make_constant(0, INT64)]


@register_translation("stable-sort", "sort.stable")
def translate_stable_sort(call: OpCall, x: Expr, stable: Any, dim: int, descending: bool) -> Any:
    """Sort with TopK, which keeps the order of ties.

    Without this repair:
        `sort` and `argsort` with the `stable` argument have no translation.
    """
    if not x.dims:
        return _get_scalar_result(x)
    order = find_sort_order(x, dim, call.finite, descending)
    return [x.op("GatherElements", order, axis=dim), order]


@register_translation("kthvalue", "kthvalue")
def translate_kthvalue(call: OpCall, x: Expr, k: Any, dim: int, keepdim: bool) -> Any:
    """Select the k-th smallest element after a sort.

    Without this repair:
        `kthvalue` has no translation.
    """
    if not x.dims:
        return _get_scalar_result(x)
    return _select_sorted(x, find_sort_order(x, dim, call.finite), k - 1, dim, keepdim)


@register_translation("median", "median median.dim nanmedian nanmedian.dim")
def translate_median(call: OpCall, x: Expr, dim: int | None = None, keepdim: bool = False) -> Any:
    """Select the lower median after a sort. `median` selects the first NaN if there is one.

    Without this repair:
        `median` and `nanmedian` have no translation.
    """
    if dim is None:
        return (
            make_constant(nan, x.dtype)
            if 0 in x.dims
            else translate_median(call, _flatten(x), 0)[0]
        )
    if not x.dims:
        return _get_scalar_result(x)
    size = x.get_size(dim)
    positions = (size - 1) / 2
    if x.is_float and not call.finite:
        number_count = (~x.isnan).to(INT64).op("ReduceSum", [dim])
        positions = (
            where(number_count < size, number_count, positions)
            if call.op == "median"
            else where(number_count > 0, (number_count - 1) / 2, positions)
        )
    return _select_sorted(x, find_sort_order(x, dim, call.finite), positions, dim, keepdim)


def _find_run_starts(x: Expr, axis: int) -> Expr:
    """Return the mask of the elements that differ from their predecessor along `axis`.

    The first element is compared with itself.
    """
    x = x.to(INT32) if x.dtype == BOOL else upcast_low_precision(x)
    return ~x.equals(slice_axis(x, axis, 0, 1).op("Concat", slice_axis(x, axis, 0, -1), axis=axis))


@register_translation("mode", "mode")
def translate_mode(call: OpCall, x: Expr, dim: int, keepdim: bool) -> Any:
    """Select the last element of the first longest run of equal values after a sort.

    Without this repair:
        `mode` has no translation.
    """
    if not x.dims:
        return _get_scalar_result(x)
    order, axis = find_sort_order(x, dim, call.finite), make_constant(dim, INT64)
    starts = _find_run_starts(x.op("GatherElements", order, axis=dim), dim).to(INT64)
    run_lengths = fill_like(order, 0).op(
        "ScatterElements", starts.op("CumSum", axis), fill_like(order, 1), axis=dim, reduction="add"
    )
    longest_run = run_lengths.to(INT32).op("ArgMax", axis=dim)
    run_end = run_lengths.op("CumSum", axis).op("GatherElements", longest_run, axis=dim)
    return _select_sorted(x, order, run_end - 1, dim, keepdim)


@register_translation("unique-consecutive", "unique_consecutive")
def translate_unique_consecutive(call: OpCall, x: Expr, *args: Any) -> Any:
    """Keep the first element, or the first slice along `dim`, of each run of equal ones.

    Without this repair:
        `unique_consecutive` exports only for a vector of int32 or int64.
    """
    if x.dtype in (INT32, INT64) and len(x.dims) == 1:
        return call.translate_default()
    dim = call.arguments["dim"]
    items, axis = (_flatten(x), 0) if dim is None else (x, dim % len(x.dims))
    starts, size = _find_run_starts(items, axis).to(INT64), items.get_size(axis)
    if other_axes := [other for other in range(len(items.dims)) if other != axis]:
        starts = starts.op("ReduceSum", other_axes, keepdims=0)
    is_start = (starts > 0) | arange(size).equals(0)
    offsets = arange(size).op("Compress", is_start, axis=0)
    inverse = is_start.to(INT64).op("CumSum", 0) - 1
    return [
        items.op("Gather", offsets, axis=axis),
        reshape(inverse, [x.get_sizes()]) if dim is None else inverse,
        slice_axis(make_vector([offsets, size]), 0, 1) - offsets,
    ]


@register_rewrite("negative-dim", "unique_consecutive")
def rewrite_negative_dim(
    func: Any,
    input: Any,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: Any = None,
) -> Any:
    """Count `dim` from the first axis.

    Without this repair:
        torch infers the wrong rank for `unique_consecutive` with a negative `dim`.
    """
    if dim is None or dim >= 0:
        return None
    return func(
        input, return_inverse=return_inverse, return_counts=return_counts, dim=dim + input.ndim
    )


@register_translation("searchsorted", "searchsorted.Tensor searchsorted.Scalar")
def translate_searchsorted(call: OpCall, sequence: Expr, values: Any, *args: Any) -> Any:
    """Run torch's binary search on all values at once, in one step for each doubling of the size.

    Without this repair:
        `searchsorted` has no translation. `isin` depends on it for large or dynamic sizes.
    """
    size, is_vector = sequence.get_size(-1), len(sequence.dims) == 1
    step_count = (AXIS_END if sequence.dims[-1] is None else sequence.dims[-1]).bit_length()
    is_right = call.arguments["right"] or call.arguments["side"] == "right"
    sequence, values = map(upcast_low_precision, promote_operands(sequence, values))
    if (sorter := call.arguments["sorter"]) is not None:
        sequence = sequence.op("GatherElements", sorter, axis=-1)
    # Invariant: the result is in [low, high]. The search of a value ends when they are equal.
    low = fill_like(values, make_constant(0, INT64))
    high = low + size
    for _ in range(step_count):
        middle = (low + high) / 2
        pivot = sequence.op(
            "Gather" if is_vector else "GatherElements", middle.min(size - 1), axis=-1
        )
        is_before = (pivot > values if is_right else pivot >= values) | low.equals(high)
        low, high = where(is_before, low, middle + 1), where(is_before, middle, high)
    return low.to(INT32 if call.arguments["out_int32"] else INT64)
