"""Execution of a rewritten model, through a temporary file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from opparity.compare.rules.base import Array
from opparity.compare.runtimes import load_cached_session
from opparity.compare.runtimes.model_info import get_input_names
from opparity.compare.stored_model import save_temporarily


def run_rewritten(
    model: ir.Model | onnx.ModelProto,
    feeds_by_set: Sequence[Mapping[str, Array]],
    temp_directory: Path,
    runtime: str = "onnxruntime-noopt",
) -> list[list[Array]]:
    """Return the outputs of `model` for each input set. The errors of `runtime` propagate."""
    with save_temporarily(model, temp_directory) as stored_model:
        names = get_input_names(onnx.load_from_string(stored_model))
        session = load_cached_session(runtime, stored_model)
        return [
            list(session.run({name: x for name, x in feeds.items() if name in names}))
            for feeds in feeds_by_set
        ]
