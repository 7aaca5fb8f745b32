"""The events that workers send to the scheduler, and the `Task` interface that they run."""

import logging
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

from opparity.compare.status import Stage, Status, Verdict
from opparity.core.items import WorkItem
from opparity.core.machine_failures import raise_machine_failure
from opparity.core.results import Result
from opparity.core.targets import Target
from opparity.workers.memory import count_oom_kills

type Pipe = Connection[Any, Any]

_logger = logging.getLogger(__name__)


class StageStarted(NamedTuple):
    """The start of a stage. A crash or timeout is attributed to the latest such event."""

    stage: Stage
    item_index: int | None
    """The index of the item in the chunk, or None if all items share the stage."""
    targets: Sequence[Target]
    prior_failure: Verdict | None
    """A failure in an earlier stage, whose status takes precedence over a crash or timeout."""
    result_fields: dict[str, Any]
    """The `Result` fields that are known so far."""


class ResultReady(NamedTuple):
    """A result for the item at `item_index` in the chunk."""

    item_index: int
    result: Result


class StepStarted(NamedTuple):
    """The start of a step in a job of `WorkerPool.run_job`."""

    description: str
    timeout: float | None
    """In seconds. None if the step only waits for nested workers, which have their own timeouts."""


class ProgressUpdate(NamedTuple):
    """The number of results that the current step has completed, out of its total."""

    done_count: int
    total_count: int


class WorkerIdle(NamedTuple):
    """A worker's notice that it has started or finished a job, and is waiting for the next."""

    pickled_result: bytes = b""
    """The pickled return value of the last job."""
    has_open_runtimes: bool = False
    """Whether the worker needs time to close runtimes before it is killed."""


class WorkerFailed(NamedTuple):
    """An error that aborts the run, as opposed to the failure of a case."""

    message: str


class EventReporter:
    """The sender of a task's events. Events are unbuffered, so that a crash loses none."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send, self._oom_kill_count = send, count_oom_kills()
        self._note = ""

    def set_note(self, note: str) -> None:
        """Set the note that is appended to all subsequent results."""
        self._note = note

    def start_stage(
        self,
        item_index: int | None,
        targets: Sequence[Target],
        stage: Stage,
        prior_failure: Verdict | None = None,
        **result_fields: Any,
    ) -> None:
        """Report the start of `stage`, which restarts the timeout. See `StageStarted`."""
        _logger.debug("Item %s of the chunk started stage: %s", item_index, stage)
        self._send(StageStarted(stage, item_index, targets, prior_failure, result_fields))

    def report_result(self, item_index: int, result: Result) -> None:
        """Report the result for the item at `item_index` in the chunk.

        Raises:
            MemoryError: The result was caused by an out-of-memory error or an OOM kill.
            OpparityError: The result was caused by an I/O error, such as a full disk.
        """
        _logger.debug("Item %s of the chunk finished with result %r", item_index, result)
        raise_machine_failure(result)
        if result.status is Status.CRASH and count_oom_kills() > self._oom_kill_count:
            raise MemoryError  # The OOM killer killed the runtime's subprocess.
        self._send(ResultReady(item_index, result.with_notes(self._note)))

    def report_verdict(
        self,
        item_index: int,
        item: WorkItem,
        targets: Sequence[Target],
        verdict: Verdict,
        **result_fields: Any,
    ) -> None:
        """Report `verdict`, with any further `result_fields`, as the result for each target."""
        for target in targets:
            self.report_result(item_index, item.make_result(target, verdict, **result_fields))

    def report_progress(self, event: StepStarted | ProgressUpdate) -> None:
        """Report a step or its progress to `WorkerPool.run_job`."""
        _logger.debug("%s", event)
        self._send(event)


class Task(Protocol):
    """The work that a worker performs on items. It is pickled, so it should hold only settings."""

    def preload(self, targets: Sequence[Target]) -> None:
        """Import and build the state that workers inherit by forking. It must not start threads."""

    def prepare(self, targets: Sequence[Target]) -> None:
        """Set up the state that each worker needs separately, such as runtimes."""

    def run(
        self, items: Sequence[WorkItem], targets: Sequence[Target], reporter: EventReporter
    ) -> None:
        """Report exactly one result per item and target to `reporter`."""

    def estimate_seconds(self, target: Target) -> float:
        """Estimate the time that each additional model takes on `target`, for sizing chunks."""
