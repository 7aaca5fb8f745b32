"""Unbatched export of one module, through torch's public API only."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.export.graph_signature import ConstantArgument, InputKind

from opparity.export.exporters import Exporter, import_repairs
from opparity.export.request import ExportRequest

ExportFunction = Callable[..., Any]
"""A function with the signature of `torch.onnx.export`, with `dynamo` and the opset bound."""


def get_export_function(exporter: Exporter, opset: int | None) -> ExportFunction:
    """Return the public export function of `exporter`, with `dynamo` and `opset` bound."""
    function = import_repairs().to_onnx if exporter.applies_repairs else torch.onnx.export
    return partial(function, dynamo=exporter.dynamo, opset_version=opset)


def export_single(
    request: ExportRequest, exporter: Exporter, export: ExportFunction, file: Path | io.BytesIO
) -> torch.onnx.ONNXProgram | None:
    """Export `request` to `file`, and let the exporter's exceptions propagate.

    Returns:
        The `ONNXProgram`, or None for the TorchScript exporter.
    """
    module, names = request.make_module(), list(request.input_names)
    if not exporter.dynamo:
        pairs = zip(names, request.dynamic_axes, strict=True)
        dynamic_axes = {name: {i: f"{name}_axis{i}" for i in axes} for name, axes in pairs if axes}
        # Tracing runs the module, which may mutate its inputs.
        args = request.example_args or tuple(tensor.detach().clone() for tensor in request.inputs)
        export(module, args, file, input_names=names, dynamic_axes=dynamic_axes, **request.options)
        return None
    shapes = (request.dynamic_shapes,) if request.is_dynamic else None
    options = {"dynamic_shapes": shapes, "input_names": names, **request.options}
    args = request.example_args or request.make_example_inputs()
    program: torch.onnx.ONNXProgram = export(module, args, verbose=False, **options)
    if isinstance(file, Path):
        program.save(file, external_data=True)  # Avoids protobuf's 2 GB limit.
    else:
        onnx.save(program.model_proto, file)
    return program


def export_to_proto(
    request: ExportRequest, exporter: Exporter, export: ExportFunction
) -> onnx.ModelProto:
    """Run `export_single` in memory, and return the parsed model."""
    export_single(request, exporter, export, file := io.BytesIO())
    return onnx.load_from_string(file.getvalue())


def get_input_indices(
    request: ExportRequest, program: torch.onnx.ONNXProgram | None
) -> dict[str, int]:
    """Map each input name of the exported model to its index in the flattened arguments."""
    if program is None:
        return {name: index for index, name in enumerate(request.input_names)}
    assert program.exported_program is not None
    specs = program.exported_program.graph_signature.input_specs
    leaves = [spec.arg for spec in specs if spec.kind is InputKind.USER_INPUT]
    indices = [index for index, leaf in enumerate(leaves) if not isinstance(leaf, ConstantArgument)]
    return dict(
        zip((str(value.name) for value in program.model.graph.inputs), indices, strict=True)
    )
