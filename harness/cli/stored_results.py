"""The `accept`, `diff` and `report` commands, which operate on stored results."""

from dataclasses import replace
from pathlib import Path

import click

from opparity.baseline.changes import ChangeKind, apply_run, diff_baseline, to_baseline, to_run
from opparity.baseline.sources import reject_other_model, reject_overwritten_cases
from opparity.baseline.store import (
    HEADER_FILE,
    TargetBaseline,
    get_target_directory,
    read_baseline,
    write_target,
)
from opparity.cli import options
from opparity.cli.completion import format_incomplete_error, report_and_exit
from opparity.cli.options import ReportOptions, StoredPath
from opparity.core.errors import OpparityError
from opparity.core.files import lock_directory
from opparity.core.merge import merge_runs
from opparity.core.results import Run
from opparity.core.results_file import read_run
from opparity.reporting import terminal
from opparity.reporting.report import Report, pluralize

_results_argument = click.argument(
    "results_files",
    metavar="RESULTS...",
    nargs=-1,
    required=True,
    type=StoredPath(dir_okay=False, path_type=Path),
)


@click.command()
@_results_argument
@click.option(
    "--baseline",
    "baseline_directory",
    type=options.DIRECTORY,
    required=True,
    help="The baseline directory to update.",
)
@click.option("--allow-regressions", is_flag=True, help="Record results even if cases regressed.")
@click.option(
    "--remove-gone",
    is_flag=True,
    help="Remove recorded cases that no longer exist (reported as gone).",
)
@click.option("--verbose", "-v", is_flag=True, help="List every change.")
def accept(
    results_files: tuple[Path, ...],
    baseline_directory: Path,
    allow_regressions: bool,
    remove_gone: bool,
    verbose: bool,
) -> None:
    """Record results in the baseline. Entries of cases that did not run are kept."""
    run = _require_complete_run(_merge_results_files(results_files, requires_all_shards=False))
    with lock_directory(baseline_directory):
        old_baseline = {target: TargetBaseline() for target in run.targets}
        for target in run.targets:
            if (get_target_directory(baseline_directory, target) / HEADER_FILE).exists():
                old_baseline |= read_baseline(baseline_directory, [target])
        reject_other_model(old_baseline, run)
        reject_overwritten_cases(old_baseline, run)
        baseline_diff = diff_baseline(old_baseline, run)
        if any(
            target_baseline.environment or target_baseline.statuses
            for target_baseline in old_baseline.values()
        ):
            terminal.print_versions(Report(run, baseline_diff))
        else:
            terminal.print_line(
                f"There is no baseline yet. Recording with {Report(run).versions}", "dim"
            )
        terminal.print_groups(Report(run, baseline_diff), verbose)
        regression_count = sum(
            change.kind is ChangeKind.REGRESSED for change in baseline_diff.changes
        )
        if regression_count and not allow_regressions:
            message = f"Nothing was recorded: {pluralize(regression_count, 'case')} regressed."
            terminal.print_line(
                f"{message} To record regressions, add --allow-regressions.", "bold red"
            )
            raise click.exceptions.Exit(1)
        removals = [change for change in baseline_diff.changes if change.kind is ChangeKind.REMOVED]
        for target, target_baseline in old_baseline.items():
            removed_ids = {
                change.case for change in removals if remove_gone and change.target == target
            }
            write_target(
                baseline_directory, target, apply_run(target_baseline, run, target, removed_ids)
            )
    kept_count = 0 if remove_gone else len(removals)
    recorded_count = len(baseline_diff.changes) - kept_count
    terminal.print_line(
        f"Recorded {pluralize(recorded_count, 'change')} in {baseline_directory}.", "bold"
    )
    if kept_count:
        terminal.print_line(
            f"Kept {pluralize(kept_count, 'case')} that did not run; --remove-gone removes them."
        )


@click.command()
@click.argument("old", type=StoredPath(path_type=Path))
@click.argument("new", type=StoredPath(path_type=Path))
@options.report_options
def diff(old: Path, new: Path, report_options: ReportOptions) -> None:
    """Compare two results files or baselines, or one of each."""
    run = to_run(read_baseline(new)) if new.is_dir() else _require_complete_run(read_run(new))
    if old.is_dir():
        # For two baselines, read every old target: if `new` lacks one, its cases count as removed.
        baseline = read_baseline(old, None if new.is_dir() else run.targets)
    else:
        baseline = to_baseline(_require_complete_run(read_run(old)))
    for target in run.targets:
        if target not in baseline:
            raise OpparityError(f"{old} has no target {target} to compare with")
    if old.is_dir() and not new.is_dir():  # Only then can `accept` record the changes.
        report_options = replace(report_options, baseline_directory=old)
    report_and_exit(run, baseline, report_options, [new])


@click.command()
@_results_argument
@options.baseline_report_options
def report(results_files: tuple[Path, ...], report_options: ReportOptions) -> None:
    """Merge results files, such as a run's shards, and write reports."""
    run = _merge_results_files(results_files)
    if run.complete:
        _require_complete_run(run)
    directory = report_options.baseline_directory
    baseline = read_baseline(directory, run.targets) if directory else None
    report_and_exit(run, baseline, report_options, results_files)


def _merge_results_files(paths: tuple[Path, ...], requires_all_shards: bool = True) -> Run:
    return merge_runs([(path, read_run(path)) for path in paths], requires_all_shards)


def _require_complete_run(run: Run) -> Run:
    """Return `run`, or raise OpparityError if it is incomplete or has no results."""
    if not run.complete:
        raise OpparityError(format_incomplete_error(run))
    if not run.results:
        raise OpparityError("the given files contain no results")
    return run
