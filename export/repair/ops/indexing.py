"""Repairs of advanced indexing, masks and embeddings."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from opparity.export.repair.expression import (
    BOOL,
    INT64,
    UINT8,
    Expr,
    make_constant,
    make_vector,
    opset18,
    to_ir_value,
    where,
)
from opparity.export.repair.extrema import reduce_extremum
from opparity.export.repair.registry import register_decomposition, register_translation
from opparity.export.repair.tensors import get_shape, slice_axis
from opparity.export.repair.translation import OpCall


def _find_nonzero(x: Expr) -> Expr:
    """Return the coordinates of the nonzero elements, with one row per axis of `x`."""
    mask = x.to(BOOL)
    coordinates = Expr(
        opset18.NonZero(to_ir_value(mask if x.dims else mask.op("Reshape", [1]))), INT64
    )
    return coordinates if x.dims else slice_axis(coordinates, 0, 0, 0)


@register_translation(
    "mixed-indices",
    "index.Tensor _unsafe_index.Tensor index_put _unsafe_index_put",
    is_wrapper=True,
)
def translate_mixed_indices(call: OpCall, x: Expr, indices: list[Any], *args: Any) -> Any:
    """Convert masks and int32 indices to int64 indices, where the default translation cannot.

    Without this repair:
        An int32 or uint8 index gives an invalid model, as in `istft`. A mask beside another index
        reads the wrong elements, and does not export in an assignment, as in `x[:, mask] = 0`.
    """
    tensors = [index for index in indices if index is not None]
    masks = [index for index in tensors if index.dtype == BOOL]
    keeps_masks = (
        len(masks) == len(tensors)
        and (len(masks) == 1 or all(len(mask.dims) == 1 for mask in masks))
        and ("put" not in call.op or len(tensors) == len(indices))
    )
    if keeps_masks or all(index.dtype == INT64 for index in tensors):
        return call.translate_default()
    converted: list[Expr | None] = []
    for index in indices:
        if index is not None and index.dtype in (BOOL, UINT8):
            coordinates = _find_nonzero(index)
            converted += [
                coordinates.op("Gather", axis).with_dims([None]) for axis in range(len(index.dims))
            ]
        else:
            converted.append(index and index.to(INT64))
    return call.translate_default(x, converted, *args)


@register_translation("scalar-nonzero", "nonzero")
def translate_scalar_nonzero(call: OpCall, x: Expr) -> Any:
    """Return coordinates without columns for a 0-d input.

    Without this repair:
        `nonzero` of a 0-d input has one column, where torch gives none.
    """
    return call.translate_default() if x.dims else _find_nonzero(x).op("Transpose")


@register_translation("nonzero-static", "nonzero_static")
def translate_nonzero_static(call: OpCall, x: Expr, size: Any, fill_value: int) -> Any:
    """Pad the result of NonZero with `fill_value`, and crop it to `size` rows.

    Without this repair:
        `nonzero_static` has no translation. `combinations` depends on it.
    """
    padding = make_constant(fill_value, INT64).op("Expand", make_vector([len(x.dims), size]))
    return slice_axis(_find_nonzero(x).op("Concat", padding, axis=1), 1, 0, size).op("Transpose")


@register_translation("masked-select", "masked_select")
def translate_masked_select(call: OpCall, x: Expr, mask: Expr) -> Any:
    """Broadcast the input and the mask, and gather the selected elements.

    Without this repair:
        `masked_select` has no translation.
    """
    x = x if x.value.shape == mask.value.shape else x.op("Expand", mask.get_sizes())
    mask = mask.op("Expand", get_shape(x))
    offsets = _find_nonzero(mask.op("Reshape", [-1]).with_dims([None])).op("Squeeze", [0])
    return x.op("Reshape", [-1]).op("Gather", offsets)


@register_translation("embedding-max-norm", "embedding_renorm")
def translate_embedding_renorm(
    call: OpCall, weight: Expr, indices: Expr, max_norm: float, norm_type: float
) -> Any:
    """Renormalize the selected rows by their largest magnitude.

    Without this repair:
        An embedding with `max_norm` and `norm_type=inf` is scaled by the wrong norm.
    """
    if norm_type != inf:
        return call.translate_default()
    row_indices = indices.to(INT64).op("Reshape", [-1, 1])
    rows = weight.op("GatherND", row_indices)
    norms = reduce_extremum(abs(rows), [1], keepdim=True, largest=True, finite=call.finite)
    scaled_rows = where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return weight.op("ScatterND", row_indices, scaled_rows)


@register_decomposition("bucketize", "bucketize.Tensor")
def decompose_bucketize(
    op: Any, x: Tensor, boundaries: Tensor, out_int32: bool, right: bool
) -> Tensor | None:
    """Replace `bucketize` with `searchsorted` if the number of boundaries is dynamic or 0.

    Without this repair:
        `bucketize` searches only as many steps as the example's boundaries need. With no
        boundaries, its result has the input's dtype.
    """
    if isinstance(size := boundaries.numel(), int) and size:
        return None
    return torch.searchsorted(boundaries, x, out_int32=out_int32, right=right)
