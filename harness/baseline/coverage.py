"""Detection of removed cases: those in the baseline and in a run's scope, but not in the run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from opparity.baseline.store import TargetBaseline
from opparity.core.results import Scope
from opparity.core.targets import Target
from opparity.models.families import FAMILY_BY_OP
from opparity.models.ids import get_op_name
from opparity.models.selectors import match_selector


def find_removed_cases(
    target_baseline: TargetBaseline,
    target: Target,
    scopes: Sequence[Scope],
    selected_sources: Mapping[str, str],
) -> list[str]:
    """Return the sorted ids of the recorded cases that `scopes` cover but the run did not select.

    A scope covers a case unless its selectors exclude the case, or the case is known to come from
    another source. A shard's scope covers no cases, because a shard cannot distinguish a removed
    case from one assigned to another shard.

    Args:
        target_baseline: The baseline of `target`.
        target: The target to check. Scopes restricted to other targets are ignored.
        scopes: The scopes of the run.
        selected_sources: The source of each selected case, by id.
    """
    missing_ids = target_baseline.statuses.keys() - selected_sources.keys()
    if not missing_ids:
        return []
    recorded_sources = target_baseline.source_by_id
    missing_sources = {
        case: recorded_sources.get(case) or _infer_suite(case, target_baseline)
        for case in missing_ids
    }
    run_sources = {source for scope in scopes for source in scope.sources}
    removed_ids: set[str] = set()
    for scope in scopes:
        if scope.shard is not None or (scope.targets and str(target) not in scope.targets):
            continue
        scope_ids, covered_ids = set(selected_sources), missing_ids
        if scope.sources:
            scope_ids = {x for x in scope_ids if selected_sources[x] in (*scope.sources, "")}
            renamed_sources = (
                set(_find_renamed_sources(target_baseline, scope, scope_ids)) - run_sources
            )
            covered_sources = {None, *scope.sources, *renamed_sources} - {"random"}
            covered_ids = {case for case in missing_ids if missing_sources[case] in covered_sources}
        if scope.selectors and covered_ids:
            # Include the selected ids, because a selector equal to an id matches only that id.
            known_ids = scope_ids | covered_ids
            covered_ids = covered_ids & {
                case for selector in scope.selectors for case in match_selector(selector, known_ids)
            }
        removed_ids |= covered_ids
    return sorted(removed_ids)


def _find_renamed_sources(
    target_baseline: TargetBaseline, scope: Scope, scope_ids: Collection[str]
) -> Iterator[str]:
    """Yield the recorded sources that `scope` includes under another path or name.

    A source matches if it shares ids with `scope_ids`, and either its file name is in the scope or
    at least half of its ids are shared. It does not match if it still exists as a separate file.
    """
    file_names = {PurePosixPath(source).name for source in scope.sources}
    paths = {Path(source).resolve() for source in scope.sources}
    for source, ids in target_baseline.sources.items():
        shared_id_count = sum(case in scope_ids for case in ids or ())
        is_another_file = Path(source).is_file() and Path(source).resolve() not in paths
        shares_half_of_ids = 2 * shared_id_count >= len(ids or ())
        is_similar = PurePosixPath(source).name in file_names or shares_half_of_ids
        if shared_id_count and is_similar and not is_another_file:
            yield source


def _infer_suite(case: str, target_baseline: TargetBaseline) -> str | None:
    """Return the recorded suite of an id that no source lists, or None if there is none."""
    suite = "random" if ",seed=" in case else FAMILY_BY_OP.get(get_op_name(case))
    return suite if suite in target_baseline.sources else None
