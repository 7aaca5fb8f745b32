"""Maxima and minima along axes. NaN propagates as in torch, which ONNX leaves unspecified."""

from collections.abc import Sequence

from opparity.export.repair.expression import Expr, upcast_low_precision, where


def reduce_extremum(
    x: Expr, axes: Sequence[int], keepdim: bool, largest: bool, finite: bool
) -> Expr:
    """Return the maximum along `axes`, or the minimum if `largest` is False."""
    upcast, options = upcast_low_precision(x), {"keepdims": int(keepdim)}
    extremum = upcast.op("ReduceMax" if largest else "ReduceMin", list(axes), **options)
    if x.is_float and not finite:
        # A sum of absolute values is NaN only if an element is NaN.
        abs_sum = abs(upcast).op("ReduceSum", list(axes), **options)
        extremum = where(abs_sum.isnan, abs_sum, extremum)
    return extremum.to(x.dtype)


def find_extremum_index(
    x: Expr, axis: int, keepdim: bool, largest: bool, select_last_nan: bool = False
) -> Expr:
    """Return the index of the first NaN along `axis`, or else of the first extremum.

    With `select_last_nan`, the last NaN is selected instead, as in torch's max pools.
    """
    upcast, options = upcast_low_precision(x), {"axis": axis, "keepdims": int(keepdim)}
    nan_mask = upcast.isnan.to(upcast.dtype)
    has_nan = nan_mask.op("ReduceMax", [axis], keepdims=int(keepdim)) > 0
    extremum_index = upcast.op("ArgMax" if largest else "ArgMin", **options)
    return where(
        has_nan,
        nan_mask.op("ArgMax", **options, select_last_index=int(select_last_nan)),
        extremum_index,
    )
