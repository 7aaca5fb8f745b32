"""The torch rule: `torch.testing.assert_close` with `equal_nan=True`."""

import numpy as np

from opparity.compare.rules.base import (
    Array,
    ComparisonResult,
    ExpectedOutput,
    compute_mask,
    is_float,
)

TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
"""`(rtol, atol)` by dtype name."""


def compare_output(
    actual: Array, expected_output: ExpectedOutput, prec: float | None, prec16: float | None
) -> ComparisonResult:
    """Require equal integers and booleans, and floats within the dtype's tolerances."""

    def is_mismatch(actual_block: Array, expected_block: Array) -> Array:
        if not is_float(expected_block):
            return np.asarray(actual_block != expected_block)
        rtol, atol = TOLERANCES[expected_block.dtype.name]
        return ~np.isclose(
            actual_block.astype(np.float64),
            expected_block.astype(np.float64),
            rtol,
            atol,
            equal_nan=True,
        )

    mismatch_mask = compute_mask(is_mismatch, actual, expected_output.values)
    return (
        ComparisonResult("mismatch", "wrong values", mismatch_mask)
        if mismatch_mask.any()
        else ComparisonResult("pass")
    )
