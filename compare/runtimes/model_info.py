"""Model inspection that runtimes use to build their feeds, errors and notes."""

import re
from collections.abc import Collection

import onnx

from opparity.compare.runtimes import Unsupported

_NO_KERNEL_PATTERN = re.compile(
    r"(?:implementation for|kernel for) (?:\w+\.)*(\w+)\(\d+\)(?: node with name '([^']*)')?"
)
# Ops that create an arbitrarily large tensor from shape inputs, and so are not shape computations.
_FILL_OPS = ("ConstantOfShape", "Expand", "Range", "Tile")


def parse_missing_kernel(model: bytes, error: Exception) -> Unsupported | None:
    """Return an `Unsupported` if onnxruntime's `error` reports a missing kernel, or else None."""
    if match := _NO_KERNEL_PATTERN.search(str(error)):
        return make_no_kernel_error(model, [match[1]], match[2] or "")
    not_implemented = re.search(r"NOT_IMPLEMENTED|ERROR_CODE: 9\b", str(error))
    if not_implemented and (match := re.search(r"running (\w+) node", str(error))):
        return make_no_kernel_error(model, [match[1]])
    return None


def find_shape_nodes(model: bytes) -> set[str]:
    """Return the names of the nodes that compute only on shapes and constants.

    Nodes that produce a graph output are excluded.
    """
    graph = onnx.load_from_string(model).graph
    shape_value_names = {"", *(tensor.name for tensor in graph.initializer)}
    output_names, node_names = {output.name for output in graph.output}, set()
    for node in graph.node:
        has_only_shape_inputs = node.op_type not in _FILL_OPS and shape_value_names.issuperset(
            node.input
        )
        if (has_only_shape_inputs or node.op_type in ("Shape", "Size")) and output_names.isdisjoint(
            node.output
        ):
            shape_value_names.update(node.output)
            node_names.add(node.name)
    return node_names - {""}


def make_no_kernel_error(
    model: bytes, op_types: Collection[str], node_name: str = ""
) -> Unsupported:
    """Return an `Unsupported` that names each of `op_types` with its input dtype."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    type_by_name = {tensor.name: tensor.data_type for tensor in graph.initializer} | {
        value.name: value.type.tensor_type.elem_type
        for value in (*graph.input, *graph.value_info, *graph.output)
    }

    def describe_op(op_type: str) -> str:
        nodes = [node for node in graph.node if node.op_type == op_type]
        nodes = [node for node in nodes if node.name == node_name] or nodes
        # The first input of Where is its condition, so use the last. For a node that the runtime
        # inserted, fall back to the graph inputs.
        input_names = nodes[0].input[-1 if op_type == "Where" else 0 :] if nodes else []
        names = (*input_names, *(value.name for value in graph.input))
        if element_type := next(filter(None, map(type_by_name.get, names)), None):
            return f"{op_type} on {onnx.helper.tensor_dtype_to_np_dtype(element_type)}"
        return op_type

    return Unsupported(f"no kernel for {', '.join(map(describe_op, sorted(op_types)))}")


def get_io_dtypes(model: bytes) -> set[str]:
    """Return the NumPy names of the dtypes of the graph's inputs and outputs."""
    graph = onnx.load_from_string(model).graph
    element_types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return {
        onnx.helper.tensor_dtype_to_np_dtype(element_type).name
        for element_type in element_types
        if element_type
    }


def get_input_names(model: onnx.ModelProto) -> list[str]:
    """Return the graph inputs, without the initializers that graphs below opset 9 also list."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    return [value.name for value in model.graph.input if value.name not in initializer_names]


def build_minimal_model() -> bytes:
    """Return a one-node model that every device supports, to test whether a device starts."""
    text = (
        '<ir_version: 10, opset_import: ["" : 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    )
    return bytes(onnx.parser.parse_model(text).SerializeToString())
