"""The exact rule: no difference is allowed, even in the sign of zero. NaN equals NaN."""

import numpy as np

from opparity.compare.rules.base import Array, ComparisonResult, ExpectedOutput, compute_mask


def compare_output(
    actual: Array, expected_output: ExpectedOutput, prec: float | None, prec16: float | None
) -> ComparisonResult:
    """Compare bitwise, except that all NaNs are equal."""

    def is_mismatch(actual_block: Array, expected_block: Array) -> Array:
        bits_dtype = f"u{expected_block.itemsize}"
        return np.asarray(
            (actual_block.view(bits_dtype) != expected_block.view(bits_dtype))
            & ~(np.isnan(actual_block) & np.isnan(expected_block))
        )

    mismatch_mask = compute_mask(is_mismatch, actual, expected_output.values)
    return (
        ComparisonResult("mismatch", "wrong values", mismatch_mask)
        if mismatch_mask.any()
        else ComparisonResult("pass")
    )
