"""Whole-output accuracy figures, for models that are not expected to match elementwise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opparity.compare.metrics import upcast_16_bit
from opparity.compare.rules.base import Array, iterate_blocks
from opparity.compare.rules.default import find_largest_magnitude

MAX_SNR = 300.0
"""The SNR in dB of identical outputs, because JSON has no infinity. The minimum is its negative."""
_MIN_FLOAT32_ENERGY = 1e-8
_MIN_VOCABULARY_SIZE = 1000


class Accuracy(NamedTuple):
    """The accuracy of one float output."""

    snr: float = MAX_SNR
    """The energy of the expected values over that of the errors, in dB."""
    cosine: float = 1.0


def compute_accuracy(actual: Array, expected: Array) -> Accuracy:
    """Return the SNR and the cosine similarity of two float arrays of the same size.

    A NaN or an infinity is skipped where both arrays have the same one. Otherwise it gives the
    minimum SNR and a cosine of 0.
    """
    # Only float64 values can overflow or underflow when they are squared in float64.
    scale = (find_largest_magnitude(expected) or 1.0) if expected.itemsize == 8 else 1.0
    sums = np.zeros(3)
    with np.errstate(all="ignore"):
        for blocks in iterate_blocks(actual, expected):
            x, y = map(upcast_16_bit, blocks)
            block_sums = _sum_products(x, y, scale)
            # float32 is several times faster, but its squares may overflow or underflow.
            if not (block_sums[0] > _MIN_FLOAT32_ENERGY and np.isfinite(block_sums).all()):
                mask = ~((np.isinf(x) & (x == y)) | (np.isnan(x) & np.isnan(y)))
                x, y = (block[mask].astype(np.float64) for block in (x, y))
                block_sums = _sum_products(x, y, scale)
            sums += block_sums
        signal, noise, cross = sums
        if not np.isfinite(sums).all():
            return Accuracy(-MAX_SNR, 0.0)
        if not noise:
            return Accuracy()
        snr = np.clip(10 * np.log10(signal / noise), -MAX_SNR, MAX_SNR)
    norms = math.sqrt(signal) * math.sqrt(max(signal + 2 * cross + noise, 0))
    cosine = np.clip((signal + cross) / norms, -1, 1) if norms else 0
    return Accuracy(float(snr), float(cosine))


def _sum_products(actual: Array, expected: Array, scale: float) -> Array:
    if scale != 1:
        actual, expected = actual / scale, expected / scale
    error = actual - expected
    return np.array([expected @ expected, error @ error, expected @ error])


def is_logits_shape(shape: Sequence[int]) -> bool:
    """Return whether `shape` is that of class scores, or of token scores for a vocabulary."""
    min_class_count = {2: 2, 3: _MIN_VOCABULARY_SIZE}.get(len(shape))
    return min_class_count is not None and shape[-1] >= min_class_count and 0 not in shape


def compute_top1_agreement(actual: Array, expected: Array) -> float:
    """Return the fraction of rows whose maximum is finite and at the same index in both arrays."""
    is_equal = actual.argmax(-1) == expected.argmax(-1)
    return float(np.mean(is_equal & np.isfinite(actual.max(-1))))
