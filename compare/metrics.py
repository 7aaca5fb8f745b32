"""Error metrics between two arrays of the same shape and dtype, independent of the rule.

Arrays are processed in blocks, so temporary memory does not grow with their size. A block that is
bitwise equal costs a single pass.
"""

import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opparity.compare.rules.base import Array, is_float, is_identical, iterate_blocks


class ErrorMetrics(NamedTuple):
    """The maximum errors over the elements that are finite in both arrays."""

    absolute: float = 0.0
    relative: float = 0.0
    """The absolute error divided by the larger of the two magnitudes."""
    ulps: int = 0
    """The error in units in the last place (ULPs) of the dtype."""
    has_non_finite_mismatch: bool = False
    """Whether a NaN or an infinity in one array has a different value in the other."""


def merge_metrics(metrics: list[ErrorMetrics]) -> ErrorMetrics:
    """Return the maximum of each field over `metrics`."""
    return ErrorMetrics(*map(max, zip(ErrorMetrics(), *metrics, strict=True)))


def compute_metrics(actual: Array, expected: Array) -> ErrorMetrics:
    """Return the maximum errors of `actual` against `expected`."""
    block_metrics = []
    for actual_block, expected_block in iterate_blocks(actual, expected):
        unequal_mask = _view_bits(actual_block) != _view_bits(expected_block)
        unequal_count = np.count_nonzero(unequal_mask)
        # Gathering over a third of a block is slower than computing on all of it.
        if 0 < unequal_count < actual_block.size // 3:
            indices = np.flatnonzero(unequal_mask)
            actual_block, expected_block = actual_block[indices], expected_block[indices]
        if unequal_count:
            block_metrics.append(
                _compute_float_metrics(actual_block, expected_block)
                if is_float(expected_block)
                else _compute_integer_metrics(actual_block, expected_block)
            )
    return merge_metrics(block_metrics)


def compute_absolute_errors(actual: Array, expected: Array) -> Array:
    """Return the elementwise absolute error in float64, with infinity in place of NaN."""
    if not is_float(expected):
        return _compute_integer_distance(actual, expected).astype(np.float64)
    distance = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
    return np.where(np.isnan(distance), np.inf, distance)


def _compute_float_metrics(actual: Array, expected: Array) -> ErrorMetrics:
    actual_upcast, expected_upcast = upcast_16_bit(actual), upcast_16_bit(expected)
    absolute = np.abs(actual_upcast - expected_upcast)
    has_non_finite_mismatch = False
    if not np.isfinite(absolute.max()):
        # An operand is not finite, or the subtraction overflowed.
        finite_mask = np.isfinite(actual_upcast) & np.isfinite(expected_upcast)
        matching_mask = finite_mask | is_identical(actual_upcast, expected_upcast)
        has_non_finite_mismatch = not matching_mask.all()
        actual, expected = actual[finite_mask], expected[finite_mask]
        actual_upcast, expected_upcast = actual.astype(np.float64), expected.astype(np.float64)
        # Clamp, because JSON cannot represent infinity.
        absolute = np.minimum(np.abs(actual_upcast - expected_upcast), sys.float_info.max)
    # fmax ignores the NaN from 0 / 0 where both values are zero.
    relative = np.fmax.reduce(
        absolute / np.maximum(np.abs(actual_upcast), np.abs(expected_upcast)), initial=0
    )
    ulps = _compute_integer_distance(
        _to_ordered_integers(actual), _to_ordered_integers(expected)
    ).max(initial=0)
    return ErrorMetrics(
        float(absolute.max(initial=0)), float(relative), int(ulps), has_non_finite_mismatch
    )


def _compute_integer_metrics(actual: Array, expected: Array) -> ErrorMetrics:
    distances = _compute_integer_distance(actual, expected)
    magnitude = np.maximum(np.abs(actual.astype(np.float64)), np.abs(expected.astype(np.float64)))
    return ErrorMetrics(
        float(distances.max()), float(np.fmax.reduce(distances / magnitude)), int(distances.max())
    )


def _compute_integer_distance(a: Array, b: Array) -> Array:
    """Return `abs(a - b)` as unsigned integers, which cannot overflow as signed ones can."""
    unsigned_dtype = f"u{a.itemsize}"
    return np.asarray(np.maximum(a, b).view(unsigned_dtype) - np.minimum(a, b).view(unsigned_dtype))


def _to_ordered_integers(floats: Array) -> Array:
    """Map floats to integers monotonically: adjacent floats differ by 1, and both zeros are 0."""
    bits = _view_bits(floats)
    sign = bits >> (8 * bits.itemsize - 1)  # 0 or -1.
    magnitude = bits & np.iinfo(bits.dtype).max
    return np.asarray((magnitude ^ sign) - sign)  # Two's complement, where the sign is -1.


def _view_bits(values: Array) -> Array:
    return values.view(f"i{values.itemsize}")


def upcast_16_bit(values: Array) -> Array:
    """Convert 16-bit floats to float32 by table lookup, which is faster than NumPy's cast."""
    if values.itemsize > 2:
        return values
    return _get_upcast_table(values.dtype).take(values.view(np.uint16), mode="clip")


@cache
def _get_upcast_table(dtype: np.dtype[Any]) -> Array:
    return np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
