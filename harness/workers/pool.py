"""The pool that owns the fork servers and the idle workers."""

import logging
import pickle
from collections.abc import Callable, Sequence
from functools import partial

from opparity.core.errors import OpparityError
from opparity.core.items import IsolationGroup
from opparity.core.logs import configure_logging
from opparity.core.targets import Target
from opparity.workers.fork_server import ForkServer
from opparity.workers.protocol import (
    EventReporter,
    ProgressUpdate,
    StepStarted,
    Task,
    WorkerFailed,
    WorkerIdle,
)
from opparity.workers.worker import Worker

START_TIMEOUT = 300.0
"""The minimum timeout in seconds for a worker to start. Importing torch can take minutes."""

_logger = logging.getLogger(__name__)
_MAX_JOB_ATTEMPTS = 3
_MAX_POLL_SECONDS = 10**6  # `poll` does not accept an infinite timeout.


class WorkerPool:
    """The fork servers and idle workers of one command, or of the Python API."""

    def __init__(self) -> None:
        self._fork_servers: dict[bool, ForkServer] = {}
        """The fork servers, keyed by `forks_caller`."""
        self._idle_workers: list[Worker] = []
        self._preload: Callable[[], object] = tuple

    def warm_up(self, task: Task, targets: Sequence[Target], starts_now: bool = True) -> None:
        """Make new workers inherit the effects of `task.preload(targets)`.

        If `starts_now` is true, start the fork server and the preload now instead of on first use.
        """
        self._preload = partial(task.preload, targets)
        if starts_now:
            self._get_fork_server(forks_caller=False).preload(self._preload)

    def take_idle_worker(self, isolation_group: IsolationGroup) -> Worker | None:
        """Remove and return the most recent idle worker of `isolation_group`, if there is one."""
        for worker in reversed(self._idle_workers):
            if worker.isolation_group == isolation_group:
                self._idle_workers.remove(worker)
                return worker
        return None

    def start_worker(self, isolation_group: IsolationGroup) -> Worker:
        """Start a worker for `isolation_group`, and return it without waiting until it is ready.

        The oldest idle worker, if any, is stopped first, which bounds the number of processes.
        """
        if self._idle_workers:
            self._idle_workers.pop(0).stop()
        configure_logging()
        _logger.info("Starting a worker for %s", isolation_group.name)
        fork_server = self._get_fork_server(isolation_group.runs_in_caller)
        fork_server.preload(self._preload)
        return Worker(fork_server, isolation_group)

    def release_worker(self, worker: Worker) -> None:
        """Return an idle worker to the pool."""
        self._idle_workers.append(worker)

    def call_in_worker[Value](
        self,
        isolation_group: IsolationGroup,
        function: Callable[[], Value],
        first_step: StepStarted,
    ) -> Value:
        """Call `function` in a worker and return its value. Like `run_job`, with no reporter."""
        return self.run_job(isolation_group, partial(_call_without_reporter, function), first_step)

    def run_job[Value](
        self,
        isolation_group: IsolationGroup,
        function: Callable[[EventReporter], Value],
        first_step: StepStarted,
        on_progress: Callable[[int, int], None] = lambda done_count, total_count: None,
    ) -> Value:
        """Call `function` in a worker and return its value, retrying if the worker dies.

        Args:
            isolation_group: The isolation group of the worker.
            function: A picklable function. It can report further steps and progress through its
                `EventReporter` argument.
            first_step: The description and timeout that apply until `function` reports a step.
            on_progress: Called with the completed and total counts of each `ProgressUpdate`.

        Raises:
            OpparityError: `function` raises, a step times out, or the worker dies on every attempt.
        """
        for _ in range(_MAX_JOB_ATTEMPTS):
            idle_worker = self.take_idle_worker(isolation_group)
            worker, steps = idle_worker or self.start_worker(isolation_group), [first_step]
            try:
                if idle_worker is None:
                    _wait_for_result(
                        worker, [StepStarted("starting a worker", START_TIMEOUT)], on_progress
                    )
                worker.send(function)
                value: Value = pickle.loads(_wait_for_result(worker, steps, on_progress))
            except EOFError, OSError:
                worker_exit = worker.reap()
                continue
            except BaseException:
                self.close()
                raise
            self.release_worker(worker)
            return value
        raise OpparityError(
            f"{steps[-1].description}: the process terminated with {worker_exit.cause}"
        )

    def stop_workers(self) -> None:
        """Stop the idle workers and the caller's forks, which may hold user state.

        The clean fork server keeps running.
        """
        self.stop_caller_forks()
        while self._idle_workers:
            self._idle_workers.pop().stop()

    def stop_caller_forks(self) -> None:
        """Stop the forks of the calling process, so that new ones inherit its current state."""
        self._close_fork_server(forks_caller=True)

    def close(self) -> None:
        """Kill all fork servers and workers, including busy ones."""
        for forks_caller in list(self._fork_servers):
            self._close_fork_server(forks_caller)

    def _close_fork_server(self, forks_caller: bool) -> None:
        """Kill a fork server and its workers. An idle worker first closes its open runtimes."""
        for worker in list(self._idle_workers):
            if worker.isolation_group.runs_in_caller == forks_caller:
                self._idle_workers.remove(worker)
                if worker.has_open_runtimes:
                    worker.stop()
                worker.connection.close()
        if fork_server := self._fork_servers.pop(forks_caller, None):
            fork_server.close()

    def _get_fork_server(self, forks_caller: bool) -> ForkServer:
        fork_server = self._fork_servers.get(forks_caller)
        if fork_server is None or not fork_server.is_alive():
            fork_server = self._fork_servers[forks_caller] = ForkServer(forks_caller)
        return fork_server


def _call_without_reporter[Value](function: Callable[[], Value], reporter: EventReporter) -> Value:
    return function()


def _wait_for_result(
    worker: Worker, steps: list[StepStarted], on_progress: Callable[[int, int], None]
) -> bytes:
    """Return the pickled result of the worker's job. Each step it starts is appended to `steps`."""
    while True:
        description, timeout = steps[-1]
        if not worker.connection.poll(timeout and min(timeout, _MAX_POLL_SECONDS)):
            raise OpparityError(f"{description} exceeded the timeout of {timeout:g} s")
        match worker.receive():
            case StepStarted() as step:
                steps.append(step)
            case ProgressUpdate(done_count, total_count):
                on_progress(done_count, total_count)
            case WorkerFailed(message):
                raise OpparityError(message)
            case WorkerIdle(pickled_result):
                return bytes(pickled_result)
