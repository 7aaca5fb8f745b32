"""The main loop of a worker process, which runs the scheduler's jobs until its pipe closes."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from opparity.compare.runtimes import RuntimeUnavailableError, close_runtimes, has_runtimes_to_close
from opparity.core.errors import OpparityError
from opparity.core.logs import configure_logging
from opparity.core.machine_failures import describe_io_failure
from opparity.core.settings import EAGER_ENVIRONMENT, can_fork
from opparity.export.exporters import IncompatibleLibraryError
from opparity.workers.lost_threads import LostThreadError, watch_for_lost_threads
from opparity.workers.protocol import EventReporter, Pipe, WorkerFailed, WorkerIdle

Job = Callable[[EventReporter], object]

OUT_OF_MEMORY_EXIT_CODE = 75
"""The exit code of a worker that ran out of memory."""

_GC_GROWTH_BYTES = 300 * 2**20

WORKER_ENVIRONMENT = {
    **EAGER_ENVIRONMENT,
    # With glibc, huge pages halve the time spent on large tensors, most of which is page faults.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class ProcessEnvironment(NamedTuple):
    """The caller's state that a new process would inherit.

    It is sent to each new worker, because the fork server's own copy may be out of date.
    """

    working_directory: Path
    import_path: list[str]
    variables: dict[str, str]

    @classmethod
    def capture(cls) -> ProcessEnvironment:
        """Return the current state of this process."""
        return cls(Path.cwd(), list(sys.path), dict(os.environ))

    def apply(self) -> None:
        """Apply the state to this process, with `WORKER_ENVIRONMENT` overriding `variables`."""
        os.chdir(self.working_directory)
        sys.path[:] = self.import_path
        os.environ.clear()
        os.environ.update(self.variables | WORKER_ENVIRONMENT)


def serve_jobs(connection: Pipe, environment: ProcessEnvironment) -> None:
    """Run the jobs received on `connection` until it closes. This is a worker's entry point."""
    environment.apply()
    detach_from_terminal()
    watch_for_lost_threads()
    connection.send(WorkerIdle())
    gc_threshold_bytes = _get_resident_bytes() + _GC_GROWTH_BYTES
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(_run_job(connection.recv_bytes(), EventReporter(connection.send)))
            # Garbage collection costs 5% of the run time, so skip it until memory has grown.
            if _get_resident_bytes() > gc_threshold_bytes:
                gc.collect()
    close_runtimes()


def _get_resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _run_job(pickled_job: bytes, reporter: EventReporter) -> WorkerIdle | WorkerFailed:
    try:
        with translate_errors():
            try:
                return WorkerIdle(
                    pickle.dumps(pickle.loads(pickled_job)(reporter)), has_runtimes_to_close()
                )
            except MemoryError:
                os._exit(OUT_OF_MEMORY_EXIT_CODE)
    except OpparityError as error:
        return WorkerFailed(str(error))
    except Exception:
        return WorkerFailed(f"internal error in a worker:\n{traceback.format_exc()}")


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert errors that are neither a case's failure nor an internal bug to `OpparityError`."""
    try:
        yield
    except (RuntimeUnavailableError, IncompatibleLibraryError, LostThreadError) as error:
        raise OpparityError(str(error)) from error
    except MemoryError as error:
        raise OpparityError("out of memory: use smaller inputs or more memory") from error
    except OSError as error:
        raise OpparityError(describe_io_failure(error)) from error


def detach_from_terminal() -> None:
    """Detach a new process from the terminal's signals, standard input and standard output."""
    if os.name == "posix":
        # Subprocesses then join this process group, and are killed with it.
        os.setsid()
    if can_fork():
        # Other start methods use named semaphores, such as for the tqdm lock that torch creates.
        # The resource tracker reports them as leaked on the terminal when this process is killed.
        multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The scheduler handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    multiprocessing.current_process().daemon = False  # A daemonic process cannot have children.
    gc.disable()  # Imports and tracing create millions of objects but little garbage.
    _redirect_output(configure_logging())


def _redirect_output(log_path: str | None) -> None:
    """Redirect the standard file descriptors, because torch and runtimes write to them directly."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log_descriptor = os.open(log_path or os.devnull, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for descriptor in (1, 2):
        os.dup2(log_descriptor, descriptor)
    # A fork of the caller may have inherited the streams of pytest or of a notebook.
    sys.stdout = sys.stderr = os.fdopen(log_descriptor, "w", buffering=1, errors="backslashreplace")
    faulthandler.enable(log_descriptor)
    logging.disable(logging.NOTSET if log_path else logging.CRITICAL)
    warnings.simplefilter("default" if log_path else "ignore")
