"""Detection of out-of-memory and I/O errors, which must never be recorded as a case's verdict.

torch, the exporter and the runtimes wrap these errors in their own exception types, so they can
only be recognized by their message.
"""

import errno
import os
import re

from opparity.compare.status import Status, Verdict
from opparity.core.errors import OpparityError

_OUT_OF_MEMORY_PATTERN = re.compile(
    "|".join(
        (
            r"^[\w.]*MemoryError\b",
            os.strerror(errno.ENOMEM),
            "DefaultCPUAllocator: ",
            "std::bad_alloc",
            # A 16-digit size exceeds any address space, so it is a bug in the model.
            r"Failed to allocate memory(?! for requested buffer of size \d{16})",
        )
    ),
    re.MULTILINE,
)
_IO_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EMFILE, errno.ENFILE)
_IO_FAILURE_PATTERN = re.compile(
    "|".join(
        (
            *map(os.strerror, _IO_ERRNOS),
            rf"\[Errno {errno.EIO}\] .*",
            "No usable temporary directory",
            r"\d+ requested and \d+ written",  # NumPy's `tofile` omits the errno.
        )
    )
)


def raise_machine_failure(verdict: Verdict) -> None:
    """Raise an error if `verdict.log` shows an out-of-memory or I/O error.

    Raises:
        MemoryError: An allocation failed. The scheduler retries the case with no other running.
        OpparityError: A disk is full or failing, or there are too many open files.
    """
    if not verdict.log or verdict.status is Status.RUNTIME_UNSUPPORTED:
        # A device script that reports `unsupported` means its resource limit to be the verdict.
        return
    if _OUT_OF_MEMORY_PATTERN.search(verdict.log):
        raise MemoryError
    if match := _IO_FAILURE_PATTERN.search(verdict.log):
        raise OpparityError(describe_io_failure(match[0]))


def describe_io_failure(error: object) -> str:
    """Return the message for a failed file operation in a worker."""
    return (
        f"a file operation failed, so there is no verdict: {error}. "
        "If the temporary directory is full, free some space or set TMPDIR to another one"
    )
