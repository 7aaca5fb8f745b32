"""The private torch and onnxscript APIs that the repairs use.

Most are steps of `torch.onnx.export` that `to_onnx` must run itself, because they run before or
after the optimizer, which it replaces.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import _constant_folding as constant_folding
from onnxscript.rewriter import _DEFAULT_REWRITE_RULES as DEFAULT_REWRITE_RULES
from torch._ops import HigherOrderOperator, OpOverloadPacket
from torch.onnx._internal.exporter._dynamic_shapes import (
    convert_str_to_export_dim,
    from_dynamic_axes_to_dynamic_shapes,
)
from torch.onnx._internal.exporter._ir_passes import rename_inputs, rename_outputs

from opparity.export.exporters import IncompatibleLibraryError

__all__ = ["DEFAULT_REWRITE_RULES", "HigherOrderOperator", "OpOverloadPacket", "constant_folding"]


def get_fx_node(node: ir.Node) -> Any:
    """Return the FX node that the exporter translated to `node`, or None."""
    # The exporter sets both on each node. Without this check, dtype repairs would silently stop.
    if "node" not in node.meta and "pkg.torch.onnx.fx_node" in node.metadata_props:
        raise IncompatibleLibraryError("the exporter no longer links ONNX nodes to FX nodes")
    return node.meta.get("node")


def convert_dynamic_axes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `dynamic_shapes`, `args` and `kwargs` that are equivalent to `dynamic_axes`.

    Raises:
        RuntimeError: `dynamic_axes` is malformed or does not match the inputs.
    """
    try:
        converted = from_dynamic_axes_to_dynamic_shapes(
            arguments["model"],
            arguments["args"],
            arguments["kwargs"],
            dynamic_axes=arguments["dynamic_axes"],
            input_names=arguments["input_names"],
            output_names=set(arguments["output_names"] or ()),
        )
    except Exception as error:
        raise RuntimeError(
            "Failed to convert 'dynamic_axes' to 'dynamic_shapes'. "
            "Please provide 'dynamic_shapes' directly."
        ) from error
    return dict(zip(("dynamic_shapes", "args", "kwargs"), converted, strict=True))


def strip_axis_names(dynamic_shapes: Any) -> tuple[Any, bool]:
    """Return `dynamic_shapes` with `Dim.DYNAMIC` for each string, and whether it names an axis."""
    if dynamic_shapes is None:
        return None, False
    return convert_str_to_export_dim(dynamic_shapes)


def rename_axes(program: Any, dynamic_shapes: Any) -> None:
    """Rename the dynamic axes of an `ONNXProgram` to their names in `dynamic_shapes`."""
    program._rename_dynamic_axes(dynamic_shapes)


def rename_interface(
    model: ir.Model, input_names: Sequence[str] | None, output_names: Sequence[str] | None
) -> None:
    """Rename the graph's inputs and outputs, and any other value whose name then collides.

    Raises:
        ValueError: `input_names` or `output_names` contains a duplicate.
    """
    if not (input_names or output_names):
        return
    rename_inputs(model, input_names or ())
    rename_outputs(model, output_names or ())
    common.NameFixPass()(model)
