"""`manifest.json`, which lists an export directory's cases and the files that opparity wrote."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from opparity.compare.status import Stage, Status
from opparity.core.errors import OpparityError
from opparity.core.files import (
    read_document,
    to_safe_file_name,
    validate_document,
    write_atomically,
)
from opparity.core.results import Scope

FORMAT = 2
MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One case for one exporter and opset: where its model is, or why it has none.

    The field names are keys in `manifest.json`.
    """

    case: str
    source: str = ""
    exporter: str
    opset: int | None
    folder: str = ""
    """The name of the case's directory. Empty if there is no model."""
    model_opset: int | None = None
    rule: str = ""
    prec: float | None = None
    prec16: float | None = None
    raises: bool = False
    """Whether eager raises an error for the inputs, so that the runtime must too."""
    raises_for_values: bool = False
    samples: int = 0
    """The number of input sets."""
    outputs: int = 0
    """The number of outputs for each input set."""
    wider: tuple[Literal["float32", "float64"], ...] = ()
    """The upcast dtypes in which eager's outputs are also stored."""
    tie_axes: tuple[tuple[int, int], ...] = ()
    """The output index and the sorted axis of each output whose sort keys are stored."""
    precise: bool = False
    """Format 1 only: `output_K` was computed in float32, and `eager_K` in the original dtype."""
    status: str = ""
    """With `stage`, `detail` and `cause`, the verdict on a case that has no model."""
    stage: Stage | None = None
    detail: str = ""
    cause: str = ""

    def __post_init__(self) -> None:
        if not self.folder:
            Status(self.status)
        elif self.samples < 1 or (self.outputs < 1 and not self.raises):
            raise ValueError(
                f"case {self.case} has nothing to compare: "
                f"samples={self.samples}, outputs={self.outputs}"
            )
        else:
            _validate_relative_path(self.folder)


@dataclass(frozen=True)
class Manifest:
    """The contents of an export directory, as `run` and the next `export` read them."""

    complete: bool
    environment: dict[str, str]
    scope: Scope
    cases: list[Entry]
    files: dict[str, str]
    """`SIZE:CRC32` by relative path for each file that opparity wrote; "" during replacement."""

    def __post_init__(self) -> None:
        for relative_path in self.files:
            _validate_relative_path(relative_path)


def get_case_directory_name(case: str, exporter: str, opset: int | None) -> str:
    """Return the directory name for `case` under `exporter` and `opset`.

    ONNX's backend test runner requires the `test_` prefix. The length limit keeps full paths within
    the maximum that Windows allows.
    """
    return to_safe_file_name(f"test_{exporter}{opset or ''}_{case}", max_length=110)


def write_manifest(root: Path, manifest: Manifest) -> None:
    """Write `manifest` to the directory `root` atomically."""
    document = {"format": FORMAT, "tool": "opparity", **vars(manifest)}
    write_atomically(root / MANIFEST_FILE, json.dumps(document, default=vars, indent=1) + "\n")


def read_manifest(root: Path) -> Manifest:
    """Read the manifest in the directory `root`, migrating format 1 entries.

    Raises:
        OpparityError: The manifest is missing or damaged, or another tool wrote it.
    """
    path = root / MANIFEST_FILE
    if not path.exists():
        raise OpparityError(f"{root} is not a finished export: it has no {MANIFEST_FILE}")
    document = read_document(path, "manifest written by opparity", FORMAT)
    error_prefix = f"{path} is damaged or was not written by opparity"
    if document.get("tool") != "opparity":
        raise OpparityError(
            f"{error_prefix}: expected tool 'opparity', got {document.get('tool')!r}"
        )
    manifest = validate_document(document, Manifest, error_prefix)
    return replace(manifest, cases=list(map(_migrate_format_1_entry, manifest.cases)))


def _migrate_format_1_entry(entry: Entry) -> Entry:
    """Change a false format 1 `pass` to `export-unsupported`.

    Format 1 recorded `pass` for a case that expects an error even if the export failed only because
    the op or opset was unsupported. The regex matches the `detail` that format 1 stored.
    """
    match = re.fullmatch(r"refused[^:]*: ((?:no translation|asked for opset) .*)", entry.detail)
    if entry.status != Status.PASS or not match:
        return entry
    status, stage = Status.EXPORT_UNSUPPORTED, Stage.EXPORT
    return replace(entry, status=status, stage=stage, detail=match[1], cause=match[1])


def _validate_relative_path(relative_path: str) -> None:
    """Raise ValueError if `relative_path` could resolve outside the export directory."""
    if any(part in ("", ".", "..") for part in relative_path.split("/")) or {"\\", ":"} & set(
        relative_path
    ):
        raise ValueError(f"{relative_path!r} is not a relative path inside the export directory")
