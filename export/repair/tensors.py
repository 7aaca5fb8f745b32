"""Reshaping, slicing and sorting of `Expr` values, for the repairs that rearrange elements."""

from collections.abc import Sequence
from typing import Any

from opparity.export.repair.expression import (
    INT32,
    INT64,
    Expr,
    make_vector,
    opset18,
    to_ir_value,
    upcast_low_precision,
    where,
)

AXIS_END = 2**31 - 1
"""An end index for Slice that is past every axis."""


def get_shape(x: Expr) -> Expr:
    """Return the shape of `x` as an int64 vector, even if its static shape is unknown."""
    return Expr(opset18.Shape(to_ir_value(x)), INT64)


def reshape(x: Expr, sizes: Sequence[Any]) -> Expr:
    """Reshape `x` to `sizes`, as `make_vector` takes them. A size of 0 means an empty axis."""
    return x.op("Reshape", make_vector(sizes), allowzero=1)


def slice_axis(x: Expr, axis: int, start: Any, end: Any = AXIS_END) -> Expr:
    """Return `x[start:end]` along `axis`. The bounds are integers or int64 scalars."""
    return x.op("Slice", make_vector([start]), make_vector([end]), [axis])


def fill_like(x: Expr, value: Any) -> Expr:
    """Return a tensor with the shape of `x` that is filled with `value`, a number or a scalar."""
    return x.coerce(value).op("Expand", get_shape(x))


def repeat_elements(x: Expr, axis: int, count: Any) -> Expr:
    """Repeat each element `count` times along `axis`. The static shape of `x` must be set."""
    axis %= len(x.dims)
    leading, size, trailing = x.get_sizes(0, axis), x.get_size(axis), x.get_sizes(axis + 1)
    repeated = x.op("Unsqueeze", [axis + 1]).op(
        "Expand", make_vector([leading, size, count, trailing])
    )
    return reshape(repeated, [leading, size * count, trailing])


def find_sort_order(x: Expr, axis: int, finite: bool, descending: bool = False) -> Expr:
    """Return the indices that sort `x` along `axis`. Ties keep their order, and NaN is largest."""

    def sort_keys(keys: Expr) -> Expr:
        _, order = opset18.TopK(
            to_ir_value(keys), to_ir_value(size), axis=axis, largest=int(descending)
        )
        return Expr(order, INT64)

    size = make_vector([x.get_size(axis)])
    if 0 in x.dims:  # TopK rejects a size of 0.
        return x.to(INT64).op("Identity")
    if not x.is_float:
        return sort_keys(x if x.dtype == INT64 else x.to(INT32))
    keys = upcast_low_precision(x)
    if finite:
        return sort_keys(keys)
    # ONNX does not define the order of NaN, so a second sort moves it past the numbers. Its keys
    # are unique, as not every runtime keeps the order of ties.
    is_nan = keys.isnan
    order = sort_keys(where(is_nan, 0, keys))
    ranks = fill_like(order, -1 if descending else 1).op("CumSum", axis)
    nan_offsets = is_nan.to(INT64).op("GatherElements", order, axis=axis) * x.get_size(axis)
    return order.op("GatherElements", sort_keys(ranks + nan_offsets), axis=axis)
