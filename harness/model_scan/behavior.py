"""Checks for errors that equal outputs do not reveal: mutable state and ignored inputs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opparity.compare.dataflow import find_used_inputs
from opparity.compare.outputs import ReferenceRun, compare_outputs
from opparity.compare.rules import Rule
from opparity.compare.rules.base import is_float
from opparity.compare.status import RootCause, Stage, Status, Verdict, make_failure
from opparity.core.items import WorkItem
from opparity.core.targets import Target
from opparity.execution.eager_reference import check_determinism
from opparity.execution.exported_case import ExportedCase
from opparity.model_scan.eager_runs import EagerRuns, run_and_restore, run_model
from opparity.model_scan.formatting import join_truncated
from opparity.model_scan.strict_check import StrictCheck
from opparity.models.case import Tensors
from opparity.models.eager_runner import BadCaseError, to_arrays
from opparity.models.tracing.state import Snapshot
from opparity.workers.protocol import EventReporter

_MAX_REPEAT_COUNT = 16
"""The maximum number of extra runs on each input set while the model's state keeps changing."""


@dataclass(frozen=True)
class JobContext:
    """The arguments with which a worker runs an `ExportJob` or a `ModelFile`."""

    item: WorkItem
    """The only item of its chunk."""
    targets: Sequence[Target]
    reporter: EventReporter
    rule: Rule
    temp_directory: Path


def verify_whole_model(
    context: JobContext,
    case: ExportedCase,
    eager_runs: EagerRuns,
    leaf_indices: Mapping[str, int],
    verify: Callable[[Target], Verdict],
) -> None:
    """Run `verify`, the behavior checks and the strict check, and report each target's verdict.

    `verify` compares the outputs, and a failed check replaces its verdict. `leaf_indices` maps each
    ONNX input name to its index among the leaves of the model's arguments.
    """
    reporter = context.reporter
    strict_check = StrictCheck(case, eager_runs.model, context.temp_directory)
    for target in case.targets:
        verdict = verify(target)
        reporter.start_stage(0, [target], Stage.EAGER)
        used_names = find_used_inputs(strict_check.proto) & leaf_indices.keys()
        fields: dict[str, Any] = {}
        if failure := _check_behavior(verdict, eager_runs, [leaf_indices[x] for x in used_names]):
            verdict = replace(failure, runtime_version=verdict.runtime_version, note=verdict.note)
        else:
            reporter.start_stage(0, [target], Stage.COMPARISON)
            verdict, fields = strict_check.apply(reject_ties(verdict), target.runtime)
        case.report_verdict(target, verdict.with_notes(*eager_runs.notes), reporter, **fields)


def _check_behavior(verdict: Verdict, runs: EagerRuns, used_indices: list[int]) -> Verdict | None:
    failure = None
    if verdict.status is Status.PASS or verdict.stage is Stage.COMPARISON:
        failure = _check_repeated_calls(runs, must_be_exact=verdict.status is not Status.PASS)
    if failure or verdict.status.fails():
        return failure
    return _check_finite_outputs(runs) or _check_ignored_inputs(runs, used_indices)


def reject_ties(verdict: Verdict) -> Verdict:
    """Turn a tolerated difference in tie order into a `mismatch`.

    A single op may break ties in any order, but the outputs of a model or submodule must match.
    """
    return (
        replace(verdict, status=Status.MISMATCH) if verdict.root_cause is RootCause.TIE else verdict
    )


def _check_finite_outputs(eager_runs: EagerRuns) -> Verdict | None:
    """Return a `bad-case` if eager's outputs are all empty, or its floats are all non-finite."""
    arrays = [array for outputs in eager_runs.outputs for array in to_arrays(outputs)]
    float_arrays = [array for array in arrays if is_float(array) and array.size]
    if float_arrays and not any(np.isfinite(array).any() for array in float_arrays):
        reason = "float outputs are all NaN or infinite"
    elif not any(array.size for array in arrays):
        reason = "outputs are all empty"
    else:
        return None
    cause = f"nothing was compared, because eager's {reason}: scan with other inputs"
    return make_failure(Status.BAD_CASE, Stage.EAGER, cause)


