"""The float tensors of one run of a graph, dequantized, and the nodes between them."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from opparity.compare.rewritten_run import run_rewritten
from opparity.compare.rules.base import Array, is_float

_CONVERSION_OP_TYPES = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
# The index of the input that holds the scale of the op's output. The zero point follows it.
_OUTPUT_SCALE_INDICES = {
    "QLinearConcat": 0,
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu"), 3),
    **dict.fromkeys(("QLinearSigmoid", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    "QGemm": 7,
}
_QUANTIZED_NAME_SUFFIX = "_quant"
"""onnxruntime's quantizer appends this to the name of a node that it replaces."""


def is_quantized(model: onnx.ModelProto) -> bool:
    """Return whether the main graph has quantized ops: QDQ, QOperator, dynamic or weight-only."""
    op_types = {*_CONVERSION_OP_TYPES, *_OUTPUT_SCALE_INDICES, "MatMulNBits"}
    return any(
        node.op_type in op_types or node.op_type.startswith("DynamicQuantize")
        for node in model.graph.node
    )


class GraphTensors:
    """The float tensors that `model` computes from `feeds`. Runtime errors propagate.

    Attributes:
        arrays: The array of each such value, in graph order. A quantized value is dequantized. A
            value that is only quantized and dequantized again is represented by that result, so
            that the error of its quantization counts for the node that produced it.
    """

    def __init__(self, model: ir.Model, feeds: Mapping[str, Array], temp_directory: Path) -> None:
        self._nodes = _find_dependent_nodes(model.graph, feeds)
        values = [
            value
            for node in self._nodes
            for value in node.outputs
            if value.name and _is_observed(node, value) and not self._is_partial_result(value)
        ]
        # The model is the caller's private copy, so it may be modified.
        model.graph.outputs[:] = values
        (arrays,) = run_rewritten(model, [feeds], temp_directory)
        self.arrays = {
            value: float_array
            for value, array in zip(values, arrays, strict=True)
            if isinstance(array, np.ndarray)
            and (float_array := _dequantize(value, array)) is not None
        }

    def _is_partial_result(self, value: ir.Value) -> bool:
        """Return whether `value` only awaits a constant bias, or the scale of an integer product.

        It is proportional to a layer's output before a folded batch norm, and would match that.
        """
        node, consumers = value.producer(), value.consumers()
        if node and any(x.op_type.endswith("Integer") for x in node.predecessors()):
            return node.op_type == "Cast"
        if len(consumers) != 1 or consumers[0].op_type != "Add":
            return False
        operands = (x for x in consumers[0].inputs if x is not None and not x.is_graph_input())
        return any(x.producer() not in self._nodes for x in operands)

    def find_segment(self, value: ir.Value, boundaries: Collection[ir.Value]) -> list[ir.Node]:
        """Return the nodes that compute `value` from `boundaries` and inputs, in graph order."""
        nodes: set[ir.Node] = set()
        pending = [value]
        while pending:
            node = pending.pop().producer()
            if node in self._nodes and node not in nodes:
                nodes.add(node)
                pending += [x for x in node.inputs if x is not None and x not in boundaries]
        return sorted(nodes, key=self._nodes.__getitem__)


def get_excludable_names(nodes: Collection[ir.Node]) -> tuple[str, ...]:
    """Return the names that `nodes` had before quantization, without the quantizer's own nodes."""
    names = (
        node.name.removesuffix(_QUANTIZED_NAME_SUFFIX)
        for node in nodes
        if node.name and node.op_type not in _CONVERSION_OP_TYPES and node.op_type != "Cast"
    )
    return tuple(name for name in names if _QUANTIZED_NAME_SUFFIX not in name)


def _find_dependent_nodes(graph: ir.Graph, input_names: Collection[str]) -> dict[ir.Node, int]:
    """Return the index of each node whose result depends on the values of the inputs."""
    values: set[ir.Value | None] = {value for value in graph.inputs if value.name in input_names}
    nodes = {}
    for index, node in enumerate(graph):
        has_subgraph = node.op_type in ("If", "Loop", "Scan")
        if has_subgraph or (node.op_type != "Shape" and not values.isdisjoint(node.inputs)):
            values.update(node.outputs)
            nodes[node] = index
    return nodes


def _is_observed(node: ir.Node, value: ir.Value) -> bool:
    """Return whether `value` may be a float tensor that no later value represents."""
    consumers = value.consumers()
    if node.op_type == "QuantizeLinear" or (value.type and type(value.type) is not ir.TensorType):
        return False
    is_only_quantized = all(consumer.op_type == "QuantizeLinear" for consumer in consumers)
    is_dequantized = any(
        successor.op_type == "DequantizeLinear"
        for consumer in consumers
        for successor in consumer.successors()
    )
    return not (is_only_quantized and is_dequantized)


def _dequantize(value: ir.Value, array: Array) -> Array | None:
    """Return `array` as float32, or None if it is neither a float nor a quantized op's output."""
    if is_float(array):
        return array.astype(np.float32, copy=False)
    node = value.producer()
    if node is None or (index := _OUTPUT_SCALE_INDICES.get(node.op_type)) is None:
        return None
    scale, zero_point = (
        None if x is None else ir.convenience.get_const_tensor(x)
        for x in (*node.inputs, None)[index : index + 2]
    )
    if scale is None:
        return None
    offset = 0 if zero_point is None else zero_point.numpy()
    return np.asarray((array.astype(np.float32) - offset) * scale.numpy(), np.float32)
