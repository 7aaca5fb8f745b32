"""Rewriting of a 16-bit model so that a CPU stores each node's result in its declared dtype.

onnxruntime's CPU provider computes float16 nodes in float32, and keeps float32 between adjacent
nodes, which hides overflows. In a strict model, each node still computes in float32, as 16-bit
hardware does internally, but explicit casts round its result.
"""

from collections.abc import Collection
from typing import TypeGuard

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from opparity.compare.dataflow import DTYPE_ATTRIBUTES, LOW_PRECISION_DTYPES

UNROUNDED_SUFFIX = "__float32"
"""Appended to the name of a 16-bit value to name its float32 value before rounding."""

_LOW_PRECISION_DTYPES = tuple(map(ir.DataType, LOW_PRECISION_DTYPES))
# These compute nothing that needs rounding, and their types are tied to an attribute or a subgraph.
_UNCHANGED_OP_TYPES = {
    *("BitCast", "Constant", "ConstantOfShape", "If", "Loop", "Scan", "SequenceMap", "Shape"),
    *("Size", "Optional", "SequenceConstruct", "SequenceInsert", "SplitToSequence"),
    *("ConcatFromSequence", "OptionalGetElement", "SequenceAt", "SequenceEmpty"),
}


def load_typed_model(proto: onnx.ModelProto) -> ir.Model:
    """Return `proto` with its functions inlined, and with a dtype for each value, if inferable.

    ONNX cannot infer the types of a runtime's own ops, such as fused attention. Their outputs are
    assumed to have the dtype of their 16-bit inputs.
    """
    model = ir.from_proto(proto)
    common.InlinePass()(model)
    while True:
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
        if not any([_assign_output_dtypes(node) for node in model.graph.all_nodes()]):  # noqa: C419
            return model


def _assign_output_dtypes(node: ir.Node) -> bool:
    """Set the dtype of the untyped outputs of a custom op, and return whether there were any."""
    dtype = next((value.dtype for value in node.inputs if is_low_precision_value(value)), None)
    outputs = [value for value in node.outputs if value.name and value.type is None]
    if not node.domain or dtype is None:
        return False
    for value in outputs:
        is_mask_index = node.op_type == "EmbedLayerNormalization" and value.index() == 1
        value.dtype = ir.DataType.INT32 if is_mask_index else dtype
    return bool(outputs)


def is_low_precision_value(value: ir.Value | None) -> TypeGuard[ir.Value]:
    """Return whether `value` is a float16 or bfloat16 tensor."""
    if value is None or not isinstance(value.type, ir.TensorType):
        return False
    return value.dtype in _LOW_PRECISION_DTYPES


def is_rewritten(node: ir.Node) -> bool:
    """Return whether `make_strict_model` computes `node` in float32."""
    values = (*node.inputs, *node.outputs)
    return node.op_type not in _UNCHANGED_OP_TYPES and any(map(is_low_precision_value, values))


def get_node_name(node: ir.Node) -> str:
    """Return the name of `node` or, if it has none, that of its first output."""
    return node.name or str(node.outputs[0].name).removesuffix(UNROUNDED_SUFFIX)


def make_strict_model(
    typed_model: ir.Model, float32_nodes: Collection[str] = (), *, round_shared_values: bool = False
) -> ir.Model:
    """Return a copy of `typed_model` that rounds the result of each node to its declared dtype.

    It must run with graph optimizations disabled, because fusions remove casts.

    Args:
        typed_model: A result of `load_typed_model`.
        float32_nodes: The names of nodes to keep in float32, as a converter's `node_block_list`
            does: a value that one of them passes to another is not rounded.
        round_shared_values: Whether to round a value with several uses even between
            `float32_nodes`, as the files that onnxconverter-common 1.16 writes do.
    """
    model = typed_model.clone()
    unrounded_values: dict[ir.Value, ir.Value] = {}
    for node_index, node in enumerate(filter(is_rewritten, list(model.graph.all_nodes()))):
        is_float32 = get_node_name(node) in float32_nodes
        for index, value in enumerate(node.inputs):
            if value is not None and is_float32 and value in unrounded_values:
                node.replace_input_with(index, unrounded_values[value])
            elif is_low_precision_value(value):
                cast = _make_cast(value, ir.DataType.FLOAT, f"{value.name}__{node_index}_{index}")
                node.prepend(cast)
                node.replace_input_with(index, cast.outputs[0])
        for name in node.attributes.keys() & DTYPE_ATTRIBUTES:
            if node.attributes[name].value in _LOW_PRECISION_DTYPES:
                node.attributes.add(ir.AttrInt64(name, ir.DataType.FLOAT))
        for value in filter(is_low_precision_value, node.outputs):
            rounded = _round_output(node, value)
            if is_float32 and not (round_shared_values and len(rounded.uses()) > 1):
                unrounded_values[rounded] = value
    return model


def _round_output(node: ir.Node, value: ir.Value) -> ir.Value:
    """Make `value` float32, and return a cast to its declared dtype that replaces it."""
    assert value.dtype is not None
    name, value.name = str(value.name), f"{value.name}{UNROUNDED_SUFFIX}"
    cast = _make_cast(None, value.dtype, name)
    node.append(cast)
    ir.convenience.replace_all_uses_with(value, cast.outputs[0], replace_graph_outputs=True)
    cast.replace_input_with(0, value)
    cast.outputs[0].shape, value.type = value.shape, ir.TensorType(ir.DataType.FLOAT)
    return cast.outputs[0]


def _make_cast(value: ir.Value | None, dtype: ir.DataType, name: str) -> ir.Node:
    output = ir.Value(name=name, type=ir.TensorType(dtype))
    return ir.node("Cast", [value], {"to": dtype}, outputs=[output], name=f"{name}__cast")


def make_float32_model(typed_model: ir.Model) -> ir.Model:
    """Return a copy of `typed_model` with every node in float32, and the same interface."""
    return make_strict_model(typed_model, set(map(get_node_name, typed_model.graph.all_nodes())))
