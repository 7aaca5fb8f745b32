"""Shared steps of the commands that run cases: selection, worker setup and Ctrl-C handling."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from opparity.baseline.store import read_baseline
from opparity.cli.completion import report_and_exit
from opparity.cli.options import ExecutionOptions, ReportOptions
from opparity.cli.progress import show_progress
from opparity.core.environment import collect_environment
from opparity.core.errors import OpparityError
from opparity.core.results import Result, Run
from opparity.core.settings import CaseQuery
from opparity.core.targets import Target
from opparity.execution.case_files import list_file_items
from opparity.execution.runner import IncompleteRunError, RunInterruptedError, Runner
from opparity.execution.selection import Selection, select_cases
from opparity.workers.pool import WorkerPool
from opparity.workers.protocol import Task


@dataclass
class RunInProgress:
    """The selection, results and notes of a command so far, also reported after an interrupt."""

    selection: Selection = field(default_factory=Selection)
    results: Sequence[Result] = ()
    notes: list[str] = field(default_factory=list)


def select_items(query: CaseQuery, pool: WorkerPool, timeout: float) -> Selection:
    """Return the cases that match `query`, loading each case file in a separate worker."""
    return select_cases(query, partial(list_file_items, pool=pool, timeout=timeout))


@contextmanager
def open_runner(
    task: Task | None, targets: Sequence[Target], execution_options: ExecutionOptions
) -> Iterator[Runner]:
    """Yield a runner with a worker pool and a progress display.

    If `task` is not None, the fork server starts preloading it at once, so that slow imports such
    as torch overlap with case selection.
    """
    # Handle SIGTERM like Ctrl-C, so that a canceled CI job still writes its partial results.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(WorkerPool()) as pool, show_progress() as on_progress:
            if task is not None:
                pool.warm_up(task, targets)
            yield Runner(
                pool, targets, execution_options.jobs, execution_options.timeout, on_progress
            )
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def run_and_report(
    task: Task | None,
    targets: Sequence[Target],
    execution_options: ExecutionOptions,
    report_options: ReportOptions,
    get_environment: Callable[[Sequence[Target]], dict[str, str]] = collect_environment,
) -> Iterator[tuple[Runner, RunInProgress]]:
    """Yield a runner and a `RunInProgress` to fill, then report its results and exit.

    If the run is interrupted or cannot finish, its partial results are reported as incomplete.
    `task` is passed to `open_runner`, and `get_environment` returns the package versions to record.
    """
    state, is_complete = RunInProgress(), True
    baseline_directory = report_options.baseline_directory
    with open_runner(task, targets, execution_options) as runner:
        # Validate the report paths and the baseline while the workers start, to fail early.
        for path in report_options.files.values():
            _reject_unwritable_path(path)
        baseline = read_baseline(baseline_directory, targets) if baseline_directory else None
        environment = get_environment(targets)
        try:
            yield runner, state
        except KeyboardInterrupt as interrupt:
            state.results = interrupt.results if isinstance(interrupt, RunInterruptedError) else []
            is_complete = False
            state.notes.append("The run was interrupted.")
        except IncompleteRunError as error:
            state.results, is_complete = error.results, False
            state.notes.append(str(error))
    run = Run(state.results, environment, is_complete, [state.selection.scope], state.notes)
    run = run.with_runtime_versions()
    report_and_exit(run, baseline, report_options, other_shards=state.selection.other_shards)


def _reject_unwritable_path(path: Path) -> None:
    """Raise OpparityError unless `path` is writable or can be created."""
    nearest_existing = next(
        candidate for candidate in (path, *path.absolute().parents) if candidate.exists()
    )
    if not os.access(nearest_existing, os.W_OK) or (
        nearest_existing != path and not nearest_existing.is_dir()
    ):
        raise OpparityError(f"cannot write {path}: {nearest_existing} is not a writable directory")
