"""The format-independent content of a report, and text helpers that the formats share."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nsmallest
from operator import attrgetter

from opparity.baseline.changes import BaselineDiff, Change, ChangeKind, classify_change
from opparity.compare.status import BY_SEVERITY, WITHIN_BUDGET_CAUSE, Status
from opparity.core.results import Result, Run
from opparity.core.targets import Target, get_short_labels

_MAX_LAYER_LINES = 5
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

_GroupKey = tuple[ChangeKind, Status | None, str]


@dataclass(frozen=True)
class ChangeGroup:
    """Reported changes that have the same kind, status and cause."""

    title: str
    cause: str
    changes: Sequence[Change]
    is_failure: bool


@dataclass(frozen=True)
class Report:
    """A run and its optional baseline diff, with the derived values that reports display."""

    run: Run
    baseline_diff: BaselineDiff | None = None
    strict: bool = False
    accept_command: str = ""
    """The `opparity accept` command that records this run. Empty if none applies."""

    @cached_property
    def target_labels(self) -> dict[Target, str]:
        """A short label for each target, including targets that have only removed cases."""
        changed_targets = [change.target for change in self.reported_changes]
        return get_short_labels(dict.fromkeys([*self.run.targets, *changed_targets]))

    @cached_property
    def reported_changes(self) -> Sequence[Change]:
        """The changes against the baseline; without one, each result that is not `pass`."""
        if self.baseline_diff is not None:
            return self.baseline_diff.changes
        changes = (
            classify_change(result, None) for result in self.run.results if result.status != "pass"
        )
        return [change for change in changes if change]

    @cached_property
    def model_results(self) -> list[Result]:
        """The whole-model result for each target of a scan. Empty for other runs."""
        return [result for result in self.run.results if result.is_model]

    @property
    def has_failed(self) -> bool:
        """Whether any reported change is a failure, which means exit status 1."""
        return any(change.kind.fails(self.strict) for change in self.reported_changes)

    @cached_property
    def groups(self) -> list[ChangeGroup]:
        """The reported changes grouped by cause, sorted by severity and then by size."""
        changes_by_key: dict[_GroupKey, list[Change]] = defaultdict(list)
        for change in self.reported_changes:
            result = change.result
            if result and result.is_model and self.baseline_diff is None:
                continue  # Whole-model results are shown separately, at the top of the report.
            if result is None or result.status is Status.PASS:
                changes_by_key[change.kind, None, ""].append(change)
            else:
                changes_by_key[change.kind, result.status, _get_group_cause(result)].append(change)
        sorted_items = sorted(
            changes_by_key.items(), key=lambda item: (*_get_sort_key(*item[0][:2]), -len(item[1]))
        )
        return [
            ChangeGroup(self._format_title(kind, status), cause, changes, kind.fails(self.strict))
            for (kind, status, cause), changes in sorted_items
        ]

    def _format_title(self, kind: ChangeKind, status: Status | None) -> str:
        return ": ".join(filter(None, (kind if self.baseline_diff else None, status)))

    @cached_property
    def status_counts(self) -> dict[str, dict[Target, Counter[Status]]]:
        """The number of results by op, target and status, sorted by op."""
        counts_by_op: dict[str, dict[Target, Counter[Status]]] = {}
        for (op, target, status), count in Counter(
            (result.op, result.target, result.status) for result in self.run.results
        ).items():
            counts_by_op.setdefault(op, {}).setdefault(target, Counter())[status] = count
        return dict(sorted(counts_by_op.items()))

    def count_statuses(self, target: Target) -> Counter[Status]:
        """Return the number of results by status for `target`, summed over all ops."""
        return sum((row.get(target, Counter()) for row in self.status_counts.values()), Counter())

    @property
    def versions(self) -> str:
        """The package versions of the run, on one line."""
        return ", ".join(f"{name} {version}" for name, version in self.run.environment.items())

    @property
    def version_changes(self) -> list[str]:
        """A `package old -> new` string for each version that differs from the baseline's."""
        return (
            [f"{name} {old} -> {new}" for name, old, new in self.baseline_diff.versions]
            if self.baseline_diff
            else []
        )

    @property
    def notes(self) -> list[str]:
        """The run's notes, the scanned model's notes, and each other note with its result count."""
        note_counts = Counter(
            result.note for result in self.run.results if result.note and not result.is_model
        )
        return [
            *self.run.notes,
            *dict.fromkeys(f"Note: {model.note}." for model in self.model_results if model.note),
            *(f"In {pluralize(count, 'result')}, {note}." for note, count in note_counts.items()),
        ]

    @property
    def summary(self) -> str:
        """The one-line outcome of the run. It contains no user-supplied text."""
        if not self.run.complete:
            return f"Incomplete: only {pluralize(len(self.run.results), 'result')} received."
        if not self.model_results:
            return self._count_summary
        sizes = self.model_results[0].sizes
        return f"{self._count_summary if self.baseline_diff else self._model_summary} {sizes}"

    @property
    def _model_summary(self) -> str:
        """The summary of a scan that has no baseline."""
        status = min((model.status for model in self.model_results), key=BY_SEVERITY.index)
        phrases = {Status.PASS: "passes", Status.TOLERATED: "differs only by rounding"}
        if any(result.cause == WITHIN_BUDGET_CAUSE for result in self.model_results):
            phrases[Status.TOLERATED] = "is within the accuracy budget"
        verdict = f"The model {phrases.get(status, f'fails: {status}')}."
        call_statuses = [result.status for result in self.run.results if not result.is_model]
        if not call_statuses:
            return verdict
        failure_count = sum(call_status.fails() for call_status in call_statuses)
        tolerated_count = call_statuses.count(Status.TOLERATED)
        tolerated_suffix = f", and {tolerated_count} tolerated" if tolerated_count else ""
        if failure_count and not status.fails():
            verdict = "The model's outputs match on these inputs, but a call in it fails."
        calls = pluralize(len(call_statuses), "distinct call")
        return f"{verdict} Of {calls}, {failure_count} failed alone{tolerated_suffix}."

    @property
    def _count_summary(self) -> str:
        """The number of failures or, with a baseline, of changes and known failures."""
        result_count = len(self.run.results)
        failure_count = sum(result.status.fails(self.strict) for result in self.run.results)
        if self.baseline_diff is None:
            statuses = [result.status for result in self.run.results]
            tolerated_count = 0 if self.strict else statuses.count(Status.TOLERATED)
            suffix = f"; {tolerated_count} tolerated" if tolerated_count else ""
            if failure_count or tolerated_count:
                return f"{failure_count or 'None'} of {result_count} failed{suffix}."
            return f"All {result_count} passed." if result_count else "There was nothing to run."
        kind_counts = Counter(change.kind for change in self.reported_changes)
        changes_text = ", ".join(
            f"{kind_counts[kind]} {kind}" for kind in ChangeKind if kind_counts[kind]
        )
        new_failure_count = sum(
            change.result.status.fails(self.strict)
            for change in self.reported_changes
            if change.result
        )
        known_failures = pluralize(failure_count - new_failure_count, "known failure")
        verdict = "Against the baseline" if self.has_failed else "Nothing regressed"
        results = pluralize(result_count, "result")
        return f"{verdict}: {changes_text or 'no change'}; {known_failures} in {results}."


