"""Merging of partial runs, such as shards, into one run that preserves each part's scope."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from opparity.core.environment import MACHINE_KEYS
from opparity.core.errors import OpparityError
from opparity.core.results import Run, Scope
from opparity.core.results_file import reject_duplicate_results

_MAX_MISSING_SHARD_NOTES = 20


def merge_runs(parts: Sequence[tuple[object, Run]], requires_all_shards: bool = True) -> Run:
    """Merge `parts` into one run, which is incomplete if any part is.

    Args:
        parts: Pairs of a name for error messages and a run.
        requires_all_shards: Whether a missing shard also makes the merged run incomplete.

    Raises:
        OpparityError: Two parts have a result for the same case and target, or were produced with
            different package versions.
    """
    runs = [run for _, run in parts]
    results = [result for run in runs for result in run.results]
    environment = _merge_environments(parts)
    if len(runs) > 1:
        reject_duplicate_results(results, "the parts overlap")
    scopes, shard_notes = _merge_scopes(runs)
    notes = [*dict.fromkeys(note for run in runs for note in run.notes), *shard_notes]
    is_complete = all(run.complete for run in runs) and not (shard_notes and requires_all_shards)
    return Run(results, environment, is_complete, scopes, notes)


def _merge_environments(parts: Sequence[tuple[object, Run]]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for part_name, run in parts:
        for name, version in run.environment.items():
            if versions.setdefault(name, version) != version and name not in MACHINE_KEYS:
                raise OpparityError(
                    f"{part_name} was produced with {name} {version}, but another part with "
                    f"{versions[name]}: run all parts with the same versions"
                )
    return versions


def _merge_scopes(runs: Sequence[Run]) -> tuple[list[Scope], list[str]]:
    """Return each run's scopes, restricted to that run's targets, and a note per missing shard.

    Once all shards of a run are present, their scopes are merged into an unsharded one. Removed
    cases can be detected only in an unsharded scope.
    """
    all_targets: set[str] = set()
    groups: dict[object, list[Scope]] = defaultdict(list)
    for run_index, run in enumerate(runs):
        run_targets = tuple(map(str, run.targets))
        all_targets.update(run_targets)
        for scope_index, scope in enumerate(run.scopes):
            key = (scope.digest, scope.shard[1]) if scope.shard else (run_index, scope_index)
            groups[key].append(replace(scope, targets=scope.targets or run_targets))
    scopes, notes = [], []
    for group in groups.values():
        shard_notes = list(islice(_describe_missing_shards(group), _MAX_MISSING_SHARD_NOTES))
        notes += shard_notes
        targets = {target for scope in group for target in scope.targets}
        for scope in group:
            scope = replace(scope, targets=() if targets >= all_targets else tuple(sorted(targets)))
            scopes.append(scope if shard_notes else replace(scope, shard=None, digest=""))
    return list(dict.fromkeys(scopes)), notes


def _describe_missing_shards(group: Sequence[Scope]) -> Iterator[str]:
    present_shards = {scope.shard for scope in group if scope.shard}
    shard_count = max((shard_count for _, shard_count in present_shards), default=0)
    for index in range(1, shard_count + 1):
        if (index, shard_count) not in present_shards:
            yield f"Shard {index}/{shard_count} is missing."
