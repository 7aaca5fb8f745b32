"""Eager runs of a model or submodule, which provide the reference outputs for `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from opparity.compare.outputs import ReferenceRun
from opparity.compare.rules.base import Array
from opparity.execution.eager_reference import make_reference_run
from opparity.models import eager_runner
from opparity.models.case import Tensors
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.model_under_test import (
    ModelUnderTest,
    call_model,
    iterate_output_tensors,
)
from opparity.models.upcast_reference import run_eager_module
from opparity.reporting.report import pluralize


@dataclass(frozen=True)
class EagerRun:
    """The outcome of one eager call of a model."""

    outputs: Tensors
    object_tensor_count: int
    """The number of returned tensors missing from `outputs`, as pytree cannot flatten them."""
    mutated_leaf_indices: list[int]
    """The indices of the input leaves that the model modified in place."""


@dataclass(frozen=True)
class EagerRuns:
    """One eager run on each input set, each starting from the model's initial state."""

    model: ModelUnderTest
    runs: list[EagerRun]

    @classmethod
    def from_model(cls, model: ModelUnderTest) -> EagerRuns:
        """Run `model` on each of its input sets.

        Raises:
            BadCaseError: The model raised or returned no tensor, or an input or output cannot be
                converted to a NumPy array.
        """
        runs = [run_and_restore(model, inputs) for inputs in model.input_sets]
        if not all(run.outputs for run in runs):
            raise eager_runner.BadCaseError("the model returns no tensor")
        for run, inputs in zip(runs, model.input_sets, strict=True):
            # Called only to raise on a tensor that cannot be compared.
            eager_runner.to_arrays([*run.outputs, *inputs.tensors])
        return cls(model, runs)

    @property
    def outputs(self) -> list[Tensors]:
        """The outputs for each input set."""
        return [run.outputs for run in self.runs]

    @property
    def notes(self) -> list[str]:
        """Notes on the aspects of the model that the verdict does not cover."""
        model, notes = self.model, []
        names = model.leaf_names
        if model.was_training:
            notes.append("the model is in training mode, and was checked in evaluation mode")
        if mutated_names := dict.fromkeys(
            names[i] for run in self.runs for i in run.mutated_leaf_indices
        ):
            notes.append(
                f"the model modifies its input {', '.join(mutated_names)} in place, "
                "which an ONNX model cannot do"
            )
        if count := max(run.object_tensor_count for run in self.runs):
            notes.append(
                f"unchecked: {pluralize(count, 'tensor')} in an object that the model returns"
            )
        for index, alias_indices in enumerate(
            zip(*map(model.find_aliases, model.input_sets), strict=True)
        ):
            if len(set(alias_indices)) == 1 and alias_indices[0] != index:
                pair = f"{names[alias_indices[0]]} and {names[index]}"
                notes.append(
                    f"{pair} are the same tensor in every input set, so an export that merges "
                    "them is not detected"
                )
        for index, tensors in enumerate(zip(*self.outputs, strict=False)):
            if any(x.numel() for x in tensors) and all(x.isnan().all() for x in tensors):
                notes.append(f"output {index} is all NaN, so its values are unchecked")
        return notes

    def to_reference_runs(self, feeds_by_set: Sequence[Mapping[str, Array]]) -> list[ReferenceRun]:
        """Return a reference run for each input set, given the ONNX model's feeds for each."""
        return [
            make_reference_run(
                partial(self.model.make_tensor_module, inputs), inputs.tensors, outputs, feeds
            )
            for inputs, feeds, outputs in zip(
                self.model.input_sets, feeds_by_set, self.outputs, strict=True
            )
        ]


def to_array(leaf: Any) -> Array:
    """Convert a tensor or a Python number to an array that an ONNX model can take as an input."""
    return eager_runner.to_arrays([leaf])[0] if isinstance(leaf, torch.Tensor) else np.asarray(leaf)


def run_model(model: ModelUnderTest, inputs: InputSet) -> EagerRun:
    """Call `model` on a copy of `inputs`, without restoring its state afterwards.

    Raises:
        BadCaseError: The model raised an exception other than `MemoryError`.
    """
    input_copies = model.copy_inputs(inputs)
    # A tensor created in inference mode has no version counter.
    versions = {
        index: leaf._version
        for index, leaf in enumerate(input_copies.leaves)
        if isinstance(leaf, torch.Tensor) and not leaf.is_inference()
    }
    try:
        output = run_eager_module(partial(call_model, model.module, input_copies), ())
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise eager_runner.BadCaseError(
            f"eager raises {eager_runner.format_error(error)}"
        ) from error
    outputs = tuple(
        x.detach().clone() for x in iterate_output_tensors(output, model.includes_object_tensors)
    )
    tensor_count = len(list(iterate_output_tensors(output, includes_object_tensors=True)))
    mutated_indices = [
        i for i, version in versions.items() if input_copies.leaves[i]._version != version
    ]
    return EagerRun(outputs, tensor_count - len(outputs), mutated_indices)


def run_and_restore(model: ModelUnderTest, inputs: InputSet) -> EagerRun:
    """Call `run_model`, and restore the model's initial state afterwards."""
    with model.initial_state:
        return run_model(model, inputs)
