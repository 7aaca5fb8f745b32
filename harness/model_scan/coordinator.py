"""The top-level steps of a scan, run by the coordinator: the process that holds the model."""

import io
import os
from collections.abc import Sequence
from contextlib import closing, redirect_stderr
from dataclasses import replace
from pathlib import Path

import torch

from opparity.compare.status import WITHIN_BUDGET_CAUSE, RootCause, Status
from opparity.core.errors import OpparityError, wrap_errors
from opparity.core.items import WorkItem
from opparity.core.results import Result, Scope
from opparity.core.settings import EAGER_ENVIRONMENT, can_fork
from opparity.core.targets import Target
from opparity.execution.caller import work_in_process
from opparity.execution.runner import Runner
from opparity.execution.selection import Selection, apply_selectors
from opparity.model_scan import calls, file_localization, fix_search, layer_ranking, localization
from opparity.model_scan.calls import CheckedCall, ModelCalls
from opparity.model_scan.context import ScanContext, ScanTask
from opparity.model_scan.export_job import ExportJob
from opparity.model_scan.formatting import format_checked_sizes, format_locations
from opparity.model_scan.masked_failures import reclassify_call_failures
from opparity.model_scan.model_file import ModelFile
from opparity.model_scan.request import MODEL_ID, ScanFindings, ScanRequest
from opparity.models.process_state import set_accelerator_visible
from opparity.models.reachable import copy_to_cpu
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.model_under_test import ModelUnderTest
from opparity.workers.pool import WorkerPool
from opparity.workers.protocol import EventReporter, ProgressUpdate


def coordinate_scan(
    request: ScanRequest,
    targets: Sequence[Target],
    jobs: int | None,
    timeout: float,
    temp_directory: Path,
    reporter: EventReporter,
) -> ScanFindings:
    """Load the model, and scan its export or, if `request.onnx` is set, that file.

    Raises:
        OpparityError: The model cannot be loaded or run, or its inputs or the file are invalid.
    """
    if can_fork():
        torch.set_num_threads(1)  # A fork does not inherit the caller's OpenMP threads.
    if os.environ.get("MKL_CBWR") == EAGER_ENVIRONMENT["MKL_CBWR"]:
        _select_native_mkl_kernels()
    with redirect_stderr(io.StringIO()) as stderr:
        user_model = copy_to_cpu(request.load())
    with wrap_errors(ValueError):
        input_sets = list(map(InputSet.from_arguments, user_model.input_sets))
        model = ModelUnderTest.from_callable(
            user_model.model, input_sets, user_model.dynamic_shapes
        )
    model = replace(model, fallback_line=user_model.fallback_line)
    process_setup = set_accelerator_visible(False) if can_fork() else work_in_process(timeout)
    with process_setup, closing(WorkerPool()) as pool:
        torch.set_num_threads(1)
        runner = Runner(
            pool,
            targets,
            jobs,
            timeout,
            lambda *counts: reporter.report_progress(ProgressUpdate(*counts)),
        )
        task = ScanTask(request.settings, temp_directory=temp_directory)
        context = ScanContext(model, runner, task, reporter, request.source)
        scan = _scan_export if request.onnx is None else _scan_file
        return replace(scan(context, request), stderr_text=stderr.getvalue())


def _select_native_mkl_kernels() -> None:
    """Override the workers' `MKL_CBWR` setting, whose portable kernels are several times slower.

    MKL reads the variable only on its first call, so a small matmul fixes the choice for this
    process and its forks. If importing torch has already called MKL, the caller's choice stays.
    """
    os.environ["MKL_CBWR"] = "AUTO"  # Processor-specific kernels, reproducible from run to run.
    torch.eye(16, device="cpu").matmul(torch.eye(16, device="cpu"))


def _scan_export(context: ScanContext, request: ScanRequest) -> ScanFindings:
    """Export the whole model and each selected call, and diagnose the model's failures."""
    targets, model_calls = context.runner.targets, ModelCalls.from_context(context)
    selection = _select_items([call.case.name for call in model_calls.cases], request, targets)
    selected_ids = {item.id for item in selection.items}
    cases = model_calls.select_by_id(selected_ids)
    # Every shard exports the whole model, because the verdicts of its calls depend on the model's.
    items = [
        context.make_item(ExportJob(context.model)),
        *calls.make_call_items(cases, request.source),
    ]
    results = context.run_items(items, targets)
    model_results = dict(zip(targets, results, strict=False))
    checked_calls = reclassify_call_failures(
        context, model_calls.pair_results(cases, results[len(targets) :]), model_results
    )
    call_results = calls.retry_with_repairs(
        context, model_calls, calls.merge_call_results(checked_calls, context.model.fallback_line)
    )
    diagnoses = [
        _diagnose_model(context, model_result, checked_calls, call_results)
        for model_result in model_results.values()
        if MODEL_ID in selected_ids
    ]
    return ScanFindings(
        [*(result for result, _ in diagnoses), *call_results],
        replace(selection, items=()),
        [*model_calls.notes, *filter(None, [context.repairs_error])],
        model_calls.unchecked,
        diagnoses[0][1] if diagnoses else None,
    )


