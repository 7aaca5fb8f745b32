"""The model that a scan checks, with the input sets that a single export of it must run."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from opparity.models.case import Tensors, find_dynamic_axes
from opparity.models.nested_values import iterate_leaves
from opparity.models.reachable import find_reachable
from opparity.models.torch_compat import pytree
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.signatures import get_signature
from opparity.models.tracing.state import Snapshot

_METHOD_OWNER_NAME = "self"
"""The wrapper's name for the module that a scanned method is bound to. Module paths omit it."""


@dataclass(frozen=True)
class ModelUnderTest:
    """A model or one of its submodules in evaluation mode, with its input sets."""

    module: torch.nn.Module
    input_sets: Sequence[InputSet]
    initial_state: Snapshot
    """The state of the whole model before its first run."""
    user_dynamic_shapes: Any = None
    """The `dynamic_shapes` argument that the user passed, if any."""
    was_training: bool = False
    """Whether any module was in training mode when the user passed the model."""
    preserves_aliases: bool = True
    """Whether a tensor that is passed twice is still a single tensor after `copy_inputs`."""
    includes_object_tensors: bool = False
    """Whether the outputs include tensors inside objects that pytree cannot flatten."""
    fallback_line: str = ""
    """The `file:line` to report for a call that involves no line of the user's code."""

    @classmethod
    def from_callable(
        cls, model: Callable[..., Any], input_sets: Sequence[InputSet], dynamic_shapes: Any
    ) -> ModelUnderTest:
        """Wrap a module, method or function, and switch it to evaluation mode in place.

        Raises:
            ValueError: The model cannot be scanned, or `input_sets` and `dynamic_shapes` are
                inconsistent.
        """
        module = _wrap_as_module(model)
        user_modules = [module] if module is model else module.children()
        was_training = any(child.training for root in user_modules for child in root.modules())
        try:
            module.eval()
        except NotImplementedError as error:
            raise ValueError(f"the model has no evaluation mode: {error}") from error
        input_sets = [inputs.fill_from(input_sets[0]) for inputs in input_sets]
        with suppress(ValueError):  # A TorchScript module has no Python signature.
            input_sets = [inputs.sort_kwargs(module.forward) for inputs in input_sets]
        for index, inputs in enumerate(input_sets[1:]):
            if inputs.is_incompatible_with(input_sets[0]):
                raise ValueError(
                    f"more_inputs[{index}] must match the first inputs in nesting, dtypes, ranks "
                    "and every value except tensors and integers, because one exported model "
                    "must run all input sets"
                )
        if dynamic_shapes is not None and len(input_sets) < 2:
            raise ValueError(
                "dynamic_shapes needs more_inputs: add an input set with different sizes"
            )
        tensors = (
            *module.parameters(),
            *module.buffers(),
            *(x for inputs in input_sets for x in inputs.tensors),
        )
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has a lazy layer without weights: call it once first")
        if device := next((x.device for x in tensors if x.device.type != "cpu"), None):
            raise ValueError(
                f"the model or an input is on device {device}, which has no data: use CPU tensors"
            )
        paths = get_module_paths(module)
        initial_state = Snapshot((paths[id(child)], child) for child in module.modules())
        return cls(module, input_sets, initial_state, dynamic_shapes, was_training)

    @property
    def graph_input_indices(self) -> list[int]:
        """The indices of the leaves that become graph inputs: tensors, and integers that vary."""
        values_by_leaf = zip(*(inputs.leaves for inputs in self.input_sets), strict=True)
        return [
            index
            for index, values in enumerate(values_by_leaf)
            if isinstance(values[0], torch.Tensor)
            or (isinstance(values[0], int) and len(set(values)) > 1)
        ]

    @property
    def leaf_names(self) -> list[str]:
        """The name of each input leaf: its parameter name followed by its pytree key path."""
        first_inputs, names = self.input_sets[0], []
        with suppress(ValueError):
            parameters = get_signature(self.module.forward).parameters.values()
            names = [
                param.name for param in parameters if param.kind <= param.POSITIONAL_OR_KEYWORD
            ]
        names += [f"args[{index}]" for index in range(len(names), len(first_inputs.args))]
        return [
            name + pytree.keystr(path)
            for name, value in (
                *zip(names, first_inputs.args, strict=False),
                *first_inputs.kwargs.items(),
            )
            for path, _ in pytree.tree_leaves_with_path(value)
        ]

    def find_aliases(self, inputs: InputSet) -> list[int]:
        """Return, for each leaf of `inputs`, the index of the first leaf that is the same tensor.

        If `preserves_aliases` is false, each leaf maps to its own index.
        """
        first_indices: dict[int, int] = {}
        return [
            first_indices.setdefault(id(leaf), index)
            if self.preserves_aliases and isinstance(leaf, torch.Tensor)
            else index
            for index, leaf in enumerate(inputs.leaves)
        ]

    def copy_inputs(self, inputs: InputSet) -> InputSet:
        """Return a copy of `inputs` that a run or an export may modify."""
        copies = list(map(copy_leaf, inputs.leaves))
        return inputs.with_leaves([copies[index] for index in self.find_aliases(inputs)])

    @property
    def dynamic_axes(self) -> list[tuple[int, ...]]:
        """For each graph input, the axes whose size differs between the input sets."""
        values_by_leaf = list(zip(*(inputs.leaves for inputs in self.input_sets), strict=True))
        return [find_dynamic_axes(values_by_leaf[index]) for index in self.graph_input_indices]

    @property
    def is_dynamic(self) -> bool:
        """Whether a tensor size or an integer differs between the input sets."""
        return any(self.dynamic_axes) or len(self.graph_input_indices) > len(
            self.input_sets[0].tensors
        )

    @property
    def dynamic_shapes(self) -> Any:
        """The argument for `torch.onnx.export`: the user's, or one inferred from the input sets."""
        if self.user_dynamic_shapes is not None or not self.is_dynamic:
            return self.user_dynamic_shapes
        examples = torch.export.AdditionalInputs()
        for inputs in self.input_sets:
            examples.add(inputs.args, inputs.kwargs)
        return examples.dynamic_shapes(
            self.module, self.input_sets[0].args, self.input_sets[0].kwargs
        )

    @property
    def needs_flattening(self) -> bool:
        """Whether the model must go through `flatten` to be exported with dynamic shapes.

        `dynamic_shapes` cannot refer to the arguments of a TorchScript module, or to those that
        `forward` receives through `**kwargs`.
        """
        if self.user_dynamic_shapes is not None or not self.is_dynamic:
            return False
        if isinstance(self.module, torch.jit.ScriptModule):
            return True
        return (
            not self.input_sets[0].kwargs.keys()
            <= get_signature(self.module.forward).parameters.keys()
        )

    def flatten(self) -> ModelUnderTest:
        """Return the model wrapped to take only its graph inputs and return a tuple of tensors."""
        indices = self.graph_input_indices
        input_sets = [
            InputSet(tuple(inputs.leaves[index] for index in indices)) for inputs in self.input_sets
        ]
        module = _FlatModule(self, self.input_sets[0], indices, is_eager=False).eval()
        return replace(self, module=module, input_sets=input_sets, user_dynamic_shapes=None)

    def make_tensor_module(self, inputs: InputSet) -> torch.nn.Module:
        """Return a module that takes `inputs.tensors` and restores the state after each call."""
        indices = [i for i, leaf in enumerate(inputs.leaves) if isinstance(leaf, torch.Tensor)]
        return _FlatModule(self, inputs, indices, is_eager=True)


