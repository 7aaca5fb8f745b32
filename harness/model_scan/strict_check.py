"""The strict run of a scanned model that computes in 16 bits, and the wording of its failure."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from opparity.compare.dataflow import find_low_precision
from opparity.compare.graph_tensors import GraphTensors
from opparity.compare.status import RootCause, Stage, Verdict
from opparity.compare.strict_analysis import StrictAnalysis, StrictFailure, ValueRange
from opparity.compare.strict_model import get_node_name
from opparity.compare.verification import classify_runtime_error, compare_runs
from opparity.core.machine_failures import raise_machine_failure
from opparity.execution.exported_case import ExportedCase
from opparity.model_scan.formatting import format_locations
from opparity.model_scan.layer_errors import measure_segments
from opparity.models.tracing.locations import SourceLocation
from opparity.models.tracing.model_under_test import ModelUnderTest

_STRICT_RUNTIME = "onnxruntime-strict"
_SHARED_VALUE_NOTE = (
    "onnxconverter-common 1.16 rounds a value with several consumers even between the listed "
    "nodes; pass the list to onnxruntime.transformers' OnnxModel.convert_float_to_float16 instead"
)


@dataclass(frozen=True)
class StrictCheck:
    """The strict run of one exported model or file. All of its targets share the outcome."""

    case: ExportedCase
    model: ModelUnderTest
    temp_directory: Path

    def apply(self, verdict: Verdict, runtime: str) -> tuple[Verdict, dict[str, Any]]:
        """Return `verdict`, or a `mismatch` if 16-bit storage makes the outputs wrong.

        The second value holds further fields of the `Result`.
        """
        is_compared = not verdict.status.fails() or verdict.stage is Stage.COMPARISON
        if not is_compared or not (dtype := find_low_precision(self.proto)):
            return verdict, {}
        if isinstance(failure := self._failure, str):
            return verdict.with_notes(f"{dtype} overflow was not checked: {failure}"), {}
        # A failure that float32 does not fix has another cause, which the caller localizes.
        if failure is None or (verdict.status.fails() and not failure.float32_nodes):
            return verdict, {}
        cause, evidence = _describe_range(failure.first_range, dtype)
        if runtime != _STRICT_RUNTIME and not verdict.status.fails():
            evidence += f"; {runtime} hides this by computing in a higher precision"
        strict_verdict = replace(
            failure.verdict,
            cause=cause,
            detail=f"with real {dtype} storage, {failure.verdict.detail}; {evidence}",
            root_cause=RootCause.PRECISION,
            note=verdict.note,
            runtime_version=verdict.runtime_version,
        )
        if failure.needs_shared_values:
            strict_verdict = strict_verdict.with_notes(_SHARED_VALUE_NOTE)
        fields = {
            "evidence": evidence,
            "where": self._where,
            "float32_nodes": failure.float32_nodes,
        }
        return strict_verdict, fields

    @cached_property
    def proto(self) -> onnx.ModelProto:
        """The parsed model, without its external data."""
        return onnx.load_from_string(self.case.model)

    @cached_property
    def _analysis(self) -> StrictAnalysis:
        reference_runs = self.case.expectation.reference_runs
        return StrictAnalysis(self.case.model, reference_runs, self.temp_directory)

    @cached_property
    def _failure(self) -> StrictFailure | str | None:
        """The failure if there is one, or the reason that the model cannot be run strictly."""
        try:
            return self._analysis.find_failure(
                lambda runs: compare_runs(self.proto, self.case.expectation, runs)
            )
        except Exception as error:
            raise_machine_failure(verdict := classify_runtime_error(error))
            return f"{_STRICT_RUNTIME} gives {verdict.status} ({verdict.detail})"

    @cached_property
    def _where(self) -> str:
        """The layer of the first value that must not be rounded, if it can be found."""
        with suppress(Exception):
            location = next(self._iterate_locations())
            return format_locations([location], self.model.fallback_line)
        return ""

    def _iterate_locations(self) -> Iterator[SourceLocation]:
        assert isinstance(self._failure, StrictFailure) and self._failure.first_range
        node_name = get_node_name(self._failure.first_range.node)
        feeds = self.case.expectation.reference_runs[0].inputs
        tensors = GraphTensors(self._analysis.make_float32_model(), feeds, self.temp_directory)
        for segment in measure_segments(self.model, self.model.input_sets[0], tensors):
            if node_name in map(get_node_name, segment.nodes):
                yield segment.location


def _describe_range(value_range: ValueRange | None, dtype: str) -> tuple[str, str]:
    """Return the cause and the evidence for the first value that must not be rounded."""
    if value_range is None:
        return f"{dtype} rounding", "keeping nodes in float32 does not fix it"
    subject = f"the output of {value_range.node.op_type} node {get_node_name(value_range.node)}"
    if value_range.overflows:
        return f"{dtype} overflow", (
            f"{subject} overflows: it reaches {value_range.max_magnitude:,.0f}, "
            f"and the {dtype} limit is {float(value_range.limits.max):,.0f}"
        )
    if value_range.underflows:
        return f"{dtype} underflow", (
            f"{subject} underflows: it reaches {value_range.min_magnitude:.3g}, and the smallest "
            f"normal {dtype} is {float(value_range.limits.smallest_normal):.3g}"
        )
    return f"{dtype} rounding", f"later nodes amplify the rounding error of {subject}"