def _diagnose_model(
    context: ScanContext,
    result: Result,
    checked_calls: Sequence[CheckedCall],
    call_results: Sequence[Result],
) -> tuple[Result, fix_search.ExportKwargs | None]:
    """Return the model's `result` with its location, root cause and fix, and the fix's kwargs."""
    target_calls = [pair for pair in checked_calls if pair[1].target == result.target]
    result = replace(
        result,
        is_model=True,
        sizes=format_checked_sizes(context.model),
        layers=calls.summarize_layers(target_calls),
    )
    cannot_localize = (
        result.status in (Status.BAD_CASE, Status.TIMEOUT) or result.root_cause is RootCause.STATE
    )
    if not result.status.fails() or cannot_localize:
        return result, None
    smallest_job = ExportJob(context.model)
    if result.root_cause is not RootCause.PRECISION:  # The strict check has localized that.
        speculative_jobs = fix_search.predict_fix_jobs(context, result, call_results)
        diagnosis = localization.localize_failure(context, result, target_calls, speculative_jobs)
        where = format_locations([diagnosis.location], context.model.fallback_line)
        result = _add_diagnosis(result, where, diagnosis.root_cause, diagnosis.evidence)
        smallest_job = diagnosis.smallest_job
    if context.repairs_error:
        return result, None
    options, fix_kwargs = fix_search.find_fix(context, result, smallest_job), None
    result = replace(result, repaired=options == {})
    if options is not None:
        fix_kwargs = fix_search.build_fix_kwargs(context.model, result, options)
        result = replace(result, fix=fix_search.format_fix_call(context.model, fix_kwargs))
    return result, fix_kwargs


def _add_diagnosis(
    result: Result, where: str, root_cause: RootCause | None, evidence: str
) -> Result:
    detail = f"{result.detail.removesuffix('.')}; {evidence}"
    return replace(result, where=where, root_cause=root_cause, evidence=evidence, detail=detail)


def _scan_file(context: ScanContext, request: ScanRequest) -> ScanFindings:
    """Compare the file `request.onnx` with the model, and localize a mismatch."""
    assert request.onnx is not None
    model_file = ModelFile.from_path(request.onnx, context.model)
    selection = _select_items([], request, context.runner.targets)
    results = []
    items = [context.make_item(model_file) for _ in selection.items]
    for result in context.run_items(items, context.runner.targets):
        if result.status is Status.BAD_CASE and result.log:
            raise OpparityError(f"the model does not run on its inputs: {result.detail}")
        result = replace(
            result, is_model=True, sizes=format_checked_sizes(context.model), onnx=str(request.onnx)
        )
        results.append(_diagnose_file(context, model_file, result))
    return ScanFindings(results, replace(selection, items=()))


def _diagnose_file(context: ScanContext, model_file: ModelFile, result: Result) -> Result:
    """Return the file's `result` with the layer that causes its error, if there is one."""
    is_within_budget = result.cause == WITHIN_BUDGET_CAUSE
    if not (result.status is Status.MISMATCH or is_within_budget) or result.root_cause:
        return result
    result, worst_layer = layer_ranking.rank_layers(context, model_file, result)
    if not worst_layer and is_within_budget:
        return result
    location, evidence = worst_layer or file_localization.localize_mismatch(
        context, model_file, result
    )
    where = format_locations([location] if location else [], context.model.fallback_line)
    return _add_diagnosis(result, where, RootCause.LAYER if location else None, evidence)


def _select_items(
    call_ids: Sequence[str], request: ScanRequest, targets: Sequence[Target]
) -> Selection:
    """Apply the request's selectors and shard. Selectors filter only calls, never the model."""
    items = {
        case_id: WorkItem(case_id, request.source, 0, str) for case_id in (MODEL_ID, *call_ids)
    }
    selectors = (MODEL_ID, *request.selectors) if request.selectors else ()
    selection = apply_selectors(items, Scope((request.source,), selectors))
    return selection.take_shard(
        request.shard, *targets, request.settings.rule, request.settings.min_snr
    )
