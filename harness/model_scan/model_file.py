"""Verification of an existing ONNX file, which may have been optimized or converted to 16 bits."""

from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import torch

from opparity.compare.dataflow import find_low_precision
from opparity.compare.outputs import ReferenceRun, RunPairs, compare_outputs
from opparity.compare.rules import Rule
from opparity.compare.rules.base import Array, is_float
from opparity.compare.status import Status, Verdict
from opparity.compare.stored_model import StoredModel, parse_untrusted_model
from opparity.compare.upcast_model import verify_upcast_model
from opparity.compare.verification import Expectation, classify_runtime_error
from opparity.core.errors import wrap_errors
from opparity.core.machine_failures import raise_machine_failure
from opparity.core.targets import Target
from opparity.execution.exported_case import ExportedCase
from opparity.export.request import get_model_opset
from opparity.model_scan.behavior import JobContext, verify_whole_model
from opparity.model_scan.eager_runs import EagerRuns
from opparity.model_scan.file_inputs import FileInputs
from opparity.models.eager_runner import to_arrays
from opparity.models.tracing.model_under_test import ModelUnderTest
from opparity.models.tracing.rounding import round_each_call
from opparity.models.upcast_reference import run_eager_module

_MAX_ROUNDING_ERROR = 0.05
"""The largest rounding error that is tolerated, as a fraction of an output's largest magnitude."""


