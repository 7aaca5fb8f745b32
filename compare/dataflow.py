"""Data-flow analysis of an ONNX graph: the inputs and dtypes on which its outputs depend.

This module imports only onnx, because `explain` copies its source into reproducer scripts.
"""

from collections.abc import Iterable, Iterator

import onnx

LOW_PRECISION_DTYPES = {onnx.TensorProto.BFLOAT16: "bfloat16", onnx.TensorProto.FLOAT16: "float16"}
"""The names of the 16-bit float dtypes, in order of increasing precision."""
DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def find_used_inputs(model: onnx.ModelProto) -> set[str]:
    """Return the names of the graph inputs whose values, not just shapes, reach an output."""
    names, _ = _trace_dependencies(model, [output.name for output in model.graph.output])
    return names & {value.name for value in model.graph.input}


def find_low_precision(model: onnx.ModelProto, output_index: int | None = None) -> str | None:
    """Return the least precise 16-bit float dtype on any path to an output, or None.

    `output_index` indexes the flattened output tensors. All outputs are traced if it is None or if
    any graph output is a sequence.
    """
    outputs = list(model.graph.output)
    has_sequence = any(output.type.HasField("sequence_type") for output in outputs)
    if output_index is not None and not has_sequence:
        outputs = outputs[output_index : output_index + 1]
    _, dtypes = _trace_dependencies(model, [output.name for output in outputs])
    return next((name for dtype, name in LOW_PRECISION_DTYPES.items() if dtype in dtypes), None)


def _trace_dependencies(
    model: onnx.ModelProto, output_names: list[str]
) -> tuple[set[str], set[int]]:
    """Return the names and element types of the values on which `output_names` depend."""
    graph = model.graph
    producers = {name: node for node in graph.node for name in node.output if name}
    names, dtypes, pending = set(output_names), set[int](), list(output_names)
    while pending:
        producer = producers.get(pending.pop())
        for node in _iterate_nested_nodes(model, [producer] if producer else []):
            if node.op_type not in ("Shape", "Size"):
                pending += set(node.input) - names
                names.update(node.input)
                dtypes.update(_iterate_attribute_dtypes(node))
    dtypes.update(tensor.data_type for tensor in graph.initializer if tensor.name in names)
    dtypes.update(value.type.tensor_type.elem_type for value in graph.input if value.name in names)
    return names, dtypes


def _iterate_nested_nodes(
    model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]
) -> Iterator[onnx.NodeProto]:
    """Yield `nodes` and, recursively, the nodes of their subgraphs and called functions."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _iterate_nested_nodes(model, attribute.g.node)
        for function in model.functions:
            if (function.domain, function.name) == (node.domain, node.op_type):
                yield from _iterate_nested_nodes(model, function.node)


def _iterate_attribute_dtypes(node: onnx.NodeProto) -> Iterator[int]:
    for attribute in node.attribute:
        yield attribute.i if attribute.name in DTYPE_ATTRIBUTES else attribute.t.data_type
        yield from (tensor.data_type for tensor in attribute.g.initializer)
