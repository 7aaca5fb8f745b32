"""Verification of an exported case on its runtimes. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opparity.compare.runtimes import Loader, load_cached_session, open_runtime
from opparity.compare.status import Verdict
from opparity.compare.verification import Expectation, verify_model
from opparity.core.items import WorkItem
from opparity.core.targets import Target
from opparity.workers.protocol import EventReporter


@dataclass(frozen=True)
class ExportedCase:
    """An exported model and its expected outputs, shared by targets that differ only in runtime."""

    item: WorkItem
    index: int
    """The index of `item` in the chunk."""
    targets: Sequence[Target]
    model: bytes
    opset: int
    expectation: Expectation

    def verify(
        self, target: Target, reporter: EventReporter, load: Loader | None = None
    ) -> Verdict:
        """Validate the model, run it, and compare its outputs with the expected ones.

        If `load` is given, it loads the model instead of `target.runtime`.
        """
        on_stage = partial(reporter.start_stage, self.index, [target], **self._result_fields)
        verdict = verify_model(
            self.model,
            self.expectation,
            load or partial(load_cached_session, target.runtime),
            on_stage,
        )
        version = "" if load else open_runtime(target.runtime).version()
        return replace(verdict, runtime_version=str(version)) if version else verdict

    def report_verdict(
        self, target: Target, verdict: Verdict, reporter: EventReporter, **fields: Any
    ) -> None:
        """Report `verdict` as this case's result for `target`, with further `Result` fields."""
        reporter.report_result(
            self.index, self.item.make_result(target, verdict, **self._result_fields, **fields)
        )

    @property
    def _result_fields(self) -> dict[str, Any]:
        rule = self.expectation.rule
        return {"model_opset": self.opset, "rule": rule.name, "min_snr": rule.min_snr}
