"""Write a Markdown summary that fits in a pull request comment."""

from opparity.reporting.markup import format_code_span, format_table_cell
from opparity.reporting.report import (
    ChangeGroup,
    Report,
    format_counts,
    get_evidence_lines,
    pluralize,
)

# GitHub limits a comment to 65,536 characters.
_MAX_CHARACTERS = 50_000
_MAX_CASES_PER_GROUP = 10


def render(report: Report) -> str:
    """Return the summary, the status counts and as many groups as fit in `_MAX_CHARACTERS`."""
    sections = ["## opparity"]
    if report.version_changes:
        changes = ", ".join(map(format_code_span, report.version_changes))
        sections.append(f"Changed since the baseline: {changes}")
    sections += [f"**{report.summary}**", *map(format_code_span, report.notes[:10])]
    for model in report.model_results[:10]:
        lines = [
            f"- {format_code_span(line, max_length=1000)}" for line in get_evidence_lines(model)
        ]
        heading = f"### The whole model on {format_code_span(str(model.target))}: {model.status}"
        sections.append("\n".join([heading, "", *lines]).rstrip())
    rows = [
        f"| {format_table_cell(str(target))} | "
        f"{', '.join(text for _, text in format_counts(report.count_statuses(target)))} |"
        for target in list(report.target_labels)[:40]
    ]
    sections.append("\n".join(["| Target | Results |", "|---|---|", *rows]))
    for group_index, group in enumerate(report.groups):
        section = _format_group(report, group)
        if sum(map(len, sections)) + len(section) > _MAX_CHARACTERS:
            sections.append(f"And {pluralize(len(report.groups) - group_index, 'more cause')}.")
            break
        sections.append(section)
    if report.baseline_diff and report.reported_changes and report.accept_command:
        sections.append(f"To record these changes: {format_code_span(report.accept_command)}")
    return "\n\n".join([*sections, f"Versions: {format_code_span(report.versions)}"]) + "\n"


def _format_group(report: Report, group: ChangeGroup) -> str:
    cause = f" {format_code_span(group.cause)}" if group.cause else ""
    lines = [f"### {group.title}{cause} ({len(group.changes)})", ""]
    for change in group.changes[:_MAX_CASES_PER_GROUP]:
        summary = f": {change.summary}" if report.baseline_diff else ""
        lines.append(
            f"- {format_code_span(change.case)} on {format_code_span(str(change.target))}{summary}"
        )
        lines += [
            f"  - {format_code_span(line)}"
            for line in get_evidence_lines(change.result, group.cause)
        ]
    if len(group.changes) > _MAX_CASES_PER_GROUP:
        lines.append(f"- and {len(group.changes) - _MAX_CASES_PER_GROUP} more")
    return "\n".join(lines)
