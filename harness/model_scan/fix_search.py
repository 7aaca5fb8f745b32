"""Search for the simplest `to_onnx` call whose model passes on every input set."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opparity.core.results import Result
from opparity.export.exporters import REPAIRED
from opparity.model_scan.context import ScanContext
from opparity.model_scan.export_job import ExportJob
from opparity.models.tracing.model_under_test import ModelUnderTest

ExportKwargs = dict[str, Any]

# Simplest first. The last two disable all repairs, in case a repair causes the failure.
_CANDIDATE_OPTIONS: list[ExportKwargs] = [
    {},
    {"optimize": False},
    {"only": []},
    {"only": [], "optimize": False},
]


def predict_fix_jobs(
    context: ScanContext, failure: Result, call_results: Sequence[Result]
) -> list[ExportJob]:
    """Return the first whole-model job of `find_fix` if it is likely to pass, or an empty list.

    It is likely to pass if some calls fail on the target of `failure`, and repairs fix them all.
    """
    call_failures = [
        result
        for result in call_results
        if result.target == failure.target and result.status.fails()
    ]
    is_likely = call_failures and all(result.repaired for result in call_failures)
    return [ExportJob(context.model, exporter=REPAIRED)] if is_likely else []


def find_fix(context: ScanContext, failure: Result, smallest_job: ExportJob) -> ExportKwargs | None:
    """Return the first `to_onnx` options with which the whole model passes, or None.

    A whole-model export is slow, so it is tried only with options that fix `smallest_job`, the
    smallest export that reproduces `failure`.
    """

    def is_fixed_by(job: ExportJob, options: ExportKwargs) -> bool:
        (result,) = context.run_export_jobs(
            [replace(job, exporter=REPAIRED, options=options)], failure.target
        )
        return not result.status.fails()

    exporter, _ = failure.target.export_config
    # The options that are equivalent to the export that has already failed.
    failed_options: ExportKwargs | None = (
        {} if exporter.applies_repairs else {"only": []} if exporter.dynamo else None
    )
    jobs = [smallest_job, ExportJob(context.model)] if smallest_job.is_submodule else [smallest_job]
    for options in _CANDIDATE_OPTIONS:
        if options != failed_options and all(is_fixed_by(job, options) for job in jobs):
            return options
    return None


def build_fix_kwargs(model: ModelUnderTest, failure: Result, options: ExportKwargs) -> ExportKwargs:
    """Return `options` plus the target's opset and the inferred `dynamic_shapes`, if any.

    The `kwargs` and `dynamic_shapes` that the user passed are not included.
    """
    kwargs: ExportKwargs = {}
    if model.is_dynamic and model.user_dynamic_shapes is None and not model.needs_flattening:
        kwargs["dynamic_shapes"] = model.dynamic_shapes
    if failure.opset is not None:
        kwargs["opset_version"] = failure.opset
    return kwargs | options


def format_fix_call(model: ModelUnderTest, fix_kwargs: ExportKwargs) -> str:
    """Return the source of the `to_onnx` call, with placeholders such as `model` and `args`."""
    arguments = ["model", "args", '"model.onnx"']
    if model.input_sets[0].kwargs:
        arguments.append("kwargs=kwargs")
    if model.is_dynamic and "dynamic_shapes" not in fix_kwargs:
        arguments.append("dynamic_shapes=dynamic_shapes")
    arguments += [f"{name}={value!r}" for name, value in fix_kwargs.items()]
    source = f"{REPAIRED.function_name}({', '.join(arguments)})"
    return re.sub(r"_?DimHint\((?:[^()]|\([^()]*\))*\)", "torch.export.Dim.DYNAMIC", source)
