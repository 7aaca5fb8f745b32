"""Export and verification of a whole model or a submodule, in a new fork of the coordinator."""

import tempfile
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch

from opparity.compare.outputs import ReferenceRun, compare_outputs
from opparity.compare.rules import Rule
from opparity.compare.runtimes import load_cached_session
from opparity.compare.status import Stage, Status, Verdict, make_failure
from opparity.compare.stored_model import StoredModel
from opparity.compare.verification import Expectation
from opparity.core.targets import group_by_export
from opparity.execution.exported_case import ExportedCase
from opparity.execution.pipeline import make_export_verdict
from opparity.export.dispatch import get_cached_export_function
from opparity.export.errors import classify_export_error
from opparity.export.exporters import Exporter
from opparity.export.request import ExportFailure, ExportRequest, check_opset, get_model_opset
from opparity.export.single import export_single, get_export_function, get_input_indices
from opparity.model_scan.behavior import (
    JobContext,
    reject_ties,
    verify_whole_model,
)
from opparity.model_scan.eager_runs import EagerRuns, to_array
from opparity.models.eager_runner import format_error, to_arrays
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.model_under_test import (
    ModelUnderTest,
    call_model,
    iterate_output_tensors,
)


class _ExportedModel(NamedTuple):
    stored_model: StoredModel
    opset: int
    leaf_indices: dict[str, int]
    """For each ONNX input name, its index among the leaves of the torch model's arguments."""


