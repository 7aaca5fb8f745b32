"""Rewrites of opset 18 nodes for lower opsets, for which ONNX's converter has few adapters."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import onnx
import onnx_ir as ir

_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd"

# The first opset at which each op has its opset 18 semantics, provided the schema accepts the node.
_UNCHANGED_SINCE = {
    op_type: opset
    for opset, op_types in {
        7: "Abs Add And Cast Ceil Constant Div Equal Exp Floor Greater Identity LeakyRelu Less Log "
        "Mul Neg Not Or Pow PRelu Reciprocal Relu Shape Sigmoid Size Sqrt Sub Tanh Transpose Xor",
        8: "Expand Max Min Sum",
        9: "ConstantOfShape Erf IsNaN Sign Where",
        10: "IsInf Mod",
        11: "ArgMax ArgMin Clip Concat CumSum Gather GatherElements MaxPool Pad Range Reshape "
        f"Slice Squeeze Unsqueeze ReduceSum {_REDUCTIONS}",
        12: "GreaterOrEqual LessOrEqual",
    }.items()
    for op_type in op_types.split()
}
# The first opset at which these ops take their axes as an input.
_AXES_INPUT_SINCE = dict.fromkeys(_REDUCTIONS.split(), 18)
_AXES_INPUT_SINCE |= dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), 13)


def is_unchanged(node: ir.Node, opset: int) -> bool:
    """Return whether `node` is valid at `opset` without changes, and has the same semantics."""
    if opset < _UNCHANGED_SINCE.get(node.op_type, opset + 1):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    return (
        len(node.inputs) <= schema.max_input
        and node.attributes.keys() <= schema.attributes.keys()
        and has_supported_dtypes(node, opset)
    )


def has_supported_dtypes(node: ir.Node, opset: int) -> bool:
    """Return whether the node's op exists at `opset` and accepts the known dtypes of its inputs."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    # Before onnx 1.23, reading a parameter's `types` raises.
    allowed_types = {
        constraint.type_param_str: constraint.allowed_type_strs
        for constraint in schema.type_constraints
    }
    return all(
        _format_type(value) in allowed_types.get(parameter.type_str, [parameter.type_str])
        for value, parameter in zip(node.inputs, schema.inputs, strict=False)
        if value is not None and value.dtype is not None
    )


def _format_type(value: ir.Value) -> str:
    tensor = f"tensor({getattr(value.dtype, 'name', '').lower()})"
    return f"seq({tensor})" if isinstance(value.type, ir.SequenceType) else tensor


def rewrite_nodes(model: ir.Model, opset: int) -> None:
    """Replace the node forms that `opset` lacks with equivalent ones, in place."""
    for rewrite in _REWRITES:
        for node in list(model.graph.all_nodes()):
            if not node.domain:
                rewrite(node, opset)


def _insert_node(
    anchor: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any
) -> ir.Value:
    """Insert a node before `anchor`, with the metadata that identifies its source torch op."""
    node = ir.node(op_type, inputs, attributes, metadata_props=dict(anchor.metadata_props))
    node.outputs[0].name = f"{anchor.outputs[0].name}_{op_type}_{len(anchor.graph or ())}"
    anchor.prepend(node)
    return node.outputs[0]


def _change_op(node: ir.Node, op_type: str, *inputs: ir.Value | None) -> None:
    node.op_type = op_type
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def _drop_default_attributes(node: ir.Node, opset: int) -> None:
    """Drop the attributes that `opset` lacks, where they have no effect."""
    if not onnx.defs.has(node.op_type, opset):
        return
    schema_attributes = onnx.defs.get_schema(node.op_type, opset).attributes
    for name in {
        "allowzero",
        "noop_with_empty_axes",
        "select_last_index",
    } - schema_attributes.keys():
        if node.attributes.get_int(name) == 0:
            del node.attributes[name]


def _move_axes_to_attribute(node: ir.Node, opset: int) -> None:
    axes = node.inputs[1] if len(node.inputs) == 2 else None
    if axes is None or opset >= _AXES_INPUT_SINCE.get(node.op_type, 0):
        return
    tensor = ir.convenience.get_const_tensor(axes)
    if tensor is not None and tensor.size:
        node.attributes.add(ir.AttrInt64s("axes", tensor.numpy().reshape(-1).tolist()))
        node.attributes.pop("noop_with_empty_axes", None)
        node.resize_inputs(1)


def _replace_shape_range(node: ir.Node, opset: int) -> None:
    if node.op_type == "Shape" and node.attributes and opset < 15:
        limits = node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**31)
        tensors = [ir.tensor([limit], dtype=ir.DataType.INT64) for limit in limits]
        bounds = [_insert_node(node, "Constant", value=tensor) for tensor in tensors]
        node.attributes.clear()
        _change_op(node, "Slice", _insert_node(node, "Shape", *node.inputs), *bounds)


def _split_inclusive_comparison(node: ir.Node, opset: int) -> None:
    if node.op_type in ("GreaterOrEqual", "LessOrEqual") and opset < 12:
        op_types = node.op_type.removesuffix("OrEqual"), "Equal"
        _change_op(node, "Or", *[_insert_node(node, op_type, *node.inputs) for op_type in op_types])


def _expand_float_equality(node: ir.Node, opset: int) -> None:
    """Replace Equal of floats, which needs opset 11, with `not (less or greater or NaN)`."""
    if node.op_type != "Equal" or not 9 <= opset < 11:
        return
    operands = [value for value in node.inputs if value is not None]
    if any(value.dtype is not None and value.dtype.is_floating_point() for value in operands):
        terms = [_insert_node(node, "IsNaN", value) for value in dict.fromkeys(operands)]
        if operands[0] is not operands[1]:
            terms += [_insert_node(node, op_type, *operands) for op_type in ("Less", "Greater")]
        _change_op(node, "Not", reduce(partial(_insert_node, node, "Or"), terms))


def _store_constant_as_tensor(node: ir.Node, opset: int) -> None:
    if node.op_type == "Constant" and "value" not in node.attributes and opset < 12:
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        assert tensor is not None
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", tensor))


_REWRITES: tuple[Callable[[ir.Node, int], None], ...] = (
    _move_axes_to_attribute,
    _drop_default_attributes,
    _replace_shape_range,
    _split_inclusive_comparison,
    _expand_float_equality,
    _store_constant_as_tensor,
)
