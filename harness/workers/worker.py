"""The scheduler's handle to a worker. Each worker has its own pipe, so a crash affects no other."""

import pickle
from contextlib import suppress
from typing import Any, NamedTuple

from opparity.compare.status import describe_exit_status
from opparity.core.items import IsolationGroup
from opparity.workers.fork_server import ForkServer
from opparity.workers.protocol import WorkerIdle
from opparity.workers.worker_main import OUT_OF_MEMORY_EXIT_CODE, Job

_EXIT_TIMEOUT = 5
_CLOSE_TIMEOUT = 10


class WorkerExit(NamedTuple):
    """The way in which a worker process ended."""

    exit_code: int | None
    """The exit code, negative for a signal. None if the worker was killed after a timeout."""

    @property
    def cause(self) -> str:
        """A description of the exit code, such as `SIGSEGV` or `exit status 3`."""
        if self.exit_code == OUT_OF_MEMORY_EXIT_CODE:
            return "an out-of-memory error"
        return describe_exit_status(self.exit_code or 0)

    @property
    def may_be_out_of_memory(self) -> bool:
        """Whether the worker ran out of memory or got SIGKILL, which the OOM killer sends."""
        return self.exit_code == OUT_OF_MEMORY_EXIT_CODE or self.cause == "SIGKILL"


TIMED_OUT = WorkerExit(None)


class Worker:
    """A process that runs the jobs of one isolation group. It sends `WorkerIdle` once started."""

    def __init__(self, fork_server: ForkServer, isolation_group: IsolationGroup) -> None:
        self.isolation_group, self.has_open_runtimes = isolation_group, False
        self._fork_server = fork_server
        self._worker_id, self.connection = fork_server.start_worker()

    def send(self, job: Job) -> None:
        """Send `job` to the worker. If the worker has died, the next `receive` raises."""
        pickled_job, self.has_open_runtimes = pickle.dumps(job), False
        with suppress(OSError):
            self.connection.send_bytes(pickled_job)

    def receive(self) -> Any:
        """Return the worker's next event. Raises `EOFError` or `OSError` if it has died."""
        event = self.connection.recv()
        self.has_open_runtimes = isinstance(event, WorkerIdle) and event.has_open_runtimes
        return event

    def stop(self) -> None:
        """Kill the worker and its subprocesses. An idle worker gets time to close its runtimes."""
        self.connection.close()
        self._fork_server.stop_worker(
            self._worker_id, _CLOSE_TIMEOUT if self.has_open_runtimes else 0
        )

    def reap(self) -> WorkerExit:
        """Wait for a worker whose pipe has closed to exit, and return how it exited."""
        self.connection.close()
        return WorkerExit(self._fork_server.stop_worker(self._worker_id, _EXIT_TIMEOUT))
