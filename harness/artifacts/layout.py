"""Reading and writing of one case's files: `model.onnx` and a directory for each input set."""

import json
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import onnx

from opparity.artifacts.manifest import Entry
from opparity.compare.outputs import ReferenceRun, UpcastDtype
from opparity.compare.rules import Rule, default
from opparity.compare.rules.base import Array, is_float
from opparity.compare.rules.torch import TOLERANCES
from opparity.compare.runtimes.model_info import get_input_names
from opparity.compare.runtimes.tensor_files import parse_proto, write_tensor
from opparity.compare.stored_model import parse_model
from opparity.compare.verification import Expectation
from opparity.core.errors import OpparityError, wrap_errors
from opparity.core.files import read_bytes


def get_data_set_directory(case_directory: Path, index: int, expects_error: bool) -> Path:
    """Return the directory that holds the tensors of input set `index`.

    ONNX's backend test runner cannot expect an error. If `expects_error` is true, the name starts
    with `must_raise`, which that runner ignores.
    """
    return case_directory / f"{'must_raise' if expects_error else 'test_data_set'}_{index}"


def write_case(
    case_directory: Path,
    model_bytes: bytes,
    expectation: Expectation,
    input_formats: Sequence[str] = (),
) -> tuple[tuple[UpcastDtype, ...], tuple[tuple[int, int], ...]]:
    """Create `case_directory` and write the model, tolerances, inputs and expected outputs.

    Args:
        case_directory: The directory to create.
        model_bytes: The serialized ONNX model.
        expectation: The eager reference runs and the precision rule.
        input_formats: Formats to write the inputs in besides `.pb`: `npy` or `bin`.

    Returns:
        The values of `Entry.wider` and `Entry.tie_axes`.
    """
    model = onnx.load_from_string(model_bytes)
    for node in model.graph.node:
        del node.metadata_props[:]  # These hold stack traces with local file paths.
        node.ClearField("doc_string")
    case_directory.mkdir()
    (case_directory / "model.onnx").write_bytes(model.SerializeToString())
    rule, reference_runs = expectation.rule, expectation.reference_runs
    _write_tolerances(case_directory, rule, reference_runs[0].expected)
    upcast_outputs = (
        {} if expectation.expects_error else _collect_upcast_outputs(reference_runs, rule)
    )
    output_names = dict(enumerate(value.name for value in model.graph.output))
    sort_keys = [run.get_sort_keys() for run in reference_runs]
    tie_axes = set.intersection(
        *({(i, axis) for i, (_, axis) in keys.items()} for keys in sort_keys)
    )
    for run_index, run in enumerate(reference_runs):
        data_set_directory = get_data_set_directory(
            case_directory, run_index, expectation.expects_error
        )
        data_set_directory.mkdir()
        inputs = {name: run.inputs[name] for name in get_input_names(model)}
        for suffix, (index, name) in product(("pb", *input_formats), enumerate(inputs)):
            write_tensor(data_set_directory / f"input_{index}.{suffix}", inputs[name], name)
        if "bin" in input_formats:
            outputs = dict(zip(output_names.values(), run.expected, strict=False))
            layouts = {"inputs": _describe_tensors(inputs), "outputs": _describe_tensors(outputs)}
            (data_set_directory / "tensors.json").write_text(json.dumps(layouts, indent=1))
        arrays_by_prefix = {"output": run.expected} | {
            dtype: runs[run_index] for dtype, runs in upcast_outputs.items()
        }
        for prefix, arrays in arrays_by_prefix.items():
            for index, array in enumerate(arrays):
                write_tensor(
                    data_set_directory / f"{prefix}_{index}.pb", array, output_names.get(index)
                )
        for index, _ in tie_axes:
            write_tensor(data_set_directory / f"keys_{index}.pb", sort_keys[run_index][index][0])
    return tuple(upcast_outputs), tuple(sorted(tie_axes))


def _collect_upcast_outputs(
    reference_runs: Sequence[ReferenceRun], rule: Rule
) -> dict[UpcastDtype, list[Sequence[Array]]]:
    """Return each run's upcast outputs, for only those dtypes that could change a verdict."""
    outputs_by_dtype: dict[UpcastDtype, list[Sequence[Array]]] = {}
    dtype: UpcastDtype
    for dtype in ("float32", "float64"):
        outputs = [run.get_upcast_outputs(dtype) or run.expected for run in reference_runs]
        pairs = (
            pair
            for run, upcast in zip(reference_runs, outputs, strict=True)
            for pair in zip(run.expected, upcast, strict=True)
        )
        if dtype == "float32":
            is_needed = any(
                not np.array_equal(expected, upcast, equal_nan=True) for expected, upcast in pairs
            )
        else:
            is_needed = any(default.may_tolerate(*pair, rule.prec, rule.prec16) for pair in pairs)
        if is_needed:
            outputs_by_dtype[dtype] = outputs
    return outputs_by_dtype