def _get_sort_key(kind: ChangeKind, status: Status | None) -> tuple[int, int]:
    return list(ChangeKind).index(kind), BY_SEVERITY.index(status or Status.PASS)


def _get_group_cause(result: Result) -> str:
    """Return the text by which `result` is grouped.

    For `mismatch` and `tolerated`, it includes the op: value errors in different ops are separate
    bugs even if their causes have the same text.
    """
    cause = result.cause or result.detail
    is_op_specific = result.status in (Status.MISMATCH, Status.TOLERATED)
    return ": ".join(filter(None, (result.op if is_op_specific else "", cause)))


def format_counts(counts: Counter[Status]) -> Iterable[tuple[Status, str]]:
    """Return each status with a nonzero count, paired with text such as `3 mismatch`."""
    return [(status, f"{counts[status]} {status}") for status in Status if counts[status]]


def get_evidence_lines(result: Result | None, group_cause: str = "") -> list[str]:
    """Return the lines to show under a case id: its detail, call, source location and fix.

    The detail is omitted if the status is `pass` or `group_cause` already contains it.
    """
    if result is None:
        return []
    detail = "" if result.status is Status.PASS or result.detail in group_cause else result.detail
    lines = [detail, result.call, f"at {result.where}" if result.where else ""]
    if result.layer_errors:
        lines.append("layers that add the most error, with their nodes:")
        lines += [
            f"  {snr:5.1f} dB  {layer}  {list(nodes)}"
            for layer, snr, nodes in nsmallest(
                _MAX_LAYER_LINES, result.layer_errors, attrgetter("snr")
            )
        ]
    if result.float32_nodes:
        nodes_text = list(result.float32_nodes)
        lines.append(f"keep these nodes in float32 (verified strictly): {nodes_text}")
    if result.fix:
        lines.append(f"fix (verified on all inputs): {result.fix}")
    elif result.is_model and result.repaired is not None:
        lines.append("neither the repairs nor optimize=False fix it")
    elif result.repaired is not None:
        outcome = "fixes" if result.repaired else "does not fix"
        lines.append(f"the exporter `repaired` {outcome} it")
    return list(filter(None, lines))


def get_rerun_arguments(result: Result) -> list[str]:
    """Return the command-line arguments that rerun `result`'s case, except for the case id."""
    rule_arguments = ["--rule", result.rule] if result.rule not in ("", "default") else []
    rule_arguments += ["--min-snr", f"{result.min_snr:g}"] if result.min_snr else []
    options = [*result.target.format_arguments(), *rule_arguments]
    if result.rerun:
        return ["opparity", *result.rerun, *rule_arguments]
    if result.onnx:
        options = [*Target(runtime=result.runtime).format_arguments(), *rule_arguments]
        return ["opparity", "scan", result.source, "--onnx", result.onnx, *options]
    if result.where or result.is_model:
        return ["opparity", "scan", result.source, *options]
    case_files = [result.source] if result.source.endswith(".py") else []
    return ["opparity", "check", *case_files, *options]


def format_command(*arguments: object) -> str:
    """Join `arguments` into a shell-quoted command line."""
    return shlex.join(map(str, arguments))


def pluralize(count: int, noun: str) -> str:
    """Return `count` and `noun` as in `1 case` or `2 cases`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def replace_unprintable(text: str) -> str:
    """Replace characters that terminals interpret or XML forbids with U+FFFD."""
    return _UNPRINTABLE.sub("\ufffd", text)
