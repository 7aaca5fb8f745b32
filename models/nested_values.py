"""Flattening of nested values, in the exporter's order."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from opparity.models.torch_compat import pytree


def iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the pytree leaves of `value`, descending into unregistered containers too."""
    for leaf in [value] if isinstance(value, torch.Tensor) else pytree.tree_leaves(value):
        if isinstance(leaf, Mapping | tuple | list):
            yield from iterate_leaves(list(leaf.values() if isinstance(leaf, Mapping) else leaf))
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            yield from iterate_leaves([getattr(leaf, field.name) for field in fields(leaf)])
        else:
            yield leaf


def get_tensors(value: Any) -> list[torch.Tensor]:
    """Return the tensors among the leaves of `value`."""
    return [leaf for leaf in iterate_leaves(value) if isinstance(leaf, torch.Tensor)]
