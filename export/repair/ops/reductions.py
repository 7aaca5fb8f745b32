"""Repairs of reductions, and of ops that select or sort along an axis."""

from math import inf, nan, prod
from typing import Any

from opparity.export.repair.expression import (
    BOOL,
    INT32,
    INT64,
    Expr,
    make_constant,
    upcast_low_precision,
)
from opparity.export.repair.extrema import find_extremum_index, reduce_extremum
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall


def _get_reduced_axes(x: Expr, dims: Any) -> list[int]:
    """Return the axes that a `dim` argument specifies. None or an empty list means all axes."""
    dim_list = [dims] if isinstance(dims, int) else dims
    return list(dim_list or range(len(x.dims))) if x.dims else []


def _count_reduced_elements(x: Expr, axes: list[int]) -> int | None:
    """Return the number of elements reduced into each result, or None if that is dynamic."""
    sizes = [x.dims[axis] for axis in axes]
    return 0 if 0 in sizes else None if None in sizes else prod(filter(None, sizes))


@register_translation(
    "scalar-reduction",
    "amax amin prod.dim_int all.dim all.dims any.dim any.dims linalg_vector_norm topk prims::sum",
    is_wrapper=True,
)
def translate_scalar_reduction(call: OpCall, x: Expr, *args: Any) -> Any:
    """Reduce a 0-d input as a single-element vector, or pass it through unchanged.

    Without this repair:
        Many reductions of a 0-d input give an invalid model.
    """
    if x.dims:
        return call.translate_default()
    if call.op in ("sum", "amax", "amin"):
        return x.op("Identity")
    dim = 0 if isinstance(call.arguments["dim"], int) else [0]
    result = call.translate_default(self=x.op("Reshape", [1]).with_dims([1]), dim=dim)
    return (
        [output.op("Reshape", []) for output in result]
        if call.op == "topk"
        else result.op("Reshape", [])
    )


@register_translation(
    "all-axes", "amax amin mean.dim linalg_vector_norm argmax argmin", is_wrapper=True
)
def translate_full_reduction(call: OpCall, x: Expr, *args: Any) -> Any:
    """Make the axes or the output shape of a reduction without `dim` explicit.

    Without this repair:
        `amax`, `amin` and `aminmax` without `dim` do not export. With `keepdim`, `mean`, `argmax`
        and norms without `dim` give an invalid model.
    """
    dim, keepdim = call.arguments["dim"], call.arguments["keepdim"]
    if dim not in (None, []) or not x.dims or not (keepdim or call.op in ("amax", "amin", "mean")):
        return call.translate_default()
    if call.op.startswith("arg"):
        return call.translate_default(keepdim=False).op("Reshape", [1] * len(x.dims))
    return call.translate_default(dim=_get_reduced_axes(x, dim))


@register_translation(
    "rounding-first", "sum sum.dim_IntList prod prod.dim_int cumsum mean.dim", is_wrapper=True
)
def translate_low_precision_accumulation(call: OpCall, x: Expr, *args: Any) -> Any:
    """Round the terms of a reduction to its 16-bit `dtype`, then accumulate in float32.

    Without this repair:
        With `dtype=torch.float16`, torch rounds the terms of a sum, but the exported graph rounds
        only the result.
    """
    dtype = call.arguments["dtype"]
    if (
        dtype in (None, -1)
        or x.dtype == dtype
        or upcast_low_precision(make_constant(0, dtype)).dtype == dtype
    ):
        return call.translate_default()
    terms = upcast_low_precision(x.to(dtype))
    return call.translate_default(self=terms, dtype=terms.dtype).to(dtype)


@register_translation("integer-mean", "mean.dim", is_wrapper=True)
def translate_integer_mean(call: OpCall, x: Expr, *args: Any) -> Any:
    """Cast integers to `dtype` before computing their mean.

    Without this repair:
        With a float `dtype`, the `mean` of integers along an axis is truncated.
    """
    return (
        call.translate_default()
        if x.is_float
        else call.translate_default(self=upcast_low_precision(x.to(call.arguments["dtype"])))
    )


