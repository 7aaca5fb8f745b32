"""Snapshots that detect and undo changes to a model's state, without copying its weights."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from opparity.models.reachable import find_reachable, is_user_object
from opparity.models.tracing.tensor_copies import is_plain_tensor

_MAX_DEPTH = 4
"""The maximum nesting depth of the containers and objects that a snapshot traverses."""
_MAX_ELEMENT_COUNT = 4096
"""Larger parameters count as weights, and the items of larger containers are not traversed."""


class Snapshot:
    """A saved copy of the attributes and buffers of some modules.

    As a context manager, it restores them on exit. It may be used any number of times.

    Args:
        modules: (path in the model, module) pairs.
        copies_weights: Whether to also save parameters with over `_MAX_ELEMENT_COUNT` elements.
    """

    def __init__(
        self, modules: Iterable[tuple[str, torch.nn.Module]], copies_weights: bool = False
    ) -> None:
        self.modules, self._copies_weights = list(modules), copies_weights
        # Each entry is (path, live object, saved content).
        self._containers: list[tuple[str, Any, dict[Any, Any]]] = []
        self._tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        self._visited_ids: set[int] = set()
        for path, module in self.modules:
            # A TorchScript module does not store its buffers in a dict.
            for name, buffer in module.named_buffers(path, recurse=False):
                self._save_value(name, buffer, 0)
            self._save_value(path, vars(module), 0)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception_info: object) -> None:
        self.restore()

    def find_changes(self) -> list[str]:
        """Return the paths of the buffers and attributes that changed since the snapshot."""
        with torch.DisableTorchFunction():
            paths = [path for path, value, saved in self._tensors if not _is_equal(value, saved)]
            for path, container, saved in self._containers:
                items = _get_items(container)
                paths += [
                    _join_path(path, key) if isinstance(container, dict) else path
                    for key in items | saved
                    if not _is_equal(items.get(key, self), saved.get(key, self))
                ]
        return list(dict.fromkeys(paths))

    def restore(self) -> None:
        """Restore the saved state in place, because other objects may refer to the containers."""
        for _, container, saved in self._containers:
            items = _get_items(container)
            if list(items) == list(saved) and all(
                item is saved[key] for key, item in items.items()
            ):
                continue  # Skip it if it is unchanged: an immutable subclass raises on `clear`.
            container.clear()
            refill = container.update if isinstance(container, dict | set) else container.extend
            refill(saved if isinstance(container, dict) else saved.values())
        with torch.DisableTorchFunction(), torch.inference_mode():
            for _, tensor, content in self._tensors:
                if tensor.shape != content.shape:
                    tensor.resize_(content.shape)
                # A needless write triggers copy-on-write in a fork, and raises on an expanded view.
                if not _is_equal(tensor, content):
                    tensor.copy_(content)

    def _save_value(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._visited_ids or depth > _MAX_DEPTH:
            return
        self._visited_ids.add(id(value))
        if isinstance(value, torch.Tensor):
            is_weight = isinstance(value, torch.nn.Parameter) and value.numel() > _MAX_ELEMENT_COUNT
            if is_plain_tensor(value) and value.is_cpu and (self._copies_weights or not is_weight):
                self._tensors.append((path, value, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.flags.c_contiguous and not value.dtype.hasobject:
                content = torch.from_numpy(value.reshape(-1).view(np.uint8))
                self._tensors.append((path, content, content.clone()))
        elif isinstance(value, dict | list | set | deque | tuple):
            items = _get_items(value)
            if not isinstance(value, tuple):
                self._containers.append((path, value, items))
            for key, item in items.items() if len(items) <= _MAX_ELEMENT_COUNT else ():
                self._save_value(_join_path(path, key), item, depth + 1)
        elif is_user_object(value) and not callable(value):
            self._save_value(path, vars(value), depth)


def snapshot_reachable(root: Any) -> Snapshot:
    """Return a snapshot of the modules and tensors reachable from `root`, including weights."""
    values, tensor_holder = find_reachable(root), torch.nn.Module()
    vars(tensor_holder).update((str(id(x)), x) for x in values if isinstance(x, torch.Tensor))
    modules = (("", x) for x in (tensor_holder, *values) if isinstance(x, torch.nn.Module))
    return Snapshot(modules, copies_weights=True)


def _get_items(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _join_path(path: str, key: Any) -> str:
    return path if key in ("_buffers", "_parameters") else f"{path}.{key}".lstrip(".")


def _is_equal(first: Any, second: Any) -> bool:
    """Compare tensors, numbers and strings by value, and other objects by identity.

    In tensors, NaN equals NaN.
    """
    if first is second:
        return True
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second) in (int, float, str) and first == second
    if (first.shape, first.dtype) != (second.shape, second.dtype) or not is_plain_tensor(first):
        return False
    return torch.equal(first, second) or (
        first.is_floating_point() and torch.allclose(first, second, 0, 0, equal_nan=True)
    )
