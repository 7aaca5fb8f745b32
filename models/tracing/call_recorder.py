"""Recording of the torch calls that a model makes on one input set."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opparity.models.call_interceptor import Function, intercept_calls, is_control_flow
from opparity.models.call_source import SourceGenerationError, format_torch_call
from opparity.models.case import Tensors
from opparity.models.nested_values import get_tensors
from opparity.models.tracing.call_ids import build_call_id, get_canonical_op_name
from opparity.models.tracing.dependencies import DependencyTracker, get_result_tensors
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.locations import ModuleStack, SourceLocation, get_caller_line
from opparity.models.tracing.model_under_test import (
    ModelUnderTest,
    call_model,
    iterate_output_tensors,
)
from opparity.models.tracing.probe import CallKey, CallKeyGenerator
from opparity.models.tracing.sizes import mark_as_size
from opparity.models.tracing.tensor_copies import TensorCopies, is_plain_tensor
from opparity.models.tracing.untraced_ops import ScriptedOpCounter, count_thread_calls

SLOT = "\0"
"""The placeholder in a source template. It cannot occur otherwise, because `repr` escapes it."""

_SIZE_QUERY_OPS = ("shape", "size", "numel", "nelement")
_VALUE_QUERY_OPS = re.compile(
    "item|bool|int|float|complex|index|contains|tolist|numpy|array|dlpack|equal|allclose|is_nonzero"
)
# Ops that read only the shape and dtype of one operand. The group name says which operand.
_METADATA_OPERAND_OPS = re.compile(r"(?P<first>\w+_like|new_\w+)|(?P<second>\w+_as|to)")


@dataclass(frozen=True)
class RecordedCall:
    """One torch call that a model made."""

    id: str
    template: str
    """The call's source, with `SLOT` in place of each of `values`."""
    values: tuple[torch.Tensor | int, ...]
    """The tensor arguments as they were before the call, and the integer arguments."""
    autocast_dtype: torch.dtype | None
    location: SourceLocation
    key: CallKey | None = None
    """The key that identifies the call during an export. None inside a control-flow op."""
    is_used: bool = True
    """Whether a model output, or a value read by Python code, may depend on the call's result."""

    @property
    def tensors(self) -> Tensors:
        """The tensors among `values`."""
        return tuple(value for value in self.values if isinstance(value, torch.Tensor))


@dataclass
class Recording:
    """The calls of one run of a model."""

    calls: list[RecordedCall] = field(default_factory=list)
    unchecked: Counter[str] = field(default_factory=Counter)
    """The number of calls that cannot be replayed in isolation, by op name and reason."""


def record_calls(model: ModelUnderTest, inputs: InputSet, copies: TensorCopies) -> Recording:
    """Run `model` on a copy of `inputs`, record its calls and restore its state.

    Any exception that the model raises is propagated.
    """
    recorder = _CallRecorder(model.module, copies)
    input_copies = inputs.with_leaves(list(map(mark_as_size, model.copy_inputs(inputs).leaves)))
    with (
        model.initial_state,
        torch.no_grad(),
        count_thread_calls(recorder.untraced_counts),
        recorder.module_stack.track_modules(),
        recorder.script_counter,
        intercept_calls(recorder.handle_call),
    ):
        output = call_model(model.module, input_copies)
    return recorder.build_recording(
        list(iterate_output_tensors(output, includes_object_tensors=True))
    )


class _CallRecorder:
    def __init__(self, model: torch.nn.Module, copies: TensorCopies) -> None:
        self.recording, self.module_stack, self._copies = Recording(), ModuleStack(model), copies
        self.untraced_counts: Counter[str] = Counter()
        """The number of ops that run in TorchScript or in another thread, by name."""
        self.script_counter = ScriptedOpCounter(self.untraced_counts, self.module_stack)
        self._key_generator, self._dependencies = CallKeyGenerator(), DependencyTracker()
        self._used_calls_mask = 0
        """A bit mask over the indices of the recorded calls. -1 marks every call as used."""

    def build_recording(self, outputs: Sequence[torch.Tensor]) -> Recording:
        """Return the recording, with `is_used` set for each call from the model's `outputs`."""
        used_mask = (
            -1
            if self.untraced_counts
            else self._used_calls_mask | self._dependencies.get_mask(outputs)
        )
        calls = [
            replace(call, is_used=bool(used_mask >> index & 1))
            for index, call in enumerate(self.recording.calls)
        ]
        return Recording(calls, self.recording.unchecked + self.untraced_counts)

    def handle_call(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        is_nested, self.script_counter.is_in_call = self.script_counter.is_in_call, True
        try:
            return self._run_and_record(func, args, kwargs, is_nested)
        finally:
            self.script_counter.is_in_call = is_nested

    def _run_and_record(
        self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any], is_nested: bool
    ) -> Any:
        op = get_canonical_op_name(func)
        if op in _SIZE_QUERY_OPS:
            return mark_as_size(func(*args, **kwargs))
        call = self._capture_call(func, args, kwargs)
        rng_state, first_index = torch.get_rng_state(), len(self.recording.calls)
        result = func(*args, **kwargs)
        operands, results = get_tensors((args, kwargs)), get_result_tensors(func, args, result)
        if not results:  # The call is a query, such as for a dtype or a scalar value.
            self._used_calls_mask |= (
                self._dependencies.get_mask(operands) if _VALUE_QUERY_OPS.fullmatch(op) else 0
            )
            return result
        key = None if is_nested else self._key_generator.assign_key(func, args, kwargs, results)
        if not torch.equal(rng_state, torch.get_rng_state()):
            call = "random"
        elif "empty" in op:
            call = "uninitialized values"
        if isinstance(call, str):
            self.recording.unchecked[f"{op} ({call})"] += 1
        else:
            self.recording.calls.append(replace(call, key=key))
        if not all(map(is_plain_tensor, operands)):
            self._used_calls_mask = -1  # Data flow through `vmap` or a subclass cannot be tracked.
        if match := _METADATA_OPERAND_OPS.fullmatch(op):
            operands = operands[:1] if match["second"] else operands[1:]
        # The bit of this call or, for a control-flow op, the bits of the calls in its branches.
        new_calls_mask = (1 << len(self.recording.calls)) - (1 << first_index)
        self._dependencies.add_mask(results, self._dependencies.get_mask(operands) | new_calls_mask)
        return result

    def _capture_call(
        self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> RecordedCall | str:
        """Capture a call before it runs, as it may modify its arguments in place.

        Returns:
            The call, or the reason why it cannot be replayed in isolation.
        """
        if is_control_flow(func):
            return "control flow"
        if not all(map(is_plain_tensor, get_tensors((args, kwargs)))):
            return "on a tensor subclass, on a sparse tensor or under vmap"
        values: list[torch.Tensor | int] = []

        def add_slot(value: torch.Tensor | int) -> str:
            values.append(
                self._copies.copy_tensor(value) if isinstance(value, torch.Tensor) else int(value)
            )
            return SLOT

        try:
            template = format_torch_call(func, args, kwargs, add_slot, add_slot)
        except SourceGenerationError as error:
            return str(error)
        line, is_in_nn_layer = get_caller_line()
        autocast_dtype = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )
        case_id = build_call_id(func, args, kwargs, is_in_nn_layer)
        return RecordedCall(
            case_id,
            template,
            tuple(values),
            autocast_dtype,
            SourceLocation(self.module_stack.path, line),
        )
