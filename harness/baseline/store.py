"""Reading and writing of baseline directories.

Each target has a subdirectory with a `target.json` header and one `<op>.txt` file per op, which
holds one `id status` line per case.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from opparity.compare.status import Status
from opparity.core.errors import OpparityError
from opparity.core.files import (
    PARTIAL_SUFFIX,
    read_document,
    read_text,
    reject_conflict_marker,
    to_safe_file_name,
    validate_document,
    write_atomically,
)
from opparity.core.grouping import group_by
from opparity.core.targets import Target
from opparity.models.ids import get_op_name

FORMAT = 1
HEADER_FILE = "target.json"

_STATUS_BY_VALUE = {status.value: status for status in Status}


@dataclass(frozen=True)
class TargetBaseline:
    """The recorded environment, statuses and case sources of one target."""

    environment: dict[str, str] = field(default_factory=dict)
    statuses: dict[str, Status] = field(default_factory=dict)
    sources: dict[str, list[str] | None] = field(default_factory=dict)
    """The case ids by source. None for a family or `random`, which is inferred from an id."""

    @property
    def source_by_id(self) -> dict[str, str]:
        """The source of each id listed in `sources`."""
        return {case: source for source, ids in self.sources.items() for case in ids or ()}


@dataclass(frozen=True)
class _TargetFields:
    exporter: str
    opset: int | None
    runtime: str


@dataclass(frozen=True)
class _Header:
    """The schema of `target.json`."""

    target: _TargetFields
    environment: dict[str, str]
    sources: dict[str, list[str] | None]


Baseline = dict[Target, TargetBaseline]


def get_target_directory(root: Path, target: Target) -> Path:
    """Return the subdirectory for `target` in the baseline directory `root`."""
    return root / to_safe_file_name(str(target))


def read_baseline(root: Path, targets: Iterable[Target] | None = None) -> Baseline:
    """Read `targets` from the baseline directory `root`, or every recorded target if None.

    Raises:
        OpparityError: The baseline is missing or damaged, or lacks one of `targets`.
    """
    if not root.is_dir():
        raise OpparityError(f"there is no baseline at {root}; `opparity accept` records one")
    target_directories = [header.parent for header in sorted(root.glob(f"*/{HEADER_FILE}"))]
    if targets is None:
        if not target_directories:
            raise OpparityError(f"{root} is not a baseline: no subdirectory has a {HEADER_FILE}")
        return dict(map(read_target, target_directories))
    baseline = {}
    for target in targets:
        if get_target_directory(root, target) not in target_directories:
            available_targets = (
                ", ".join(directory.name for directory in target_directories) or "none"
            )
            raise OpparityError(
                f"the baseline {root} has no target {target} (it has: {available_targets})"
            )
        baseline[target] = read_target(get_target_directory(root, target))[1]
    return baseline


def read_target(directory: Path) -> tuple[Target, TargetBaseline]:
    """Read one target's subdirectory of a baseline.

    Raises:
        OpparityError: A file in `directory` is damaged.
    """
    document = read_document(directory / HEADER_FILE, "baseline header", FORMAT)
    header = validate_document(document, _Header, f"{directory / HEADER_FILE} is damaged")
    statuses: dict[str, Status] = {}
    for path in sorted(directory.glob("*.txt")):
        for line_number, case, status in _read_status_lines(path):
            if statuses.setdefault(case, status) is not status:
                raise OpparityError(
                    f"{path}, line {line_number}: {case} has conflicting statuses: "
                    f"{statuses[case]} and {status}"
                )
    return Target(**vars(header.target)), TargetBaseline(
        header.environment, statuses, header.sources
    )


def _read_status_lines(path: Path) -> Iterator[tuple[int, str, Status]]:
    """Yield the line number, case id and status of each non-blank line in `path`."""
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        fields = line.strip().rsplit(None, 1)
        if len(fields) == 2 and fields[1] in _STATUS_BY_VALUE:
            yield line_number, fields[0], _STATUS_BY_VALUE[fields[1]]
        elif fields:
            reject_conflict_marker(path, line_number, line)
            raise OpparityError(
                f"{path}, line {line_number}: expected a case id and a status, got {line[:200]!r}"
            )


def write_target(root: Path, target: Target, target_baseline: TargetBaseline) -> None:
    """Write `target_baseline` under `root`, rewriting only the op files whose entries changed.

    The header is written last, because a new target counts as recorded only once its header exists.
    """
    directory = get_target_directory(root, target)
    for partial_file in directory.glob(f".*{PARTIAL_SUFFIX}"):
        partial_file.unlink()
    ids_by_op = group_by(sorted(target_baseline.statuses), get_op_name)
    ids_by_path = {directory / f"{to_safe_file_name(op)}.txt": ids for op, ids in ids_by_op.items()}
    for path, ids in ids_by_path.items():
        statuses = {case: target_baseline.statuses[case] for case in ids}
        if (
            not path.exists()
            or {case: status for _, case, status in _read_status_lines(path)} != statuses
        ):
            write_atomically(path, "".join(f"{case} {statuses[case]}\n" for case in statuses))
    for path in set(directory.glob("*.txt")) - ids_by_path.keys():
        path.unlink()
    header = {
        "format": FORMAT,
        "target": target._asdict(),
        "environment": target_baseline.environment,
        "sources": dict(sorted(target_baseline.sources.items())),
    }
    write_atomically(directory / HEADER_FILE, json.dumps(header, indent=1) + "\n")