@dataclass(frozen=True)
class ModelFile:
    """An existing ONNX file, and the torch model that it is compared with."""

    model: ModelUnderTest
    stored_model: StoredModel
    proto: onnx.ModelProto
    """The parsed file, without its external data."""
    inputs: FileInputs
    converted_dtype: str | None
    """The 16-bit dtype in which the file computes an output, if the torch model has none."""

    @classmethod
    def from_path(cls, path: Path, model: ModelUnderTest) -> ModelFile:
        """Load the file at `path`, and match its inputs to the arguments of `model`.

        Raises:
            OpparityError: The file is not an ONNX model, or its inputs do not match.
        """
        stored_model = StoredModel.from_path(path)
        with wrap_errors(ValueError, f"cannot check {path}"):
            proto = parse_untrusted_model(stored_model)
            inputs = FileInputs.from_model(proto, model)
        tensors = (*model.module.parameters(), *model.input_sets[0].tensors)
        has_low_precision = any(x.is_floating_point() and x.itemsize == 2 for x in tensors)
        converted_dtype = None if has_low_precision else find_low_precision(proto)
        return cls(model, stored_model, proto, inputs, converted_dtype)

    def run(self, context: JobContext, eager_runs: EagerRuns) -> None:
        """Report a result for each target of `context`."""
        first_run = eager_runs.runs[0]
        if first_run.object_tensor_count and len(self.proto.graph.output) > len(first_run.outputs):
            eager_runs = EagerRuns.from_model(replace(self.model, includes_object_tensors=True))
        reference_runs = eager_runs.to_reference_runs(
            list(map(self.inputs.build_feeds, self.model.input_sets))
        )
        compare_file = partial(replace(self, model=eager_runs.model)._compare_file, context)
        expectation = Expectation(reference_runs, context.rule, compare_file=compare_file)
        opset = get_model_opset(self.proto)
        case = ExportedCase(context.item, 0, context.targets, self.stored_model, opset, expectation)

        def verify(target: Target) -> Verdict:
            return self.inputs.check_dtypes(self.model) or case.verify(target, context.reporter)

        verify_whole_model(context, case, eager_runs, self.inputs.leaf_indices, verify)

    def _compare_file(self, context: JobContext, runs: RunPairs) -> Verdict:
        """Compare the file's outputs with eager's, and apply the accuracy budget to a failure."""
        rule, temp_directory = context.rule, context.temp_directory
        verdict = self._compare_at_precision(replace(rule, min_snr=None), temp_directory, runs)
        if rule.min_snr is None or not verdict.status.fails():
            return verdict
        # Only the float32 rule is applied, so that the budget decides on every inexact output.
        return self._compare_runs(runs, rule, is_converted=False)

    def _compare_at_precision(self, rule: Rule, temp_directory: Path, runs: RunPairs) -> Verdict:
        """Compare the file's outputs with eager's, at the precision at which it computes them."""
        if self.converted_dtype is None:
            return self._compare_runs(runs, rule, is_converted=False)
        verdict = self._compare_runs(runs, rule, is_converted=True)
        verdict = replace(
            verdict, note=f"the file was compared at {self.converted_dtype} precision"
        )
        if verdict.status is Status.MISMATCH and rule.name == "default":
            verdict = self._tolerate_rounding(verdict, runs, rule)
        if not verdict.status.fails():
            verdict = self._check_upcast(verdict, runs, temp_directory)
        if not verdict.status.fails():
            return verdict
        # The torch model may itself cast to 16 bits, as under autocast. The file is then a plain
        # export, so compare it as one.
        unconverted_verdict = self._compare_runs(runs, rule, is_converted=False)
        return verdict if unconverted_verdict.status.fails() else unconverted_verdict

    def _compare_runs(self, runs: RunPairs, rule: Rule, is_converted: bool) -> Verdict:
        get_low_precision = cache(partial(find_low_precision, self.proto))
        return compare_outputs(runs, rule, False, get_low_precision, is_converted)

    def _check_upcast(self, verdict: Verdict, runs: RunPairs, temp_directory: Path) -> Verdict:
        """Return `verdict`, or a `mismatch` if the file still fails when upcast to float32."""
        feeds_by_set = map(self.inputs.upcast().build_feeds, self.model.input_sets)
        reference_runs = [
            replace(run, inputs=feeds) for (run, _), feeds in zip(runs, feeds_by_set, strict=True)
        ]
        try:
            upcast_verdict = verify_upcast_model(self.stored_model, reference_runs, temp_directory)
        except Exception as error:
            raise_machine_failure(classify_runtime_error(error))
            return replace(verdict, note=f"{verdict.note}, and its float32 upcast failed to run")
        if not upcast_verdict.status.fails():
            return verdict
        reason = (
            f"this error was measured with the file's {self.converted_dtype} values upcast to "
            "float32, so rounding does not explain it"
        )
        return replace(upcast_verdict, detail=f"{upcast_verdict.detail}; {reason}")

    def _tolerate_rounding(self, verdict: Verdict, runs: RunPairs, rule: Rule) -> Verdict:
        """Return `verdict` as `tolerated` if simulated 16-bit rounding explains the mismatch.

        The file is compared with an eager run in which every op is rounded to `converted_dtype`.
        The unrounded eager outputs serve as the high-precision reference.
        """
        rounded_runs = []
        for inputs, (reference, actual) in zip(self.model.input_sets, runs, strict=True):
            with round_each_call(getattr(torch, str(self.converted_dtype))):
                tensors = run_eager_module(self.model.make_tensor_module(inputs), inputs.tensors)
            rounded, upcast_outputs = to_arrays(tensors), {"float64": reference.expected}
            if [x.shape for x in rounded] != [x.shape for x in reference.expected]:
                return verdict
            if not all(map(_is_within_rounding_limit, rounded, reference.expected, strict=False)):
                return verdict
            # An output that the file computes in float32 must still match unrounded eager.
            expected = [
                array if find_low_precision(self.proto, index) else reference.expected[index]
                for index, array in enumerate(rounded)
            ]
            rounded_runs.append((ReferenceRun({}, expected, upcast_outputs.get), actual))
        if self._compare_runs(rounded_runs, rule, is_converted=True).status.fails():
            return verdict
        reason = (
            f"rounding each op in eager to {self.converted_dtype} gives an error of similar size"
        )
        cause, detail = f"{self.converted_dtype} rounding", f"{verdict.detail}; {reason}"
        return replace(verdict, status=Status.TOLERATED, cause=cause, detail=detail)


def _is_within_rounding_limit(rounded: Array, exact: Array) -> bool:
    if not is_float(exact):
        return np.array_equal(rounded, exact)
    finite_mask = np.isfinite(exact)
    max_error = np.abs(rounded[finite_mask] - exact[finite_mask]).max(initial=0)
    return bool(max_error <= _MAX_ROUNDING_ERROR * np.abs(exact[finite_mask]).max(initial=0))