def _check_repeated_calls(eager_runs: EagerRuns, must_be_exact: bool) -> Verdict | None:
    """Return a failure if repeated eager calls change the outputs, as an ONNX model is stateless.

    With `must_be_exact`, a stateless model must also be exactly reproducible, because
    nondeterminism could explain its difference from the ONNX model.
    """
    model, outputs = eager_runs.model, eager_runs.outputs
    symptom = "a later call on the same inputs returns different outputs"
    try:
        for _ in range(_MAX_REPEAT_COUNT):
            previous_state, previous_outputs = Snapshot(model.initial_state.modules), outputs
            outputs = [run_model(model, inputs).outputs for inputs in model.input_sets]
            if must_be_exact and not model.initial_state.find_changes():
                return check_determinism(eager_runs.outputs, outputs)
            if _has_mismatch(eager_runs.outputs, outputs):
                return _make_state_failure(eager_runs, symptom)
            if not previous_state.find_changes():
                return None
        # Outputs that are still drifting, however slowly, will eventually exceed the tolerance.
        return (
            _make_state_failure(eager_runs, symptom)
            if _has_mismatch(previous_outputs, outputs, "exact")
            else None
        )
    except BadCaseError as error:
        return _make_state_failure(eager_runs, f"on a later call, {error}")
    finally:
        model.initial_state.restore()


def _make_state_failure(eager_runs: EagerRuns, symptom: str) -> Verdict:
    """Return a `mismatch` that names the changed state, or a `bad-case` if none is found."""
    if not (paths := eager_runs.model.initial_state.find_changes()):
        return make_failure(
            Status.BAD_CASE, Stage.EAGER, f"{symptom}, so no two runs can be compared"
        )
    detail = (
        f"the model changes its state in {join_truncated(paths, ', ')}, which ONNX does not keep"
    )
    verdict = make_failure(Status.MISMATCH, Stage.COMPARISON, "the model keeps state between calls")
    detail += f": {symptom}. Pass the state as an input, and return it as an output"
    return replace(verdict, detail=detail, root_cause=RootCause.STATE)


def _check_ignored_inputs(
    eager_runs: EagerRuns, used_leaf_indices: Collection[int]
) -> Verdict | None:
    """Return a `mismatch` if eager's outputs depend on a tensor that the ONNX model ignores."""
    model = eager_runs.model
    for inputs, expected in zip(model.input_sets, eager_runs.outputs, strict=True):
        aliases = model.find_aliases(inputs)
        used_tensor_indices = {aliases[index] for index in used_leaf_indices}
        for index, leaf in enumerate(inputs.leaves):
            if not isinstance(leaf, torch.Tensor) or aliases[index] in used_tensor_indices:
                continue
            for variant in _iterate_variants(leaf):
                leaves = [*inputs.leaves[:index], variant, *inputs.leaves[index + 1 :]]
                try:
                    outputs = run_and_restore(model, inputs.with_leaves(leaves)).outputs
                except BadCaseError:
                    continue  # The model rejects these values.
                if _has_mismatch([expected], [outputs]):
                    cause = f"the ONNX model lacks or ignores the input {model.leaf_names[index]}"
                    detail = f"{cause}, on which eager's outputs depend"
                    verdict = make_failure(Status.MISMATCH, Stage.CHECKER, cause, detail=detail)
                    return replace(verdict, root_cause=RootCause.INTERFACE)
    return None


def _iterate_variants(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield replacements for `tensor` that are likely to be valid as a mask, indices or data."""
    generator = torch.Generator().manual_seed(0)
    random_bits = torch.randint(2, tensor.shape, generator=generator).to(tensor.dtype)
    variants = [random_bits, torch.zeros_like(tensor), torch.ones_like(tensor)]
    if tensor.is_floating_point():
        variants.append(torch.randn(tensor.shape, generator=generator).to(tensor.dtype) * 100)
    yield from (variant for variant in variants if not torch.equal(variant, tensor))


def _has_mismatch(
    expected: Sequence[Tensors], actual: Sequence[Tensors], rule_name: str = "default"
) -> bool:
    """Return whether the outputs of any pair of corresponding runs fail the named rule."""
    pairs = zip(map(to_arrays, expected), map(to_arrays, actual), strict=True)
    runs = [(ReferenceRun({}, first), second) for first, second in pairs]
    return compare_outputs(runs, Rule(rule_name), elementwise=False).status.fails()
