"""The runtime plugin interface, and the lookup of runtimes by name.

To add a runtime, register a function in the entry-point group `opparity.runtimes`. opparity calls
it with the text after the colon in `--runtime NAME:ARGUMENT`, or with an empty string. It returns
a loader: a function that takes a serialized ONNX model and returns a `Session`. To report a version
or to release a resource, it returns a `Runtime` instead.

The function's module may define these constants:

- `REPRODUCER`: the source of a function `run(model, feeds)`, which takes an `onnx.ModelProto` and
  NumPy arrays by input name, and returns the outputs. `explain` copies it into `reproduce.py`,
  where the globals `RUNTIME` and `ARGUMENT` hold the two parts of `--runtime`. Without it,
  `explain` writes no script.
- `READS_FILES`: if true, the loader may receive a `StoredModel`, a subclass of `bytes` whose `path`
  is the model file. Its weights may be external data, so the loader must open `path`. Otherwise
  opparity inlines the weights, which limits the model to 2 GiB.
- `FOLLOWS_LINKS`: the same, for a model file that is a symbolic link, as in the Hugging Face cache.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from opparity.compare.rules.base import Array


@dataclass(frozen=True)
class Session:
    """A model that a runtime has loaded."""

    run: Callable[[Mapping[str, Array]], Sequence[Array]]
    """A function that takes NumPy arrays by input name, and returns the outputs in graph order."""
    note: str = ""
    """How execution deviates from the model, such as "float16 ran in float32".

    It is added to the result's `note`.
    """
    close: Callable[[], object] = tuple
    """A function that frees the model. It is called before the next model loads, and at the end."""


Loader = Callable[[bytes], Session]
"""A function that loads a serialized ONNX model."""


@dataclass(frozen=True)
class Runtime:
    """A loader that has a version, or that owns a resource such as a process or a device."""

    load: Loader
    """A function that takes a serialized ONNX model and returns a `Session`."""
    version: Callable[[], str] = str
    """A function that returns the version of the engine or device that runs the models.

    It is called after each model, and the value is recorded with the results.
    """
    close: Callable[[], object] = tuple
    """A function that releases the resource. It is called once, after the worker's last case."""

    def __call__(self, model: bytes) -> Session:
        """Load `model`, so that a `Runtime` can be used as a loader."""
        return self.load(model)


class Unsupported(Exception):  # noqa: N818
    """The error that a loader or `Session.run` raises if the runtime lacks a kernel for the model.

    The case gets the status `runtime-unsupported`. The message becomes its detail, and should name
    the op and the dtype, as in "no kernel for Erf on float64".
    """


class RuntimeCrashError(Exception):
    """The runtime's process crashed on the model."""


class RuntimeTimeoutError(Exception):
    """The runtime exceeded its timeout, or a device reported that it did."""


class MissingOutputError(Exception):
    """The runtime produced neither readable outputs nor an error. Never an expected error."""


class RuntimeUnavailableError(Exception):
    """The runtime is not installed or cannot start. The message gives the remedy."""


@cache
def get_registered_runtimes() -> dict[str, EntryPoint]:
    """Return the entry point of each installed runtime, by name."""
    return {entry.name: entry for entry in entry_points(group="opparity.runtimes")}


_IN_PROCESS_PATTERN = re.compile(
    r"reference|onnxruntime-(strict|web)|command:.*"
    r"|onnxruntime(-noopt)?(:cpu(executionprovider)?(,.*)?)?",
    re.IGNORECASE | re.DOTALL,
)
"""The runtimes that need no host process, as they are fork-safe or start a subprocess anyway."""

is_host_process = False
host_timeout: float | None = None
"""The timeout in seconds for each request. If it is set, every runtime runs in a host process."""

_open_runtimes: dict[tuple[str, bool], Runtime] = {}
_cached_sessions: dict[str, tuple[object, Session]] = {}
_inherited_state: list[object] = []
_host_environment: object = None


