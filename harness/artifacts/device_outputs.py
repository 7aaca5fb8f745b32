"""Loader for `run --outputs`, which reads a device's output files instead of running a model."""

import filecmp
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from opparity.artifacts.layout import get_data_set_directory
from opparity.artifacts.manifest import Entry
from opparity.compare.runtimes import Loader, MissingOutputError, Session
from opparity.compare.runtimes.tensor_files import parse_reported_error, read_message, read_outputs

ERROR_FILE = "error.txt"


def make_device_loader(export_directory: Path, device_directory: Path, entry: Entry) -> Loader:
    """Return a loader whose session reads the device's outputs for `entry`.

    The session ignores its inputs: each call returns the output files of the case's next data set,
    or raises the error that the device reported in `error.txt`.

    Args:
        export_directory: The directory that `opparity export` wrote.
        device_directory: The directory that the device wrote, with the same layout.
        entry: The manifest entry of the case.
    """
    case_directory, data_set_indices = device_directory / entry.folder, count()

    def is_device_output(path: Path) -> bool:
        """Return False if `path` is an unmodified copy of an expected output.

        A device may write into a copy of the export directory. The expected outputs in that copy
        must be ignored, because they would always pass.
        """
        expected_path = export_directory / path.relative_to(device_directory)
        is_export_copy = (case_directory / "model.onnx").exists() or (
            path.parent / "input_0.pb"
        ).exists()
        may_be_expected_output = path.suffix == ".pb" and expected_path.exists() and is_export_copy
        return not (may_be_expected_output and filecmp.cmp(path, expected_path, shallow=False))

    def read_next_outputs(feeds: Mapping[str, Any]) -> list[Any]:
        data_set_directory = get_data_set_directory(
            case_directory, next(data_set_indices), entry.raises
        )
        if not entry.raises:
            _raise_reported_error(data_set_directory)
        outputs = read_outputs(
            data_set_directory, f"{data_set_directory}/", entry.outputs, is_device_output
        )
        if not outputs:
            # For an expected error, error.txt counts only if there are no outputs. With outputs,
            # the device accepted the input, and the message may be only a warning.
            _raise_reported_error(data_set_directory)
            raise MissingOutputError(
                f"there is no output file, and no message in {data_set_directory / ERROR_FILE}"
            )
        return outputs

    def load_session(model: bytes) -> Session:
        _raise_reported_error(case_directory)
        return Session(read_next_outputs)

    return load_session


def _raise_reported_error(directory: Path) -> None:
    """Raise the error in `directory`'s `error.txt`, if the file exists and is not blank.

    A script that redirects stderr creates a blank file even on success.
    """
    if message := read_message(directory / ERROR_FILE):
        raise parse_reported_error(message, "the device reports an error")
