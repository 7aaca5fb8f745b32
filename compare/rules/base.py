"""The argument and result types of a precision rule, and blockwise array helpers."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BLOCK_SIZE = 32_768
"""The number of elements processed at once. Temporaries of this size stay in the CPU cache."""


class ExpectedOutput(NamedTuple):
    """Eager's result for one output. The other fields are expensive, so they are lazy."""

    values: Array
    get_float32_result: Callable[[], Array | None]
    """For a 16-bit op, the output computed in float32 and rounded to eager's dtype."""
    get_float64_result: Callable[[], Array | None]
    """The output computed in float64, without rounding."""
    get_low_precision: Callable[[], str | None]
    """The 16-bit float dtype that the ONNX model uses on any path to this output."""
    get_sort_keys: Callable[[], tuple[Array, int] | None]
    """For the indices output of an op with an unspecified tie order, the op's input and axis."""


class ComparisonResult(NamedTuple):
    """The result of applying a rule to one output."""

    status: str
    """`pass`, `tolerated` or `mismatch`."""
    cause: str = ""
    mismatch_mask: Array | None = None
    """A flat mask of the mismatched elements. None for a `pass`."""
    evidence: str = ""
    """The measurements or the reason that support the status."""
    expected_override: Array | None = None
    """The values that the rule compared against, if they may differ from eager's output."""


def iterate_blocks(*arrays: Array) -> Iterator[list[Array]]:
    """Yield corresponding flat blocks of equally sized `arrays`. Empty arrays yield one block."""
    flat_arrays = [array.reshape(-1) for array in arrays]
    for start in range(0, max(flat_arrays[0].size, 1), BLOCK_SIZE):
        yield [array[start : start + BLOCK_SIZE] for array in flat_arrays]


def compute_mask(predicate: Callable[..., Any], *arrays: Array) -> Array:
    """Return the flat mask that results from applying `predicate` to each block of `arrays`."""
    return np.concatenate([predicate(*block) for block in iterate_blocks(*arrays)])


def is_identical(actual: Array, expected: Array) -> Array:
    """Return the mask of the elements that are equal, or NaN in both arrays."""
    return np.asarray((actual == expected) | (np.isnan(actual) & np.isnan(expected)))


def is_float(array: Array) -> bool:
    """Return whether `array` has a float dtype. Unlike `np.issubdtype`, this includes bfloat16."""
    return array.dtype.kind not in "iub"
