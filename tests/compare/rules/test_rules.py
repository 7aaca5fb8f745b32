"""Tests of each threshold in the precision rules, with a value on either side of it."""

import tracemalloc
from math import inf, nan

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from ml_dtypes import bfloat16

from opparity.compare.metrics import compute_metrics
from opparity.compare.outputs import ReferenceRun, compare_outputs
from opparity.compare.rules import RULES, Rule, default
from opparity.compare.rules.base import BLOCK_SIZE
from opparity.compare.status import RootCause

PASS, TOLERATED, MISMATCH = "pass", "tolerated", "mismatch"


def compare_values(
    actual, expected, dtype="f4", rule="default", float32=None, float64=None, **precisions
):
    upcast_values = {"float32": (float32, dtype), "float64": (float64, "f8")}
    upcast_outputs = {
        key: [np.asarray(*pair)] for key, pair in upcast_values.items() if pair[0] is not None
    }
    reference_run = ReferenceRun({}, [np.asarray(expected, dtype)], upcast_outputs.get)
    return compare_outputs([(reference_run, [np.asarray(actual, dtype)])], Rule(rule, **precisions))


@pytest.mark.parametrize("rule", ["default", "npu"])
@pytest.mark.parametrize(
    ("expected", "inside", "outside", "dtype", "precisions"),
    [
        (0, 0.99e-4, 1.01e-4, "f4", {}),
        (1000, 1000.099, 1000.101, "f4", {}),
        (0, 0.99e-4, 1.01e-4, "f8", {}),
        (0, 0.00099, 0.00101, "f2", {}),
        (1024, 1025, 1026, "f2", {}),
        (0, 0.00089, 0.00091, "f4", {"prec": 0.0009}),
        (0, 0.00199, 0.00201, "f2", {"prec16": 0.002, "prec": 0.5}),
        (nan, nan, 1, "f4", {}),
        (1, 1, nan, "f4", {}),
        (True, True, False, "?", {}),
    ],
)
def test_shared_boundaries(rule, expected, inside, outside, dtype, precisions):
    assert compare_values([inside, 1], [expected, 1], dtype, rule, **precisions).status == PASS
    assert compare_values([outside, 1], [expected, 1], dtype, rule, **precisions).status == MISMATCH


@pytest.mark.parametrize(
    ("expected", "inside", "outside", "dtype"),
    [
        ([0, 1e-3], 0.99e-7, 1.01e-7, "f4"),
        ([0, 1e-3, inf], 0.99e-7, 1.01e-7, "f4"),
        ([0, 1e-20], 0.99e-24, 1.01e-24, "f8"),
        ([0, 0], 1e-38, 2e-38, "f4"),  # Runtimes flush subnormals to zero.
        ([0, 1e-6], 6e-8, 1.2e-7, "f2"),  # One ULP.
    ],
)
def test_the_absolute_tolerance_scales_with_the_output(expected, inside, outside, dtype):
    assert compare_values([inside, *expected[1:]], expected, dtype).status == PASS
    assert compare_values([outside, *expected[1:]], expected, dtype).status == MISMATCH


