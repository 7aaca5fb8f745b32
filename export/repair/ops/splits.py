"""Repairs of ops that split a tensor or join several."""

from functools import reduce
from typing import Any

import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint

from opparity.export.repair.expression import BFLOAT16, Expr
from opparity.export.repair.registry import (
    register_decomposition,
    register_rewrite,
    register_translation,
)
from opparity.export.repair.translation import OpCall


@register_translation("joined-operands", "cat concat concatenate stack", is_wrapper=True)
def translate_join(call: OpCall, tensors: Any, dim: int) -> Any:
    """Promote the operands to a common dtype, and omit the empty vectors that `cat` ignores.

    Without this repair:
        `stack`, `concat` and `concatenate` of mixed dtypes give an invalid model, and so does
        `cat` of an empty vector and two tensors. `cat` of only empty vectors does not export.
    """
    if not isinstance(tensors, list):  # It is an ONNX sequence, whose tensors have one dtype.
        return call.translate_default()
    dtype = from_torch_dtype(
        reduce(torch.promote_types, (to_torch_dtype(x.dtype) for x in tensors))
    )
    operands = [x for x in tensors if call.op == "stack" or x.dims != [0]]
    if not operands:
        return tensors[0].to(dtype).op("Identity")
    if len(operands) in (1, len(tensors)) and all(x.dtype == dtype for x in operands):
        return call.translate_default()
    return call.translate_default([x.to(dtype) for x in operands], dim)


@register_translation(
    "bfloat16-sequence", "atleast_1d.Sequence atleast_2d.Sequence atleast_3d.Sequence"
)
def translate_atleast_sequence(call: OpCall, tensors: list[Expr]) -> Any:
    """Add the missing axes to each tensor, without an ONNX sequence.

    Without this repair:
        For bfloat16 or mixed dtypes, `atleast_2d` of several tensors gives an invalid model, and
        so do `hstack` and the related joins.
    """
    dtypes = {x.dtype for x in tensors}
    if len(dtypes) == 1 and BFLOAT16 not in dtypes:
        return call.translate_default()
    new_axes = {"1": [[0]], "2": [[0, 1], [0]], "3": [[0, 1, 2], [0, 2], [2]]}[call.op[-2]]
    return [
        x.op("Unsqueeze", new_axes[len(x.dims)])
        if len(x.dims) < len(new_axes)
        else x.op("Identity")
        for x in tensors
    ]


@register_decomposition("split-count", "split.Tensor unsafe_split.Tensor chunk")
def decompose_split(op: Any, x: Tensor, size_or_count: Any, dim: int) -> Any:
    """Split a dynamic or empty axis into as many chunks as in the example.

    Without this repair:
        Where a dynamic axis needs more chunks than in the example, `split` and `chunk` drop the
        rest in silence. ONNX has a fixed number of outputs, so the repaired model fails to run
        there if it uses the last chunk. A `split` of an empty axis gives an invalid model.
    """
    size, is_chunk = x.shape[dim], op is torch.ops.aten.chunk.default
    if isinstance(size, int):
        return [x[...]] if size == 0 and not is_chunk else None
    chunk_size = (size + size_or_count - 1) // size_or_count if is_chunk else size_or_count
    chunk_count = optimization_hint((size + chunk_size - 1) // chunk_size)
    *starts, last_start = (index * chunk_size for index in range(chunk_count))
    chunks = [torch.ops.aten.slice(x, dim, start, start + chunk_size) for start in starts]
    remainder = torch.ops.aten.slice(x, dim, last_start) if starts else x
    # At a size that needs another count, this is not the remainder's size, so the runtime raises.
    last_size = torch.sym_max(torch.sym_min(remainder.shape[dim], chunk_size), 1)
    return [*chunks, *remainder.split_with_sizes([last_size], dim)]


@register_rewrite("dynamic-sections", "tensor_split", on_aten_ops=True)
def rewrite_tensor_split(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute the bounds of each section from the dynamic size.

    Without this repair:
        On a dynamic axis, `tensor_split` distributes the remainder as in the example at every size.
    """
    arguments = dict(zip(("sections", "dim"), args, strict=False)) | kwargs
    count, dim = arguments.get("sections"), arguments.get("dim", 0)
    if not (isinstance(count, int) and isinstance(size := input.shape[dim], torch.SymInt)):
        return None
    bounds = [
        index * (size // count) + torch.sym_min(index, size % count) for index in range(count)
    ]
    return tuple(
        torch.ops.aten.slice(input, dim, start, end)
        for start, end in zip(bounds, [*bounds[1:], size], strict=True)
    )
