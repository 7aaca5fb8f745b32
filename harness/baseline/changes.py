"""Comparison of a run with a baseline, and conversion between the two."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from opparity.baseline.coverage import find_removed_cases
from opparity.baseline.store import Baseline, TargetBaseline
from opparity.compare.status import Status
from opparity.core.results import Result, Run
from opparity.core.targets import Target
from opparity.models.families import FAMILIES
from opparity.models.ids import get_op_name


class ChangeKind(StrEnum):
    """The kinds of change, in order of decreasing severity."""

    REGRESSED = "regressed"
    NEW_FAILURE = "new and failing"
    REMOVED = "gone"
    FIXED = "fixed"
    NEW_PASS = "new and passing"

    def fails(self, strict: bool = False) -> bool:
        """Return whether this kind of change is a failure. If `strict`, every kind is."""
        return strict or self not in (ChangeKind.FIXED, ChangeKind.NEW_PASS)


@dataclass(frozen=True)
class Change:
    """The difference between a run and the baseline for one case and target."""

    kind: ChangeKind
    target: Target
    case: str
    old_status: Status | None
    """None if the baseline does not have the case."""
    result: Result | None
    """None if the case was removed."""

    @property
    def summary(self) -> str:
        """The old and new status, as in `pass -> mismatch`."""
        return f"{self.old_status or 'new'} -> {self.result.status if self.result else 'gone'}"


@dataclass(frozen=True)
class BaselineDiff:
    """The differences between a baseline and a run."""

    changes: Sequence[Change]
    versions: Sequence[tuple[str, str, str]]
    """The name, old version and new version of each package whose version changed."""


def classify_change(result: Result, old_status: Status | None) -> Change | None:
    """Return the change from `old_status` to `result`, or None if the status is the same.

    `old_status` is None for a case that the baseline does not have.
    """
    if result.status is old_status:
        return None
    if old_status is None:
        kind = ChangeKind.NEW_FAILURE if result.status.fails() else ChangeKind.NEW_PASS
    else:
        kind = ChangeKind.FIXED if result.status is Status.PASS else ChangeKind.REGRESSED
    return Change(kind, result.target, result.case, old_status, result)


def diff_baseline(
    baseline: Baseline, run: Run, other_shards: Mapping[str, str] | None = None
) -> BaselineDiff:
    """Compare `run` with `baseline`.

    Args:
        baseline: The recorded statuses. It must have every target of `run`.
        run: The new results.
        other_shards: If `run` is a shard, the source by id of each case assigned to another
            shard. Without it, removed cases are not detected for a shard.
    """
    changes = []
    selected_by_target: dict[Target, dict[str, str]] = {
        target: dict(other_shards or {}) for target in baseline
    }
    for result in run.results:
        target = result.target
        selected_by_target[target][result.case] = result.source
        if change := classify_change(result, baseline[target].statuses.get(result.case)):
            changes.append(change)
    scopes = (
        run.scopes if other_shards is None else [replace(scope, shard=None) for scope in run.scopes]
    )
    for target, target_baseline in baseline.items():
        changes += [
            Change(ChangeKind.REMOVED, target, case, target_baseline.statuses[case], None)
            for case in find_removed_cases(
                target_baseline, target, scopes, selected_by_target[target]
            )
        ]
    version_changes = [
        (package, old_version, run.environment[package])
        for target_baseline in baseline.values()
        for package, old_version in target_baseline.environment.items()
        if run.environment.get(package, old_version) != old_version
    ]
    return BaselineDiff(changes, list(dict.fromkeys(version_changes)))


def apply_run(
    target_baseline: TargetBaseline, run: Run, target: Target, removed_ids: Collection[str]
) -> TargetBaseline:
    """Return `target_baseline` with `run`'s results for `target` and without `removed_ids`."""
    results = [result for result in run.results if result.target == target]
    statuses = {
        case: status for case, status in target_baseline.statuses.items() if case not in removed_ids
    }
    statuses |= {result.case: result.status for result in results}
    source_by_id = target_baseline.source_by_id | {
        result.case: result.source for result in results if result.source
    }
    sources: dict[str, list[str] | None] = {
        source: None for source, ids in target_baseline.sources.items() if ids is None
    }
    for case in sorted(source_by_id.keys() & statuses.keys()):
        source = source_by_id[case]
        needs_id_list = source not in (*FAMILIES, "random")
        if (ids := sources.setdefault(source, [] if needs_id_list else None)) is not None:
            ids.append(case)
    return TargetBaseline(run.environment, statuses, sources)


def to_baseline(run: Run) -> Baseline:
    """Return the baseline that results from accepting `run` into an empty baseline."""
    return {target: apply_run(TargetBaseline(), run, target, ()) for target in run.targets}


def to_run(baseline: Baseline) -> Run:
    """Return a run with `baseline`'s statuses. Its default scope covers every case."""
    results = [
        Result(case=case, op=get_op_name(case), status=status, **target_fields)
        for target, target_baseline in baseline.items()
        for target_fields in [target._asdict()]
        for case, status in target_baseline.statuses.items()
    ]
    environment = {
        package: version
        for target_baseline in baseline.values()
        for package, version in target_baseline.environment.items()
    }
    return Run(results, environment)