@pytest.mark.parametrize(
    ("count", "error", "default_status", "npu_status"),
    [
        (0, 0, PASS, PASS),
        (2, 0.0099, TOLERATED, PASS),
        (2, 0.0102, MISMATCH, PASS),
        (1, 1e30, MISMATCH, PASS),
        (3, 0.0099, MISMATCH, MISMATCH),
    ],
)
def test_allowance_for_outliers(count, error, default_status, npu_status):
    expected = np.ones(20_000)
    actual = expected + error * (np.arange(expected.size) < count)
    assert compare_values(actual, expected).status == default_status
    assert compare_values(actual, expected, rule="npu").status == npu_status


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "default_status", "npu_status"),
    [
        ([inf], [inf], "f4", PASS, MISMATCH),
        ([-inf], [inf], "f4", MISMATCH, MISMATCH),
        ([3e38], [inf], "f4", MISMATCH, MISMATCH),
        ([inf] + [1] * 20_000, [1] * 20_001, "f4", MISMATCH, PASS),
        ([20_001], [20_000], "i8", MISMATCH, PASS),
        ([20_003], [20_000], "i8", MISMATCH, MISMATCH),
        ([2**62 + 1], [2**62], "i8", MISMATCH, PASS),
        ([1e6 + 1, 2e-6], [1e6, 1e-6], "f4", PASS, MISMATCH),
        ([1.0078125], [1], bfloat16, PASS, MISMATCH),
        ([1.015625], [1], bfloat16, MISMATCH, MISMATCH),
        ([0.0009], [0], bfloat16, MISMATCH, PASS),
        ([nan], [nan], bfloat16, PASS, MISMATCH),
        ([nan, 100.0625], [nan, 100], "f2", PASS, MISMATCH),
        ([nan, 100.001], [nan, 100], "f4", PASS, MISMATCH),
        ([1e-3], [0], "f2", MISMATCH, PASS),
        ([0], [-128], "i1", MISMATCH, PASS),
    ],
)
def test_the_default_has_none_of_torch_npus_quirks(
    actual, expected, dtype, default_status, npu_status
):
    assert compare_values(actual, expected, dtype).status == default_status
    assert compare_values(actual, expected, dtype, "npu").status == npu_status


@given(st.floats(-300, 300), st.integers(-40, 40), st.sampled_from([1e-3, 8e-3, 0.05]))
def test_rule_npu_matches_torch_allclose_on_bfloat16(value, step_count, prec16):
    expected = torch.tensor([value], dtype=torch.bfloat16)
    actual = expected + step_count * (expected.abs() + 1) * prec16 / 16
    verdict = compare_values(actual.tolist(), expected.tolist(), bfloat16, "npu", prec16=prec16)
    assert (verdict.status == PASS) == torch.allclose(expected, actual, rtol=prec16, atol=prec16)


@pytest.mark.parametrize(
    ("actual", "default_status", "npu_status", "exact_status"),
    [
        (10, PASS, MISMATCH, PASS),
        (20, TOLERATED, PASS, MISMATCH),
        (15, MISMATCH, MISMATCH, MISMATCH),
    ],
)
def test_the_float32_result_only_makes_float16_tolerated(
    actual, default_status, npu_status, exact_status
):
    verdicts = [
        compare_values([actual], [10], "f2", rule, float32=[20])
        for rule in ("default", "npu", "exact")
    ]
    assert [verdict.status for verdict in verdicts] == [default_status, npu_status, exact_status]
    assert {verdict.max_abs_error for verdict in verdicts} == {abs(actual - 10)}


@pytest.mark.parametrize(("actual", "expected", "dtype"), [(inf, 65504, "f2"), (False, True, "?")])
def test_the_float32_result_does_not_tolerate_a_bool_or_an_infinity(actual, expected, dtype):
    assert (
        compare_values([actual], [expected], dtype, float32=[actual], float64=[actual]).status
        == MISMATCH
    )


@pytest.mark.parametrize(("error", "status"), [(-0.0039, TOLERATED), (-0.0041, MISMATCH)])
def test_rounding_comparable_to_eagers_is_tolerated(error, status):
    exact = np.array([1.0, 2.0])
    verdict = compare_values(exact + error, exact + 0.001, float64=exact)
    assert verdict.status == status
    assert ("3.90 times" in verdict.detail) == (status == TOLERATED)
    assert default.may_tolerate((exact + 0.001).astype("f4"), exact, None, None)
    assert not default.may_tolerate((exact + 1e-6).astype("f4"), exact, None, None)


