"""Checking of a model's torch calls in isolation, and aggregation of their results by id."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from opparity.compare.status import BY_SEVERITY, Status
from opparity.core.grouping import group_by
from opparity.core.items import MAX_INPUT_BYTES, WorkItem
from opparity.core.results import Result
from opparity.execution.caller import make_caller_item
from opparity.export.exporters import REPAIRED
from opparity.model_scan.context import ScanContext
from opparity.model_scan.formatting import ROOT_MODULE_LABEL, format_locations, join_truncated
from opparity.models.ids import get_op_name
from opparity.models.tracing.call_cases import CallCase, build_call_cases
from opparity.models.tracing.call_recorder import record_calls
from opparity.reporting.report import pluralize

CheckedCall = tuple[CallCase, Result]

INCORRECT_MODEL_STATUSES = (Status.MISMATCH, Status.INVALID_MODEL, Status.RUNTIME_ERROR)
"""These statuses count as the same failure: an incorrect shape is a mismatch in one submodule, but
often an invalid model or a runtime error in the whole model.
"""


@dataclass(frozen=True)
class ModelCalls:
    """The calls that a model made, in execution order."""

    cases: Sequence[CallCase]
    unchecked: Counter[str]
    """The number of calls that cannot be checked in isolation, by op name and reason."""

    @classmethod
    def from_context(cls, context: ScanContext) -> ModelCalls:
        """Run the model on each input set, and record its calls."""
        recordings = context.record_input_sets(record_calls)
        unchecked: Counter[str] = Counter()
        for recording in recordings:
            unchecked |= recording.unchecked
        cases = []
        for call in build_call_cases([recording.calls for recording in recordings]):
            if call.case.input_bytes > MAX_INPUT_BYTES:
                unchecked[f"{get_op_name(call.case.name)} (over 1 GiB of input)"] += 1
            else:
                cases.append(call)
        return cls(cases, unchecked)

    def select_by_id(self, ids: Collection[str]) -> list[CallCase]:
        """Return the calls whose id is in `ids`, with those that share an export adjacent."""
        selected = [call for call in self.cases if call.case.name in ids]
        return list(chain(*group_by(selected, lambda call: call.export_key).values()))

    def pair_results(
        self, cases: Sequence[CallCase], results: Sequence[Result]
    ) -> list[CheckedCall]:
        """Pair each result with its call, and return the pairs in execution order.

        `results` must be ordered by case, then by target. A `bad-case` is left out, and is counted
        in `unchecked` instead.
        """
        target_count = len(results) // max(len(cases), 1)
        execution_order = {id(case): index for index, case in enumerate(self.cases)}
        pairs = [(cases[index // target_count], result) for index, result in enumerate(results)]
        for call, result in pairs[:: target_count or 1]:
            if result.status is Status.BAD_CASE:
                self.unchecked[f"{get_op_name(call.case.name)} (does not run alone)"] += 1
        valid_pairs = [pair for pair in pairs if pair[1].status is not Status.BAD_CASE]
        return sorted(valid_pairs, key=lambda pair: execution_order[id(pair[0])])

    @property
    def notes(self) -> list[str]:
        """A report note that lists the unchecked calls, if there are any."""
        if not self.unchecked:
            return []
        counts = join_truncated(
            [f"{name} {count}" for name, count in self.unchecked.most_common()], ", "
        )
        total = pluralize(self.unchecked.total(), "call")
        return [f"Checked only within the whole model, and not alone: {total} ({counts})."]


def make_call_items(cases: Sequence[CallCase], source: str) -> list[WorkItem]:
    """Return a work item for every call, because a failure may depend on its input values."""
    return [make_caller_item(call.case, source, call.export_key) for call in cases]


def merge_call_results(checked_calls: Sequence[CheckedCall], fallback_line: str) -> list[Result]:
    """Return one result for each id and target: the most severe, with the largest errors."""
    groups = group_by(checked_calls, lambda pair: (pair[1].case, pair[1].target))
    return [_merge_group(group, fallback_line) for group in groups.values()]


def _merge_group(group: Sequence[CheckedCall], fallback_line: str) -> Result:
    worst_call, worst_result = min(group, key=lambda pair: BY_SEVERITY.index(pair[1].status))
    locations = (call.location for call, result in group if result.status is worst_result.status)
    metric_names = ("max_abs_error", "max_rel_error", "max_ulp_error")
    results = [result for _, result in group]
    metrics = {name: _get_max_error(results, name) for name in metric_names}
    return replace(
        worst_result,
        where=format_locations(locations, fallback_line),
        call=worst_call.source,
        **metrics,
    )


def retry_with_repairs(
    context: ScanContext, calls: ModelCalls, results: Sequence[Result]
) -> list[Result]:
    """Return `results` with the field `repaired` set on each failure.

    It is true if every call with that id passes under the `repaired` exporter.
    """
    failures = [result for result in results if result.status.fails()]
    if context.repairs_error or not failures:
        return list(results)
    failing_calls = calls.select_by_id({failure.case for failure in failures})
    targets = {x.target: x.target._replace(exporter=REPAIRED.name) for x in failures}
    items = make_call_items(failing_calls, context.source)
    retries = context.run_items(items, list(dict.fromkeys(targets.values())))
    still_failing = {(retry.case, retry.target) for retry in retries if retry.status.fails()}
    return [
        replace(result, repaired=(result.case, targets[result.target]) not in still_failing)
        if result.status.fails()
        else result
        for result in results
    ]


def summarize_layers(
    checked_calls: Sequence[CheckedCall],
) -> tuple[tuple[str, str, float | None], ...]:
    """Return `Result.layers` for one target: each module's path, worst status and largest error."""
    results_by_path: dict[str, list[Result]] = defaultdict(list)
    for call, result in checked_calls:
        results_by_path[call.location.module_path or ROOT_MODULE_LABEL].append(result)
    return tuple(
        (
            path,
            str(min((result.status for result in results), key=BY_SEVERITY.index)),
            _get_max_error(results, "max_abs_error"),
        )
        for path, results in results_by_path.items()
    )


def _get_max_error(results: Sequence[Result], metric_name: str) -> Any:
    return max(
        (error for result in results if (error := getattr(result, metric_name)) is not None),
        default=None,
    )
