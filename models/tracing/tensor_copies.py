"""Deduplicated copies of the tensors of a run, within a memory limit."""

from weakref import finalize

import torch


class TensorCopies:
    """A cache that copies each version of a tensor once, and never copies the model's weights."""

    def __init__(self, model: torch.nn.Module, max_bytes: int) -> None:
        self._weight_addresses = {_get_storage_address(x) for x in model.parameters()} - {None}
        self._cache: dict[int, tuple[int, torch.Tensor]] = {}
        self._remaining_bytes = max_bytes

    def copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of the current value of `tensor`, or a detached view if it is a weight.

        Raises:
            ActivationLimitError: The total size of the copies exceeds `max_bytes`.
        """
        if (
            isinstance(tensor, torch.nn.Parameter)
            or _get_storage_address(tensor) in self._weight_addresses
        ):
            return tensor.detach()
        # A tensor created in inference mode has no version counter.
        version = None if tensor.is_inference() else tensor._version
        cached_version, copy = self._cache.get(id(tensor), (None, tensor))
        if version is not None and version == cached_version:
            return copy
        self._remaining_bytes -= tensor.numel() * tensor.element_size()
        if self._remaining_bytes < 0:
            raise ActivationLimitError
        copy = tensor.detach().clone()
        if version is not None:
            self._cache[id(tensor)] = version, copy
            finalize(tensor, self._cache.pop, id(tensor), None)
        return copy


class ActivationLimitError(BaseException):
    """The recorded activations exceed the memory limit.

    It derives from `BaseException`, so that `except Exception` in a model does not catch it.
    """


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is dense, of no subclass but `Parameter`, and not under `vmap`."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and _get_storage_address(tensor) is not None
    )


def _get_storage_address(tensor: torch.Tensor) -> int | None:
    try:
        return None if tensor.is_nested else tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return None
