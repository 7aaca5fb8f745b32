"""Terminal output of a report."""

from rich.console import Console
from rich.text import Text

from opparity.reporting.report import (
    ChangeGroup,
    Report,
    get_evidence_lines,
    pluralize,
    replace_unprintable,
)
from opparity.reporting.tables import get_status_color, print_tables

_MAX_GROUPS = 25
_MAX_CASES_PER_GROUP = 4
_MAX_CHANGES_PER_GROUP = 30


def print_line(text: str = "", style: str = "") -> None:
    """Print `text` in the rich `style`, unwrapped so that ids and commands can be copied."""
    Console(soft_wrap=True).print(Text(replace_unprintable(text), style))


def print_versions(report: Report) -> None:
    """Print the package versions or, if any differ from the baseline's, only the differences."""
    if report.baseline_diff is None:
        print_line(report.versions, "dim")
    elif report.version_changes:
        print_line(f"Changed since the baseline: {', '.join(report.version_changes)}", "bold")
    else:
        print_line(f"No version differs from the baseline: {report.versions}", "dim")


def print_report(report: Report, verbose: bool = False) -> None:
    """Print the full report, ending with the summary line."""
    for model in report.model_results:
        print_line(
            f"The whole model on {model.target}: {model.status}",
            f"bold {get_status_color(model.status)}",
        )
        print_line("".join(f"  {line}\n" for line in get_evidence_lines(model)))
    print_versions(report)
    if len(report.run.results) > len(report.model_results):
        print_tables(report)
    print_groups(report, verbose)
    for note in report.notes:
        print_line(note)
    if report.baseline_diff and report.reported_changes and report.accept_command:
        print_line(f"To record these changes: {report.accept_command}")
    print_line(
        report.summary, "bold red" if report.has_failed or not report.run.complete else "bold green"
    )


def print_groups(report: Report, verbose: bool) -> None:
    """Print the reported changes by cause. Unless `verbose`, limit the groups and their cases."""
    # With a baseline, only changes are listed and each needs review, so the limit is higher.
    default_limit = _MAX_CHANGES_PER_GROUP if report.baseline_diff else _MAX_CASES_PER_GROUP
    max_cases = None if verbose else default_limit
    groups = report.groups if verbose else report.groups[:_MAX_GROUPS]
    for group in groups:
        _print_group(report, group, max_cases)
    if hidden_groups := report.groups[len(groups) :]:
        hidden_cases = pluralize(sum(len(group.changes) for group in hidden_groups), "case")
        hidden_causes = pluralize(len(hidden_groups), "more cause")
        print_line(f"{hidden_causes} with {hidden_cases}: --verbose lists all.\n")


def _print_group(report: Report, group: ChangeGroup, max_cases: int | None) -> None:
    heading = " - ".join(filter(None, (group.title, group.cause)))
    print_line(
        f"{heading} ({len(group.changes)})", "bold red" if group.is_failure else "bold yellow"
    )
    lines = []
    for change in group.changes[:max_cases]:
        target_suffix = (
            f"  [{report.target_labels[change.target]}]" if len(report.target_labels) > 1 else ""
        )
        status_suffix = f"  {change.summary}" if report.baseline_diff else ""
        lines.append(f"  {change.case}{target_suffix}{status_suffix}")
        lines += [f"      {line}" for line in get_evidence_lines(change.result, group.cause)]
    if max_cases is not None and len(group.changes) > max_cases:
        lines.append(f"  and {len(group.changes) - max_cases} more")
    print_line("\n".join(lines) + "\n")
