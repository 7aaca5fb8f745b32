"""`OpparityError`, for failures of opparity as opposed to failures of a case."""

from collections.abc import Iterator
from contextlib import contextmanager


class OpparityError(Exception):
    """An error that kept opparity from producing results.

    Examples are an unknown exporter, a runtime that is not installed, an unreadable file and a full
    disk. A failing case never raises it: that is reported in `Result.status`. On the command line,
    this error gives exit status 2.
    """


@contextmanager
def wrap_errors(error_type: type[Exception], prefix: str = "") -> Iterator[None]:
    """Raise `OpparityError` in place of `error_type`, with `prefix` before the error's message."""
    try:
        yield
    except error_type as error:
        message = error.strerror if isinstance(error, OSError) else error
        raise OpparityError(f"{prefix}: {message}" if prefix else str(message)) from error


def make_onnx_argument_error(path: object) -> OpparityError:
    """Return the error for an ONNX file passed to an argument that does not accept one."""
    return OpparityError(
        f"{path} is an ONNX model. To check it against the PyTorch model that it came from: "
        f"opparity scan FILE.py:FUNCTION --onnx {path}"
    )
