"""The `command:PROGRAM ARG...` runtime. docs/runtimes.md specifies the program's interface."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from opparity.compare.rules.base import Array
from opparity.compare.runtimes import (
    MissingOutputError,
    Runtime,
    RuntimeCrashError,
    RuntimeUnavailableError,
    Session,
)
from opparity.compare.runtimes.model_info import get_input_names
from opparity.compare.runtimes.tensor_files import (
    check_free_space,
    parse_reported_error,
    read_message,
    read_outputs,
    write_tensor,
)
from opparity.compare.stored_model import StoredModel

READS_FILES = FOLLOWS_LINKS = True

_MAX_LOG_BYTES = 20_000
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}
_FIRST_WINDOWS_EXCEPTION = 0xC0000000


def open_runtime(argument: str) -> Runtime:
    """Return a runtime that runs the command line `argument` once per input set.

    Raises:
        RuntimeUnavailableError: `argument` cannot be parsed or does not name an executable.
    """
    try:
        lexer = shlex.shlex(argument, posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        if os.name == "nt" or re.search(r"\b[A-Za-z]:\\", argument):
            lexer.escape = ""  # A backslash is a path separator on Windows.
        argv = list(lexer)
    except ValueError as error:
        raise RuntimeUnavailableError(f"cannot parse the command {argument!r}: {error}") from error
    if not argv:
        raise RuntimeUnavailableError(
            "the command is empty: use --runtime 'command:PROGRAM ARG...'"
        )
    if shutil.which(argv[0]) is None:
        raise RuntimeUnavailableError(f"program '{argv[0]}' was not found or is not executable")
    program = _Program(argv)
    return Runtime(program.load, lambda: program.version)


class _Program:
    def __init__(self, argv: list[str]) -> None:
        self._argv, self.version = argv, ""

    def load(self, model: bytes) -> Session:
        proto = onnx.load_from_string(model)
        return Session(partial(self._run, model, get_input_names(proto), len(proto.graph.output)))

    def _run(
        self, model: bytes, input_names: list[str], output_count: int, feeds: Mapping[str, Array]
    ) -> list[Any]:
        with tempfile.TemporaryDirectory(prefix="opparity-") as scratch_directory:
            model_path, input_directory, output_directory = (
                Path(scratch_directory, name) for name in ("model.onnx", "inputs", "outputs")
            )
            if isinstance(model, StoredModel):
                model_path = model.path.absolute()
            else:
                model_path.write_bytes(model)
            input_directory.mkdir()
            output_directory.mkdir()
            for index, name in enumerate(input_names):
                write_tensor(input_directory / f"input_{index}.npy", feeds[name])
            exit_status, stderr = self._run_process(model_path, input_directory, output_directory)
            if version := read_message(output_directory / "version.txt"):
                self.version = " ".join(version.split())[:200]
            check_free_space(scratch_directory)
            if exit_status:
                # Remove the random directory name, so that equal failures have equal causes.
                raise _classify_failure(exit_status, stderr.replace(scratch_directory, "."))
            return read_outputs(output_directory, "", output_count)

    def _run_process(self, *paths: Path) -> tuple[int, str]:
        """Run the program on `paths`, and return its exit status and the tail of its stderr."""
        # Use a file, because a pipe stays open until all of the program's child processes exit.
        with tempfile.TemporaryFile() as stderr_file:
            try:
                exit_status = subprocess.run([*self._argv, *paths], stderr=stderr_file).returncode
            except OSError as error:
                raise RuntimeUnavailableError(
                    f"cannot start {self._argv[0]}: {error.strerror}"
                ) from error
            stderr_file.seek(max(0, stderr_file.tell() - _MAX_LOG_BYTES))
            return exit_status, stderr_file.read().decode(errors="replace")


def _classify_failure(exit_status: int, stderr: str) -> Exception:
    # A shell or a wrapper script reports a signal as 128 plus its number.
    signal_name = _SIGNAL_NAMES.get(-exit_status if exit_status < 0 else exit_status - 128)
    error: Exception
    if signal_name or not 0 < exit_status < _FIRST_WINDOWS_EXCEPTION:
        error = RuntimeCrashError(
            f"the program terminated with {signal_name or f'status {exit_status:#x}'}"
        )
    elif exit_status in (126, 127):
        error = MissingOutputError(
            f"exit status {exit_status}: a command was not found or is not executable"
        )
    else:
        return parse_reported_error(stderr, f"exit status {exit_status}")
    error.__cause__ = Exception(stderr)
    return error
