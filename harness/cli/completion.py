"""The last step of commands with results: baseline comparison, reports and exit status."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import click

from opparity.baseline.changes import BaselineDiff, ChangeKind, diff_baseline
from opparity.baseline.sources import reject_other_model
from opparity.baseline.store import Baseline
from opparity.cli.options import ReportOptions
from opparity.core.errors import OpparityError
from opparity.core.files import write_atomically
from opparity.core.results import Run
from opparity.reporting import terminal
from opparity.reporting.formats import load_formats
from opparity.reporting.report import Report, format_command


def report_and_exit(
    run: Run,
    baseline: Baseline | None,
    report_options: ReportOptions,
    results_files: Sequence[Path] = (),
    other_shards: Mapping[str, str] | None = None,
) -> NoReturn:
    """Compare `run` with `baseline`, write and print the reports, and exit.

    An incomplete run is reported but not compared, because its missing cases may have regressed.

    Args:
        run: The results to report.
        baseline: The baseline to compare with, if any.
        report_options: The reports to write and how to print them.
        results_files: The files to name in the suggested `accept` command. Defaults to the
            `--json` file.
        other_shards: See `diff_baseline`.

    Raises:
        click.exceptions.Exit: With status 1 if the report has a failure, and otherwise 0.
        OpparityError: The run is incomplete, the baseline is for another scanned model, or a
            report file cannot be written.
    """
    baseline_directory = report_options.baseline_directory
    baseline_diff = (
        diff_baseline(baseline, run, other_shards) if baseline and run.complete else None
    )
    accept_command = ""
    error_messages = []
    if baseline and baseline_directory:
        try:
            reject_other_model(baseline, run)
        except OpparityError as error:
            baseline_diff, error_messages = None, [str(error)]
    if baseline_diff and baseline_directory:
        if not results_files and "json" in report_options.files:
            results_files = [report_options.files["json"]]
        accept_command = _format_accept_command(baseline_diff, baseline_directory, results_files)
    report = Report(run, baseline_diff, report_options.strict, accept_command)
    for format_name, path in report_options.files.items():
        try:
            write_atomically(path, load_formats()[format_name].render(report))
        except OpparityError as error:
            error_messages.append(str(error))
    terminal.print_report(report, report_options.verbose)
    if not run.complete:
        error_messages.append(format_incomplete_error(run))
    if error_messages:
        raise OpparityError("; ".join(error_messages))
    raise click.exceptions.Exit(int(report.has_failed))


def format_incomplete_error(run: Run) -> str:
    """Return the error message for an incomplete `run`, including its notes."""
    return " ".join(["the results are incomplete.", *run.notes])


def _format_accept_command(
    baseline_diff: BaselineDiff, baseline_directory: Path, results_files: Sequence[Path]
) -> str:
    """Return the `opparity accept` command, with the flags that `baseline_diff` requires."""
    kinds = {change.kind for change in baseline_diff.changes}
    flag_by_kind = {
        ChangeKind.REGRESSED: "--allow-regressions",
        ChangeKind.REMOVED: "--remove-gone",
    }
    required_flags = [flag for kind, flag in flag_by_kind.items() if kind in kinds]
    files = results_files or [Path("results.json")]
    prefix = "" if results_files else "run with --json results.json, then "
    return prefix + format_command(
        "opparity", "accept", *files, "--baseline", baseline_directory, *required_flags
    )
