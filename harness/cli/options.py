"""Click options that commands share. Each option group is passed as one typed argument."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import click

from opparity.compare.rules import RULES
from opparity.core.errors import make_onnx_argument_error
from opparity.core.logs import LOG_VARIABLE
from opparity.core.settings import DEFAULT_TIMEOUT, CaseQuery, Settings
from opparity.core.targets import Target, combine_targets
from opparity.execution.shards import Shard
from opparity.export.exporters import EXPORTERS
from opparity.models.catalog.suites import SUITES
from opparity.reporting.formats import load_formats

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class StoredPath(click.Path):
    """A path to a file or directory that opparity wrote. An `.onnx` file is rejected."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Convert `value` to a path, raising OpparityError if it names an ONNX model."""
        if str(value).endswith(".onnx") and not Path(value).is_dir():
            raise make_onnx_argument_error(value)
        return super().convert(value, param, ctx)


FILE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY = StoredPath(file_okay=False, path_type=Path)


@dataclass(frozen=True)
class ExportOptions:
    """The options that control how models are exported."""

    exporters: Sequence[str]
    opsets: Sequence[int]
    no_batch: bool

    def build_targets(self, runtimes: Sequence[str] = ()) -> list[Target]:
        """Return every combination of the exporters, the opsets and `runtimes`."""
        return combine_targets(self.exporters, self.opsets, runtimes)

    def build_settings(self, rule: str | None) -> Settings:
        """Return the worker settings for these options and the precision `rule`."""
        return Settings(rule, batch=not self.no_batch)


@dataclass(frozen=True)
class ExecutionOptions:
    """The options that control how cases are run and compared."""

    rule: str | None
    jobs: int | None
    timeout: float


@dataclass(frozen=True)
class ReportOptions:
    """The options that control what counts as a failure and how results are reported."""

    strict: bool
    verbose: bool
    files: Mapping[str, Path]
    """The path of each report to write, by format name."""
    baseline_directory: Path | None
    """The baseline to compare with, and to name in the suggested `accept` command."""


def _make_option_group(
    argument_name: str, factory: Callable[..., object], *options: Decorator
) -> Decorator:
    """Return a decorator that adds `options` to a command and combines their values.

    The values are passed by keyword to `factory`, and the command receives the result as the
    argument `argument_name`.
    """

    def decorator(command: Callable[..., Any]) -> Callable[..., Any]:
        parameter_names = [
            parameter.name for parameter in _get_parameters(options) if parameter.expose_value
        ]

        @wraps(command)
        def wrapper(**kwargs: Any) -> Any:
            value = factory(**{key: kwargs.pop(key) for key in parameter_names})
            return command(**kwargs, **{argument_name: value})

        return _apply_options(options, wrapper)

    return decorator


def _apply_options(
    options: Sequence[Decorator], function: Callable[..., Any]
) -> Callable[..., Any]:
    for option in reversed(options):
        function = option(function)
    return function


def _get_parameters(options: Sequence[Decorator]) -> list[Any]:
    """Return the click parameters that the decorators in `options` declare."""
    return click.command()(_apply_options(options, lambda: None)).params


def _make_report_options(
    strict: bool, verbose: bool, baseline: Path | None = None, **files: Path | None
) -> ReportOptions:
    return ReportOptions(strict, verbose, {name: x for name, x in files.items() if x}, baseline)


def _parse_shard(context: click.Context, _: click.Parameter, text: str | None) -> Shard | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= 10_000:
        raise click.BadParameter(f"{text!r} is not I/N with 1 <= I <= N <= 10000")
    return int(match[1]), int(match[2])


def _enable_log(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    """Set `LOG_VARIABLE` to `path` until the command ends. Workers read it to find the log."""
    if path is not None:
        path.touch()
        os.environ[LOG_VARIABLE] = str(path.resolve())
        context.call_on_close(lambda: os.environ.pop(LOG_VARIABLE))


case_query = _make_option_group(
    "query",
    CaseQuery,
    click.argument("terms", metavar="[SELECTOR_OR_FILE]...", nargs=-1),
    click.option(
        "--suite",
        "suites",
        type=click.Choice(SUITES),
        multiple=True,
        help="The suite to select cases from. Default: documented, or all if there is a selector.",
    ),
    click.option("--seed", type=int, default=0, help="Seed for the random suite."),
    click.option(
        "--count",
        type=click.IntRange(1, 1_000_000),
        default=1000,
        show_default=True,
        help="Number of cases in the random suite.",
    ),
)
shard_option = click.option(
    "--shard", metavar="I/N", callback=_parse_shard, help="Select shard I of N."
)
min_snr_option = click.option(
    "--min-snr",
    metavar="DB",
    type=click.FloatRange(0, 300, min_open=True),
    help="Tolerate float outputs that fail the rule if their SNR is at least DB.",
)
export_options = _make_option_group(
    "export_options",
    ExportOptions,
    click.option(
        "--exporter",
        "exporters",
        type=click.Choice(list(EXPORTERS)),
        multiple=True,
        help="The exporter. Default: dynamo. Repeatable.",
    ),
    click.option(
        "--opset",
        "opsets",
        type=click.IntRange(1),
        multiple=True,
        help="The ONNX opset version. Default: the exporter's. Repeatable.",
    ),
    click.option("--no-batch", is_flag=True, help="Call torch.onnx.export once for each model."),
)
runtime_option = click.option(
    "--runtime",
    "runtimes",
    multiple=True,
    metavar="NAME[:ARGUMENT]",
    help="onnxruntime (default), onnxruntime:PROVIDER, onnxruntime-noopt, onnxruntime-strict, "
    "onnxruntime-web, "
    "reference, openvino, tract, 'command:PROGRAM ARG...' or a plugin's runtime. Repeatable.",
)
_REPORT_OPTIONS = (
    click.option(
        "--strict",
        is_flag=True,
        help="Also fail on tolerated results, and on any change against the baseline.",
    ),
    click.option("--verbose", "-v", is_flag=True, help="List every failure or change."),
    *(
        click.option(f"--{name}", type=FILE, help=module.__doc__)
        for name, module in load_formats().items()
    ),
)
report_options = _make_option_group("report_options", _make_report_options, *_REPORT_OPTIONS)
baseline_report_options = _make_option_group(
    "report_options",
    _make_report_options,
    click.option("--baseline", type=DIRECTORY, help="Fail only on changes against this baseline."),
    *_REPORT_OPTIONS,
)


def execution_options(timeout: float = DEFAULT_TIMEOUT) -> Decorator:
    """Return the decorator for `ExecutionOptions`, with `timeout` as the `--timeout` default."""
    return _make_option_group(
        "execution_options",
        ExecutionOptions,
        click.option("--rule", type=click.Choice(RULES), help="The precision rule."),
        click.option(
            "--jobs",
            type=click.IntRange(1),
            help="Number of worker processes. Default: one per core.",
        ),
        click.option(
            "--timeout",
            type=click.FloatRange(0, min_open=True),
            default=timeout,
            show_default=True,
            help="Timeout in seconds for each stage of a case.",
        ),
        click.option(
            "--log",
            type=FILE,
            callback=_enable_log,
            expose_value=False,
            help="Append log records and worker output to this file.",
        ),
    )
