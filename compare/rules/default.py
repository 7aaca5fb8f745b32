"""The default rule: `pass` if ONNX matches eager, `tolerated` if rounding explains the error."""

import math

import numpy as np

from opparity.compare.rules.base import (
    Array,
    ComparisonResult,
    ExpectedOutput,
    compute_mask,
    is_float,
    is_identical,
    iterate_blocks,
)

LOW_PRECISIONS = {"float16": 1e-3, "bfloat16": 8e-3}
"""The default precision of each 16-bit dtype."""
OUTLIER_FACTOR = 100
"""The maximum error of an outlier, as a multiple of the tolerances."""
MAX_OUTLIER_ERROR = 0.01
"""The upper bound on `OUTLIER_FACTOR * precision`, in every dtype."""
MAX_RATIO = 4
"""The maximum ratio of ONNX's error to eager's rounding error, both against float64."""
MAGNITUDE_RANGE = 10
"""The error ratio excludes elements over this many times larger than the largest mismatch."""
TIE_CAUSE = "different order of ties"


def compare_output(
    actual: Array, expected_output: ExpectedOutput, prec: float | None, prec16: float | None
) -> ComparisonResult:
    """Apply the acceptance criteria, strictest first. docs/reference.md lists them in a table."""
    expected = expected_output.values
    if not is_float(expected):
        mismatch_mask = compute_mask(np.not_equal, actual, expected)
        if not mismatch_mask.any():
            return ComparisonResult("pass")
        if (sort_keys := expected_output.get_sort_keys()) is not None and selects_equal_keys(
            actual, expected, *sort_keys
        ):
            evidence = "the indices select tied values, whose order torch does not specify"
            return ComparisonResult("tolerated", TIE_CAUSE, mismatch_mask, evidence)
        return ComparisonResult("mismatch", "wrong values", mismatch_mask)
    precision = get_precision(expected, prec, prec16)
    atol = get_absolute_tolerance(expected, precision)
    mismatch_mask = find_mismatches(actual, expected, atol, precision)
    if not mismatch_mask.any():
        return ComparisonResult("pass")
    for kind, predicate in (("NaNs", np.isnan), ("infinities", np.isinf)):
        if (
            mismatch_mask & (compute_mask(predicate, actual) | compute_mask(predicate, expected))
        ).any():
            return ComparisonResult(
                "mismatch", f"{kind} at different indices than in eager", mismatch_mask
            )
    outlier_mask = mismatch_mask
    if (float32_result := expected_output.get_float32_result()) is not None:
        outlier_mask = mismatch_mask & find_mismatches(actual, float32_result, atol, precision)
        if not outlier_mask.any():
            evidence = "they agree with eager's result in float32"
            return ComparisonResult("tolerated", "16-bit rounding", mismatch_mask, evidence)
    if np.count_nonzero(outlier_mask) <= expected.size * precision and not fills_channel(
        outlier_mask, expected.shape
    ):
        factor = min(OUTLIER_FACTOR, MAX_OUTLIER_ERROR / precision)
        if not (
            outlier_mask & find_mismatches(actual, expected, factor * atol, factor * precision)
        ).any():
            evidence = f"they are isolated outliers, each within {100 * factor * precision:.2g}%"
            return ComparisonResult(
                "tolerated", "outliers within the allowance", mismatch_mask, evidence
            )
    if (exact := expected_output.get_float64_result()) is not None:
        low_precision = (
            expected.dtype.name if expected.itemsize == 2 else expected_output.get_low_precision()
        )
        if reason := explain_by_float64(
            actual, expected, exact, mismatch_mask, precision, low_precision
        ):
            return ComparisonResult(
                "tolerated", "rounding error comparable to eager's", mismatch_mask, reason
            )
    return ComparisonResult("mismatch", "wrong values", mismatch_mask)


