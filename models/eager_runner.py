"""Computation of a case's expected outputs with eager torch."""

import pickle
import random
import re
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from opparity.models.case import Case, Tensors
from opparity.models.op_module import wrap_op
from opparity.models.upcast_reference import run_eager_module

Arrays = list[NDArray[Any]]


class BadCaseError(Exception):
    """A case for which eager torch gives no comparable output. The message is one line."""


def run_eager(case: Case, inputs: Tensors) -> Tensors:
    """Return the outputs of `case.op` on `inputs`, or `()` if it raises the expected error.

    Raises:
        BadCaseError: The op raises an unexpected error, does not raise the expected one, returns
            no tensor, or draws from a global random number generator.
    """
    rng_states = _get_rng_states()
    try:
        outputs = run_eager_module(wrap_op(case.op), inputs)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        if _is_expected_error(case, error):
            return ()
        suffix = "" if case.raises is None else f", which does not match {case.raises!r}"
        raise BadCaseError(f"eager raises {format_error(error)}{suffix}") from error
    if case.raises is not None:
        raise BadCaseError(f"eager gives a result, but raises={case.raises!r} expects an error")
    if not outputs:
        raise BadCaseError("the op returns no tensor")
    if _get_rng_states() != rng_states:
        raise BadCaseError("the op draws random numbers, so its runs cannot be compared")
    return outputs


def error_depends_on_values(case: Case) -> bool:
    """Return whether the error that `case` expects depends on the values of its inputs.

    It does if inputs filled with zeros, or inputs filled with ones, do not raise that error.
    """
    for make_constant in (torch.zeros_like, torch.ones_like):
        try:
            run_eager_module(wrap_op(case.op), tuple(map(make_constant, case.inputs)))
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            if _is_expected_error(case, error):
                continue
        return True
    return False


def to_arrays(tensors: Sequence[torch.Tensor]) -> Arrays:
    """Convert `tensors` to C-contiguous arrays, in the exporter's representation of each dtype.

    A complex tensor gets a last axis of size 2, for its real and imaginary parts.

    Raises:
        BadCaseError: A tensor has no NumPy equivalent, as with a sparse layout.
    """
    arrays = []
    for tensor in tensors:
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        try:
            if tensor.dtype is torch.bfloat16:
                array = tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            else:
                array = tensor.numpy(force=True)
        except (TypeError, RuntimeError) as error:
            description = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
            raise BadCaseError(
                f"the tensor cannot be compared, as NumPy cannot represent it: {description}"
            ) from error
        arrays.append(np.asarray(array, order="C"))
    return arrays


def format_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, in at most 240 characters."""
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:240]


def _is_expected_error(case: Case, error: BaseException) -> bool:
    return case.raises is not None and bool(re.search(case.raises, str(error)))


def _get_rng_states() -> tuple[object, ...]:
    """Return comparable states of the global generators of torch, Python and NumPy."""
    numpy_state = pickle.dumps(np.random.get_state())
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), numpy_state
