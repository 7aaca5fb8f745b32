"""The host process: a new interpreter, without torch, that runs one runtime.

A GPU provider cannot start in a fork of a process that has used the GPU. In addition, a crash in
the host affects only one model and loses none of the worker's exports. Requests and responses are
pickled over the host's stdin and stdout.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from opparity.compare import runtimes
from opparity.compare.process_tree import kill_process_tree
from opparity.compare.runtimes import (
    MissingOutputError,
    RuntimeCrashError,
    RuntimeTimeoutError,
    RuntimeUnavailableError,
    Session,
    Unsupported,
)
from opparity.compare.status import describe_exit_status

_ERROR_TYPES = (
    Unsupported,
    RuntimeCrashError,
    RuntimeTimeoutError,
    MissingOutputError,
    RuntimeUnavailableError,
    MemoryError,
)
_CLOSE_TIMEOUT = 8
_logger = logging.getLogger(__name__)


class RuntimeHost:
    """A client of one runtime's host process, which it restarts after a crash or a timeout."""

    def __init__(self, runtime: str) -> None:
        self._runtime, self.version = runtime, ""
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded_model: bytes | None = None
        try:
            self._start()
        except RuntimeCrashError as error:
            raise RuntimeUnavailableError(f"runtime {runtime} does not start: {error}") from error

    def load(self, model: bytes) -> Session:
        """Load `model` in the host process."""
        return Session(partial(self._run, model), self._run(model, None), self._unload)

    def close(self, timeout: float = _CLOSE_TIMEOUT) -> None:
        """Wait up to `timeout` seconds for the host to close its runtime, and then kill it."""
        if process := self._process:
            self._process = self._loaded_model = None
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=timeout)
            if process.poll() is None:
                kill_process_tree(process.pid)
            process.wait()

    def _start(self) -> None:
        _logger.info("Starting a host process for runtime %s", self._runtime)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._runtime],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if _logger.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._send_request("open", None, timeout=None)

    def _run(self, model: bytes, feeds: Mapping[str, Any] | None, attempt_count: int = 2) -> Any:
        """Return the outputs for `feeds`. If `feeds` is None, load `model` and return its note."""
        try:
            if self._process is None:
                self._start()
            if feeds is None or self._loaded_model is not model:
                self._loaded_model = None
                note = self._send_request("load", model, runtimes.host_timeout)
                self._loaded_model = model
            return (
                note if feeds is None else self._send_request("run", feeds, runtimes.host_timeout)
            )
        except RuntimeCrashError:
            if self._process is not None or attempt_count == 1:
                raise
        # Retry: an earlier model may have corrupted the host, or it was killed externally.
        return self._run(model, feeds, attempt_count - 1)

    def _unload(self) -> None:
        if self._loaded_model is not None:
            self._loaded_model = None
            with suppress(RuntimeCrashError):
                self._send_request("unload", None, timeout=None)

    def _send_request(self, method: str, argument: Any, timeout: float | None) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        timer = threading.Timer(
            min(timeout or 0, threading.TIMEOUT_MAX), kill_process_tree, [process.pid]
        )
        start_time = time.monotonic()
        try:
            if timeout:
                timer.start()
            pickle.dump((method, argument), process.stdin)
            process.stdin.flush()
            value, failure, self.version = pickle.load(process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            self.close()
            _logger.info("The host of %s exited with status %s", self._runtime, process.returncode)
            if timeout and time.monotonic() - start_time >= timeout:
                raise RuntimeTimeoutError(
                    f"timed out after {timeout:g} s, in stage: runtime"
                ) from None
            cause = describe_exit_status(process.returncode)
            raise RuntimeCrashError(
                f"the process terminated with {cause}, in stage: runtime"
            ) from None
        except BaseException:
            self.close(timeout=0)  # After Ctrl-C, the next request would read a stale response.
            raise
        finally:
            timer.cancel()
        if failure:
            error_type, message, log = failure
            raise error_type(message) from Exception(log)
        return value


def _serve_requests(name: str) -> None:
    """Handle requests until stdin closes, and then close the runtime."""
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Redirect stdout, so that the runtime's output cannot corrupt a response.
    runtimes.is_host_process, session = True, Session(lambda feeds: [])
    with suppress(EOFError):
        while True:
            method, argument = pickle.load(requests)
            value: object = None
            failure, version = None, ""
            try:
                runtime = runtimes.open_runtime(name)
                if method == "load":
                    session = runtimes.load_cached_session(name, argument)
                    value = session.note
                elif method == "run":
                    value = list(session.run(argument))
                elif method == "unload":
                    runtimes.close_sessions()
            except Exception as error:
                error_type = next(
                    (known_type for known_type in _ERROR_TYPES if isinstance(error, known_type)),
                    RuntimeError,
                )
                message = str(error) or type(error).__name__
                failure = error_type, message, str(error.__cause__ or "")
            with suppress(Exception):
                version = str(runtime.version())
            pickle.dump((value, failure, version), responses)
            responses.flush()
    runtimes.close_runtimes()


if __name__ == "__main__":
    _serve_requests(sys.argv[1])
