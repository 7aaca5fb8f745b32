"""Ablations of a failing case, one variable at a time, and the root cause that they indicate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from importlib.util import find_spec
from typing import Any

import onnx

from opparity.compare.status import RootCause, Stage, Status, Verdict
from opparity.core.items import compute_digest
from opparity.core.results import Result
from opparity.core.settings import Settings
from opparity.core.targets import Target
from opparity.execution.ablation import list_ablations
from opparity.execution.eager_reference import EagerReference
from opparity.execution.exported_case import ExportedCase
from opparity.execution.tasks import CheckTask
from opparity.export.exporters import EXPORTERS
from opparity.export.structure import extract_structure
from opparity.workers.protocol import EventReporter

_OPSETS = (18, 20, 22, 23)


class AblationVariable(StrEnum):
    """The setting that an ablation changes."""

    EXPORTER = "exporter"
    OPSET = "opset"
    RUNTIME = "runtime"
    EAGER = "eager"


@dataclass(frozen=True)
class AblationResult:
    """The result of rerunning the failing case with `variable` set to `value`."""

    variable: AblationVariable | RootCause
    value: str
    settings: Settings
    result: Result
    has_same_nodes: bool = False
    """Whether this is an opset ablation whose model has the same nodes as the failing model."""

    @property
    def passed(self) -> bool:
        """Whether the case passed with this change."""
        return self.result.status is Status.PASS


@dataclass(frozen=True)
class Diagnosis:
    """The component that causes a failure, and the reason for that conclusion."""

    component: str | None
    """None if the evidence is inconclusive."""
    reason: str

    def __str__(self) -> str:
        summary = (
            f"Root cause: {self.component}" if self.component else "The evidence is inconclusive"
        )
        return f"{summary}. {self.reason}"


class _FingerprintTask(CheckTask):
    """A task that reports a digest of each model's nodes as the result's `cause`."""

    def handle_model(
        self, exported: ExportedCase, reference: EagerReference, reporter: EventReporter
    ) -> None:
        node_digest = compute_digest(
            repr(extract_structure(onnx.load_from_string(exported.model))[-1])
        )
        for target in exported.targets:
            exported.report_verdict(
                target, Verdict(status=Status.PASS, cause=node_digest), reporter
            )


def run_ablations(
    failure: Result, settings: Settings, run_task: Callable[[CheckTask, list[Target]], list[Result]]
) -> list[AblationResult]:
    """Rerun `failure`'s case with each other exporter, opset and runtime, and with optimizers off.

    A `mismatch` or `tolerated` case is also rerun against eager in float64.
    """
    target = failure.target
    variants = {
        target._replace(exporter=exporter): (AblationVariable.EXPORTER, exporter)
        for exporter in EXPORTERS
    }
    variants |= {
        target._replace(opset=opset): (AblationVariable.OPSET, str(opset))
        for opset in _OPSETS
        if opset != failure.model_opset
    }
    if failure.model_opset is not None:
        runtimes = ["onnxruntime", "reference", *filter(find_spec, ("openvino", "tract"))]
        variants |= {
            target._replace(runtime=runtime): (AblationVariable.RUNTIME, runtime)
            for runtime in runtimes
        }
    variants.pop(target, None)
    opset_targets = [
        target,
        *(variant for variant, label in variants.items() if label[0] is AblationVariable.OPSET),
    ]
    original, *fingerprints = run_task(_FingerprintTask(settings), opset_targets)
    same_node_targets = {
        fingerprint.target for fingerprint in fingerprints if fingerprint.cause == original.cause
    }
    ablations = [
        AblationResult(
            *variants[result.target], settings, result, result.target in same_node_targets
        )
        for result in run_task(CheckTask(settings), list(variants))
    ]

    def run_ablation(
        variable: AblationVariable | RootCause, value: str, runtime: str, **changes: Any
    ) -> None:
        changed_settings = replace(settings, **changes)
        (result,) = run_task(CheckTask(changed_settings), [target._replace(runtime=runtime)])
        if result.status is not Status.BAD_CASE:
            ablations.append(AblationResult(variable, value, changed_settings, result))

    for root_cause, _, runtime, optimize in list_ablations(failure):
        run_ablation(root_cause, "off", runtime, optimize=optimize)
    if failure.status in (Status.MISMATCH, Status.TOLERATED):
        run_ablation(
            AblationVariable.EAGER, "in float64", target.runtime, uses_float64_reference=True
        )
    return ablations


def find_root_cause(failure: Result, ablation_results: Sequence[AblationResult]) -> Diagnosis:
    """Return the diagnosis that `ablation_results` support. The most direct evidence wins."""
    exporter = f"the exporter ({failure.exporter})"
    runtime = f"the runtime ({failure.runtime})"
    passing_variables = {result.variable for result in ablation_results if result.passed}
    if failure.stage in (Stage.BUILDING, Stage.EAGER):
        return Diagnosis("the case", "Eager torch gives no result to compare with.")
    if AblationVariable.EAGER in passing_variables:
        return Diagnosis("eager torch's rounding", "ONNX agrees with what eager gives in float64.")
    for ablation in list_ablations(failure):
        if ablation.root_cause in passing_variables:
            name = failure.runtime if ablation.optimizes_export else failure.exporter
            is_single_optimizer = ablation.root_cause is not RootCause.BOTH_OPTIMIZERS
            component = (
                f"{ablation.root_cause} ({name})" if is_single_optimizer else ablation.root_cause
            )
            return Diagnosis(component, f"{ablation.evidence[0].upper()}{ablation.evidence[1:]}.")
    if failure.stage in (Stage.EXPORT, Stage.CHECKER):
        outcome = "no model" if failure.stage is Stage.EXPORT else "an invalid model"
        return Diagnosis(exporter, f"It produces {outcome}.")
    cross_checks = [x for x in ablation_results if x.variable is AblationVariable.RUNTIME]
    if failure.status in (Status.CRASH, Status.TIMEOUT):
        passing_runtimes = ", ".join(check.value for check in cross_checks if check.passed)
        suffix = f" It gives eager's result on {passing_runtimes}." if passing_runtimes else ""
        return Diagnosis(runtime, f"The model is valid, but the run does not finish.{suffix}")
    if failure.status is Status.RUNTIME_UNSUPPORTED:
        return Diagnosis(runtime, "The model is valid ONNX, and the runtime has no kernel for it.")
    if opsets := [
        result.value for result in ablation_results if result.passed and result.has_same_nodes
    ]:
        return Diagnosis(runtime, f"The same nodes pass at opset {', '.join(opsets)}.")
    return _cross_check_runtimes(failure, cross_checks, exporter, runtime)


def _cross_check_runtimes(
    failure: Result, cross_checks: Sequence[AblationResult], exporter: str, runtime: str
) -> Diagnosis:
    """Choose between `exporter` and `runtime` from the results of the cross-check runtimes.

    Any runtime can be wrong, so all those that pass or reproduce the failure must agree.
    """
    passing_runtimes = [check.value for check in cross_checks if check.passed]
    failing_runtimes = [
        check.value for check in cross_checks if _has_same_failure(check.result, failure)
    ]
    if passing_runtimes and not failing_runtimes:
        return Diagnosis(
            runtime, f"The same model gives eager's result on {', '.join(passing_runtimes)}."
        )
    if failing_runtimes and not passing_runtimes:
        reason = (
            f"The model fails in the same way on {', '.join(failing_runtimes)}, "
            "and passes on no runtime."
        )
        return Diagnosis(exporter, reason)
    if passing_runtimes:
        return Diagnosis(
            None,
            f"The same model passes on {', '.join(passing_runtimes)}, but fails in the same way on "
            f"{', '.join(failing_runtimes)}: the runtimes interpret it differently.",
        )
    return Diagnosis(None, "No other runtime passes the model or fails it in the same way.")


def _has_same_failure(other: Result, failure: Result) -> bool:
    """Return whether the statuses and causes are equal and the maximum errors are within 1%.

    Any two `runtime-error` results match, because each runtime has different messages.
    """
    if other.status is not failure.status:
        return False
    if other.status is Status.RUNTIME_ERROR:
        return True
    failure_error, other_error = failure.max_abs_error or 0, other.max_abs_error or 0
    tolerance = 0.01 * max(failure_error, other_error)
    return other.cause == failure.cause and abs(failure_error - other_error) <= tolerance
