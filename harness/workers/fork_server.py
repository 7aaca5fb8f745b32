"""The fork server: a process that imports torch once and then forks workers on request.

Starting a worker then takes milliseconds instead of seconds, so each isolation group can have new
ones. The fork server runs no user code, so it can always kill its workers when the scheduler exits,
even a worker that hangs in a kernel. If `can_fork()` is false, workers are spawned as new
interpreters that do their own imports.
"""

import gc
import multiprocessing
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple
from weakref import WeakSet

import psutil
from loky.backend import get_context

from opparity.compare.process_tree import KILL_SIGNAL, kill_process_tree
from opparity.core.settings import can_fork
from opparity.workers.protocol import Pipe
from opparity.workers.worker_main import (
    WORKER_ENVIRONMENT,
    ProcessEnvironment,
    detach_from_terminal,
    serve_jobs,
)

_REPLY_TIMEOUT = 120
_parent_connections: WeakSet[Pipe] = WeakSet()


class _PreloadRequest(NamedTuple):
    """A request to call `function` in the fork server. It has no reply."""

    function: Callable[[], object]


class _StartRequest(NamedTuple):
    """A request to start a worker. The handle of the worker's connection is sent after it."""

    worker_id: int
    environment: ProcessEnvironment


class _StopRequest(NamedTuple):
    """A request to kill a worker after `timeout` seconds. The reply is its exit code."""

    worker_id: int
    timeout: float


class ForkServer:
    """The scheduler's handle to a fork server process.

    Args:
        forks_caller: Whether the server is a fork of this process instead of a new interpreter.
    """

    def __init__(self, forks_caller: bool = False) -> None:
        self._control, child_connection = _create_pipe()
        self._worker_ids = count()
        # Unlike multiprocessing, loky does not run the caller's `__main__` again.
        context: Any = multiprocessing.get_context("fork") if forks_caller else get_context("loky")
        options = {} if forks_caller else {"env": WORKER_ENVIRONMENT}
        self._process: BaseProcess = context.Process(
            target=_run_fork_server, args=(child_connection,), daemon=True, **options
        )
        # Python warns about forking with multiple threads. A fork that deadlocks times out.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._process.start()
        child_connection.close()

    def is_alive(self) -> bool:
        """Return whether the server process is running."""
        return self._process.is_alive()

    def preload(self, function: Callable[[], object]) -> None:
        """Call `function` in the server, so that workers forked later inherit its effects."""
        with suppress(OSError):
            self._control.send(_PreloadRequest(function))

    def start_worker(self) -> tuple[int, Pipe]:
        """Start a worker, and return its id and its connection.

        If the server has died, reading from the connection raises `EOFError` or `OSError`.
        """
        worker_id, (parent_connection, child_connection) = next(self._worker_ids), _create_pipe()
        request = _StartRequest(worker_id, ProcessEnvironment.capture())
        with child_connection, suppress(OSError):
            self._control.send(request)
            reduction.send_handle(self._control, child_connection.fileno(), self._process.pid)
        return worker_id, parent_connection

    def stop_worker(self, worker_id: int, timeout: float = 0) -> int:
        """Wait up to `timeout` seconds for a worker to exit, kill it, and return its exit code.

        If the server does not reply, it is closed, and the exit code is that of a killed process.
        """
        with suppress(OSError, EOFError):
            self._control.send(_StopRequest(worker_id, timeout))
            if self._control.poll(_REPLY_TIMEOUT):
                return int(self._control.recv())
        self.close()
        return -KILL_SIGNAL

    def close(self) -> None:
        """Kill the server and all its workers immediately."""
        if self.is_alive():
            with suppress(psutil.Error):
                process = psutil.Process(self._process.pid)
                workers = process.children()
                process.kill()
                for worker in workers:
                    kill_process_tree(worker.pid)
        self._process.join()
        self._control.close()


def _create_pipe() -> tuple[Pipe, Pipe]:
    parent_connection, child_connection = multiprocessing.Pipe()
    _parent_connections.add(parent_connection)
    return parent_connection, child_connection


def _close_inherited_connections() -> None:
    """Close the parent's connections in a fork, so that peers get EOF when the parent exits."""
    for connection in list(_parent_connections):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_connections)


def _run_fork_server(control: Pipe) -> None:
    """Serve requests until `control` closes, then kill all workers and exit."""
    detach_from_terminal()
    _parent_connections.add(control)
    workers: dict[int, BaseProcess] = {}
    try:
        while True:
            match control.recv():
                case _PreloadRequest(function) if can_fork():
                    # A worker that needs the preload raises the same error and reports it.
                    with suppress(Exception):
                        function()
                case _StartRequest(worker_id, environment):
                    workers[worker_id] = _start_worker_process(control, environment)
                case _StopRequest(worker_id, timeout):
                    control.send(_stop_worker_process(workers.pop(worker_id), timeout))
    finally:
        for worker in workers.values():
            _stop_worker_process(worker, 0)
        os._exit(0)


def _start_worker_process(control: Pipe, environment: ProcessEnvironment) -> BaseProcess:
    context: Any = get_context("fork" if can_fork() else "loky")
    gc.freeze()  # Otherwise the worker's GC triggers copy-on-write of every page with objects.
    with type(control)(reduction.recv_handle(control)) as connection:
        worker: BaseProcess = context.Process(target=serve_jobs, args=(connection, environment))
        worker.start()
    return worker


def _stop_worker_process(worker: BaseProcess, timeout: float) -> int:
    assert worker.pid is not None
    multiprocessing.connection.wait([worker.sentinel], timeout)
    kill_process_tree(worker.pid)
    worker.join()
    return worker.exitcode or 0
