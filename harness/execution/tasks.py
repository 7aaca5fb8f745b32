"""The task of `check`. Its imports are deferred, so that the scheduler does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING

from opparity.compare.runtimes import get_registered_runtimes, open_runtime
from opparity.compare.status import Stage
from opparity.core.items import WorkItem
from opparity.core.settings import Settings
from opparity.core.targets import Target, group_by_export
from opparity.export.exporters import EXPORTERS
from opparity.workers.protocol import EventReporter

if TYPE_CHECKING:
    from opparity.execution.eager_reference import EagerReference
    from opparity.execution.exported_case import ExportedCase

_BATCHED_EXPORT_SECONDS, _UNBATCHED_EXPORT_SECONDS = 0.013, 0.7


@dataclass(frozen=True)
class CheckTask:
    """The `Task` that runs each case on eager torch, exports it, and verifies the model."""

    settings: Settings = field(default_factory=Settings)

    def preload(self, targets: Sequence[Target]) -> None:
        """Import torch, the exporters and onnxruntime, and build the exporters' registries."""
        from opparity.export.dispatch import prepare_exporter
        from opparity.models.process_state import set_accelerator_visible

        import_module("opparity.execution.pipeline")
        with set_accelerator_visible(False):
            for config in group_by_export(
                target for target in targets if target.exporter in EXPORTERS
            ):
                prepare_exporter(*config)
        preload_runtimes(targets)

    def prepare(self, targets: Sequence[Target]) -> None:
        """Limit torch to one thread, and open the runtimes of `targets`."""
        import torch

        torch.set_num_threads(1)
        for target in targets:
            open_runtime(target.runtime)

    def estimate_seconds(self, target: Target) -> float:
        """Return the typical time of one export for `target`."""
        exporter, _ = target.export_config
        is_fast = self.settings.batch or not exporter.dynamo
        return _BATCHED_EXPORT_SECONDS if is_fast else _UNBATCHED_EXPORT_SECONDS

    def run(
        self, items: Sequence[WorkItem], targets: Sequence[Target], reporter: EventReporter
    ) -> None:
        """Export `items`, and pass each model to `handle_model`."""
        from opparity.execution.pipeline import Pipeline
        from opparity.models.process_state import set_accelerator_visible

        with set_accelerator_visible(False):
            Pipeline(targets, reporter, self.settings, self.handle_model).export_items(items)

    def handle_model(
        self, exported: ExportedCase, reference: EagerReference, reporter: EventReporter
    ) -> None:
        """Verify `exported` on each of its targets and report the results.

        Subclasses override this method to do something else with the model.
        """
        for target in exported.targets:
            verdict = exported.verify(target, reporter)
            if verdict.stage is Stage.COMPARISON:
                # A mismatch is meaningless if the eager result is nondeterministic.
                reporter.start_stage(exported.index, [target], Stage.EAGER)
                verdict = reference.nondeterminism_verdict or verdict
            exported.report_verdict(target, verdict, reporter)


def preload_runtimes(targets: Sequence[Target]) -> None:
    """Import onnxruntime if a target uses it.

    Other runtimes are not preloaded: they may start threads, which a fork does not inherit.
    """
    for target in targets:
        module = get_registered_runtimes()[target.runtime.partition(":")[0]].module
        if module == "opparity.compare.runtimes.ort":
            import_module(module)
