"""Implementation of `opparity export`.

Files are written to a staging directory and then moved into the export directory. An interrupted
export therefore leaves either the previous export intact, or a manifest marked incomplete.
"""

import shutil
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from opparity.artifacts import manifest
from opparity.artifacts.manifest import Entry, Manifest, get_case_directory_name
from opparity.compare.status import Stage, Status, Verdict
from opparity.core.environment import collect_environment
from opparity.core.errors import OpparityError, wrap_errors
from opparity.core.files import flush_to_disk, lock_directory
from opparity.core.results import Result, Scope
from opparity.core.settings import Settings
from opparity.execution.runner import Runner
from opparity.execution.selection import Selection
from opparity.execution.tasks import CheckTask
from opparity.workers.protocol import EventReporter

if TYPE_CHECKING:
    from opparity.execution.eager_reference import EagerReference
    from opparity.execution.exported_case import ExportedCase

_STAGING_DIRECTORY_NAME = ".opparity-staging"


@dataclass(frozen=True, kw_only=True, repr=False)
class _WrittenResult(Result):
    """A result that also carries the manifest entry of the model that was written."""

    entry: Entry


@dataclass(frozen=True, kw_only=True)
class WriteTask(CheckTask):
    """The `Task` that writes each exported model to `staging_directory` instead of running it."""

    staging_directory: Path
    input_formats: Sequence[str]
    """Formats to write the inputs in besides `.pb`."""

    def handle_model(
        self, exported_case: ExportedCase, reference: EagerReference, reporter: EventReporter
    ) -> None:
        """Write the files of `exported_case`, and report a result with its manifest entry."""
        (target,) = exported_case.targets
        reporter.start_stage(exported_case.index, [target], Stage.EAGER)
        # Check eager for nondeterminism now, because `run` has no torch to check it with.
        if verdict := reference.nondeterminism_verdict:
            exported_case.report_verdict(target, verdict, reporter)
            return
        reporter.start_stage(exported_case.index, [target], Stage.WRITING)
        with wrap_errors(OSError, f"cannot write to {self.staging_directory.parent}"):
            entry = self._write_case(exported_case)
        result = exported_case.item.make_result(target, Verdict(status=Status.PASS))
        reporter.report_result(exported_case.index, _WrittenResult(**vars(result), entry=entry))

    def _write_case(self, exported_case: ExportedCase) -> Entry:
        from opparity.artifacts.layout import write_case

        (target,), expectation = exported_case.targets, exported_case.expectation
        directory = self.staging_directory / get_case_directory_name(
            exported_case.item.id, *target[:2]
        )
        # Remove any partial files that a killed worker left.
        shutil.rmtree(directory, ignore_errors=True)
        upcast_dtypes, tie_axes = write_case(
            directory, exported_case.model, expectation, self.input_formats
        )
        return Entry(
            case=exported_case.item.id,
            source=exported_case.item.source,
            exporter=target.exporter,
            opset=target.opset,
            folder=directory.name,
            model_opset=exported_case.opset,
            rule=expectation.rule.name,
            prec=expectation.rule.prec,
            prec16=expectation.rule.prec16,
            raises=expectation.expects_error,
            raises_for_values=expectation.error_depends_on_values,
            samples=len(expectation.reference_runs),
            outputs=len(expectation.reference_runs[0].expected),
            wider=upcast_dtypes,
            tie_axes=tie_axes,
        )