def selects_equal_keys(actual: Array, expected: Array, keys: Array, axis: int) -> bool:
    """Return whether `actual` holds distinct, valid indices of the keys that `expected` selects."""
    if actual.ndim < keys.ndim:
        actual, expected = np.expand_dims(actual, axis), np.expand_dims(expected, axis)
    if actual.min() < 0 or actual.max() >= keys.shape[axis]:
        return False
    if not np.diff(np.sort(actual, axis), axis=axis).all():
        return False
    selected = [np.take_along_axis(keys, indices, axis) for indices in (actual, expected)]
    return np.array_equal(selected[0], selected[1], equal_nan=True)


def fills_channel(outlier_mask: Array, shape: tuple[int, ...]) -> bool:
    """Return whether two or more outliers fill a quarter of the slice at one index of an axis."""
    coordinates = np.unravel_index(np.flatnonzero(outlier_mask), shape or (1,))
    return any(
        np.bincount(indices).max() >= max(2, outlier_mask.size / length / 4)
        for indices, length in zip(coordinates, shape, strict=False)
    )


def get_precision(expected: Array, prec: float | None, prec16: float | None) -> float:
    """Return the case's `prec` or `prec16` if it is set, and otherwise the dtype's default."""
    if expected.itemsize > 2:
        return 1e-4 if prec is None else prec
    return LOW_PRECISIONS[expected.dtype.name] if prec16 is None else prec16


def find_largest_magnitude(values: Array, stop_at: float = math.inf) -> float:
    """Return the largest finite magnitude, stopping at the first block that reaches `stop_at`."""
    largest = 0.0
    for (block,) in iterate_blocks(values):
        magnitudes = np.abs(block.astype(np.float64))
        largest = max(largest, float(magnitudes.max(initial=0, where=np.isfinite(magnitudes))))
        if largest >= stop_at:
            break
    return largest


def get_absolute_tolerance(expected: Array, precision: float) -> float:
    """Return `precision`, scaled down if every magnitude in `expected` is below 1.

    Without scaling, any error in a small output would pass. It is not scaled below one ULP, or
    below float32's smallest normal number, because runtimes flush subnormals to zero.
    """
    largest = find_largest_magnitude(expected, stop_at=1)
    if largest >= 1:
        return precision
    ulp = float(np.spacing(expected.dtype.type(largest)))
    smallest_normal = float(np.finfo(np.float32).smallest_normal)
    return min(precision, max(precision * largest, ulp, smallest_normal))


def find_mismatches(actual: Array, expected: Array, atol: float, rtol: float) -> Array:
    """Return a flat mask of the elements whose error exceeds both `atol` and `rtol`."""

    def is_mismatch(actual_block: Array, expected_block: Array) -> Array:
        actual_block, expected_block = (
            actual_block.astype(np.float64),
            expected_block.astype(np.float64),
        )
        error = np.abs(actual_block - expected_block)
        tolerance = np.maximum(
            atol, rtol * np.maximum(np.abs(actual_block), np.abs(expected_block))
        )
        close_mask = (error <= tolerance) & np.isfinite(error)
        return np.asarray(~(close_mask | is_identical(actual_block, expected_block)))

    return compute_mask(is_mismatch, actual, expected)


