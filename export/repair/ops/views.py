"""Repairs of views and of ops that copy or rearrange elements."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._pytree import tree_leaves, tree_map

from opparity.export.repair import export_context
from opparity.export.repair.expression import (
    INT64,
    UINT8,
    Expr,
    arange,
    make_constant,
    make_vector,
    to_expr,
)
from opparity.export.repair.registry import register_decomposition, register_translation
from opparity.export.repair.tensors import fill_like, repeat_elements, reshape, slice_axis
from opparity.export.repair.translation import OpCall


@register_translation("unchanged-view", "squeeze.dim flip prims::view_of")
def translate_unchanged_view(call: OpCall, x: Expr, *args: Any) -> Any:
    """Translate a view that leaves its input unchanged to Identity.

    Without this repair:
        `squeeze` of an axis whose size is not 1, and `flip` of a 0-d input, give an invalid model.
        `squeeze` of several such axes does not export.
    """
    if call.op == "squeeze":
        is_unchanged = x.dims and x.dims[args[0]] not in (1, None)
    else:
        is_unchanged = call.op == "view_of" or (not x.dims and args[0])
    return x.op("Identity") if is_unchanged else call.translate_default()


@register_decomposition("dynamic-squeeze", "squeeze.dim")
def decompose_dynamic_squeeze(op: Any, x: Tensor, dim: int) -> Tensor | None:
    """Keep a dynamic axis unless its size in the example is 1, as the rest of the graph assumes.

    Without this repair:
        `squeeze` of a dynamic axis gives an invalid model.
    """
    is_dynamic = x.ndim and isinstance(x.shape[dim], torch.SymInt)
    return x[...] if is_dynamic and optimization_hint(x.shape[dim]) != 1 else None


@register_translation("broadcast-copy", "copy")
def translate_broadcast_copy(call: OpCall, x: Expr, src: Any, *args: Any) -> Any:
    """Broadcast the source of a copy to the shape of its destination.

    Without this repair:
        After `x.copy_(y)`, `x` has the shape of `y`.
    """
    if not isinstance(src, Expr) or src.value.shape == x.value.shape:
        return call.translate_default()
    return src.to(x.dtype).op("Expand", x.get_sizes())


@register_decomposition(
    "empty-result", "pad im2col view_copy native_group_norm embedding_bag.padding_idx"
)
def decompose_empty_result(op: Any, *args: Any) -> Any:
    """Create the results directly if an input is empty and they are all empty too.

    Without this repair:
        For an empty batch, `unfold`, `view_copy`, `native_group_norm`, `embedding_bag` and a
        `circular` pad give a model that is invalid or fails to run.
    """

    def is_empty(x: Any) -> bool:
        return isinstance(x, Tensor) and any(isinstance(n, int) and n == 0 for n in x.shape)

    if not any(map(is_empty, args)) or (op is torch.ops.aten.pad.default and args[2] != "circular"):
        return None
    results = op.overloadpacket(*args)  # Unlike `op` itself, this is not decomposed again.
    return (
        tree_map(lambda x: args[0].new_zeros(x.shape, dtype=x.dtype), results)
        if is_empty(tree_leaves(results)[0])
        else None
    )


@register_translation("repeat-interleave", "repeat_interleave.self_int repeat_interleave.Tensor")
def translate_repeat_interleave(call: OpCall, x: Expr, *args: Any) -> Any:
    """Translate `repeat_interleave` for dynamic, zero or int32 counts, and for an empty input.

    Without this repair:
        `repeat_interleave` ignores a count of 0, and fails for a count that is a dynamic size, for
        int32 counts, for counts with `output_size` and for an empty input.
    """
    if "dim" not in call.arguments:  # `x` holds the counts.
        if x.dims == [0]:
            return x.op("Identity")
        if x.dtype == INT64 and call.arguments["output_size"] is None:
            return call.translate_default()
        # Each output element is the number of runs that end at or before it.
        ends = x.to(INT64).op("CumSum", 0)
        end_counts = make_constant(0, INT64).op("Expand", slice_axis(ends, 0, -1) + 1)
        end_counts = end_counts.op("ScatterElements", ends, fill_like(ends, 1), reduction="add")
        return slice_axis(end_counts.op("CumSum", 0), 0, 0, -1).to(x.dtype)
    count, dim = call.arguments["repeats"], call.arguments["dim"]
    if isinstance(count, int) and count and 0 not in x.dims:
        return call.translate_default()
    if dim is None:
        x = x.op("Reshape", [-1]).with_dims([None])
    # onnxruntime removes an Expand from size 1 to size 0.
    return slice_axis(x, dim or 0, 0, 0) if count == 0 else repeat_elements(x, dim or 0, count)


@register_translation("dynamic-roll", "roll")
def translate_dynamic_roll(call: OpCall, x: Expr, shifts: Any, dims: Any) -> Any:
    """Roll by shifts that are computed at run time.

    Without this repair:
        `roll` by a shift that is derived from a dynamic size does not export, as in `fftshift`.
    """
    if not any(isinstance(shift, Expr) for shift in shifts):
        return call.translate_default()
    rolled = x if dims else x.op("Reshape", [-1]).with_dims([None])
    sizes = [rolled.get_size(axis) for axis in dims or [0]]
    for shift, axis, size in zip(shifts, dims or [0], sizes, strict=True):
        start = -to_expr(shift, INT64) % size.max(1)
        rolled = slice_axis(rolled, axis, start).op(
            "Concat", slice_axis(rolled, axis, 0, start), axis=axis
        )
    return rolled if dims else reshape(rolled, [x.get_sizes()])


def _locate_diagonal(x: Expr, offset: int, dim1: int, dim2: int) -> tuple[list[int], Expr]:
    """Return a permutation that moves `dim1` and `dim2` first, and the diagonal's coordinates."""
    axes = [dim1 % len(x.dims), dim2 % len(x.dims)]
    first_row, first_column = max(-offset, 0), max(offset, 0)
    length = (x.get_size(dim1) - first_row).min(x.get_size(dim2) - first_column).max(0)
    coordinates = arange(length).op("Unsqueeze", [1]) + make_vector([first_row, first_column])
    return axes + [axis for axis in range(len(x.dims)) if axis not in axes], coordinates


