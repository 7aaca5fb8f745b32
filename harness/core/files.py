"""File utilities: validated reads, atomic writes, portable file names and directory locks."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec

from opparity.core.errors import OpparityError, wrap_errors

MAX_FILE_BYTES = 2 * 2**30
PARTIAL_SUFFIX = ".opparity-partial"
LOCK_NAME = ".opparity-lock"


def read_bytes(path: Path) -> bytes:
    """Return the contents of `path`.

    Raises:
        OpparityError: The file is unreadable or larger than `MAX_FILE_BYTES`.
    """
    with wrap_errors(OSError, f"cannot read {path}"):
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise OpparityError(f"{path} is {size / 2**30:.1f} GiB; the file size limit is 2 GiB")
        return path.read_bytes()


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`, without any byte-order mark."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise OpparityError(f"{path} is not UTF-8 text (byte {error.start})") from error


def reject_conflict_marker(path: Path, line_number: int, line: str) -> None:
    """Raise `OpparityError` if `line`, which failed to parse, is a merge-conflict marker."""
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>", "|||||||")):
        raise OpparityError(
            f"{path}, line {line_number}: a merge-conflict marker; resolve it first"
        )


def read_document(path: Path, description: str, max_format: int) -> dict[str, Any]:
    """Read a JSON object, and check that its `format` number is supported.

    Args:
        path: The JSON file.
        description: The kind of file for error messages, such as `"results file"`.
        max_format: The highest format number that this release reads.

    Raises:
        OpparityError: The file is not valid JSON, or its `format` is missing or unsupported.
    """
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        for line_number, line in enumerate(text.split("\n"), 1):
            reject_conflict_marker(path, line_number, line)
        raise OpparityError(f"{path} is not valid JSON: {error}") from error
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise OpparityError(f"{path} is not a {description}: it has no format number")
    if version > max_format:
        raise OpparityError(
            f"{path} has format {version}, but this release reads formats up to {max_format}: "
            "upgrade opparity"
        )
    return dict(document)


def validate_document[Schema](
    document: dict[str, Any], schema: type[Schema], error_prefix: str
) -> Schema:
    """Convert `document` to the dataclass `schema`.

    Raises:
        OpparityError: `document` does not match `schema`. The message starts with `error_prefix`.
    """
    with wrap_errors(msgspec.ValidationError, error_prefix):
        return msgspec.convert(document, schema)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write `content` to `path`, so that even after a crash it has either the old or the new data.

    Raises:
        OpparityError: The file cannot be written.
    """
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with wrap_errors(OSError, f"cannot write {path}"):
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # A pipe or a device must not be replaced by a regular file.
            return
        _replace_file(path.resolve(), data)


def _replace_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
    try:
        temporary_path.write_bytes(data)
        flush_to_disk(temporary_path)
        if path.exists():
            temporary_path.chmod(stat.S_IMODE(path.stat().st_mode))
        temporary_path.replace(path)
        flush_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Call `fsync` on a file or directory, so that its contents survive a power failure."""
    is_directory = path.is_dir()
    # Windows and some network file systems cannot fsync a directory.
    with suppress(OSError) if is_directory else nullcontext():
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def to_safe_file_name(text: str, max_length: int = 100) -> str:
    """Convert `text` to a file name that is valid on Windows and unique regardless of case.

    If `text` has to be changed or truncated to `max_length` characters, a hash of it is appended.
    """
    name = re.sub(r"[^a-z0-9_=,+.-]+", "-", text.lower()).strip(".-")[:max_length]
    is_reserved = re.match(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", name)
    if name == text and not is_reserved:
        return name
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{'_' if is_reserved or not name else ''}{name}-{digest}"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and hold an exclusive inter-process lock on it. Blocks until acquired.

    The lock file is inside the directory, so all processes use the same one regardless of their
    path to it, TMPDIR or container. It is deleted on exit. A stale file left by a killed process
    does not hold the lock.
    """
    from filelock import FileLock

    lock_path = directory / LOCK_NAME
    with wrap_errors(OSError, f"cannot write to {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_path, mode=0o666).acquire()
    with lock:
        try:
            yield
        finally:
            # filelock retries if a waiter acquires a deleted file. Windows rejects the deletion.
            with suppress(OSError):
                lock_path.unlink()
