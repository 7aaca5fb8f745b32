"""The `scan` command."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from opparity.cli import options
from opparity.cli.options import ExecutionOptions, ExportOptions, ReportOptions
from opparity.core.settings import SCAN_TIMEOUT
from opparity.execution.shards import Shard


@click.command()
@click.argument("function_spec", metavar="FILE.py:FUNCTION")
@click.argument("selectors", nargs=-1)
@click.option(
    "--onnx",
    "onnx_file",
    type=options.FILE,
    help="Check this existing ONNX file against the model instead of exporting it.",
)
@options.export_options
@options.runtime_option
@options.execution_options(SCAN_TIMEOUT)
@options.min_snr_option
@options.shard_option
@options.baseline_report_options
def scan(
    function_spec: str,
    selectors: tuple[str, ...],
    onnx_file: Path | None,
    export_options: ExportOptions,
    runtimes: tuple[str, ...],
    execution_options: ExecutionOptions,
    min_snr: float | None,
    shard: Shard | None,
    report_options: ReportOptions,
) -> None:
    """Check a model's export, locate any failure and search for a fix.

    FUNCTION takes no arguments and returns (model, inputs), where inputs is a tuple, a dict of
    keyword inputs or one tensor. With a list of such inputs, the axes whose sizes differ are
    dynamic.
    """
    from opparity.cli.execution import run_and_report
    from opparity.model_scan.launcher import build_scan_targets, run_scan
    from opparity.model_scan.loader import load_user_model, parse_function_spec
    from opparity.model_scan.request import ScanRequest

    load_model = partial(load_user_model, *parse_function_spec(function_spec))
    targets = build_scan_targets(
        export_options.exporters, export_options.opsets, runtimes, onnx_file
    )
    request = ScanRequest(
        load_model,
        replace(export_options.build_settings(execution_options.rule), min_snr=min_snr),
        function_spec,
        selectors,
        shard,
        onnx_file,
    )

    with run_and_report(None, targets, execution_options, report_options) as (runner, state):
        findings = run_scan(request, runner)
        state.selection, state.results = findings.selection, findings.results
        state.notes += findings.notes
