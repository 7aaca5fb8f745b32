"""Special functions that ONNX lacks, approximated by series to the precision of the dtype."""

from collections.abc import Callable
from functools import cache
from math import inf, log, nan, pi, sqrt
from typing import Any

import torch
from numpy.polynomial.chebyshev import chebinterpolate

from opparity.export.repair.expression import DOUBLE, Expr, compute_in_float32, where
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall

ReferenceFunction = Callable[[torch.Tensor], torch.Tensor]

# B(2), B(4), ...: enough terms for Stirling's series to reach float64 precision at arguments >= 8.
_BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_STIRLING_MIN = 8
"""The smallest argument passed to Stirling's series. Smaller ones are shifted up by this."""
_ERFINV_MAX_DISTANCE = 6.1
"""An upper bound on `sqrt(-log(1 - x**2))` for a float64 `x` below 1."""


@cache
def _fit_chebyshev(reference: ReferenceFunction, degree: int) -> list[float]:
    def evaluate_reference(t: Any) -> Any:
        return reference(torch.from_numpy(t)).numpy()

    return list(chebinterpolate(evaluate_reference, degree))


def _evaluate_chebyshev(reference: ReferenceFunction, t: Expr, degrees: tuple[int, int]) -> Expr:
    """Evaluate a Chebyshev interpolant of `reference` at `t`, by Clenshaw's recurrence.

    Args:
        reference: The function to approximate on [-1, 1], built from torch's float64 functions.
        t: The points at which to evaluate it.
        degrees: The polynomial degree for float32, and that for float64.
    """
    first, *middle, last = _fit_chebyshev(reference, degrees[t.dtype == DOUBLE])
    two_t, current, previous = t + t, t.coerce(last), t.coerce(0)
    for coefficient in reversed(middle):
        # Use Sum, because the optimizer removes an Add of a tiny constant.
        current, previous = (two_t * current - previous).op("Sum", coefficient), current
    return t * current - previous + first


def _map_to_fit_interval(x: Expr) -> Expr:
    """Map [0, inf] onto [-1, 1]."""
    return 1 - 8 / (x + 4)


def _map_from_fit_interval(t: torch.Tensor) -> torch.Tensor:
    """Map [-1, 1] onto [0, inf], the inverse of `_map_to_fit_interval`."""
    return 4 * (1 + t) / (1 - t)


def _compute_scaled_erfcx(t: torch.Tensor) -> torch.Tensor:
    """Return `erfcx(x) * (1 + x)` for the `x` that maps to `t`."""
    return torch.mul(torch.special.erfcx(_map_from_fit_interval(t)), 1 + _map_from_fit_interval(t))


def _compute_scaled_i0e(t: torch.Tensor) -> torch.Tensor:
    """Return `i0e(x) * sqrt(1 + x)` for the `x` that maps to `t`."""
    return torch.mul(
        torch.special.i0e(_map_from_fit_interval(t)), (1 + _map_from_fit_interval(t)).sqrt()
    )


def _compute_scaled_erfinv(t: torch.Tensor) -> torch.Tensor:
    """Return `erfinv(x) / x`, where `t` is `sqrt(-log(1 - x**2))` scaled to [-1, 1]."""
    exponent = -(((t + 1) / 2 * _ERFINV_MAX_DISTANCE) ** 2)
    x = (-exponent.expm1()).sqrt()
    tail: torch.Tensor = torch.special.ndtri(exponent.exp() / (1 + x) / 2) / -sqrt(2)
    return torch.where(x < 0.5, x.erfinv(), tail) / x


@register_translation("erfcx", "special_erfcx", for_edge_values=True)
def translate_erfcx(call: OpCall, x: Expr) -> Any:
    """Compute `erfcx` from a Chebyshev approximation.

    Without this repair:
        `erfcx` is computed as `exp(x**2) * (1 - erf(x))`, which cancels to 0 above about 4.
        `log_ndtr` depends on it.
    """

    @compute_in_float32
    def compute_erfcx(x: Expr) -> Expr:
        positive = _compute_non_negative_erfcx(abs(x))
        return where(x < 0, 2 * (x * x).op("Exp") - positive, positive)

    return compute_erfcx(x)


def _compute_non_negative_erfcx(x: Expr) -> Expr:
    """Return `erfcx(x)` for `x >= 0`."""
    return _evaluate_chebyshev(_compute_scaled_erfcx, _map_to_fit_interval(x), (11, 25)) / (1 + x)


@register_translation("erfc", "erfc special_erfc", for_edge_values=True)
def translate_erfc(call: OpCall, x: Expr) -> Any:
    """Compute `erfc` as `exp(-x**2) * erfcx(x)`, reflected for negative `x`.

    Without this repair:
        `erfc` is computed as `1 - erf(x)`, which cancels to 0 above about 4.
    """

    @compute_in_float32
    def compute_erfc(x: Expr) -> Expr:
        positive = (-(x * x)).op("Exp") * _compute_non_negative_erfcx(abs(x))
        return where(x < 0, 2 - positive, positive)

    return compute_erfc(x)


