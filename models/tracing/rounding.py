"""Simulation of 16-bit rounding in a float32 model, to estimate the error that it causes."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from opparity.models.call_interceptor import Function, intercept_calls
from opparity.models.tracing.tensor_copies import is_plain_tensor


def round_each_call(dtype: torch.dtype) -> AbstractContextManager[None]:
    """Return a context in which each call's weights and result are rounded to `dtype`.

    Tensors keep their original dtype. Values outside the range of `dtype` are left unchanged, so
    that an overflow is not mistaken for rounding error.
    """
    return intercept_calls(partial(_run_rounded_call, dtype))


def _run_rounded_call(
    dtype: torch.dtype, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    operands = [_round_tensor(x, dtype) if isinstance(x, torch.nn.Parameter) else x for x in args]
    result = func(*operands, **kwargs)
    # Round in place, because an in-place op must return the tensor that it was given.
    if isinstance(result, torch.Tensor) and is_plain_tensor(result) and not result._is_view():
        result.copy_(_round_tensor(result, dtype))
    return result


def _round_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    rounded = tensor.to(dtype)
    return torch.where(rounded.isfinite(), rounded.to(tensor.dtype), tensor)