class _FlatModule(torch.nn.Module):
    """A wrapper that takes the leaves at `leaf_indices`, and copies the others from `inputs`.

    With `is_eager`, it also reapplies the aliasing of `inputs`, clones the outputs and restores the
    model's state after each call.
    """

    def __init__(
        self, model: ModelUnderTest, inputs: InputSet, leaf_indices: list[int], is_eager: bool
    ) -> None:
        super().__init__()
        self.model = model.module
        # Stored in a closure, because the exporter searches a module's attributes for tensors.
        self._get_config: Callable[[], Any] = lambda: (model, inputs, leaf_indices, is_eager)

    def forward(self, *values: Any) -> Tensors:
        model, inputs, leaf_indices, is_eager = self._get_config()
        value_by_index = dict(zip(leaf_indices, values, strict=True))
        leaves = [
            value_by_index[index] if index in value_by_index else copy_leaf(leaf)
            for index, leaf in enumerate(inputs.leaves)
        ]
        if is_eager:
            leaves = [leaves[index] for index in model.find_aliases(inputs)]
        try:
            output = call_model(self.model, inputs.with_leaves(leaves))
            outputs = tuple(iterate_output_tensors(output, model.includes_object_tensors))
            return tuple(x.clone() for x in outputs) if is_eager else outputs
        finally:
            if is_eager:
                model.initial_state.restore()