def open_runtime(runtime: str) -> Runtime:
    """Return the runtime for `NAME` or `NAME:ARGUMENT`, opening it at most once per process."""
    is_hosted = not is_host_process and bool(
        host_timeout or not _IN_PROCESS_PATTERN.fullmatch(runtime)
    )
    if (runtime, is_hosted) not in _open_runtimes:
        _open_runtimes[runtime, is_hosted] = (_open_hosted if is_hosted else _open_in_process)(
            runtime
        )
    return _open_runtimes[runtime, is_hosted]


def _open_hosted(runtime: str) -> Runtime:
    from opparity.compare.runtimes.host import RuntimeHost

    host = RuntimeHost(runtime)
    return Runtime(host.load, lambda: host.version, host.close)


def _open_in_process(runtime: str) -> Runtime:
    from google.protobuf.message import EncodeError

    from opparity.compare.stored_model import StoredModel, load_with_weights

    name, _, argument = runtime.partition(":")
    try:
        loader = get_registered_runtimes()[name].load()(argument)
    except ModuleNotFoundError as error:
        package = (error.name or name).partition(".")[0]
        raise RuntimeUnavailableError(
            f"runtime {name} is not installed: pip install {package}"
        ) from error
    module = sys.modules[get_registered_runtimes()[name].module]

    def load(model: bytes) -> Session:
        if isinstance(model, StoredModel) and not getattr(
            module, "FOLLOWS_LINKS" if model.path.is_symlink() else "READS_FILES", False
        ):
            try:
                model = load_with_weights(model).SerializeToString()
            except (EncodeError, ValueError) as error:
                raise Unsupported("this runtime cannot load a model over 2 GiB") from error
        return cast(Session, loader(model))

    return replace(loader, load=load) if isinstance(loader, Runtime) else Runtime(load)


def load_cached_session(runtime: str, model: bytes) -> Session:
    """Load `model` on `runtime`, reusing the previous session if the model is the same.

    Cases that differ only in their data run consecutively, and so share a session.
    """
    key = model, getattr(model, "path", None)  # Two files may differ only in their external data.
    if runtime in _cached_sessions and _cached_sessions[runtime][0] != key:
        _cached_sessions.pop(runtime)[1].close()
    if runtime not in _cached_sessions:
        _cached_sessions[runtime] = key, open_runtime(runtime)(model)
    return _cached_sessions[runtime][1]


@contextmanager
def isolate_runtimes(timeout: float) -> Iterator[None]:
    """Run every runtime in a host process, with `timeout` seconds for each request.

    Later calls reuse the host processes if the working directory, the environment variables and
    `sys.path` are unchanged.
    """
    global host_timeout, _host_environment
    environment = Path.cwd(), dict(os.environ), list(sys.path)
    if host_timeout is None and environment != _host_environment:
        close_runtimes()
    previous_timeout, host_timeout, _host_environment = host_timeout, timeout, environment
    try:
        yield
    finally:
        close_sessions()
        host_timeout = previous_timeout


def has_runtimes_to_close() -> bool:
    """Return whether this process must call `close_runtimes` before it exits."""
    close_functions = [session.close for _, session in _cached_sessions.values()] + [
        runtime.close for runtime in _open_runtimes.values()
    ]
    return any(close is not tuple for close in close_functions)


def close_sessions() -> None:
    """Close the cached sessions. Errors are ignored, because the results are already complete."""
    while _cached_sessions:
        with suppress(Exception):
            _cached_sessions.popitem()[1][1].close()


def close_runtimes() -> None:
    """Close the cached sessions, and then the runtimes."""
    close_sessions()
    while _open_runtimes:
        with suppress(Exception):
            _open_runtimes.popitem()[1].close()


def _reset_after_fork() -> None:
    """Stop a forked child from using its parent's runtimes, or from running their destructors."""
    global _open_runtimes, _cached_sessions
    _inherited_state.append((_open_runtimes, _cached_sessions))
    _open_runtimes, _cached_sessions = {}, {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def reject_argument(argument: str) -> None:
    """Raise if `argument` is not empty, so that no target names an argument that was ignored."""
    if argument:
        raise RuntimeUnavailableError(
            f"this runtime takes no argument after the colon, got {argument!r}"
        )
