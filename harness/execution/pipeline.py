"""The build, eager and export stages for a chunk of cases. This module imports torch."""

import gc
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from opparity.compare.status import Stage, Status, Verdict, make_failure
from opparity.compare.verification import accept_expected_error
from opparity.core.grouping import group_by
from opparity.core.items import WorkItem
from opparity.core.settings import Settings
from opparity.core.targets import ExportConfig, Target, group_by_export
from opparity.execution.eager_reference import (
    EagerReference,
    make_bad_case_verdict,
    make_export_request,
)
from opparity.execution.exported_case import ExportedCase
from opparity.export.dispatch import export_all
from opparity.export.request import ExportedModel, ExportFailure, ExportOutcome
from opparity.models.case import Case, count_bytes
from opparity.models.eager_runner import BadCaseError
from opparity.workers.protocol import EventReporter

ModelHandler = Callable[[ExportedCase, EagerReference, EventReporter], None]

MAX_PENDING_BYTES = 640 * 2**20
"""The size at which a pending batch is exported. Output sizes are known only after eager runs."""


@dataclass(frozen=True)
class _PendingCase:
    """A case that is waiting to be exported. `index` is its index in the chunk."""

    index: int
    item: WorkItem
    case: Case
    reference: EagerReference | None = None
    """None for a shape-only case, whose data is generated only if an export succeeds."""


def run_eager_stage[Value](
    function: Callable[[], Value],
    index: int,
    item: WorkItem,
    targets: Sequence[Target],
    reporter: EventReporter,
) -> Value | None:
    """Call `function` as the eager stage of the item at `index`, and return its value.

    If it raises `BadCaseError`, report `bad-case` for each of `targets` and return None.
    """
    reporter.start_stage(index, targets, Stage.EAGER)
    try:
        return function()
    except BadCaseError as error:
        reporter.report_verdict(index, item, targets, make_bad_case_verdict(error))
        return None


@dataclass(frozen=True)
class Pipeline:
    """The stages of one chunk, up to the export. `handle_model` receives each exported model."""

    targets: Sequence[Target]
    reporter: EventReporter
    settings: Settings
    handle_model: ModelHandler

    @cached_property
    def _targets_by_export(self) -> Mapping[ExportConfig, list[Target]]:
        return group_by_export(self.targets)

    def export_items(self, items: Sequence[WorkItem]) -> None:
        """Build, run and export `items`, and pass each exported model to `handle_model`.

        Results for bad cases and failed exports are reported directly to `reporter`.
        """
        # TorchScript tracing runs the op, so it needs real input data.
        needs_data = not all(exporter.dynamo for exporter, _ in self._targets_by_export)
        pending_batch: list[_PendingCase] = []
        pending_bytes = 0
        for index, item in enumerate(items):
            if item.build_shape_only and not needs_data:
                self.reporter.start_stage(index, self.targets, Stage.BUILDING)
                pending_batch.append(_PendingCase(index, item, item.build_shape_only(item.id)))
            elif reference := self._run_eager(index, item):
                pending_batch.append(_PendingCase(index, item, reference.case, reference))
                # Each model holds a copy of the weights.
                model_bytes = len(self._targets_by_export) * count_bytes(reference.case.weights)
                pending_bytes += reference.nbytes + model_bytes
            if pending_bytes > MAX_PENDING_BYTES:
                self._export_batch(pending_batch)
                pending_batch, pending_bytes = [], 0
                gc.collect()
        self._export_batch(pending_batch)

    def _run_eager(self, index: int, item: WorkItem) -> EagerReference | None:
        """Build the case and run it on eager torch. Return None after reporting a `bad-case`."""
        self.reporter.start_stage(index, self.targets, Stage.BUILDING)
        make_reference = partial(EagerReference.from_case, item.build(item.id), self.settings)
        return run_eager_stage(make_reference, index, item, self.targets, self.reporter)

    def _export_batch(self, pending_batch: Sequence[_PendingCase]) -> None:
        """Export each distinct model once per `ExportConfig`, then finish the cases that use it."""

        def start_export_stage(targets: list[Target], request_index: int | None) -> None:
            item_index = None if request_index is None else groups[request_index][0].index
            self.reporter.start_stage(item_index, targets, Stage.EXPORT)

        groups = list(group_by(pending_batch, lambda x: x.item.export_key or x.index).values())
        requests = [make_export_request(group[0].case) for group in groups]
        export_requests = partial(
            export_all, batch=self.settings.batch, optimize=self.settings.optimize
        )
        outcomes: dict[int, dict[ExportConfig, ExportOutcome]] = defaultdict(dict)
        for config, config_targets in self._targets_by_export.items():
            on_request = partial(start_export_stage, config_targets)
            for request_index, outcome in export_requests(
                requests, *config, on_request=on_request, add_note=self.reporter.set_note
            ):
                outcomes[request_index][config] = outcome
                if len(outcomes[request_index]) == len(self._targets_by_export):
                    for pending in groups[request_index]:
                        self._finish_case(pending, outcomes[request_index])
                    del outcomes[request_index]

    def _finish_case(
        self, pending: _PendingCase, outcomes: Mapping[ExportConfig, ExportOutcome]
    ) -> None:
        """Pass each exported model to `handle_model`, and report each failed export."""
        index, item = pending.index, pending.item
        reference = pending.reference
        has_model = any(isinstance(outcome, ExportedModel) for outcome in outcomes.values())
        if reference is None and not has_model:
            # Every export failed, so zero-filled inputs suffice. If they raise, use the real data.
            self.reporter.start_stage(index, self.targets, Stage.EAGER)
            with suppress(BadCaseError):
                reference = EagerReference.from_case(pending.case, self.settings)
        reference = reference or self._run_eager(index, item)
        if reference is None:
            return
        expectation = reference.expectation
        for config, config_targets in self._targets_by_export.items():
            outcome = outcomes[config]
            if isinstance(outcome, ExportedModel):
                exported = ExportedCase(
                    item, index, config_targets, outcome.model, outcome.opset, expectation
                )
                self.handle_model(exported, reference, self.reporter)
            else:
                verdict = _classify_failed_export(outcome, reference)
                self.reporter.report_verdict(
                    index, item, config_targets, verdict, rule=expectation.rule.name
                )


def make_export_verdict(failure: ExportFailure) -> Verdict:
    """Return the `export-unsupported` or `export-error` verdict for `failure`."""
    status = Status.EXPORT_UNSUPPORTED if failure.is_unsupported else Status.EXPORT_ERROR
    return make_failure(status, Stage.EXPORT, failure.cause, failure.log)


def _classify_failed_export(failure: ExportFailure, reference: EagerReference) -> Verdict:
    """Return the verdict for a failed export, taking `Case.raises` into account.

    The failure counts as the expected error only if the invalid input could have caused it.
    """
    verdict, error_pattern = make_export_verdict(failure), reference.case.raises
    if error_pattern is None:
        return verdict
    # An exporter sees shapes and arguments, but not tensor values.
    is_detectable_at_export = (
        not reference.expectation.error_depends_on_values and not failure.is_data_dependent
    )
    return (
        accept_expected_error(verdict)
        if is_detectable_at_export or re.search(error_pattern, failure.cause)
        else verdict
    )