def _describe_tensors(tensors: Mapping[str, Array]) -> list[dict[str, object]]:
    """Return each tensor's name, dtype and shape, which a raw `.bin` file does not store."""
    return [{"name": name, "dtype": x.dtype.name, "shape": x.shape} for name, x in tensors.items()]


def _write_tolerances(case_directory: Path, rule: Rule, outputs: Sequence[Array]) -> None:
    """Write the `rtol` and `atol` that best approximate `rule`.

    ONNX's backend test runner reads `data.json`, and onnxruntime's test runner reads `config.txt`.
    """
    tolerances = [(0.0, 0.0)]
    for output in filter(is_float, outputs) if rule.name != "exact" else ():
        precision = default.get_precision(output, rule.prec, rule.prec16)
        tolerances.append(
            TOLERANCES.get(output.dtype.name, (0, 0))
            if rule.name == "torch"
            else (precision, precision)
        )
    rtol, atol = map(max, zip(*tolerances, strict=True))
    (case_directory / "data.json").write_text(json.dumps({"rtol": rtol, "atol": atol}))
    config = f"per_sample_tolerance: {atol}\nrelative_per_sample_tolerance: {rtol}\n"
    (case_directory / "config.txt").write_text(config)


def read_case(
    root: Path, entry: Entry, rule_name: str | None, min_snr: float | None
) -> tuple[bytes, Expectation]:
    """Read the serialized model and the expected outputs of `entry` from the export in `root`.

    If `rule_name` is not None, it overrides the precision rule recorded in `entry`.

    Raises:
        OpparityError: A file is missing or damaged, or the rule is invalid.
    """
    case_directory = root / entry.folder
    model_bytes = read_bytes(case_directory / "model.onnx")
    input_names = _parse_input_names(case_directory / "model.onnx", model_bytes)
    expected_prefix: str = "output"
    upcast_prefixes: dict[UpcastDtype, str] = {dtype: dtype for dtype in entry.wider}
    if entry.precise:
        expected_prefix, upcast_prefixes = "eager", {"float32": "output"}
    reference_runs = []
    for run_index in range(entry.samples):
        data_set_directory = get_data_set_directory(case_directory, run_index, entry.raises)
        input_arrays = _read_tensors(data_set_directory, "input", len(input_names))
        inputs = dict(zip(input_names, input_arrays, strict=True))
        expected = _read_tensors(data_set_directory, expected_prefix, entry.outputs)
        upcast_outputs = {
            dtype: _read_tensors(data_set_directory, upcast_prefixes[dtype], entry.outputs)
            for dtype in upcast_prefixes
        }
        if any(
            [x.shape for x in outputs] != [x.shape for x in expected]
            for outputs in upcast_outputs.values()
        ):
            raise OpparityError(
                f"{data_set_directory} is damaged: its expected outputs differ in shape"
            )
        sort_keys = {
            i: (_read_tensor(data_set_directory / f"keys_{i}.pb"), axis)
            for i, axis in entry.tie_axes
        }
        reference_runs.append(ReferenceRun(inputs, expected, upcast_outputs.get, sort_keys.copy))
    with wrap_errors(ValueError, f"case {entry.case}"):
        rule = Rule(rule_name or entry.rule, entry.prec, entry.prec16, min_snr)
    return model_bytes, Expectation(reference_runs, rule, entry.raises, entry.raises_for_values)


def _parse_input_names(path: Path, model_bytes: bytes) -> list[str]:
    """Validate the model read from `path`, and return the names of its inputs."""
    with wrap_errors(ValueError, f"{path} is truncated or damaged"):
        model = parse_model(model_bytes)
    if any(tensor.external_data for tensor in model.graph.initializer):
        raise OpparityError(f"{path} uses external data, which `opparity run` does not support")
    return get_input_names(model)


def _read_tensors(directory: Path, prefix: str, tensor_count: int) -> list[Array]:
    return [_read_tensor(directory / f"{prefix}_{index}.pb") for index in range(tensor_count)]


def _read_tensor(path: Path) -> Array:
    with wrap_errors(ValueError, f"{path} is truncated or damaged"):
        return parse_proto(read_bytes(path))