@dataclass(frozen=True)
class ExportJob:
    """A model to export and verify, with optional overrides of the target's settings."""

    model: ModelUnderTest
    is_submodule: bool = False
    """Whether `model` is a submodule, a single call or a `CallProbe`, and not the user's model.

    Such a job skips the behavior checks, and flattens its inputs and outputs, because those may
    contain arbitrary objects.
    """
    exporter: Exporter | None = None
    runtime: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the exporter."""
    disables_gradients: bool = False
    is_capture_only: bool = False
    """Whether to verify the captured `ExportedProgram` instead of the ONNX model."""

    @classmethod
    def from_submodule(
        cls, model: ModelUnderTest, module: torch.nn.Module, input_sets: Sequence[InputSet]
    ) -> ExportJob:
        """Return the job for `module`, a part of `model`, with aliased inputs made distinct."""
        model = replace(model, module=module, input_sets=input_sets, user_dynamic_shapes=None)
        return cls(replace(model, preserves_aliases=False), is_submodule=True)

    @property
    def key(self) -> Hashable:
        """A cache key that is equal for equivalent jobs, while their module and inputs exist."""
        object_ids = tuple(map(id, (self.model.module, *self.model.input_sets)))
        return object_ids, repr(vars(self) | {"model": self.model.preserves_aliases})

    def run(self, context: JobContext, eager_runs: EagerRuns) -> None:
        """Report a result for each target of `context`."""
        item, reporter, rule = context.item, context.reporter, context.rule
        loader = partial(load_cached_session, self.runtime) if self.runtime else None
        for export_config, targets in group_by_export(context.targets).items():
            reporter.start_stage(0, targets, Stage.EXPORT)
            is_grad_enabled = torch.is_grad_enabled() and not self.disables_gradients
            with (
                tempfile.TemporaryDirectory(
                    dir=context.temp_directory, ignore_cleanup_errors=True
                ) as directory,
                torch.set_grad_enabled(is_grad_enabled),
            ):
                exported = self._export_model(
                    eager_runs, *export_config, Path(directory, "model.onnx"), rule
                )
                if isinstance(exported, Verdict):
                    reporter.report_verdict(0, item, targets, exported, rule=rule.name)
                    continue
                stored_model, opset, indices = exported
                feeds_by_set = [
                    {name: to_array(inputs.leaves[indices[name]]) for name in indices}
                    for inputs in self.model.input_sets
                ]
                expectation = Expectation(eager_runs.to_reference_runs(feeds_by_set), rule)
                case = ExportedCase(item, 0, targets, stored_model, opset, expectation)
                verify = partial(case.verify, reporter=reporter, load=loader)
                if self.is_submodule:
                    for target in targets:
                        case.report_verdict(target, reject_ties(verify(target)), reporter)
                else:
                    verify_whole_model(context, case, eager_runs, indices, verify)

    def _export_model(
        self, eager_runs: EagerRuns, exporter: Exporter, opset: int | None, path: Path, rule: Rule
    ) -> _ExportedModel | Verdict:
        """Export to `path`. Return a verdict instead if that fails or `is_capture_only` is set."""
        exporter, model = self.exporter or exporter, eager_runs.model
        leaf_indices: Sequence[int] = range(len(model.input_sets[0].leaves))
        if self.is_submodule or not exporter.dynamo or model.needs_flattening:
            model, leaf_indices = model.flatten(), model.graph_input_indices
        can_use_cache = self.is_submodule and not self.options
        export = (get_cached_export_function if can_use_cache else get_export_function)(
            exporter, opset
        )
        try:
            request = self._build_request(model, exporter)
            program = export_single(request, exporter, export, path)
            if program and self.is_capture_only:
                return _verify_captured_program(
                    program, model, eager_runs.to_reference_runs([{}] * len(model.input_sets)), rule
                )
            indices = get_input_indices(request, program)
        except MemoryError:
            raise
        except Exception as error:
            return self._make_failure_verdict(classify_export_error(error, frame_count=None))
        finally:
            model.initial_state.restore()
        stored_model = StoredModel.from_path(path)
        proto = onnx.load_from_string(stored_model)
        if opset_failure := check_opset(proto, opset):
            return self._make_failure_verdict(opset_failure)
        indices = {name: leaf_indices[index] for name, index in indices.items()}
        return _ExportedModel(stored_model, get_model_opset(proto, opset), indices)

    def _build_request(self, model: ModelUnderTest, exporter: Exporter) -> ExportRequest:
        inputs = model.copy_inputs(model.input_sets[0])
        request = ExportRequest(
            lambda: model.module, (), (), (), example_args=inputs.args, options=self.options
        )
        if not exporter.dynamo:
            names = tuple(f"input{index}" for index in range(len(inputs.args)))
            return replace(request, input_names=names, dynamic_axes=tuple(model.dynamic_axes))
        if model.preserves_aliases:
            # Pass the original tensors. torch.export does not modify them, and copies would hide
            # that it merges an input with a parameter that is the same tensor.
            pairs = zip(model.input_sets[0].leaves, inputs.leaves, strict=True)
            inputs = inputs.with_leaves([x if torch.is_tensor(x) else copy for x, copy in pairs])
        options = {"kwargs": inputs.kwargs, "dynamic_shapes": model.dynamic_shapes, **self.options}
        return replace(request, example_args=inputs.args, options=options)

    def _make_failure_verdict(self, failure: ExportFailure) -> Verdict:
        """Convert `failure` to a verdict. A capture-only job passes if a later step failed."""
        return (
            Verdict(status=Status.PASS)
            if self.is_capture_only and not failure.in_capture
            else make_export_verdict(failure)
        )


def _verify_captured_program(
    program: torch.onnx.ONNXProgram,
    model: ModelUnderTest,
    reference_runs: list[ReferenceRun],
    rule: Rule,
) -> Verdict:
    """Run the `ExportedProgram` that the exporter translated, and compare it with eager."""
    assert program.exported_program is not None
    module, runs = program.exported_program.module(), []
    for inputs, reference_run in zip(model.input_sets, reference_runs, strict=True):
        try:
            with torch.no_grad():
                output = call_model(module, model.copy_inputs(inputs))
        except Exception as error:
            return make_failure(Status.RUNTIME_ERROR, Stage.RUNTIME, format_error(error))
        runs.append((reference_run, to_arrays(list(iterate_output_tensors(output)))))
    return compare_outputs(runs, rule, elementwise=False)