@pytest.mark.parametrize(
    ("dtype", "size", "inside", "outside"),
    [("f2", 2000, 1.0098, 1.0118), (bfloat16, 200, 0.0099, 0.0102)],
)
def test_an_outlier_in_16_bits_is_within_one_percent(dtype, size, inside, outside):
    expected = [round(inside)] + [1] * size
    verdict = compare_values([inside, *expected[1:]], expected, dtype)
    assert verdict.status == TOLERATED and "outliers, each within 1%" in verdict.detail
    assert compare_values([outside, *expected[1:]], expected, dtype).status == MISMATCH


def test_outliers_that_fill_a_channel_are_a_mismatch():
    expected = np.ones((4, 10_000))
    scattered, aligned = expected.copy(), expected.copy()
    scattered[range(4), range(4)] = aligned[:, 7] = 1.005
    assert [compare_values(x, expected).status for x in (scattered, aligned)] == [
        TOLERATED,
        MISMATCH,
    ]


@pytest.mark.parametrize(
    ("actual", "status"),
    [
        ([1, 2], PASS),
        ([1.5, 2], TOLERATED),
        ([1.25, 2], MISMATCH),
        ([1, 2.001], MISMATCH),
        ([1.5, 2.001], MISMATCH),
    ],
)
def test_an_unstable_element_must_match_a_reference_and_does_not_affect_others(actual, status):
    assert compare_values(actual, [1, 2], float64=[1.5, 2 + 1e-7]).status == status


@pytest.mark.parametrize(
    ("dtype", "eager_error", "inside", "outside"),
    [("f4", 0.009, 0.002, 0.003), (bfloat16, 0.04, 0.047, 0.07)],
)
def test_the_tolerance_from_eagers_error_is_capped(dtype, eager_error, inside, outside):
    statuses = [
        compare_values([1 + error], [1], dtype, float64=[1 - eager_error]).status
        for error in (inside, outside)
    ]
    assert statuses == [TOLERATED, MISMATCH]


@pytest.mark.parametrize(
    ("indices", "status"),
    [
        ([0, 2], TOLERATED),
        ([0, 3], MISMATCH),
        ([1, 0], MISMATCH),
        ([0, -2], MISMATCH),
        ([0, 4], MISMATCH),
    ],
)
def test_only_indices_of_tied_keys_are_tolerated(indices, status):
    sort_keys = {0: (np.array([3.0, 1, 1, 0]), -1)}
    runs = [
        (ReferenceRun({}, [np.array([0, 1])], get_sort_keys=sort_keys.copy), [np.array(indices)])
    ]
    verdict = compare_outputs(runs, Rule())
    assert verdict.status == status
    assert verdict.root_cause is (RootCause.TIE if status == TOLERATED else None)
    assert compare_outputs(runs, Rule("exact")).status == MISMATCH


def test_a_repeated_index_is_not_a_tie():
    reference_run = ReferenceRun({}, [np.array([0, 1])], get_sort_keys={0: (np.zeros(2), 0)}.copy)
    assert compare_outputs([(reference_run, [np.array([1, 1])])], Rule()).status == MISMATCH


def test_the_rounding_of_a_large_element_does_not_mask_an_error_in_a_small_one():
    assert compare_values([1e9, 2], [1e9, 1], float64=[1e9 + 20, 1.001]).status == MISMATCH
    assert compare_values([9, -4], [9, -5], float64=[9.5, -5]).status == MISMATCH


@pytest.mark.parametrize("rule", RULES)
def test_count_shape_and_dtype_must_be_equal(rule):
    ones = np.ones(2, "f4")
    for outputs, cause in (
        ([ones, ones], "wrong number of outputs"),
        ([ones[None]], "wrong shape"),
        ([ones > 0], "dtype is bool"),
    ):
        verdict = compare_outputs([(ReferenceRun({}, [ones]), outputs)], Rule(rule))
        assert verdict.status == MISMATCH and verdict.cause.startswith(cause)


