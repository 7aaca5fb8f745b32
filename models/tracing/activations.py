"""Runs of a model that sample its float activations, and may replace some of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from opparity.models.call_interceptor import Function, intercept_calls
from opparity.models.nested_values import get_tensors
from opparity.models.tracing.dependencies import DependencyTracker, get_result_tensors
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.locations import ModuleStack, SourceLocation, get_caller_line
from opparity.models.tracing.model_under_test import ModelUnderTest, call_model
from opparity.models.tracing.module_recorder import INPUTS_BIT
from opparity.models.tracing.tensor_copies import is_plain_tensor

_SUBSAMPLE_SIZE = 8192


@dataclass(frozen=True)
class Activation:
    """A float tensor that a call computed from the model's inputs. A view is not an activation."""

    location: SourceLocation
    size: int
    subsample: torch.Tensor
    """The result of `take_subsample` on the value that the call returned."""
    has_weights: bool
    """Whether an operand of the call is a parameter."""
    parent_indices: list[int]
    """The indices in the run of the activations that it was directly computed from."""


def take_subsample(tensor: torch.Tensor) -> torch.Tensor:
    """Return a float64 copy of the elements at fixed pseudorandom flat indices of `tensor`."""
    if tensor.numel() > _SUBSAMPLE_SIZE:
        generator = torch.Generator().manual_seed(0)
        tensor = tensor.take(torch.randint(tensor.numel(), [_SUBSAMPLE_SIZE], generator=generator))
    return tensor.reshape(-1).to(torch.float64, copy=True)


def record_activations(
    model: ModelUnderTest, inputs: InputSet, replacements: Mapping[int, torch.Tensor]
) -> list[Activation]:
    """Run `model` on `inputs`, and return its activations in order. Its errors propagate.

    Args:
        model: The model, whose state is restored afterward.
        inputs: The input set, which is copied.
        replacements: By activation index, the values with which the run continues. The returned
            subsample is still that of the call's own result.
    """
    activations: list[Activation] = []
    stack, dependencies = ModuleStack(model.module), DependencyTracker()

    def handle_call(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result, operands = func(*args, **kwargs), get_tensors((args, kwargs))
        mask = dependencies.get_mask(operands)
        has_weights = any(isinstance(x, torch.nn.Parameter) for x in operands)
        for tensor in get_result_tensors(func, args, result):
            if not (mask and _is_activation(tensor, operands)):
                dependencies.add_mask([tensor], mask)
                continue
            index, location = len(activations), SourceLocation(stack.path, get_caller_line()[0])
            # In a dependency mask, the bits of the activations follow `INPUTS_BIT`.
            parents = [i for i in range(index) if mask >> (i + 1) & 1]
            activations.append(
                Activation(location, tensor.numel(), take_subsample(tensor), has_weights, parents)
            )
            dependencies.set_mask(tensor, 2 << index)
            # After a replacement, the model may take another branch and have other sizes.
            with suppress(KeyError, RuntimeError):
                tensor.copy_(replacements[index].reshape(tensor.shape))
        return result

    input_copies = model.copy_inputs(inputs)
    dependencies.add_mask(input_copies.tensors, INPUTS_BIT)
    with model.initial_state, torch.no_grad(), stack.track_modules(), intercept_calls(handle_call):
        call_model(model.module, input_copies)
    return activations


def _is_activation(tensor: torch.Tensor, operands: Sequence[torch.Tensor]) -> bool:
    if not (is_plain_tensor(tensor) and tensor.is_floating_point() and tensor.numel()):
        return False
    storage = tensor.untyped_storage()
    # The result of an in-place op is the operand itself.
    return not any(
        x is not tensor and is_plain_tensor(x) and x.untyped_storage() is storage for x in operands
    )
