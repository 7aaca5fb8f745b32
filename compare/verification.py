"""Verification of one model: the ONNX checker, the runtime and the output comparison."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx

from opparity.compare.dataflow import find_low_precision
from opparity.compare.error_messages import summarize_error
from opparity.compare.outputs import ReferenceRun, RunPairs, compare_outputs, format_shape
from opparity.compare.rules import Rule
from opparity.compare.rules.base import Array
from opparity.compare.runtimes import (
    Loader,
    MissingOutputError,
    RuntimeCrashError,
    RuntimeTimeoutError,
    RuntimeUnavailableError,
    Session,
    Unsupported,
)
from opparity.compare.runtimes.model_info import get_input_names
from opparity.compare.runtimes.tensor_files import to_output_arrays
from opparity.compare.status import Stage, Status, Verdict, add_run_outcome, make_failure
from opparity.compare.stored_model import get_path_or_bytes

# ONNX ops whose output elements depend on inputs at other indices, even if the shapes are equal.
_NON_ELEMENTWISE_PATTERN = re.compile(
    "Pool|GridSample|Conv|MatMul|Gemm|Gather|Scatter|Reduce|Softmax|Normalization"
)

_STATUS_BY_ERROR_TYPE = {
    Unsupported: Status.RUNTIME_UNSUPPORTED,
    RuntimeCrashError: Status.CRASH,
    RuntimeTimeoutError: Status.TIMEOUT,
    MissingOutputError: Status.RUNTIME_ERROR,
}
"""Runtime errors that have a fixed status and never count as an expected error."""

StageCallback = Callable[[Stage, Verdict | None], None]
"""A callback invoked before each stage, with the failure of an earlier stage or None."""


@dataclass(frozen=True)
class Expectation:
    """The reference runs and the rule against which a model is verified."""

    reference_runs: Sequence[ReferenceRun]
    rule: Rule
    expects_error: bool = False
    """Whether eager raised on these inputs. If so, there are no outputs and ONNX must fail too."""
    error_depends_on_values: bool = False
    """Whether eager accepts other values of the same shapes. If so, the model must be valid and
    load, and fail only when it runs.
    """
    compare_file: Callable[[RunPairs], Verdict] | None = None
    """For a user's model file, the function that compares its outputs.

    The ONNX checker is skipped for such a file, because a runtime's optimizer may have written ops
    that the checker does not know.
    """


def verify_model(
    model: bytes,
    expectation: Expectation,
    load: Loader,
    on_stage: StageCallback = lambda stage, prior_failure: None,
) -> Verdict:
    """Check `model`, run it with `load`, and compare its outputs with `expectation`."""
    on_stage(Stage.CHECKER, None)
    proto, reference_runs = onnx.load_from_string(model), expectation.reference_runs
    # If eager raises regardless of the input values, any error passes, including an invalid model.
    must_be_valid = not expectation.expects_error or expectation.error_depends_on_values
    checker_failure = (
        _check_model(model, proto, reference_runs)
        if must_be_valid and not expectation.compare_file
        else None
    )
    on_stage(Stage.RUNTIME, checker_failure)
    try:
        session = load(model)
        runs = [] if expectation.expects_error else _run_model(session, proto, reference_runs)
    except Exception as error:
        run_verdict = (
            classify_runtime_error(error) if must_be_valid else _classify_expected_error(error)
        )
    else:
        if expectation.expects_error:
            run_verdict = _run_expecting_error(session, proto, reference_runs)
        else:
            on_stage(Stage.COMPARISON, checker_failure)
            run_verdict = compare_runs(proto, expectation, runs).with_notes(session.note)
    return run_verdict if checker_failure is None else add_run_outcome(checker_failure, run_verdict)


def accept_expected_error(verdict: Verdict) -> Verdict:
    """Convert a failure into a `pass`, for a case on which eager raises too.

    `export-unsupported` is returned unchanged: a missing translation does not reject the input.
    """
    if verdict.status is Status.EXPORT_UNSUPPORTED:
        return verdict
    detail = f"rejected, as in eager: {verdict.detail}"
    return Verdict(status=Status.PASS, detail=detail, log=verdict.log)


def _check_model(
    model: bytes, proto: onnx.ModelProto, reference_runs: Sequence[ReferenceRun]
) -> Verdict | None:
    """Return an `invalid-model` verdict for a checker error or a wrong declared output shape."""
    try:
        onnx.checker.check_model(get_path_or_bytes(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        detail = summarize_error(error)
        return _make_invalid_verdict(detail.partition(" in dimension")[0], detail, str(error))
    for reference_run in reference_runs:
        for output, expected in zip(proto.graph.output, reference_run.expected, strict=False):
            declared_shape: list[int | str] = [
                dim.dim_value if dim.HasField("dim_value") else "?"
                for dim in output.type.tensor_type.shape.dim
            ]
            if len(declared_shape) != expected.ndim or any(
                dim not in ("?", size)
                for dim, size in zip(declared_shape, expected.shape, strict=True)
            ):
                return _make_invalid_verdict(
                    "a declared output shape differs from eager's",
                    f"declares an output of shape {format_shape(declared_shape)}, "
                    f"eager gives {format_shape(expected.shape)}",
                )
    return None


def _make_invalid_verdict(cause: str, detail: str, log: str = "") -> Verdict:
    return make_failure(Status.INVALID_MODEL, Stage.CHECKER, cause, log, detail=detail)


def classify_runtime_error(error: Exception) -> Verdict:
    """Return the verdict for an exception that a runtime raised.

    `RuntimeUnavailableError` and `MemoryError` are re-raised, as they say nothing about the model.
    """
    if isinstance(error, RuntimeUnavailableError | MemoryError):
        raise error
    log = str(error.__cause__ or "")
    for error_type, status in _STATUS_BY_ERROR_TYPE.items():
        if isinstance(error, error_type):
            return make_failure(status, Stage.RUNTIME, str(error), log)
    return make_failure(
        Status.RUNTIME_ERROR, Stage.RUNTIME, summarize_error(error), f"{error}\n{log}".strip()
    )


def _classify_expected_error(error: Exception) -> Verdict:
    verdict = classify_runtime_error(error)
    return (
        verdict
        if isinstance(error, tuple(_STATUS_BY_ERROR_TYPE))
        else accept_expected_error(verdict)
    )


def _build_feeds(proto: onnx.ModelProto, reference_run: ReferenceRun) -> dict[str, Array]:
    """Return the inputs that the graph declares. An exporter may have dropped unused ones."""
    return {
        name: reference_run.inputs[name]
        for name in get_input_names(proto)
        if name in reference_run.inputs
    }


def _run_expecting_error(
    session: Session, proto: onnx.ModelProto, reference_runs: Sequence[ReferenceRun]
) -> Verdict:
    for reference_run in reference_runs:
        try:
            session.run(_build_feeds(proto, reference_run))
        except Exception as error:
            verdict = _classify_expected_error(error)
        else:
            cause = "gives a result where eager raises an error"
            verdict = make_failure(Status.MISMATCH, Stage.RUNTIME, cause)
        if verdict.status is not Status.PASS:
            break
    return verdict


def _run_model(session: Session, proto: onnx.ModelProto, runs: Sequence[ReferenceRun]) -> RunPairs:
    return [
        (run, to_output_arrays(session.run(_build_feeds(proto, run)), run.expected)) for run in runs
    ]


def compare_runs(proto: onnx.ModelProto, expectation: Expectation, runs: RunPairs) -> Verdict:
    """Return the verdict on the outputs that the model `proto` gave in `runs`."""
    if expectation.compare_file:
        return expectation.compare_file(runs)
    is_elementwise = not any(
        _NON_ELEMENTWISE_PATTERN.search(node.op_type) for node in proto.graph.node
    )
    get_low_precision = partial(find_low_precision, proto)
    return compare_outputs(runs, expectation.rule, is_elementwise, get_low_precision)
