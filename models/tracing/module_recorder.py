"""Recording of a model's submodule calls, with their inputs and outputs, as a call tree."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

import torch

from opparity.models.call_interceptor import Function, intercept_calls
from opparity.models.nested_values import get_tensors
from opparity.models.tracing.dependencies import DependencyTracker, get_result_tensors
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.locations import SourceLocation, get_caller_line, get_definition_line
from opparity.models.tracing.model_under_test import (
    ModelUnderTest,
    call_model,
    copy_leaf,
    get_module_paths,
    iterate_output_tensors,
)
from opparity.models.tracing.tensor_copies import TensorCopies, is_plain_tensor

INPUTS_BIT = 1
"""The bit that represents the model's inputs in a dependency mask."""


@dataclass
class ModuleCall:
    """One call of one module.

    Each call has a unique `bit`. A dependency mask is the bitwise OR of the bits of the calls whose
    outputs a tensor depends on.
    """

    module: torch.nn.Module
    path: str
    caller_line: str
    inputs: InputSet
    bit: int = 0
    """Assigned when the call returns, so a lower bit means an earlier return."""
    children: list[ModuleCall] = field(default_factory=list)
    outputs: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    """Each output tensor with its dependency mask."""
    intermediates: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    """Every tensor of the run with its dependency mask. Set only on the root, on request."""
    op_lines: dict[str, None] = field(default_factory=dict)
    """The ordered set of source lines on which the module runs an op outside its submodules."""

    @property
    def location(self) -> SourceLocation:
        """The module's path and its most specific source line.

        That is its only op line if it has exactly one, and otherwise the definition of `forward`.
        For a `torch.nn` layer, it is the line that calls the layer.
        """
        definition_line = get_definition_line(self.module)
        only_op_line = (
            next(iter(self.op_lines)) if definition_line and len(self.op_lines) == 1 else ""
        )
        return SourceLocation(self.path, only_op_line or definition_line or self.caller_line)

    @property
    def dependency_mask(self) -> int:
        """The bitwise OR of the dependency masks of the outputs."""
        return reduce(or_, (mask for _, mask in self.outputs), 0)

    def walk(self) -> Iterator[ModuleCall]:
        """Yield this call and its descendants in pre-order."""
        yield self
        for child in self.children:
            yield from child.walk()


def record_modules(
    model: ModelUnderTest,
    inputs: InputSet,
    copies: TensorCopies,
    records_intermediates: bool = False,
) -> ModuleCall:
    """Run `model` on a copy of `inputs`, restore its state and return the root of the call tree."""
    recorder = _ModuleRecorder(
        ModuleCall(model.module, "", "", inputs), copies, records_intermediates
    )
    input_copies = model.copy_inputs(inputs)
    recorder.dependencies.add_mask(input_copies.tensors, INPUTS_BIT)
    with ExitStack() as stack:
        stack.callback(model.initial_state.restore)
        for module in list(model.module.modules())[1:]:
            # Use the base class's methods, because a TorchScript module disables its own.
            register_pre_hook = torch.nn.Module.register_forward_pre_hook
            register_hook = torch.nn.Module.register_forward_hook
            stack.enter_context(register_pre_hook(module, recorder.enter_module, with_kwargs=True))
            stack.enter_context(register_hook(module, recorder.exit_module, always_call=True))
        with torch.no_grad(), intercept_calls(recorder.handle_call):
            output = call_model(model.module, input_copies)
        recorder.record_output(recorder.call_stack[0], output)
    return recorder.call_stack[0]


class _ModuleRecorder:
    def __init__(self, root: ModuleCall, copies: TensorCopies, records_intermediates: bool) -> None:
        self.call_stack, self._copies = [root], copies
        self._records_intermediates = records_intermediates
        self._paths, self._thread_id = get_module_paths(root.module), threading.get_ident()
        self.dependencies = DependencyTracker()
        self._next_bit = 2 * INPUTS_BIT

    def handle_call(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        result_tensors = get_result_tensors(func, args, result)
        if result_tensors:
            self.dependencies.add_mask(
                result_tensors, self.dependencies.get_mask(get_tensors((args, kwargs)))
            )
            self.call_stack[-1].op_lines[get_caller_line()[0]] = None
            if self._records_intermediates:
                self.call_stack[0].intermediates += self._copy_with_masks(result_tensors)
        return result

    def enter_module(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() != self._thread_id:
            return
        arguments = InputSet(args, kwargs)
        with torch.DisableTorchFunction():
            inputs = arguments.with_leaves(list(map(self._copy_leaf, arguments.leaves)))
        call = ModuleCall(module, self._paths[id(module)], get_caller_line()[0], inputs)
        self.call_stack[-1].children.append(call)
        self.call_stack.append(call)

    def exit_module(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread_id:
            if isinstance(module, torch.jit.ScriptModule):  # Its ops are not intercepted.
                self.dependencies.add_mask(
                    get_tensors(output), self.dependencies.get_mask(get_tensors(args))
                )
            self.record_output(self.call_stack.pop(), output)

    def record_output(self, call: ModuleCall, output: Any) -> None:
        call.bit, self._next_bit = self._next_bit, 2 * self._next_bit
        with torch.DisableTorchFunction():
            tensors = list(iterate_output_tensors(output))
            call.outputs = self._copy_with_masks(tensors)
        self.dependencies.add_mask(tensors, call.bit)

    def _copy_with_masks(self, tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, int]]:
        return [
            (self._copies.copy_tensor(x), self.dependencies.get_mask([x]))
            for x in filter(is_plain_tensor, tensors)
        ]

    def _copy_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._copies.copy_tensor(leaf) if is_plain_tensor(leaf) else leaf
        return copy_leaf(leaf)
