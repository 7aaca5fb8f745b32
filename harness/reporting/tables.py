"""Terminal tables of status counts by op and target."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import batched

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opparity.compare.status import Status
from opparity.core.grouping import group_by
from opparity.core.targets import Target
from opparity.reporting.report import Report, format_counts, pluralize, replace_unprintable

_MAX_ROWS = 300
_COMPACT_WIDTH, _RUNTIMES_PER_TABLE = 100, 4
_COMPACT_LABELS = {
    Status.EXPORT_UNSUPPORTED: "no model",
    Status.EXPORT_ERROR: "no model",
    Status.INVALID_MODEL: "invalid",
    Status.RUNTIME_UNSUPPORTED: "no kernel",
    Status.RUNTIME_ERROR: "error",
}


def print_tables(report: Report) -> None:
    """Print the status counts by op and target.

    With one runtime, this prints one table. With several, it prints compact tables for each
    exporter and opset, with one column per runtime.
    """
    console = Console()
    if len({target.runtime for target in report.target_labels}) == 1:
        console.width = console.width if console.is_terminal else 200
        console.print(_build_table(report, report.target_labels, _format_cell))
        return
    console.width = min(console.width, _COMPACT_WIDTH) if console.is_terminal else _COMPACT_WIDTH
    for (exporter, opset), targets in group_by(report.target_labels, lambda x: x[:2]).items():
        differing_ops = _find_differing_ops(report, targets)
        heading = (
            f"{exporter}, opset {opset or 'default'}: the runtimes disagree on "
            f"{pluralize(len(differing_ops), 'op')}{', listed first' if differing_ops else ''}"
        )
        for table_targets in batched(targets, _RUNTIMES_PER_TABLE, strict=False):
            labels = {target: target.runtime for target in table_targets}
            console.print(Text(replace_unprintable(heading)))
            console.print(_build_table(report, labels, _format_compact_cell, differing_ops))


def _find_differing_ops(report: Report, targets: Sequence[Target]) -> set[str]:
    """Return the ops that have a case whose status differs between `targets`."""
    first_statuses: dict[str, Status] = {}
    return {
        result.op
        for result in report.run.results
        if result.target in targets
        and first_statuses.setdefault(result.case, result.status) is not result.status
    }


def _build_table(
    report: Report,
    labels: dict[Target, str],
    format_cell: Callable[[Counter[Status]], Text],
    leading_ops: Collection[str] = (),
) -> Table:
    """Build a table with a row per op and a column per target, listing `leading_ops` first."""
    table = Table(box=box.SIMPLE_HEAD, show_footer=len(report.status_counts) > 1)
    table.add_column("op", "total", overflow="fold", footer_style="bold")
    for target, label in labels.items():
        table.add_column(
            Text(replace_unprintable(label)),
            format_cell(report.count_statuses(target)),
            overflow="fold",
        )
    ops = sorted(report.status_counts, key=lambda op: op not in leading_ops)
    # A long table is slow to render and fills the screen, so list only ops with reported changes.
    if len(ops) > (40 if report.baseline_diff else _MAX_ROWS):
        changed_ops = {change.result.op for change in report.reported_changes if change.result}
        ops = [op for op in ops if op in changed_ops][:_MAX_ROWS]
        table.caption = (
            f"{pluralize(len(report.status_counts) - len(ops), 'more op')} counted in the total"
        )
    last_leading_op = [op for op in ops if op in leading_ops][-1:]
    for op in ops:
        cells = (format_cell(report.status_counts[op].get(target, Counter())) for target in labels)
        table.add_row(Text(replace_unprintable(op)), *cells, end_section=op in last_leading_op)
    return table


def _format_cell(counts: Counter[Status]) -> Text:
    return Text(", ").join(
        Text(text, get_status_color(status)) for status, text in format_counts(counts)
    )


def _format_compact_cell(counts: Counter[Status]) -> Text:
    counts_by_label: Counter[tuple[str, str]] = Counter()
    for status, _ in format_counts(counts):
        counts_by_label[_COMPACT_LABELS.get(status, status), get_status_color(status)] += counts[
            status
        ]
    return Text("\n").join(
        Text(f"{count} {label}", style) for (label, style), count in counts_by_label.items()
    )


def get_status_color(status: Status) -> str:
    """Return the terminal color for `status`."""
    return {Status.PASS: "green", Status.TOLERATED: "yellow"}.get(status, "red")
