"""The `export` and `run` commands, which split `check` across two machines."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from opparity.cli import options
from opparity.cli.options import ExecutionOptions, ExportOptions, ReportOptions
from opparity.core.errors import OpparityError
from opparity.core.settings import CaseQuery
from opparity.core.targets import Target
from opparity.execution.shards import Shard


@click.command()
@options.case_query
@click.option(
    "--out",
    "output_directory",
    type=options.DIRECTORY,
    required=True,
    help="The directory to write to.",
)
@click.option(
    "--inputs",
    "input_formats",
    type=click.Choice(["npy", "bin"]),
    multiple=True,
    help="Also write the inputs in this format. Repeatable.",
)
@options.export_options
@options.execution_options()
@options.shard_option
@click.option("--verbose", "-v", is_flag=True, help="List every case that did not export.")
def export(
    query: CaseQuery,
    output_directory: Path,
    input_formats: tuple[str, ...],
    export_options: ExportOptions,
    execution_options: ExecutionOptions,
    shard: Shard | None,
    verbose: bool,
) -> None:
    """Write models, inputs and expected outputs in ONNX's test layout."""
    from opparity.artifacts.writer import export_directory
    from opparity.cli.execution import open_runner, select_items
    from opparity.core.results import Run
    from opparity.execution.tasks import CheckTask
    from opparity.reporting import terminal
    from opparity.reporting.report import Report, pluralize

    targets = export_options.build_targets()
    settings = export_options.build_settings(execution_options.rule)
    with open_runner(CheckTask(settings), targets, execution_options) as runner:
        selection = select_items(query, runner.pool, runner.timeout).take_shard(shard, *targets)
        results = export_directory(output_directory, runner, settings, selection, input_formats)
    report = Report(Run(results, {}))
    terminal.print_groups(report, verbose)
    failure_count = len(report.reported_changes)
    terminal.print_line(
        f"Wrote {pluralize(len(results) - failure_count, 'case')} to {output_directory}; "
        f"{failure_count} did not export."
    )
    raise click.exceptions.Exit(int(report.has_failed))


@click.command()
@click.argument("directory", type=options.DIRECTORY)
@click.argument("selectors", nargs=-1)
@click.option(
    "--outputs",
    "device_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Compare the output files that a device wrote to this directory instead of running the "
    "models. --runtime is then only a label for the device.",
)
@options.runtime_option
@options.execution_options()
@options.min_snr_option
@options.shard_option
@options.baseline_report_options
def run(
    directory: Path,
    selectors: tuple[str, ...],
    device_directory: Path | None,
    runtimes: tuple[str, ...],
    execution_options: ExecutionOptions,
    min_snr: float | None,
    shard: Shard | None,
    report_options: ReportOptions,
) -> None:
    """Run the models in an export directory and compare their outputs. Does not need torch."""
    from opparity.artifacts.manifest import read_manifest
    from opparity.artifacts.replay import ReplayTask, open_directory
    from opparity.cli.execution import run_and_report
    from opparity.core.environment import collect_environment

    if device_directory and len(runtimes) > 1:
        raise OpparityError(
            f"--outputs takes at most one --runtime to label the device, got {len(runtimes)}"
        )
    runtime_names = runtimes or (("outputs",) if device_directory else ())
    manifest, selection, targets = open_directory(
        directory, selectors, runtime_names, allows_unknown_runtimes=bool(device_directory)
    )
    task = ReplayTask(directory, execution_options.rule, device_directory, min_snr)

    def get_environment(targets: Sequence[Target]) -> dict[str, str]:
        return manifest.environment | collect_environment(
            () if device_directory else targets, includes_exporter=False
        )

    reporting = run_and_report(task, targets, execution_options, report_options, get_environment)
    with reporting as (runner, state):
        state.selection = selection.take_shard(
            shard, *runtime_names, *selectors, execution_options.rule, min_snr
        )
        results = runner.run(task, state.selection.items)
        # The directory may be read-only, so detect a concurrent export instead of locking it.
        if read_manifest(directory) != manifest:
            raise OpparityError(
                f"{directory} was exported again during this run: rerun the command"
            )
        if device_directory:
            rerun = "run", str(directory), "--outputs", str(device_directory), "--runtime"
            results = [replace(result, rerun=(*rerun, *runtime_names)) for result in results]
        state.results = results