@register_translation("diagonal", "diagonal diagonal_copy", for_edge_values=True)
def translate_diagonal(call: OpCall, x: Expr, *args: Any) -> Any:
    """Gather the elements of the diagonal.

    Without this repair:
        `diagonal` multiplies by an identity matrix, so NaN or an infinity elsewhere turns the
        diagonal into NaN. For uint8 it gives an invalid model.
    """
    if x.dtype != UINT8 and (call.finite or not x.is_float):
        return call.translate_default()
    permutation, coordinates = _locate_diagonal(x, *args)
    if coordinates.constant_value is not None and not coordinates.constant_value.size:
        return (
            call.translate_default(self=x.to(INT64)).to(x.dtype)
            if x.dtype == UINT8
            else call.translate_default()
        )
    diagonal = x.op("Transpose", perm=permutation).op("GatherND", coordinates)
    return diagonal.op("Transpose", perm=[*range(1, len(x.dims) - 1), 0])


@register_translation("diagonal-scatter", "diagonal_scatter")
def translate_diagonal_scatter(call: OpCall, x: Expr, src: Expr, *args: Any) -> Any:
    """Scatter `src` to the coordinates of the diagonal.

    Without this repair:
        `diagonal_scatter` does not export, nor does an assignment to `x.diagonal()`.
    """
    permutation, coordinates = _locate_diagonal(x, *args)
    updates = src.to(x.dtype).op("Transpose", perm=[len(src.dims) - 1, *range(len(src.dims) - 1)])
    result = x.op("Transpose", perm=permutation).op("ScatterND", coordinates, updates)
    return result.op("Transpose", perm=list(map(permutation.index, range(len(x.dims)))))


@register_translation("strided-storage", "as_strided as_strided_scatter")
def translate_as_strided(call: OpCall, x: Expr, *args: Any) -> Any:
    """Apply the strides to the input's elements in their memory order.

    Without this repair:
        `as_strided` of a transposed or sliced tensor reads the wrong elements. The repair refuses
        an input that does not fill its storage. `as_strided_scatter` has no translation.
    """
    order, input_offset = export_context.get_memory_layout(x.value)
    offset = call.arguments["storage_offset"]
    is_shifted = offset is not None and (isinstance(input_offset, torch.SymInt) or input_offset > 0)
    if is_shifted and isinstance(input_offset, torch.SymInt):
        raise NotImplementedError("storage_offset is given for an input whose own is dynamic")
    offset = offset - input_offset if is_shifted else offset or 0
    if isinstance(offset, int) and offset < 0:
        raise NotImplementedError("storage_offset precedes the input's first element")
    if call.op == "as_strided":
        if order == sorted(order) and not is_shifted:
            return call.translate_default()
        return call.translate_default(self=x.op("Transpose", perm=order), storage_offset=offset)
    indices = make_constant(0, INT64) + offset
    for size, stride in zip(call.arguments["size"], call.arguments["stride"], strict=True):
        indices = indices.op("Unsqueeze", [-1]) + arange(size) * stride
    storage = x.op("Transpose", perm=order) if order else x
    result = storage.op("Reshape", [-1]).op(
        "ScatterElements", indices.op("Reshape", [-1]), args[0].op("Reshape", [-1])
    )
    result = reshape(result, [x.get_size(axis) for axis in order])
    return (
        result.op("Transpose", perm=list(map(order.index, range(len(order))))) if order else result
    )
