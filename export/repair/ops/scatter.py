"""Repairs of ops that write to the elements at given indices."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from opparity.export.repair.expression import (
    BFLOAT16,
    BOOL,
    FLOAT,
    FLOAT16,
    Expr,
    where,
)
from opparity.export.repair.registry import register_decomposition, register_translation
from opparity.export.repair.tensors import fill_like
from opparity.export.repair.translation import OpCall


@register_translation(
    "scatter-shapes", "scatter.src scatter.value scatter_add scatter_reduce.two", is_wrapper=True
)
def translate_scatter_shapes(
    call: OpCall, x: Expr, dim: int, index: Expr, src: Any, *args: Any
) -> Any:
    """Crop `src` to the shape of `index`, and treat 0-d operands as vectors.

    Without this repair:
        A scatter fails to run if `src` is larger than `index`, or if an operand is 0-d.
    """

    def to_vector(operand: Any) -> Any:
        is_scalar = isinstance(operand, Expr) and not operand.dims
        return operand.op("Reshape", [1]).with_dims([1]) if is_scalar else operand

    has_tensor_source = "src" in call.arguments
    has_same_shapes = not has_tensor_source or src.value.shape == index.value.shape
    if x.dims and has_same_shapes and (index.dims or call.op == "scatter"):
        return call.translate_default()
    index = to_vector(index)
    if has_tensor_source:
        src = to_vector(src).op("Slice", [0] * len(index.dims), index.get_sizes())
        src = src.with_dims(index.dims)
    result = call.translate_default(to_vector(x), dim, index, src, *args)
    return result if x.dims else result.op("Reshape", [])


@register_translation(
    "scatter-dtypes",
    "scatter_add scatter_reduce.two index_put _unsafe_index_put",
    is_wrapper=True,
)
def translate_scatter_dtypes(call: OpCall, x: Expr, *args: Any) -> Any:
    """Compute a scatter with a reduction in float32.

    Without this repair:
        onnxruntime cannot run `scatter_add`, `scatter_reduce`, `index_add` or `index_put` with
        `accumulate=True` on 16-bit floats, nor a scattered maximum or minimum of booleans.
    """
    is_bool_extremum = x.dtype == BOOL and call.arguments.get("reduce") in ("amax", "amin")
    is_low_precision = x.dtype in (FLOAT16, BFLOAT16) and call.arguments.get("accumulate", True)
    if not (is_bool_extremum or is_low_precision):
        return call.translate_default()
    source_name = "src" if "src" in call.arguments else "values"
    source = {source_name: call.arguments[source_name].to(FLOAT)}
    return call.translate_default(self=x.to(FLOAT), **source).to(x.dtype)


@register_translation("scatter-mean", "scatter_reduce.two")
def translate_scatter_mean(
    call: OpCall, x: Expr, dim: int, index: Expr, src: Expr, reduce: str, include_self: bool
) -> Any:
    """Divide the scattered sums by the scattered counts. An integer mean is rounded down.

    Without this repair:
        `scatter_reduce` with `mean` keeps the last value instead.
    """
    if reduce != "mean" or 0 in index.dims:
        return call.translate_default()
    sums = call.translate_default(reduce="sum")
    counts = fill_like(x, int(include_self)).op(
        "ScatterElements", index, fill_like(src, 1), axis=dim, reduction="add"
    )
    counts = counts.max(1)
    return sums / counts if x.is_float else (sums - sums % counts) / counts


@register_translation("scatter-extremes", "scatter_reduce.two", for_non_finite=True)
def translate_scatter_extremes(
    call: OpCall, x: Expr, dim: int, index: Expr, src: Expr, reduce: str, include_self: bool
) -> Any:
    """Propagate NaN and infinities through a scattered maximum or minimum.

    Without this repair:
        `scatter_reduce` with `amax` or `amin` does not propagate NaN. With `include_self=False`,
        it also turns an infinity into a finite number.
    """
    if reduce not in ("amax", "amin") or not x.is_float or 0 in index.dims:
        return call.translate_default()
    if not include_self:
        identity = fill_like(src, -inf if reduce == "amax" else inf)
        x = x.op("ScatterElements", index, identity, axis=dim)
    extremes = x.op("ScatterElements", index, src, axis=dim, reduction=reduce.removeprefix("a"))
    # A sum of absolute values is NaN only if a term is NaN.
    abs_sums = abs(x).op("ScatterElements", index, abs(src), axis=dim, reduction="add")
    return where(abs_sums.isnan, abs_sums, extremes)


@register_decomposition(
    "scatter-reduce-argument",
    "scatter.reduce scatter_.reduce scatter.value_reduce scatter_.value_reduce",
)
def decompose_scatter_with_reduce(
    op: Any, x: Tensor, dim: int, index: Tensor, src: Any, reduce: str
) -> Tensor:
    """Replace `scatter` with a reduction by `scatter_reduce`.

    Without this repair:
        `scatter` with the `reduce` argument has no translation.
    """
    src = src if isinstance(src, Tensor) else torch.full_like(index, src, dtype=x.dtype)
    return x.scatter_reduce(dim, index, src, "sum" if reduce == "add" else "prod")


@register_decomposition("index-reduce", "index_reduce index_reduce_")
def decompose_index_reduce(
    op: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    """Replace `index_reduce` with a `scatter_reduce` whose index is broadcast to `source`.

    Without this repair:
        `index_reduce` has no translation.
    """
    shape = [index.numel() if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    index = index.long().reshape(shape).expand_as(source)
    return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)


@register_decomposition("scalar-index", "index_add index_add_")
def decompose_scalar_index(
    op: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any
) -> Tensor | None:
    """Treat a 0-d index as a vector.

    Without this repair:
        `index_add` with a 0-d index gives an invalid model.
    """
    return None if index.ndim or not x.ndim else x.index_add(dim, index[None], source, alpha=alpha)


@register_decomposition("put", "put put_")
def decompose_put(op: Any, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    """Replace `put` with an `index_put` on the flattened input.

    Without this repair:
        `put` has no translation.
    """
    flattened = x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate)
    return flattened.reshape(x.shape)
