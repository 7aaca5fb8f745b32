"""Localization of a model's export failure to a submodule or a call, and root cause analysis."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, product

from opparity.compare.status import RootCause, Stage
from opparity.core.results import Result
from opparity.execution.ablation import list_ablations
from opparity.model_scan.calls import INCORRECT_MODEL_STATUSES, CheckedCall
from opparity.model_scan.context import ScanContext
from opparity.model_scan.export_job import ExportJob
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.locations import SourceLocation
from opparity.models.tracing.model_under_test import ModelUnderTest
from opparity.models.tracing.module_recorder import ModuleCall

Submodule = Sequence[ModuleCall]
"""One call site of a submodule, with one recorded call for each input set that reaches it."""


@dataclass(frozen=True)
class Diagnosis:
    """The location and root cause of a model's failure."""

    location: SourceLocation
    root_cause: RootCause
    evidence: str
    """The observations that support `root_cause`, to append to the result's detail."""
    smallest_job: ExportJob
    """The smallest export that is known to reproduce the failure."""


def localize_failure(
    context: ScanContext,
    failure: Result,
    checked_calls: Sequence[CheckedCall],
    speculative_jobs: Sequence[ExportJob],
) -> Diagnosis:
    """Find the smallest submodule or call that reproduces `failure`, and its root cause.

    Args:
        context: The scan's context.
        failure: The failing result of the whole model.
        checked_calls: The calls that were checked in isolation on `failure.target`.
        speculative_jobs: Jobs that the caller is likely to need next. They run in parallel with the
            search, which would otherwise leave cores idle.
    """
    failing_calls = [call for call, result in checked_calls if _is_same_failure(result, failure)]
    if failing_calls and failure.status not in INCORRECT_MODEL_STATUSES:
        case = failing_calls[0].case
        evidence = f"the call {case.name} fails in the same way when exported alone"
        model = ModelUnderTest.from_callable(case.op, list(map(InputSet, case.input_sets)), None)
        job = ExportJob.from_submodule(model, model.module, model.input_sets)
        return Diagnosis(failing_calls[0].location, RootCause.CALL, evidence, job)
    error_lines = _parse_traceback_lines(failure.log)
    start = (
        _find_submodule_from_traceback(context, failure, error_lines) or context.module_call_trees
    )
    candidate_paths = {call.location.module_path for call in failing_calls}
    candidate_jobs = [
        _make_export_job(context, submodule)
        for submodule in _find_chain_to_candidate(start, candidate_paths)
    ]
    context.run_export_jobs([*speculative_jobs, *candidate_jobs], failure.target)
    smallest = _find_smallest_failing_submodule(context, failure, start, candidate_paths)
    job, module_call = _make_export_job(context, smallest), smallest[0]
    root_cause, cause_evidence = _find_root_cause(context, job, failure)
    subtree_paths = {descendant.path for descendant in module_call.walk()}
    for call in failing_calls:
        if call.location.module_path in subtree_paths:
            call_evidence = f"the call {call.case.name} also fails when exported alone"
            evidence = "; ".join(filter(None, (call_evidence, cause_evidence)))
            return Diagnosis(call.location, root_cause or RootCause.CALL, evidence, job)
    for call, result in checked_calls:
        is_tie = (
            result.root_cause is RootCause.TIE
            and call.is_used
            and failure.status in INCORRECT_MODEL_STATUSES
        )
        if is_tie and call.location.module_path in subtree_paths and not cause_evidence:
            evidence = f"the call {call.case.name} breaks ties differently, which torch allows"
            return Diagnosis(call.location, RootCause.TIE, evidence, job)
    line = next(
        (error_line for error_line in error_lines if error_line in module_call.op_lines),
        module_call.location.line,
    )
    call_evidence = "no call checked in this module reproduces the failure when exported alone"
    evidence = f"{call_evidence}; {cause_evidence or _describe_remaining_causes(failure)}"
    return Diagnosis(
        SourceLocation(module_call.path, line), root_cause or RootCause.TRANSLATION, evidence, job
    )


