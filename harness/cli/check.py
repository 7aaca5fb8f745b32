"""The `list` and `check` commands."""

from contextlib import closing

import click

from opparity.cli import options
from opparity.cli.options import ExecutionOptions, ExportOptions, ReportOptions
from opparity.core.settings import DEFAULT_TIMEOUT, CaseQuery
from opparity.execution.shards import Shard


@click.command("list")
@options.case_query
@options.shard_option
def list_cases(query: CaseQuery, shard: Shard | None) -> None:
    """Print case ids, one per line."""
    from opparity.cli.execution import select_items
    from opparity.workers.pool import WorkerPool

    with closing(WorkerPool()) as pool:
        items = select_items(query, pool, DEFAULT_TIMEOUT).take_shard(shard).items
    click.echo("".join(f"{item.id}\n" for item in items), nl=False)


@click.command()
@options.case_query
@options.export_options
@options.runtime_option
@options.execution_options()
@options.shard_option
@options.baseline_report_options
def check(
    query: CaseQuery,
    export_options: ExportOptions,
    runtimes: tuple[str, ...],
    execution_options: ExecutionOptions,
    shard: Shard | None,
    report_options: ReportOptions,
) -> None:
    """Export cases, run them and compare with eager torch.

    SELECTOR_OR_FILE is a selector, such as '*pool2d/ceil_mode=1,dtype=f16', or a Python file that
    defines CASES.
    """
    from opparity.cli.execution import run_and_report, select_items
    from opparity.execution.tasks import CheckTask

    targets = export_options.build_targets(runtimes)
    task = CheckTask(export_options.build_settings(execution_options.rule))

    with run_and_report(task, targets, execution_options, report_options) as (runner, state):
        selection = select_items(query, runner.pool, runner.timeout)
        state.selection = selection.take_shard(shard, *targets, execution_options.rule)
        state.results = runner.run(task, state.selection.items)
