"""Implementation of `opparity run`, which verifies an export directory on any runtime."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from opparity.artifacts.manifest import Entry, Manifest, read_manifest
from opparity.compare.runtimes import open_runtime
from opparity.compare.status import Stage, Status, Verdict
from opparity.core.errors import OpparityError
from opparity.core.items import WorkItem
from opparity.core.targets import Target, combine_targets
from opparity.execution.selection import Selection, apply_selectors
from opparity.execution.tasks import preload_runtimes
from opparity.workers.protocol import EventReporter

EntriesByExport = dict[tuple[str, int | None], Entry]
"""One case's manifest entries, by exporter and opset."""


@dataclass(frozen=True)
class ReplayTask:
    """The `Task` that runs exported models and compares them with their stored outputs."""

    root: Path
    rule_name: str | None
    """A precision rule that overrides the recorded rules."""
    device_directory: Path | None = None
    """Device outputs to verify. If set, no model runs, and a target's runtime is only a label."""
    min_snr: float | None = None

    def preload(self, targets: Sequence[Target]) -> None:
        """Import the case reader and the runtimes, so that forked workers inherit them."""
        import_module("opparity.artifacts.layout")
        preload_runtimes(() if self.device_directory else targets)

    def prepare(self, targets: Sequence[Target]) -> None:
        """Open the runtime of each target in this worker."""
        for target in () if self.device_directory else targets:
            open_runtime(target.runtime)

    def estimate_seconds(self, target: Target) -> float:
        """Return the approximate time to verify one model, which is used to size chunks."""
        return 0.001

    def run(
        self, items: Sequence[WorkItem], targets: Sequence[Target], reporter: EventReporter
    ) -> None:
        """Verify each item on each target, and send the results to `reporter`."""
        from opparity.artifacts.device_outputs import make_device_loader
        from opparity.artifacts.layout import read_case
        from opparity.execution.exported_case import ExportedCase

        for item_index, item in enumerate(items):
            entries: EntriesByExport = item.build(item.id)
            for export_key, entry in entries.items():
                entry_targets = [target for target in targets if target[:2] == export_key]
                if not entry.folder:
                    verdict = _make_recorded_verdict(entry)
                    reporter.report_verdict(
                        item_index, item, entry_targets, verdict, rule=entry.rule
                    )
                elif entry_targets:
                    reporter.start_stage(item_index, entry_targets, Stage.READING)
                    model, expectation = read_case(self.root, entry, self.rule_name, self.min_snr)
                    case = ExportedCase(
                        item, item_index, entry_targets, model, entry.model_opset or 0, expectation
                    )
                    loader = (
                        make_device_loader(self.root, self.device_directory, entry)
                        if self.device_directory
                        else None
                    )
                    for target in entry_targets:
                        case.report_verdict(target, case.verify(target, reporter, loader), reporter)


def _make_recorded_verdict(entry: Entry) -> Verdict:
    """Return the verdict that `export` recorded for an entry without a model."""
    status = Status(entry.status)
    return Verdict(status=status, stage=entry.stage, detail=entry.detail, cause=entry.cause)


def open_directory(
    root: Path,
    selectors: Sequence[str],
    runtimes: Sequence[str],
    allows_unknown_runtimes: bool = False,
) -> tuple[Manifest, Selection, list[Target]]:
    """Read an export directory's manifest and select the cases to run.

    Args:
        root: The export directory.
        selectors: The cases to select. If empty, all are selected.
        runtimes: The runtimes to combine with each exporter and opset in the manifest.
        allows_unknown_runtimes: Whether `runtimes` are labels that need not be registered.

    Returns:
        The manifest, the selected cases and the targets.

    Raises:
        OpparityError: The export is incomplete, or its manifest lacks entries.
    """
    manifest = read_manifest(root)
    if not manifest.complete:
        raise OpparityError(f"the export to {root} was interrupted: export it again")
    entries_by_case: dict[str, EntriesByExport] = defaultdict(dict)
    for entry in manifest.cases:
        entries_by_case[entry.case][entry.exporter, entry.opset] = entry
    export_configs = dict.fromkeys((entry.exporter, entry.opset) for entry in manifest.cases)
    may_be_empty = manifest.scope.shard is not None
    if not (entries_by_case or may_be_empty) or any(
        len(entries) != len(export_configs) for entries in entries_by_case.values()
    ):
        raise OpparityError(f"the manifest in {root} is missing case entries: export it again")
    # File sizes by case directory. `other_bytes` counts the model and the expected outputs.
    input_bytes: dict[str, int] = defaultdict(int)
    other_bytes: dict[str, int] = defaultdict(int)
    for relative_path, checksum in manifest.files.items():
        size = checksum.partition(":")[0]
        if size.isdigit() and relative_path.endswith((".pb", ".onnx")):
            byte_counts = input_bytes if "/input_" in relative_path else other_bytes
            byte_counts[relative_path.partition("/")[0]] += int(size)
    items = {}
    for case, entries in entries_by_case.items():
        largest_entry = max(
            entries.values(),
            key=lambda entry: input_bytes[entry.folder] + other_bytes[entry.folder],
        )
        # `build` must be picklable, which a bound method of a dict is.
        build_entries, directory_name = {case: entries}.get, largest_entry.folder
        items[case] = WorkItem(
            case,
            largest_entry.source,
            input_bytes[directory_name],
            build_entries,
            weight_bytes=other_bytes[directory_name],
        )
    selection = apply_selectors(items, replace(manifest.scope, selectors=tuple(selectors)))
    if manifest.scope.selectors:
        # Restrict the scope, so that cases excluded from the export do not count as removed.
        scope_selectors = (
            [item.id for item in selection.items] if selectors else manifest.scope.selectors
        )
        selection = replace(
            selection, scope=replace(selection.scope, selectors=tuple(scope_selectors))
        )
    if allows_unknown_runtimes:
        targets = [Target(*config, runtime) for config in export_configs for runtime in runtimes]
        return manifest, selection, targets
    targets = [
        target
        for exporter, opset in export_configs
        for target in combine_targets([exporter], [opset], runtimes)
    ]
    return manifest, selection, targets