def call_model(model: torch.nn.Module, inputs: InputSet) -> Any:
    """Call `model` on `inputs`.

    Every run must use this function: `get_caller_line` stops at this frame, so that it does not
    report a line outside the model.
    """
    return model(*inputs.args, **inputs.kwargs)


def copy_leaf(leaf: Any) -> Any:
    """Return a copy of a mutable argument, such as a cache, or `leaf` if it cannot be copied."""
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone()
    if isinstance(leaf, int | float | str | torch.nn.Module | None):
        return leaf
    with suppress(Exception), torch.DisableTorchFunction():
        return copy.deepcopy(leaf)
    return leaf


def iterate_output_tensors(
    output: Any, includes_object_tensors: bool = False
) -> Iterator[torch.Tensor]:
    """Yield the tensors and numbers in a nested `output` as tensors, in ONNX output order.

    With `includes_object_tensors`, also yield tensors inside objects that pytree cannot flatten.
    """
    for leaf in iterate_leaves(output):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, int | float):
            yield torch.tensor(leaf)
        elif includes_object_tensors:
            yield from (
                x
                for x in find_reachable(leaf, includes_callables=False)
                if isinstance(x, torch.Tensor)
            )


def get_module_paths(root: torch.nn.Module) -> dict[int, str]:
    """Return the dotted path of each module in `root`, keyed by `id(module)`."""
    is_wrapper = type(root) is torch.nn.Module
    return {
        id(module): path.removeprefix(_METHOD_OWNER_NAME).lstrip(".")
        if is_wrapper and path.partition(".")[0] == _METHOD_OWNER_NAME
        else path
        for path, module in root.named_modules()
    }


def _wrap_as_module(model: Callable[..., Any]) -> torch.nn.Module:
    """Wrap a method or function in a module whose children are the modules that it refers to.

    `get_definition_line` matches this function's name, to skip the lambda below.
    """
    if isinstance(model, torch.nn.Module):
        return model
    wrapper = torch.nn.Module()
    for name, module in _find_referenced_modules(model).items():
        wrapper._modules[name] = module
    has_signature = inspect.isfunction(model) or inspect.ismethod(model)
    wrapper.forward = model if has_signature else lambda *args, **kwargs: model(*args, **kwargs)
    return wrapper


def _find_referenced_modules(function: Any) -> dict[str, torch.nn.Module]:
    """Return the modules in a callable's bound arguments, globals, closure or attributes."""
    references: dict[str, Any] = {}
    if isinstance(function, partial):
        references = _find_referenced_modules(function.func) | function.keywords
        references |= {f"arg{index}": value for index, value in enumerate(function.args)}
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        references = {**variables.globals, **variables.nonlocals}
    elif isinstance(owner := getattr(function, "__self__", function), torch.nn.Module):
        references = {_METHOD_OWNER_NAME: owner}
    else:
        references = getattr(owner, "__dict__", {})
    return {name: value for name, value in references.items() if isinstance(value, torch.nn.Module)}
