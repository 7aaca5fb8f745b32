"""The positional and keyword arguments of one call of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from opparity.models.case import Tensors
from opparity.models.torch_compat import pytree
from opparity.models.tracing.signatures import get_signature


@dataclass(frozen=True)
class InputSet:
    """The arguments of one call, which may be nested and need not be tensors."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_arguments(cls, arguments: Any) -> InputSet:
        """Create an input set from `args`, `kwargs`, an `(args, kwargs)` pair or one tensor."""
        match arguments:
            case (tuple() as args, Mapping() as kwargs):
                return cls(args, dict(kwargs))
            case Mapping():
                return cls((), dict(arguments))
            case tuple() | list():
                return cls(tuple(arguments))
        return cls((arguments,))

    @cached_property
    def _leaves_and_spec(self) -> tuple[list[Any], pytree.TreeSpec]:
        return pytree.tree_flatten((self.args, self.kwargs))

    @property
    def leaves(self) -> list[Any]:
        """The pytree leaves of the arguments, in the order in which the exporter lists them."""
        return self._leaves_and_spec[0]

    @property
    def tensors(self) -> Tensors:
        """The leaves that are tensors."""
        return tuple(leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def with_leaves(self, leaves: Sequence[Any]) -> InputSet:
        """Return an input set with the same pytree structure and the given `leaves`."""
        return InputSet(*pytree.tree_unflatten(list(leaves), self._leaves_and_spec[1]))

    def fill_from(self, defaults: InputSet) -> InputSet:
        """Return this input set with its missing arguments taken from `defaults`.

        Positional arguments beyond those of `defaults` are assigned to its keywords, in order.
        """
        arg_count = len(defaults.args)
        extra_kwargs = dict(zip(defaults.kwargs, self.args[arg_count:], strict=False))
        args = (
            *self.args[:arg_count],
            *defaults.args[len(self.args) :],
            *self.args[arg_count:][len(extra_kwargs) :],
        )
        return InputSet(args, defaults.kwargs | extra_kwargs | self.kwargs)

    def sort_kwargs(self, function: Callable[..., Any]) -> InputSet:
        """Return a copy with `kwargs` in the parameter order of `function`, as exporters use."""
        names = list(get_signature(function).parameters)
        index_by_name = {name: index for index, name in enumerate(names)}
        sorted_names = sorted(self.kwargs, key=lambda name: index_by_name.get(name, len(names)))
        return InputSet(self.args, {name: self.kwargs[name] for name in sorted_names})

    def is_incompatible_with(self, other: InputSet) -> bool:
        """Return whether a single exported model cannot run both this input set and `other`.

        Compatible input sets differ only in tensor sizes, tensor values and integers.
        """
        return self._leaves_and_spec[1] != other._leaves_and_spec[1] or any(
            get_static_type(leaf) != get_static_type(other_leaf)
            for leaf, other_leaf in zip(self.leaves, other.leaves, strict=True)
        )


def get_static_type(leaf: Any) -> object:
    """Return the properties of `leaf` that an export specializes on, such as dtype and rank."""
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.ndim
    if isinstance(leaf, bool | float | str | torch.dtype | None):
        return repr(leaf)
    return int if isinstance(leaf, int) else type(leaf)
