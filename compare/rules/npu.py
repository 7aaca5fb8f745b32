"""The npu rule: an exact reimplementation of torch_npu's `assertRtolEqual(expected, actual)`.

It computes in the output's dtype, so differences round and wrap around as they do in torch_npu.
"""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from opparity.compare.rules.base import Array, ComparisonResult, ExpectedOutput, compute_mask


def compare_output(
    actual: Array, expected_output: ExpectedOutput, prec: float | None, prec16: float | None
) -> ComparisonResult:
    """Compare as torch_npu's tests do. For 16-bit inputs they expect the rounded float32 result."""
    float32_result = expected_output.get_float32_result()
    expected = expected_output.values if float32_result is None else float32_result
    if expected.itemsize == 2 and expected.dtype.kind not in "iu":
        precision = 1e-3 if prec16 is None else prec16
    else:
        precision = 1e-4 if prec is None else prec
    if expected.dtype in (np.uint32, np.uint64):
        return ComparisonResult(
            "mismatch", f"torch_npu cannot compare {expected.dtype}", np.zeros(expected.size, bool)
        )
    if expected.dtype == np.bool_:
        cause, mismatch_mask = "wrong values", compute_mask(np.not_equal, actual, expected)
    elif expected.dtype == ml_dtypes.bfloat16:
        close_mask = compute_mask(partial(is_close, precision=precision), expected, actual)
        cause, mismatch_mask = "wrong values", ~close_mask
    else:
        cause = "NaNs at different indices than in eager"
        mismatch_mask = compute_mask(np.isnan, actual) != compute_mask(np.isnan, expected)
        if not mismatch_mask.any():
            return compare_by_counts(actual, expected, precision)
    return (
        ComparisonResult("mismatch", cause, mismatch_mask, expected_override=expected)
        if mismatch_mask.any()
        else ComparisonResult("pass")
    )


def compare_by_counts(actual: Array, expected: Array, precision: float) -> ComparisonResult:
    """Pass if at most `size * precision` elements exceed the absolute or the relative tolerance.

    The two tolerances are counted separately, and either count suffices. An infinity exceeds both,
    even against an equal one. A NaN in both arrays exceeds the relative tolerance.
    """
    epsilon = 6e-8 if expected.dtype == np.float16 else 1e-9

    def compute_absolute_error(actual_block: Array, expected_block: Array) -> Array:
        return np.where(np.isnan(expected_block), 0, np.abs(actual_block - expected_block))

    def compute_relative_error(actual_block: Array, expected_block: Array) -> Array:
        return np.asarray(
            compute_absolute_error(actual_block, expected_block)
            / (np.maximum(np.abs(actual_block), np.abs(expected_block)) + epsilon)
        )

    def find_outliers(compute_error: Callable[[Array, Array], Array]) -> Array:
        return ~compute_mask(lambda *blocks: compute_error(*blocks) <= precision, actual, expected)

    absolute_mask = find_outliers(compute_absolute_error)
    if np.count_nonzero(absolute_mask) <= expected.size * precision:
        return ComparisonResult("pass")
    relative_mask = find_outliers(compute_relative_error)
    if np.count_nonzero(relative_mask) <= expected.size * precision:
        return ComparisonResult("pass")
    evidence = f"{absolute_mask.sum()} exceed atol, and {relative_mask.sum()} exceed rtol"
    return ComparisonResult(
        "mismatch", "wrong values", absolute_mask & relative_mask, evidence, expected
    )


def is_close(x: Array, y: Array, precision: float) -> Array:
    """Return `torch.isclose` for bfloat16 with `rtol = atol = precision`, rounding at each step."""
    relative = np.abs(y.astype(np.float32) * np.float32(precision)).astype(y.dtype)
    error = np.abs(x - y)
    return np.asarray(
        (x == y) | (np.isfinite(error) & (error <= relative + y.dtype.type(precision)))
    )
