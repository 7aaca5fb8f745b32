"""Separation of a model's weights from the constants that the optimizer makes initializers."""

from collections.abc import Collection
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common

# The name suffixes of the weights that the optimizer's convolution fusions create.
_FUSED_SUFFIXES = ("_bias", "_offset", "_scaled")
# For each op type that ignores the elements of some input: how many leading inputs it does read.
_DATA_INPUT_COUNTS = {"Shape": 0, "Size": 0, "CastLike": 1}


def find_weight_names(model: ir.Model) -> set[str | None]:
    """Return the names of an unoptimized model's initializers and of all values derived from them.

    A value that the optimizer folds into an initializer keeps its name.
    """
    names: set[str | None] = set(model.graph.initializers)
    for node in model.graph.all_nodes():
        data_inputs = node.inputs[: _DATA_INPUT_COUNTS.get(node.op_type)]
        if any(value is not None and value.name in names for value in data_inputs):
            names.update(value.name for value in node.outputs)
    return names


def deduplicate_separately(model: ir.Model, weight_names: Collection[str | None]) -> None:
    """Merge equal initializers, but never a constant with a weight, which a caller may override."""
    initializers, constants = model.graph.initializers, _find_constants(model, weight_names)
    for name in constants:
        initializers.pop(name)
    common.DeduplicateInitializersPass()(model)
    weights = dict(initializers)
    initializers.clear()
    initializers.update(constants)
    common.DeduplicateInitializersPass()(model)
    initializers.update(weights)


def protect_constants(program: Any, weight_names: Collection[str | None]) -> None:
    """Make `program.save` strip only weights, and list only weights as graph inputs."""
    program.save = partial(_save_program, program, weight_names)


def _save_program(
    program: Any, weight_names: Collection[str | None], destination: Any, **options: Any
) -> None:
    model = program.model
    if options.get("keep_initializers_as_inputs") or not options.get("include_initializers", True):
        model = _embed_constants(model.clone(), weight_names)
    torch.onnx.ONNXProgram(model, None).save(destination, **options)


def _embed_constants(model: ir.Model, weight_names: Collection[str | None]) -> ir.Model:
    """Replace each initializer that is not a weight with a Constant node, in place."""
    nodes = []
    for name, value in _find_constants(model, weight_names).items():
        model.graph.initializers.pop(name)
        nodes.append(ir.node("Constant", [], {"value": value.const_value}, outputs=[value]))
    if len(model.graph):
        model.graph.insert_before(model.graph[0], nodes)
    else:
        model.graph.extend(nodes)
    return model


def _find_constants(model: ir.Model, weight_names: Collection[str | None]) -> dict[str, ir.Value]:
    return {
        name: value
        for name, value in model.graph.initializers.items()
        if name not in weight_names and not name.endswith(_FUSED_SUFFIXES)
    }