def _describe_remaining_causes(failure: Result) -> str:
    """Return the evidence for a failure for which `_find_root_cause` found no cause."""
    exporter, _ = failure.target.export_config
    prefix = f"the module still fails with {exporter.optimizer_option}=False"
    if exporter.dynamo:
        return f"{prefix} and its capture succeeds, so the likely cause is {RootCause.TRANSLATION}"
    return f"{prefix}, so the likely cause is TorchScript tracing, {RootCause.TRANSLATION}"


def _parse_traceback_lines(log: str) -> list[str]:
    """Return `file:line` for each traceback frame in `log`, innermost first."""
    return [f"{file}:{line}" for file, line in re.findall(r'File "(.+?)", line (\d+)', log)][::-1]


def _find_submodule_from_traceback(
    context: ScanContext, failure: Result, error_lines: Sequence[str]
) -> Submodule | None:
    """Return the first submodule that runs an op on one of `error_lines`, if it fails in isolation.

    Starting the search there saves the exports of its ancestors and their other children.
    """
    for line, submodule in product(error_lines, _iterate_descendants(context.module_call_trees)):
        if line in submodule[0].op_lines:
            (result,) = context.run_export_jobs(
                [_make_export_job(context, submodule)], failure.target
            )
            return submodule if _is_same_failure(result, failure) else None
    return None


def _find_smallest_failing_submodule(
    context: ScanContext, failure: Result, current: Submodule, candidate_paths: set[str]
) -> Submodule:
    """Descend from `current` into the first child that reproduces `failure`, at each level.

    Each submodule is exported on the inputs that it received in eager mode, so an upstream error
    cannot make it fail. Invariant: `current` reproduces `failure`. It is returned once none of its
    children does. Children that contain one of `candidate_paths`, the module paths of the calls
    that fail in isolation, are tried first.
    """

    def get_sorted_children(submodule: Submodule) -> list[Submodule]:
        return sorted(
            _get_children(submodule), key=lambda child: not _has_any_path(child, candidate_paths)
        )

    def is_first_of_class(submodule: Submodule) -> bool:
        return (
            representatives.setdefault(_get_equivalence_key(submodule, failure), submodule)
            is submodule
        )

    representatives: dict[object, Submodule] = {}
    queue = deque(get_sorted_children(current))
    while queue:
        batch = [queue.popleft()]
        while (
            queue
            and len(batch) < context.parallelism
            and not _has_any_path(batch[0], candidate_paths)
        ):
            batch.append(queue.popleft())
        batch = [submodule for submodule in batch if is_first_of_class(submodule)]
        results = context.run_export_jobs(
            [_make_export_job(context, submodule) for submodule in batch], failure.target
        )
        next_submodules: list[Submodule] = []
        for submodule, result in zip(batch, results, strict=True):
            if _is_same_failure(result, failure):
                current, next_submodules = submodule, get_sorted_children(submodule)
                queue.clear()
                break
            if result.status.fails():
                # It fails for another reason, which is inconclusive, so try its children.
                next_submodules += get_sorted_children(submodule)
        queue.extendleft(reversed(next_submodules))
    return current


def _find_chain_to_candidate(submodule: Submodule, candidate_paths: set[str]) -> list[Submodule]:
    """Return the descendants that the search visits if the first candidate causes the failure."""
    for child in _get_children(submodule):
        if _has_any_path(child, candidate_paths):
            return [child, *_find_chain_to_candidate(child, candidate_paths)]
    return []


def _has_any_path(submodule: Submodule, paths: set[str]) -> bool:
    return any(call.path in paths for call in submodule[0].walk())


def _iterate_descendants(submodule: Submodule) -> Iterator[Submodule]:
    for child in _get_children(submodule):
        yield child
        yield from _iterate_descendants(child)