@register_translation(
    "extremes-nan",
    "amax amin max min max.dim min.dim argmax argmin linalg_vector_norm",
    for_non_finite=True,
)
def translate_extremum_nan(call: OpCall, x: Expr, *args: Any) -> Any:
    """Propagate NaN through maximum and minimum reductions and their indices.

    Without this repair:
        `max`, `min`, `argmax`, related reductions, and norms of order inf do not propagate NaN.
    """
    dim, keepdim = call.arguments.get("dim"), call.arguments.get("keepdim", False)
    order, dtype = call.arguments.get("ord", inf), call.arguments.get("dtype")
    if not (x.is_float and x.dims and abs(order) == inf):
        return call.translate_default()
    largest = "min" not in call.op and order > 0
    if call.op.startswith("arg"):
        flattened = x.op("Reshape", [-1]) if dim is None else x
        return find_extremum_index(flattened, dim or 0, keepdim, largest)
    operand = abs(x.to(x.dtype if dtype in (None, -1) else dtype)) if "norm" in call.op else x
    values = reduce_extremum(operand, _get_reduced_axes(x, dim), keepdim, largest, finite=False)
    has_indices = call.op in ("max", "min") and dim is not None
    return [values, find_extremum_index(x, dim or 0, keepdim, largest)] if has_indices else values


@register_translation("truths", "all all.dim all.dims any any.dim any.dims")
def translate_all_any(call: OpCall, x: Expr, *args: Any) -> Any:
    """Translate `all` and `any` for an empty `dim`, and `any` for a possibly empty input.

    Without this repair:
        `any` of an empty tensor gives True. With an empty `dim`, `all` and `any` reduce every axis.
    """
    dim, keepdim = call.arguments.get("dim"), call.arguments.get("keepdim", False)
    if dim == []:
        return x.to(BOOL).op("Identity")
    if call.op == "any" and x.dims and not _count_reduced_elements(x, _get_reduced_axes(x, dim)):
        return (
            x.to(BOOL).to(INT64).op("ReduceSum", _get_reduced_axes(x, dim), keepdims=int(keepdim))
            > 0
        )
    return call.translate_default()


@register_translation("empty-mean", "mean mean.dim")
def translate_empty_mean(call: OpCall, x: Expr, *args: Any) -> Any:
    """Return NaN for a mean over a statically empty axis.

    Without this repair:
        The `mean` of zero elements is 0, where torch gives NaN.
    """
    if (
        not x.dims
        or _count_reduced_elements(x, _get_reduced_axes(x, call.arguments.get("dim"))) != 0
    ):
        return call.translate_default()
    dtype = call.arguments["dtype"]
    axes = _get_reduced_axes(x, call.arguments.get("dim"))
    keepdims = int(call.arguments.get("keepdim", False))
    zeros = upcast_low_precision(x).op("ReduceSum", axes, keepdims=keepdims)
    return (zeros + nan).to(x.dtype if dtype in (None, -1) else dtype)


@register_translation("variance", "prims::var")
def translate_variance(call: OpCall, x: Expr, dims: Any, correction: float, *args: Any) -> Any:
    """Compute the variance with its degrees of freedom clamped to at least 0.

    Without this repair:
        If the element count does not exceed `correction`, the variance is 0 or negative, where
        torch gives NaN or inf.
    """
    axes = _get_reduced_axes(x, dims)
    static_count = _count_reduced_elements(x, axes)
    if x.dims and (correction <= 1 if static_count is None else static_count >= max(correction, 1)):
        return call.translate_default()
    element_count = prod(map(x.get_size, axes), start=make_constant(1, INT64)).to(x.dtype)
    deviations = x - x.op("ReduceSum", axes) / element_count
    return (deviations * deviations).op("ReduceSum", axes, keepdims=0) / (
        element_count - correction
    ).max(0)


@register_translation("bool-order", "max.dim min.dim sort", is_wrapper=True)
def translate_bool_ordering(call: OpCall, x: Expr, *args: Any) -> Any:
    """Sort and compare booleans as int32.

    Without this repair:
        `sort`, and `max` and `min` along an axis, give an invalid model for booleans.
    """
    if x.dtype != BOOL:
        return call.translate_default()
    values, indices = call.translate_default(x.to(INT32), *args)
    return [values.to(BOOL), indices]


@register_translation("empty-input", "topk sort group_norm")
def translate_empty_input(call: OpCall, x: Expr, *args: Any) -> Any:
    """Return empty outputs directly where the result has no elements.

    Without this repair:
        `topk` of 0 elements, and `sort` and `group_norm` of an empty tensor, give an invalid model.
    """
    if call.op == "group_norm":
        return x.op("Identity") if 0 in x.dims else call.translate_default()
    dim = call.arguments["dim"]
    if not x.dims or call.arguments.get("k", x.dims[dim]) != 0:
        return call.translate_default()
    empty = x.op("Slice", [0], [0], [dim])
    return [empty, empty.to(INT64).op("Identity")]