def test_exact_allows_no_difference():
    assert compare_values([1, nan, inf], [1, nan, inf], rule="exact").status == PASS
    assert compare_values([np.nextafter(np.float32(1), 2)], [1], rule="exact").status == MISMATCH
    assert compare_values([-0.0], [0.0], rule="exact").status == MISMATCH


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [0.0, 1000.0])
def test_rule_torch_agrees_with_assert_close(dtype, value):
    statuses = set()
    for error in np.geomspace(1e-9, 100, 61):
        actual, expected = (torch.tensor([x], dtype=dtype) for x in (value + error, value))
        try:
            torch.testing.assert_close(actual, expected)
            status = PASS
        except AssertionError:
            status = MISMATCH
        numpy_dtype = bfloat16 if dtype is torch.bfloat16 else actual.numpy().dtype
        assert (
            compare_values(actual.tolist(), expected.tolist(), numpy_dtype, "torch").status
            == status
        )
        statuses.add(status)
    assert statuses == {PASS, MISMATCH}


def test_a_mismatch_reports_its_count_worst_element_and_input():
    expected = np.zeros((3, BLOCK_SIZE), "f4")
    actual, x = expected.copy(), np.arange(expected.size, dtype="f4").reshape(expected.shape)
    actual[0, :30], actual[2, 7] = 1, 5
    verdict = compare_outputs([(ReferenceRun({"x": x}, [expected]), [actual])], Rule())
    assert verdict.detail == (
        f"31 of {3 * BLOCK_SIZE} elements differ; worst at [2, 7]: expected 0.0, got 5.0 "
        f"for input {2 * BLOCK_SIZE + 7}.0"
    )
    assert verdict.max_abs_error == 5


def test_ulp_errors_cross_zero():
    assert compare_values([1e-45], [-1e-45]).max_ulp_error == 2
    assert compare_values([1 + 3 * 2**-10] * 64, [1] * 64, "f2", prec16=0.01).max_ulp_error == 3


def test_extra_memory_does_not_grow_with_the_output():
    expected = np.ones(8_000_000, "f4")
    actual = expected * 2
    tracemalloc.start()
    assert compute_metrics(actual, expected).absolute == 1
    assert tracemalloc.get_traced_memory()[1] < expected.nbytes / 3
    tracemalloc.stop()


@given(
    st.data(),
    st.sampled_from(["f2", "f4", "f8"]),
    st.sampled_from([0, 1e-6, 1e-4, 1e-3, 1]),
    st.sampled_from([0, BLOCK_SIZE - 20, 2 * BLOCK_SIZE]),
)
def test_the_blockwise_default_rule_matches_a_direct_implementation(data, dtype, noise, start):
    """The generated elements are in the first block, span two, or are in the partial last one."""
    expected = np.zeros(2 * BLOCK_SIZE + 40, dtype)
    expected[start : start + 40] = data.draw(arrays(dtype, 40))
    expected[data.draw(st.integers(0, expected.size - 1))] = data.draw(
        st.sampled_from([0, 0.01, 5])
    )
    actual = expected.copy()
    with np.errstate(all="ignore"):
        actual[start : start + 40] *= 1 + noise * data.draw(arrays("i1", 40)) / 100
        actual64, expected64 = actual.astype("f8"), expected.astype("f8")
        precision, largest = (
            1e-3 if dtype == "f2" else 1e-4,
            np.abs(expected64[np.isfinite(expected64)]).max(),
        )
        ulp = np.spacing(expected.dtype.type(largest))
        atol = precision if largest >= 1 else max(precision * largest, float(ulp), 2.0**-126)
        error = np.abs(actual64 - expected64)
        close_mask = (error <= atol) | (
            error <= precision * np.maximum(np.abs(actual64), np.abs(expected64))
        )
        pass_mask = (
            (close_mask & np.isfinite(error))
            | (actual64 == expected64)
            | (np.isnan(actual64) & np.isnan(expected64))
        )
    verdict = compare_values(actual, expected, dtype)
    assert (verdict.status == PASS) == pass_mask.all()
    assert verdict.max_abs_error == pytest.approx(error[np.isfinite(error)].max(), rel=1e-6)
