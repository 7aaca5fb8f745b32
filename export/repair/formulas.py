"""Numerically stable formulas for float32 and float64 that several repairs share."""

from opparity.export.repair.expression import Expr, where


def log1p(x: Expr) -> Expr:
    """Return `log(1 + x)` for finite `x > -1`, corrected for the rounding error of `1 + x`."""
    rounded = 1 + x
    return where(rounded.equals(1), x, rounded.op("Log") * (x / (rounded - 1)))


def expm1(x: Expr) -> Expr:
    """Return `exp(x) - 1`, corrected near 0 for the rounding error of `exp(x)`."""
    rounded = x.op("Exp")
    near_zero = where(rounded.equals(1), x, (rounded - 1) * (x / rounded.op("Log")))
    return where(abs(x) < 0.5, near_zero, rounded - 1)


def log_add_exp(a: Expr, b: Expr, scale: float = 1) -> Expr:
    """Return `log(exp(a * scale) + exp(b * scale)) / scale` without overflow.

    `scale` is the natural logarithm of the base: 1 for `logaddexp`, `log(2)` for `logaddexp2`.
    """
    distance = where(a.equals(b), 0, abs(a - b))  # inf - inf would be NaN.
    return a.max(b) + log1p((distance * -scale).op("Exp")) / scale


def compute_cubic_weight(distance: Expr, a: float) -> Expr:
    """Evaluate the Keys cubic kernel with parameter `a`, in torch's order of operations.

    The weight is 0 for `distance >= 2`.
    """
    inner_weight = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    outer_weight = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance < 1, inner_weight, where(distance >= 2, 0, outer_weight))