@register_translation("i0", "prims::bessel_i0 prims::bessel_i0e")
def translate_i0(call: OpCall, x: Expr) -> Any:
    """Compute `i0` and `i0e` from a Chebyshev approximation.

    Without this repair:
        `i0` has no translation.
    """

    @compute_in_float32
    def compute_i0(x: Expr) -> Expr:
        scaled = _evaluate_chebyshev(_compute_scaled_i0e, _map_to_fit_interval(x), (20, 56)) / (
            1 + x
        ).op("Sqrt")
        return scaled if call.op.endswith("e") else x.op("Exp") * scaled

    return compute_i0(abs(x))


@register_translation("erfinv", "prims::erf_inv")
def translate_erfinv(call: OpCall, x: Expr) -> Any:
    """Compute `erfinv` from a Chebyshev approximation.

    Without this repair:
        `erfinv` has no translation.
    """

    @compute_in_float32
    def compute_erfinv(x: Expr) -> Expr:
        distance = abs(((1 - x) * (1 + x)).op("Log")).op("Sqrt")
        ratio = _evaluate_chebyshev(
            _compute_scaled_erfinv, distance * (2 / _ERFINV_MAX_DISTANCE) - 1, (26, 72)
        )
        return x * where(abs(x).equals(1), inf, ratio)

    return compute_erfinv(x)


def _sum_stirling_series(z: Expr, weight: Callable[[int], float]) -> Expr:
    """Return the sum of `B(n) * weight(n) / z**(n - 2)` over even `n`, with Bernoulli numbers B."""
    terms = _BERNOULLI_NUMBERS if z.dtype == DOUBLE else _BERNOULLI_NUMBERS[:3]
    total, inverse_square = z.coerce(0), 1 / (z * z)
    for index, bernoulli_number in reversed(list(enumerate(terms, 1))):
        total = total * inverse_square + bernoulli_number * weight(2 * index)
    return total


def _reduce_gamma_argument(x: Expr) -> tuple[Expr, Expr, list[Expr]]:
    """Reduce `x` to an argument for which Stirling's series is accurate.

    Returns:
        The angle in the reflection formula for negative `x`; the reflected argument, plus
            `_STIRLING_MIN` if it is below that; and the intermediate arguments of that shift.
    """
    positive = where(x < 0, 1 - x, x)
    shifted = where(positive < _STIRLING_MIN, positive + _STIRLING_MIN, positive)
    return pi * (x - x.op("Round")), shifted, [positive + step for step in range(_STIRLING_MIN)]


@register_translation("lgamma", "prims::lgamma")
def translate_lgamma(call: OpCall, x: Expr) -> Any:
    """Compute `lgamma` from Stirling's series and the reflection formula.

    Without this repair:
        `lgamma` has no translation. `mvlgamma` depends on it.
    """

    @compute_in_float32
    def compute_lgamma(x: Expr) -> Expr:
        angle, z, (first, product, *factors) = _reduce_gamma_argument(x)
        for factor in factors:
            product = product * factor
        series = _sum_stirling_series(z, lambda n: 1 / (n * (n - 1))) / z + (log(2 * pi) - 1) / 2
        value = (z - 0.5) * (z.op("Log") - 1) + series
        value = where(first < _STIRLING_MIN, value - product.op("Log") - first.op("Log"), value)
        # Near 0, use `-x`, because the sine would lose the precision of a subnormal.
        sine = where(x > -1e-10, -x, abs(angle.op("Sin")) / pi)
        is_pole = (x < 0) & angle.equals(0)
        return where(x.isinf | is_pole, inf, where(x < 0, -sine.op("Log") - value, value))

    return compute_lgamma(x)


@register_translation("digamma", "prims::digamma")
def translate_digamma(call: OpCall, x: Expr) -> Any:
    """Compute `digamma` from Stirling's series and the reflection formula.

    Without this repair:
        `digamma` has no translation.
    """

    @compute_in_float32
    def compute_digamma(x: Expr) -> Expr:
        angle, z, terms = _reduce_gamma_argument(x)
        value = z.op("Log") - 0.5 / z - _sum_stirling_series(z, lambda n: 1 / n) / (z * z)
        first, *others = (term.op("Reciprocal") for term in terms)
        value = where(terms[0] < _STIRLING_MIN, value - first.op("Sum", *others), value)
        reflected = where(angle.equals(0), nan, value - pi * angle.op("Cos") / angle.op("Sin"))
        return where(x < 0, reflected, value)

    return compute_digamma(x)
