"""The `explain` command."""

from pathlib import Path

import click

from opparity.cli import options
from opparity.cli.options import ExecutionOptions, ExportOptions
from opparity.compare.status import Status
from opparity.core.errors import OpparityError
from opparity.core.settings import CaseQuery


@click.command()
@options.case_query
@options.export_options
@options.runtime_option
@options.execution_options()
@click.option(
    "--out",
    "output_directory",
    type=options.DIRECTORY,
    help="The directory for the reproducer and the report. Default: a new one named after the op.",
)
def explain(
    query: CaseQuery,
    export_options: ExportOptions,
    runtimes: tuple[str, ...],
    execution_options: ExecutionOptions,
    output_directory: Path | None,
) -> None:
    """Find the root cause of a failure, shrink the case and write a reproducer.

    The arguments must select exactly one case: pass a case id, or a case file and a case name.
    """
    from opparity.cli.execution import open_runner, select_items
    from opparity.core.environment import collect_environment
    from opparity.core.results import Run
    from opparity.execution.tasks import CheckTask
    from opparity.reporting.report import Report
    from opparity.reporting.terminal import print_line

    targets = export_options.build_targets(runtimes)
    settings = export_options.build_settings(execution_options.rule)
    if len(targets) > 1:
        raise OpparityError(
            f"explain takes one target, got {len(targets)}: pass --exporter, --opset and "
            "--runtime at most once each"
        )
    with open_runner(CheckTask(settings), targets, execution_options) as runner:
        from opparity.diagnosis import explanation, output

        items = select_items(query, runner.pool, runner.timeout).items
        if len(items) > 1:
            examples = "".join(f"\n  {item.id}" for item in items[:5])
            raise OpparityError(f"explain takes one case, but {len(items)} match:{examples}")
        (result,) = runner.run(CheckTask(settings), items)
        diagnosis = None
        if result.status is not Status.PASS:
            if output_directory is not None:
                # Fail before the diagnosis, which is slow.
                output.reject_existing_files(output_directory)
            diagnosis = explanation.explain(runner, settings, items[0], result)
    print_line(f"{result.case} on {result.target}: {result.status}", "bold")
    print_line(f"  {result.detail}\n")
    if diagnosis is None:
        print_line("There is nothing to explain.")
        return
    tested_targets = [result.target, *(ablation.result.target for ablation in diagnosis.ablations)]
    output.print_explanation(diagnosis)
    output.write_explanation(
        diagnosis, output_directory, Report(Run([], collect_environment(tested_targets))).versions
    )
    raise click.exceptions.Exit(int(result.status.fails()))
