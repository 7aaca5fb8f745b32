"""Checks that prevent id collisions between different models or case files in a baseline.

Baseline entries are keyed by id alone, and every scan has the id `model`.
"""

from collections.abc import Iterator
from pathlib import Path

from opparity.baseline.store import Baseline
from opparity.core.errors import OpparityError
from opparity.core.results import Result, Run


def reject_other_model(baseline: Baseline, run: Run) -> None:
    """Raise OpparityError if `run` scanned one model, and `baseline` records another."""
    for result, source in _iterate_moved_results(baseline, run):
        if (
            _is_scan(source)
            and _is_scan(result.source)
            and not _is_same_scan(source, result.source)
        ):
            raise OpparityError(
                f"the baseline records the scan of {source}, not of {result.source}: use a "
                "separate --baseline for each model. If the model was renamed, update the source "
                "in the baseline's target.json"
            )


def reject_overwritten_cases(baseline: Baseline, run: Run) -> None:
    """Raise OpparityError if accepting `run` would change an entry of a file that did not run."""
    run_files = {Path(source).resolve() for scope in run.scopes for source in scope.sources}
    for result, source in _iterate_moved_results(baseline, run):
        path = Path(source.rpartition(":")[0] if _is_scan(source) else source)
        is_changed = baseline[result.target].statuses.get(result.case) is not result.status
        if is_changed and path.is_file() and Path(source).resolve() not in run_files:
            raise OpparityError(
                f"the baseline records {result.case} from {source}, and {result.source} has a case "
                "of the same name: rename one or, if the case moved, check both files in one run"
            )


def _iterate_moved_results(baseline: Baseline, run: Run) -> Iterator[tuple[Result, str]]:
    """Yield `(result, recorded_source)` for each result whose recorded source differs."""
    sources_by_target = {
        target: target_baseline.source_by_id for target, target_baseline in baseline.items()
    }
    for result in run.results:
        source = sources_by_target[result.target].get(result.case)
        if source and result.source and source != result.source:
            yield result, source


def _is_scan(source: str) -> bool:
    """Return whether `source` is `FILE:FUNCTION`, unlike a pytest item's `FILE::NAME`."""
    file, _, function = source.rpartition(":")
    return bool(file) and not file.endswith(":") and function.isidentifier()


def _is_same_scan(first: str, second: str) -> bool:
    """Return whether two `FILE:FUNCTION` sources are equal, allowing for the working directory."""
    (first_file, _, first_function), (second_file, _, second_function) = (
        source.rpartition(":") for source in (first, second)
    )
    shorter, longer = sorted(map(Path, (first_file, second_file)), key=lambda path: len(path.parts))
    if shorter.is_file() and longer.is_file():
        return first_function == second_function and shorter.samefile(longer)
    return (
        first_function == second_function and longer.parts[-len(shorter.parts) :] == shorter.parts
    )
