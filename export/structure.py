"""A canonical form of ONNX models, for testing whether two exports are equivalent."""

from itertools import count
from typing import Any

import onnx


def extract_structure(model: onnx.ModelProto) -> list[Any]:
    """Return a comparable description of `model` that omits names and metadata."""
    opsets = sorted((entry.domain, entry.version) for entry in model.opset_import)
    graph_rows = _describe_graph(model.graph, {}, count())
    return [model.ir_version, opsets, len(model.functions), graph_rows]


def _describe_graph(
    graph: onnx.GraphProto, outer_values: dict[str, Any], value_ids: count[int]
) -> list[Any]:
    """Return one row per input and per node of `graph`, followed by a row of its outputs.

    An initializer is identified by its content, and any other value by the next of `value_ids`.
    `outer_values` holds the identifiers of the values in the enclosing graphs, by name.
    """
    values_by_name = outer_values | {
        tensor.name: _describe_tensor(tensor) for tensor in graph.initializer
    }
    types = {value.name: value.type for value in (*graph.value_info, *graph.input, *graph.output)}

    def define_value(name: str) -> Any:
        values_by_name[name] = next(value_ids)
        tensor_type = types[name].tensor_type if name in types else onnx.TypeProto.Tensor()
        dims = [
            dim.dim_value if dim.HasField("dim_value") else None for dim in tensor_type.shape.dim
        ]
        return tensor_type.elem_type, dims

    def describe_attribute(attribute: onnx.AttributeProto) -> Any:
        if attribute.HasField("g"):
            return attribute.name, _describe_graph(attribute.g, values_by_name, value_ids)
        if attribute.HasField("t"):
            return attribute.name, _describe_tensor(attribute.t)
        return attribute.name, attribute.SerializeToString()

    rows: list[Any] = [define_value(value.name) for value in graph.input]
    for node in graph.node:
        inputs = [values_by_name.get(name) for name in node.input]
        attributes = [describe_attribute(attribute) for attribute in node.attribute]
        outputs = list(map(define_value, node.output))
        rows.append((node.domain, node.op_type, inputs, attributes, outputs))
    return [*rows, [values_by_name.get(value.name) for value in graph.output]]


def _describe_tensor(tensor: onnx.TensorProto) -> Any:
    return tensor.data_type, list(tensor.dims), onnx.numpy_helper.to_array(tensor).tobytes()