def export_directory(
    root: Path,
    runner: Runner,
    settings: Settings,
    selection: Selection,
    input_formats: Sequence[str],
) -> list[Result]:
    """Export `selection` to the directory `root`, replacing any previous export there.

    Returns:
        One result for each case and target. Its status is `pass` if the model was written.

    Raises:
        OpparityError: `root` is not writable, or the export would follow a symlink or overwrite
            a file that the user created or modified.
    """
    staging_directory = root.resolve() / _STAGING_DIRECTORY_NAME
    with lock_directory(root):
        old_checksums = (
            manifest.read_manifest(root).files if (root / manifest.MANIFEST_FILE).exists() else {}
        )
        _reject_modified_files(root, old_checksums)
        try:
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir(parents=True)
            task = WriteTask(
                settings, staging_directory=staging_directory, input_formats=input_formats
            )
            results = runner.run(task, selection.items)
            entries = [_to_entry(result) for result in results]
            new_checksums = {
                path.relative_to(staging_directory).as_posix(): _compute_checksum(path)
                for entry in entries
                if entry.folder
                for path in sorted((staging_directory / entry.folder).rglob("*.*"))
            }
            _reject_untracked_files(root, new_checksums.keys() - old_checksums.keys())
            incomplete_manifest = Manifest(
                False, {}, Scope(), [], dict.fromkeys(old_checksums | new_checksums, "")
            )
            manifest.write_manifest(root, incomplete_manifest)
            _replace_files(root, staging_directory, old_checksums, new_checksums)
            _flush_files(root, new_checksums)
        except OSError as error:
            raise OpparityError(f"cannot write to {root}: {error.strerror}") from error
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        environment = collect_environment([])
        manifest.write_manifest(
            root, Manifest(True, environment, selection.scope, entries, new_checksums)
        )
    return results


def _to_entry(result: Result) -> Entry:
    if isinstance(result, _WrittenResult):
        return result.entry
    # An entry without a model consists of the fields that it shares with `Result`.
    return msgspec.convert(replace(result, model_opset=None), Entry, from_attributes=True)


def _compute_checksum(path: Path) -> str:
    """Return `SIZE:CRC32` for the file at `path`."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return f"{path.stat().st_size}:{crc:08x}"


def _reject_modified_files(root: Path, checksums: dict[str, str]) -> None:
    """Raise OpparityError if a previously exported file was modified or is behind a symlink."""
    for relative_path, checksum in checksums.items():
        if (
            checksum
            and (root / relative_path).is_file()
            and _compute_checksum(root / relative_path) != checksum
        ):
            raise OpparityError(
                f"{root / relative_path} has changed since it was exported, and is not replaced: "
                "move it, or choose another --out directory"
            )
    _reject_symlinks(root, checksums)


def _reject_untracked_files(root: Path, relative_paths: Iterable[str]) -> None:
    """Raise OpparityError if a path that is new in this export exists or is behind a symlink."""
    for relative_path in relative_paths:
        if (root / relative_path).exists():
            raise OpparityError(
                f"{root / relative_path} was not written by opparity, and is not overwritten: "
                "move it, or choose another --out directory"
            )
        _reject_symlinks(root, [relative_path])


def _reject_symlinks(root: Path, relative_paths: Iterable[str]) -> None:
    real_root = root.resolve()
    for relative_path in relative_paths:
        if (root / relative_path).resolve() != real_root / relative_path:
            raise OpparityError(
                f"{root / relative_path} resolves through a symlink, which export does not follow: "
                "remove the link, or choose another --out directory"
            )


def _replace_files(
    root: Path, staging_directory: Path, old_paths: Iterable[str], new_paths: Iterable[str]
) -> None:
    """Delete `old_paths` from `root`, then move `new_paths` there from `staging_directory`."""
    for relative_path in old_paths:
        (root / relative_path).unlink(missing_ok=True)
        for directory in Path(relative_path).parents[:-1]:
            with suppress(OSError):  # The directory is not empty, and may hold user files.
                (root / directory).rmdir()
    for relative_path in new_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / relative_path).replace(root / relative_path)


def _flush_files(root: Path, relative_paths: Iterable[str]) -> None:
    """Flush the files and their directories to disk.

    The manifest may be marked `complete` only after the files would survive a power failure.
    """
    paths = {root / relative_path for relative_path in relative_paths}
    paths |= {directory for path in paths for directory in (path.parent, path.parent.parent)}
    # Flushes are I/O-bound, and concurrent ones share the file system's journal commits.
    with ThreadPoolExecutor(32) as executor:
        list(executor.map(flush_to_disk, paths))
