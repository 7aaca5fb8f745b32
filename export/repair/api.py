"""The public entry points of the `repaired` exporter: `to_onnx` and `repairs`."""

import io
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import onnx
import torch

from opparity.export.repair import opsets, torch_compat
from opparity.export.repair.arguments import bind_arguments
from opparity.export.repair.repair_set import METADATA_KEY, RepairNames, RepairSet, TranslationTable


def repairs(
    only: RepairNames = None, skip: RepairNames = None, finite: bool = False
) -> TranslationTable:
    """Return the repairs as a `custom_translation_table` for `torch.onnx.export`.

    Use it to keep calling torch's exporter directly:
    `torch.onnx.export(model, args, custom_translation_table=repairs())`. The table holds only the
    repairs that replace an op's translation. Use `to_onnx` to also get those that apply during
    graph capture or optimization.

    Args:
        only: The repairs to include, as one name or several. None includes all. A name is a
            repair's, such as `"divisor-override"`, or an op's, such as `"avg_pool2d"`, which
            selects every repair of that op.
        skip: The repairs to exclude, named as in `only`.
        finite: Set to True if no NaN or infinity occurs anywhere in the model, to omit the nodes
            that handle them. This is not checked.

    Returns:
        A dict that maps each repaired torch op to its translation function.

    Raises:
        ValueError: A name in `only` or `skip` is neither a repair nor a repaired op.
    """
    return RepairSet(only, skip, finite).build_table(include_custom_ops=False)


def to_onnx(
    *args: Any,
    only: RepairNames = None,
    skip: RepairNames = None,
    finite: bool = False,
    **kwargs: Any,
) -> Any:
    """Export a model like `torch.onnx.export`, with the exporter's known faults repaired.

    The result is standard ONNX, and other exports in the process are unaffected. The repairs that
    changed the model are listed in its metadata under `opparity.repairs`, and printed unless
    `verbose=False`. A tensor that is passed twice becomes two distinct inputs.

    If `opset_version` is too low for a repair that only edge values such as NaN need, the model is
    exported without that repair, and a warning names it.

    Args:
        *args: The positional arguments of `torch.onnx.export`, such as the model, the example
            inputs and the output path.
        only: The repairs to apply, as one name or several. None applies all. A name is a repair's,
            such as `"divisor-override"`, or an op's, such as `"avg_pool2d"`, which selects every
            repair of that op.
        skip: The repairs to exclude, named as in `only`.
        finite: Set to True if no NaN or infinity occurs anywhere in the model, to omit the nodes
            that handle them. This is not checked.
        **kwargs: The keyword arguments of `torch.onnx.export`. Entries in your
            `custom_translation_table` take precedence over the repairs. With `dynamo=False`, the
            TorchScript exporter runs and no repair applies.

    Returns:
        The `torch.onnx.ONNXProgram`, or None if the TorchScript exporter ran.

    Raises:
        ValueError: A name in `only` or `skip` is neither a repair nor a repaired op.
        torch.onnx.OnnxExporterError: The export fails despite the repairs, or the model cannot be
            converted to `opset_version`. No model is written.
    """
    repair_set, arguments = RepairSet(only, skip, finite), bind_arguments(args, kwargs)
    if arguments["dynamo"]:
        program = _export_repaired(repair_set, arguments)
        applied_names = program.model.metadata_props[METADATA_KEY]
    else:
        program, applied_names = torch.onnx.export(**arguments), "none, as dynamo=False"
    if arguments["verbose"] is not False:
        print(f"[opparity] Repairs that changed the model: {applied_names}")
    if arguments["dynamo"] and arguments["f"] is not None:
        _save_program(program, arguments)
    return program


def _export_repaired(repair_set: RepairSet, arguments: Mapping[str, Any]) -> Any:
    """Translate, convert, optimize and rename, in the same order as `torch.onnx.export`.

    Renaming must come last: the optimizer renames values, and assumes that axes with the same name
    have the same size.
    """
    opset, shapes = arguments["opset_version"], arguments["dynamic_shapes"]
    unnamed_shapes, has_axis_names = torch_compat.strip_axis_names(shapes)
    translation_arguments = {
        **arguments,
        **dict.fromkeys(("f", "input_names", "output_names")),
        "optimize": False,
        "opset_version": opsets.get_translation_opset(opset),
        "dynamic_shapes": unnamed_shapes,
        "custom_translation_table": repair_set.build_table()
        | (arguments["custom_translation_table"] or {}),
    }
    export = partial(torch.onnx.export, **translation_arguments)
    program = repair_set.translate_model(export, arguments["model"])
    try:
        repair_set.finalize_program(program, opset, arguments["optimize"])
    except opsets.OpsetConversionError as error:
        if not (fallback := repair_set.make_fallback(error)):
            raise
        program = _export_repaired(fallback[0], arguments)
        warnings.warn(
            f"opset_version={opset} cannot express these repairs, so the model lacks them: "
            f"{fallback[1]}. Use a higher opset to apply them.",
            stacklevel=3,
        )
        return program
    torch_compat.rename_interface(
        program.model, arguments["input_names"], arguments["output_names"]
    )
    if has_axis_names:
        torch_compat.rename_axes(program, shapes)
    return program


def _save_program(program: Any, arguments: Mapping[str, Any]) -> None:
    """Save `program` as specified by the `torch.onnx.export` arguments."""
    if isinstance(arguments["f"], io.BytesIO):
        onnx.save(program.model_proto, arguments["f"])
        return
    program.save(
        arguments["f"],
        include_initializers=arguments["export_params"],
        keep_initializers_as_inputs=arguments["keep_initializers_as_inputs"],
        external_data=arguments["external_data"],
    )
