"""Launching of a scan's coordinator process, which isolates the caller from the model."""

import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from opparity.core.errors import OpparityError
from opparity.core.files import read_bytes
from opparity.core.items import IsolationGroup
from opparity.core.settings import can_fork
from opparity.core.targets import Target, combine_targets
from opparity.execution.caller import CALLER_GROUP, ForkReference, prepare_forks
from opparity.execution.runner import Runner
from opparity.execution.tasks import CheckTask
from opparity.model_scan.request import FILE_EXPORTER, ScanFindings, ScanRequest
from opparity.workers.protocol import EventReporter, StepStarted


def build_scan_targets(
    exporters: Sequence[str], opsets: Sequence[int], runtimes: Sequence[str], onnx: Path | None
) -> list[Target]:
    """Return every combination of the arguments or, if `onnx` is set, one target per runtime.

    Raises:
        OpparityError: `onnx` is combined with an exporter or an opset.
    """
    targets = combine_targets(exporters, opsets, runtimes)
    if onnx is None:
        return targets
    if exporters or opsets:
        raise OpparityError(
            f"exporter and opset do not apply to the existing file {onnx}: omit them"
        )
    return [target._replace(exporter=FILE_EXPORTER) for target in targets]


def run_scan(request: ScanRequest, runner: Runner) -> ScanFindings:
    """Run a scan in a coordinator process, and return its findings.

    The coordinator is a fork of this process, and forks its own workers. Without `fork`, it is a
    newly spawned worker or, for a model passed to the Python API, this process itself.
    """
    if request.onnx is not None:
        read_bytes(request.onnx)  # Fail on an unreadable path before loading the model.
    # Created in this process, so that it is removed even if the coordinator is killed.
    with tempfile.TemporaryDirectory(prefix="opparity-", ignore_cleanup_errors=True) as directory:
        run_coordinator = partial(
            _run_coordinator, request, runner.targets, runner.jobs, runner.timeout, Path(directory)
        )
        first_step = StepStarted(f"loading {request.source or 'the model'}", runner.timeout)
        if can_fork():
            prepare_forks(runner.pool, CheckTask(), runner.targets)
        if can_fork() or not isinstance(request.load, ForkReference):
            group = CALLER_GROUP if can_fork() else IsolationGroup(request.source)
            findings = runner.pool.run_job(group, run_coordinator, first_step, runner.on_progress)
        else:
            from opparity.models.tracing.state import snapshot_reachable

            with snapshot_reachable(request.load().model):
                findings = run_coordinator(EventReporter(lambda message: None))
    click.echo(findings.stderr_text, nl=False, err=True)
    return findings


def _run_coordinator(request: ScanRequest, *arguments: Any) -> ScanFindings:
    if "torch" not in sys.modules:
        os.environ.pop("ATEN_CPU_CAPABILITY", None)  # Portable kernels are too slow for a model.
    from opparity.model_scan.coordinator import coordinate_scan

    return coordinate_scan(request, *arguments)
