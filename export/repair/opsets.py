"""Opset conversion, including the cases in which the default exporter's conversion fails."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import version_converter

from opparity.export.repair import opset_downgrade

TRANSLATION_OPSET = 18
"""The opset at which repairs emit their nodes."""
MAX_ONNXSCRIPT_OPSET = 25
"""The highest opset to which onnxscript converts upward.

Above it, ONNX's converter runs, which first infers shapes and looks up ops at opset 18.
"""

_UNCHANGED_DOMAIN = "opparity.unchanged"


class OpsetConversionError(torch.onnx.OnnxExporterError):
    """The model cannot be converted to the requested opset.

    Attributes:
        opset: The requested opset.
        nodes: The nodes that block the conversion.
    """

    def __init__(self, message: str, opset: int = 0, nodes: Sequence[ir.Node] = ()) -> None:
        super().__init__(message)
        self.opset, self.nodes = opset, nodes

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        """Pickle without `nodes`, which reference the whole model."""
        return type(self), (str(self), self.opset)


def get_translation_opset(opset: int | None) -> int | None:
    """Return the opset to request from torch. `convert_opset` converts down from it."""
    return opset if opset is None else max(opset, TRANSLATION_OPSET)


def try_convert_opset(model: ir.Model, opset: int | None, is_repaired: bool) -> None:
    """Convert `model` to `opset` in place, or leave it unchanged if that fails.

    Unless `is_repaired`, torch's conversion is tried first, so that the result matches torch's.
    """
    if not (opset is None or is_repaired or _has_opset(model, opset) or opset > TRANSLATION_OPSET):
        version_converter.convert_version(model, opset, fallback=True)
    with suppress(OpsetConversionError):
        convert_opset(model, opset)


def convert_opset(model: ir.Model, opset: int | None) -> None:
    """Convert `model` to `opset` in place.

    Raises:
        OpsetConversionError: An op has no equivalent at `opset`. The model is unchanged.
    """
    if opset is None or _has_opset(model, opset):
        return
    converted = model.clone()
    common.RemoveUnusedNodesPass()(converted)
    if opset > MAX_ONNXSCRIPT_OPSET:
        version_converter.convert_version(converted, MAX_ONNXSCRIPT_OPSET)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(converted)
    source_opset = converted.opset_imports[""]
    if opset < source_opset:
        opset_downgrade.rewrite_nodes(converted, opset)
        for node in converted.graph.all_nodes():
            if not node.domain and opset_downgrade.is_unchanged(node, opset):
                node.domain = _UNCHANGED_DOMAIN  # The converter skips other domains.
                converted.opset_imports[_UNCHANGED_DOMAIN] = 1
    nodes = [node for node in converted.graph.all_nodes() if not node.domain]
    if not any(_has_dtype_conflict(node, source_opset, opset) for node in nodes):
        version_converter.convert_version(converted, opset, fallback=True)
    if not _has_opset(converted, opset):
        blocking_nodes = [node for node in nodes if not _is_convertible(node, source_opset, opset)]
        raise _make_conversion_error(blocking_nodes or nodes, opset)
    for node in converted.graph.all_nodes():
        node.domain = "" if node.domain == _UNCHANGED_DOMAIN else node.domain
    converted.opset_imports.pop(_UNCHANGED_DOMAIN, None)
    converted.opset_imports[""] = opset
    model.graph = converted.graph


def _has_opset(model: ir.Model, opset: int) -> bool:
    return model.opset_imports.get("", opset) == opset


def _make_conversion_error(nodes: Sequence[ir.Node], opset: int) -> OpsetConversionError:
    op_types = ", ".join(sorted({node.op_type for node in nodes}))
    message = f"asked for opset {opset}, but these ONNX ops cannot be converted to it: {op_types}"
    return OpsetConversionError(message, opset, nodes)


def _has_dtype_conflict(node: ir.Node, source_opset: int, opset: int) -> bool:
    """Return whether only `source_opset` accepts the input dtypes. ONNX's converter may miss it."""
    return opset_downgrade.has_supported_dtypes(
        node, source_opset
    ) > opset_downgrade.has_supported_dtypes(node, opset)


def _is_convertible(node: ir.Node, source_opset: int, opset: int) -> bool:
    if _has_dtype_conflict(node, source_opset, opset):
        return False
    if any(attribute.type is ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        return True  # The subgraph's nodes are checked individually.
    return _can_convert_model(_isolate_node(node, source_opset), opset)


def _isolate_node(node: ir.Node, opset: int) -> bytes:
    """Serialize a model of only `node`, with fixed names so that equal nodes give equal bytes."""
    inputs, constants = [], []
    for index, value in enumerate(node.inputs):
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        copy = value and ir.Value(name=f"input{index}", type=value.type, shape=value.shape)
        if copy is not None and tensor is not None and tensor.size <= 64:
            attributes = {"value": ir.tensor(tensor.numpy())}
            constants.append(
                ir.node("Constant", [], attributes, domain=_UNCHANGED_DOMAIN, outputs=[copy])
            )
        inputs.append(copy)
    outputs = [
        ir.Value(name=f"output{index}", type=value.type, shape=value.shape)
        for index, value in enumerate(node.outputs)
    ]
    graph = ir.Graph(
        [value for value in inputs if value is not None and value.producer() is None],
        outputs,
        nodes=[*constants, ir.node(node.op_type, inputs, dict(node.attributes), outputs=outputs)],
        opset_imports={"": opset, _UNCHANGED_DOMAIN: 1},
        name="node",
    )
    content: bytes = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    return content


@lru_cache(maxsize=1024)
def _can_convert_model(model: bytes, opset: int) -> bool:
    try:
        onnx.version_converter.convert_version(onnx.load_from_string(model), opset)
    except Exception:
        return False
    return True
