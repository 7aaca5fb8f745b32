"""Detection of outputs that are indices from an op that leaves the order of ties unspecified.

This module imports only torch, `call_interceptor` and `upcast_reference`, because `explain` copies
its source into reproducer scripts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opparity.models.call_interceptor import Function, intercept_calls
from opparity.models.upcast_reference import run_eager_module

DIM_ARG_INDEX = dict(sort=1, argsort=1, topk=2, kthvalue=2, median=1, nanmedian=1, mode=1)  # noqa: C408
"""The positional index of `dim` in each such op. `argmax` is absent: it returns the first tie."""


def find_sort_keys(
    module: torch.nn.Module, inputs: Sequence[torch.Tensor]
) -> dict[int, tuple[torch.Tensor, int]]:
    """Run `module`, and find the outputs that are indices from an op in `DIM_ARG_INDEX`.

    Returns:
        The op's input tensor (the sort keys) and its axis, keyed by output index. Indices from a
        stable sort, and indices that were later modified in place, are omitted.
    """
    # Maps id(indices) to (indices, a copy for detecting in-place writes, sort keys, axis).
    sorts: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]] = {}

    def handle_call(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs)
        input_tensor = args[0] if args else kwargs.get("input")
        has_indices = name == "argsort" or isinstance(result, tuple)
        if name in DIM_ARG_INDEX and has_indices and not kwargs.get("stable"):
            indices = result if name == "argsort" else result[1]
            axis = (*args[DIM_ARG_INDEX[name] :], kwargs.get("dim", kwargs.get("axis", -1)))[0]
            if isinstance(input_tensor, torch.Tensor) and input_tensor.ndim:
                sorts[id(indices)] = indices, indices.clone(), input_tensor.clone(), axis
        elif name in ("clone", "contiguous", "detach") and id(input_tensor) in sorts:
            sorts[id(result)] = result, *sorts[id(input_tensor)][1:]
        return result

    with intercept_calls(handle_call):
        outputs = run_eager_module(module, inputs)
    entries = {index: sorts[id(x)] for index, x in enumerate(outputs) if id(x) in sorts}
    return {index: entry[2:] for index, entry in entries.items() if torch.equal(*entry[:2])}