def _get_children(submodule: Submodule) -> list[Submodule]:
    """Return the children in call order, except that those with unused outputs come last."""
    calls_by_site: dict[tuple[str, int], list[ModuleCall]] = {}
    for call in submodule:
        occurrences: Counter[str] = Counter()
        for child in call.children:
            occurrences[child.path] += 1
            site_calls = calls_by_site.setdefault((child.path, occurrences[child.path]), [])
            if not site_calls or not child.inputs.is_incompatible_with(site_calls[0].inputs):
                site_calls.append(child)
    return sorted(
        calls_by_site.values(), key=lambda calls: not calls[0].bit & submodule[0].dependency_mask
    )


def _get_equivalence_key(submodule: Submodule, failure: Result) -> object:
    """Return a key that is equal for submodules of which only one needs to be exported.

    An export failure does not depend on weight values, so submodules with the same structure and
    input shapes are equivalent. For a failure at any other stage, each submodule has a unique key.
    """
    if failure.stage is not Stage.EXPORT:
        return id(submodule[0])
    structure = [
        (type(call.module), call.module.extra_repr(), [*call.op_lines])
        for call in submodule[0].walk()
    ]
    input_signature = [
        getattr(x, "shape", x if isinstance(x, int) else type(x))
        for x in submodule[0].inputs.leaves
    ]
    return repr((structure, input_signature))


def _make_export_job(context: ScanContext, submodule: Submodule) -> ExportJob:
    if submodule[0].module is context.model.module:
        return ExportJob(context.model)
    input_sets = [call.inputs for call in submodule]
    return ExportJob.from_submodule(context.model, submodule[0].module, input_sets)


def _is_same_failure(result: Result, failure: Result) -> bool:
    if failure.status in INCORRECT_MODEL_STATUSES:
        return result.status in INCORRECT_MODEL_STATUSES
    return result.status is failure.status and _normalize_cause(result.cause) == _normalize_cause(
        failure.cause
    )


def _normalize_cause(cause: str) -> str:
    """Return a prefix of `cause` without the sizes and numbered names that vary between exports."""
    return re.sub(r"[^a-zA-Z]+", "", re.sub(r"\w*\d\w*", "", cause))[:48]


def _find_root_cause(
    context: ScanContext, job: ExportJob, failure: Result
) -> tuple[RootCause | None, str]:
    """Rerun the failing `job` with one ablation at a time, and return a root cause and evidence.

    The first ablation that passes identifies the cause. The capture-only job is the exception: it
    identifies the cause by failing. Return `(None, "")` if no ablation identifies one.
    """
    exporter, module = failure.target.export_config[0], job.model.module
    ablations: list[tuple[RootCause, str, ExportJob]] = []
    tensors = [*job.model.input_sets[0].tensors, *module.parameters(), *module.buffers()]
    if not job.is_submodule and len(set(map(id, tensors))) < len(tensors):
        effect = "merges" if exporter.dynamo else "separates"
        evidence = f"the export {effect} aliased inputs, and passes when they are distinct tensors"
        unaliased_job = replace(job, model=replace(job.model, preserves_aliases=False))
        ablations.append((RootCause.ALIASING, evidence, unaliased_job))
    for root_cause, evidence, runtime, optimizes_export in list_ablations(failure):
        options = {} if optimizes_export else {exporter.optimizer_option: False}
        ablations.append((root_cause, evidence, replace(job, runtime=runtime, options=options)))
    if failure.stage is Stage.EXPORT:
        evidence = "the module passes when exported under torch.no_grad()"
        ablations.append((RootCause.CAPTURE, evidence, replace(job, disables_gradients=True)))
    if exporter.dynamo:
        evidence = "the module already fails at the torch.export step, before translation to ONNX"
        ablations.append((RootCause.CAPTURE, evidence, replace(job, is_capture_only=True)))
    for batch in batched(ablations, context.parallelism, strict=False):
        results = context.run_export_jobs(
            [ablated_job for _, _, ablated_job in batch], failure.target
        )
        for (root_cause, evidence, ablated_job), result in zip(batch, results, strict=True):
            if result.status.fails() == ablated_job.is_capture_only:
                return root_cause, f"the likely cause is {root_cause}: {evidence}"
    return None, ""
