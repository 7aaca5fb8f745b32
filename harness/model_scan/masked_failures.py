"""Classification of calls that fail in isolation, by whether they also fail within the model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from opparity.compare.status import Stage, Status
from opparity.core.results import Result
from opparity.core.targets import Target
from opparity.model_scan.calls import INCORRECT_MODEL_STATUSES, CheckedCall
from opparity.model_scan.context import ScanContext
from opparity.model_scan.export_job import ExportJob
from opparity.models.tracing.call_cases import CallCase
from opparity.models.tracing.probe import CALL_NOT_MADE, CallProbe

_STAGE_ORDER = (Stage.EXPORT, Stage.CHECKER, Stage.RUNTIME, Stage.COMPARISON)
_ORDERED_STAGE_PAIRS = set(combinations(_STAGE_ORDER, 2))


def reclassify_call_failures(
    context: ScanContext,
    checked_calls: Sequence[CheckedCall],
    model_results: Mapping[Target, Result],
) -> list[CheckedCall]:
    """Return `checked_calls`, with each failure that the model does not reproduce `tolerated`.

    Correct model outputs do not prove that a call is correct, because a later op may mask its error
    on these inputs. So the model is exported again as a `CallProbe` that returns the call's result.
    """
    results = [
        _classify_by_stage(call, result, model_results[result.target])
        for call, result in checked_calls
    ]
    # The indices in `checked_calls` of the calls to probe, grouped by target and then by probe.
    candidates: dict[Target, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (call, result) in enumerate(checked_calls):
        may_be_masked = (
            result.status in INCORRECT_MODEL_STATUSES
            and not model_results[result.target].status.fails()
        )
        # The exported graph contains only the calls that the model makes on the first input set.
        if may_be_masked and call.is_used and 0 in call.input_set_indices:
            if call.key is not None:
                candidates[result.target][result.case, call.input_set_indices].append(index)
            elif result.status is Status.MISMATCH:
                results[index] = _mark_as_masked(
                    result, "the call is inside a control-flow op, and its result is used"
                )
    for target, groups in candidates.items():
        jobs = [
            _make_probe_job(context, [checked_calls[i][0] for i in group])
            for group in groups.values()
        ]
        for group, probe_result in zip(
            groups.values(), context.run_export_jobs(jobs, target), strict=True
        ):
            for index in group:
                results[index] = (
                    _classify_by_probe(checked_calls[index][1], probe_result) or results[index]
                )
    return [(call, result) for (call, _), result in zip(checked_calls, results, strict=True)]


def _classify_by_stage(call: CallCase, result: Result, model_result: Result) -> Result:
    """Tolerate a call's failure if the whole model passed the stage at which the call failed."""
    if not result.status.fails():
        return result
    is_earlier_stage = (result.stage, model_result.stage) in _ORDERED_STAGE_PAIRS
    if model_result.status.fails() and not is_earlier_stage:
        return result
    outcome = (
        "fails only at a later stage" if model_result.status.fails() else "passes on these inputs"
    )
    reason = "the model's export may remove the call, fold it or translate it differently"
    detail = f"{result.status} when exported alone ({result.detail}), but the model {outcome}: "
    detail += reason if call.is_used else "the call's result is unused"
    return replace(
        result, status=Status.TOLERATED, cause="fails only when exported alone", detail=detail
    )


def _classify_by_probe(result: Result, probe_result: Result) -> Result | None:
    """Return the call's `result` as a masked failure, or None if it should stay tolerated.

    The failure stands if the probe is a `mismatch`. A call's `mismatch` also stands if the probe
    fails in another way, unless that is because the export does not contain the call.
    """
    if probe_result.status is Status.MISMATCH:
        return _mark_as_masked(
            result, "the call's result is used, and is also wrong in the model's export"
        )
    is_unverified = probe_result.status.fails() and CALL_NOT_MADE not in probe_result.cause
    if is_unverified and result.status is Status.MISMATCH:
        evidence = (
            f"the call's result is used, and exporting it as an output gives {probe_result.status}"
        )
        return _mark_as_masked(result, evidence)
    return None


def _make_probe_job(context: ScanContext, calls: Sequence[CallCase]) -> ExportJob:
    model = context.model
    probe = CallProbe(model.module, [call.key for call in calls if call.key]).eval()
    input_sets = [model.input_sets[index] for index in calls[0].input_set_indices]
    return ExportJob.from_submodule(model, probe, input_sets)


def _mark_as_masked(result: Result, evidence: str) -> Result:
    explanation = "the model's outputs pass on these inputs, so later ops may mask the error"
    return replace(result, detail=f"{result.detail}; {evidence}; {explanation}")
