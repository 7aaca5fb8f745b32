"""SNR, cosine similarity, top-1 agreement and the accuracy budget."""

import numpy as np
import pytest

from opparity.compare.outputs import ReferenceRun, compare_outputs
from opparity.compare.rules import Rule

RNG = np.random.default_rng(0)
LOGITS = RNG.standard_normal((400, 100)).astype(np.float32)
NOISY = LOGITS + RNG.standard_normal(LOGITS.shape).astype(np.float32) / 10


def compare(actual, expected, min_snr=None):
    runs = [(ReferenceRun({}, expected), actual)]
    return compare_outputs(runs, Rule(min_snr=min_snr), elementwise=False)


@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1), ("f4", 1e30), ("f8", 1e200), ("f2", 100)])
def test_figures_are_those_of_the_worst_output(dtype, scale):
    actual, expected = ((x.astype(float) * scale).astype(dtype) for x in (NOISY, LOGITS))
    verdict = compare([expected, actual], [expected, expected])
    x, y = NOISY.ravel(), LOGITS.ravel()
    norm = np.linalg.norm
    assert verdict.snr == pytest.approx(20 * np.log10(norm(y) / norm(x - y)), abs=0.01)
    assert verdict.cosine == pytest.approx(x @ y / norm(x) / norm(y), abs=1e-5)
    assert verdict.top1_agreement == np.mean(actual.argmax(1) == expected.argmax(1)) < 1


def test_only_float_outputs_have_figures_and_only_logits_an_agreement():
    verdict = compare([LOGITS.reshape(4, 100, 100)], [LOGITS.reshape(4, 100, 100)])
    assert (verdict.snr, verdict.cosine, verdict.top1_agreement) == (300, 1, None)
    assert compare([np.arange(3)], [np.arange(3)]).snr is None


@pytest.mark.parametrize(
    ("min_snr", "status"), [(None, "mismatch"), (19.5, "tolerated"), (20.5, "mismatch")]
)
def test_the_budget_applies_at_or_above_its_snr(min_snr, status):
    assert compare([NOISY], [LOGITS], min_snr).status == status


def test_the_budget_accepts_16_bit_outputs_for_a_float32_model():
    assert compare([LOGITS.astype(np.float16)], [LOGITS]).status == "mismatch"
    assert compare([LOGITS.astype(np.float16)], [LOGITS], 60).status == "tolerated"


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([np.where(LOGITS.max() == LOGITS, np.nan, LOGITS)], [LOGITS]),
        ([LOGITS], [np.where(LOGITS.max() == LOGITS, np.inf, LOGITS)]),
        ([NOISY, np.array([1000, 1])], [LOGITS, np.array([1000, 2])]),
        ([LOGITS * 3, NOISY], [LOGITS, LOGITS]),
        ([NOISY], [np.zeros_like(LOGITS)]),
    ],
)
def test_the_budget_excuses_no_nan_integer_or_other_output(actual, expected):
    assert compare(actual, expected, min_snr=10).status == "mismatch"


def test_an_infinity_on_both_sides_is_skipped():
    actual, expected = (np.where(LOGITS > 3, -np.inf, x) for x in (NOISY, LOGITS))
    assert compare([actual], [expected]).snr == pytest.approx(20, abs=0.2)


@pytest.mark.parametrize("min_snr", [0, -3, np.nan, np.inf])
def test_an_invalid_budget_is_rejected(min_snr):
    with pytest.raises(ValueError, match="min_snr"):
        Rule(min_snr=min_snr)
