"""The files exchanged with external programs: `.npy`, `.pb` and raw `.bin` tensors, and errors."""

import codecs
import errno
import io
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import click
import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from opparity.compare.rules.base import Array
from opparity.compare.runtimes import (
    MissingOutputError,
    RuntimeCrashError,
    RuntimeTimeoutError,
    RuntimeUnavailableError,
    Unsupported,
)

SUFFIXES = (".npy", ".pb", ".bin")
MAX_BYTES = 2 * 2**30

_ERROR_TYPE_BY_KEYWORD = {
    "unsupported": Unsupported,
    "crash": RuntimeCrashError,
    "timeout": RuntimeTimeoutError,
}


def write_tensor(path: Path, array: Array, name: str | None = None) -> None:
    """Write `array` in the format of `path`'s suffix. A `.bin` has raw elements in C order."""
    if path.suffix == ".pb":
        path.write_bytes(numpy_helper.from_array(array, name).SerializeToString())
    elif path.suffix == ".npy":
        np.save(path, array)
    else:
        array.tofile(path)


def check_free_space(directory: str, byte_count: int = 0) -> None:
    """Raise OSError if `directory` has less than `byte_count` bytes plus 64 KiB free.

    Call this after code that writes there and would not report a full disk as such.
    """
    if shutil.disk_usage(directory).free < byte_count + 2**16:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), directory)


def parse_proto(content: bytes) -> Array:
    """Parse a serialized `TensorProto`.

    Raises:
        ValueError: It is corrupt, or holds strings or external data.
    """
    try:
        tensor = onnx.load_tensor_from_string(content)
        if tensor.external_data or tensor.data_type == onnx.TensorProto.STRING:
            raise ValueError("the tensor holds strings or external data")
        return numpy_helper.to_array(tensor)
    except (DecodeError, KeyError, TypeError) as error:
        raise ValueError(str(error)) from error


@dataclass(frozen=True)
class OutputFile:
    """An output file of an external program, unparsed because a `.bin` has no dtype or shape."""

    name: str
    content: bytes

    def to_array(self, expected: Array) -> Array:
        """Parse the file. A `.bin` takes its dtype and shape from `expected`.

        Raises:
            MissingOutputError: The file is truncated or corrupt.
        """
        try:
            if self.name.endswith(".pb"):
                return parse_proto(self.content)
            return (
                _parse_npy(self.content)
                if self.name.endswith(".npy")
                else self._parse_raw(expected)
            )
        except (EOFError, MemoryError, ValueError) as error:
            raise MissingOutputError(f"{self.name} is truncated or damaged: {error}") from error

    def _parse_raw(self, expected: Array) -> Array:
        if len(self.content) != expected.nbytes:
            requirement = (
                f"{expected.dtype} of shape {list(expected.shape)} takes {expected.nbytes}"
            )
            raise MissingOutputError(
                f"{self.name} has {len(self.content)} bytes, but {requirement}"
            )
        if expected.dtype == np.bool_:  # Any nonzero byte is true.
            return np.asarray(np.frombuffer(self.content, np.uint8).reshape(expected.shape) != 0)
        return np.frombuffer(self.content, expected.dtype).reshape(expected.shape)


def _parse_npy(content: bytes) -> Array:
    array: Array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    if array.dtype == np.dtype("V2"):  # NumPy saves bfloat16 as a 2-byte void dtype.
        return np.asarray(array.view(ml_dtypes.bfloat16))
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def to_output_arrays(outputs: Sequence[Any], expected: Sequence[Array]) -> list[Array]:
    """Convert a runtime's outputs to a flat list of arrays.

    Sequences are flattened, empty optionals are dropped, and each `OutputFile` is parsed with the
    array at the same index of `expected`.
    """
    outputs = [
        np.asarray(item) if isinstance(item, dict) else item
        for output in outputs
        for item in (output if isinstance(output, list) else [output])
        if item is not None
    ]
    arrays = [
        output.to_array(expected_output) if isinstance(output, OutputFile) else output
        for output, expected_output in zip(outputs, expected, strict=False)
    ]
    return [*arrays, *outputs[len(arrays) :]]


def read_outputs(
    directory: Path,
    display_prefix: str,
    min_count: int,
    is_output: Callable[[Path], bool] = lambda path: True,
) -> list[OutputFile]:
    """Read the consecutive files `output_0`, `output_1` and so on from `directory`.

    Args:
        directory: The directory that the program wrote to.
        display_prefix: The text that precedes a file name in error messages.
        min_count: The number of outputs that must exist.
        is_output: A predicate that returns False for a file that must be ignored.

    Raises:
        MissingOutputError: A file is missing, exceeds `MAX_BYTES`, or exists in several formats.
    """
    outputs: list[OutputFile] = []
    for index in count():
        paths = (directory / f"output_{index}{suffix}" for suffix in SUFFIXES)
        existing_paths = [path for path in paths if path.is_file() and is_output(path)]
        stem = f"{display_prefix}output_{index}"
        if not existing_paths and index >= min_count:
            break
        if not existing_paths:
            raise MissingOutputError(f"there is no {stem}.npy, .pb or .bin")
        if len(existing_paths) > 1:
            raise MissingOutputError(
                f"{stem} exists as {' and as '.join(path.suffix for path in existing_paths)}"
            )
        if existing_paths[0].stat().st_size > MAX_BYTES:
            raise MissingOutputError(f"{stem}{existing_paths[0].suffix} is over the limit of 2 GiB")
        outputs.append(OutputFile(stem + existing_paths[0].suffix, existing_paths[0].read_bytes()))
    return outputs


def read_message(path: Path) -> str:
    """Return the text of a file that an external program wrote, or "" if it does not exist.

    Raises:
        RuntimeUnavailableError: The file is UTF-16 or UTF-32, so error keywords would not match.
    """
    content = path.read_bytes() if path.is_file() else b""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content[:4]:
        raise RuntimeUnavailableError(f"{path} is encoded in UTF-16 or UTF-32: save it as UTF-8")
    return content.decode("utf-8-sig", errors="replace").strip()


def parse_reported_error(text: str, default_prefix: str) -> Exception:
    """Return the exception that corresponds to an external program's error output `text`.

    A line that starts with `unsupported`, `crash` or `timeout` selects the exception type.
    Otherwise the result is a RuntimeError with `default_prefix` and the last line. Blank `text`
    gives a MissingOutputError, so that it never counts as an expected error.
    """
    # Removing NULs recovers ASCII text that a program wrote as UTF-16.
    lines = [
        line.strip() for line in click.unstyle(text.replace("\0", "")).splitlines() if line.strip()
    ]
    error: Exception = (
        RuntimeError(f"{default_prefix}: {lines[-1]}")
        if lines
        else MissingOutputError(f"{default_prefix}, and no message")
    )
    for line in lines:
        if match := re.match(
            rf"\ufffd*({'|'.join(_ERROR_TYPE_BY_KEYWORD)})\b", line, re.IGNORECASE
        ):
            error = _ERROR_TYPE_BY_KEYWORD[match[1].lower()](line)
    error.__cause__ = Exception(text)
    return error