def explain_by_float64(
    actual: Array,
    expected: Array,
    exact: Array,
    mismatch_mask: Array,
    precision: float,
    low_precision: str | None,
) -> str | None:
    """Return the evidence that eager's error against `exact` explains the mismatches, or None.

    An element is unstable if eager is far from `exact` there, as when an additive mask absorbs it
    or a threshold comparison flips. That is not rounding error, so it does not raise the tolerance
    for other elements.
    """
    scale = find_largest_magnitude(expected)
    threshold = scale * (0.05 if low_precision == "bfloat16" else 0.01)
    unstable_mask = ~compute_mask(
        lambda expected_block, exact_block: (
            np.abs(expected_block.astype(float) - exact_block) <= threshold
        ),
        expected,
        exact,
    )
    agrees_mask = unstable_mask & ~find_mismatches(
        actual, exact, get_absolute_tolerance(expected, precision), precision
    )
    mismatch_mask = mismatch_mask & ~agrees_mask
    if not mismatch_mask.any():
        return "they agree with eager's result in float64"
    magnitude = error = 0.0
    for *block, mask in iterate_blocks(actual, expected, exact, mismatch_mask):
        actual64, expected64, exact64 = (values[mask].astype(np.float64) for values in block)
        magnitude = max(magnitude, np.maximum(np.abs(actual64), np.abs(expected64)).max(initial=0))
        error = max(
            error, np.fmin(np.abs(actual64 - expected64), np.abs(actual64 - exact64)).max(initial=0)
        )
    # Unstable elements just under the threshold still inflate eager's error, so cap ONNX's too.
    # Each cap is half of the error that must be a mismatch: 10% in 16 bits, and otherwise 0.5%.
    if error > max(magnitude * (0.05 if low_precision else 0.0025), scale * precision):
        return None
    ratio = compute_error_ratio(actual, expected, exact, mismatch_mask, unstable_mask, magnitude)
    if ratio > MAX_RATIO:
        return None
    return f"against float64, ONNX's error is {ratio:.2f} times eager's own"


def compute_error_ratio(
    actual: Array,
    expected: Array,
    exact: Array,
    mismatch_mask: Array,
    unstable_mask: Array,
    magnitude: float,
) -> float:
    """Return the ratio of ONNX's error to eager's against `exact`: the larger of maximum and RMS.

    Elements far above `magnitude`, that of the largest mismatch, are excluded, because their
    rounding error would mask any other error. If eager is exact at every mismatch, the ratio is
    infinite. An unstable mismatch adds only to ONNX's error, with its distance to the nearer of
    `expected` and `exact`.
    """
    max_errors, squared_sums, counts, has_eager_error = np.zeros(2), np.zeros(2), np.zeros(2), False
    for *block, mismatch, unstable in iterate_blocks(
        actual, expected, exact, mismatch_mask, unstable_mask
    ):
        actual64, expected64, exact64 = (values.astype(np.float64) for values in block)
        stable = (np.abs(expected64) <= MAGNITUDE_RANGE * magnitude) & ~unstable
        has_eager_error |= bool((mismatch & (expected64 != exact64)).any())
        onnx_errors = np.where(
            unstable,
            np.fmin(np.abs(actual64 - expected64), np.abs(actual64 - exact64)),
            np.abs(actual64 - exact64),
        )
        for side, errors in enumerate(
            (onnx_errors[stable | mismatch], np.abs(expected64 - exact64)[stable])
        ):
            errors = errors / magnitude  # Normalize, so that squaring cannot overflow.
            max_errors[side] = max(max_errors[side], errors.max(initial=0))
            squared_sums[side] += np.square(errors).sum()
            counts[side] += errors.size
    if not (has_eager_error and squared_sums[1]):
        return math.inf
    mean_squares = squared_sums / counts
    return float(max(max_errors[0] / max_errors[1], math.sqrt(mean_squares[0] / mean_squares[1])))


def may_tolerate(expected: Array, exact: Array, prec: float | None, prec16: float | None) -> bool:
    """Return whether eager's error against `exact` is large enough to explain any mismatch."""
    if not is_float(expected):
        return False
    atol = get_absolute_tolerance(expected, get_precision(expected, prec, prec16))
    # A tolerated element is within MAX_RATIO eager errors of `exact`, so MAX_RATIO + 1 of eager.
    for expected_block, exact_block in iterate_blocks(expected, exact):
        with np.errstate(all="ignore"):
            errors = np.abs(expected_block.astype(np.float64) - exact_block)
        if (MAX_RATIO + 1) * errors.max(initial=0, where=np.isfinite(errors)) > atol:
            return True
    return False
