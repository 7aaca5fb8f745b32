"""Repairs of loss functions."""

from math import log, nan, pi
from typing import Any

import torch
from torch import Tensor

from opparity.export.repair.expression import (
    INT64,
    Expr,
    make_constant,
    upcast_low_precision,
    where,
)
from opparity.export.repair.registry import (
    register_decomposition,
    register_rewrite,
    register_translation,
)
from opparity.export.repair.tensors import fill_like
from opparity.export.repair.translation import OpCall

_NONE, _MEAN = 0, 1  # The values of an ATen op's `reduction` argument.


def _compute_class_loss(call: OpCall, x: Expr, target: Expr, weight: Any) -> list[Expr]:
    """Return the reduced loss and the total weight of a cross entropy or a likelihood loss."""
    axis, smoothing = min(1, len(x.dims) - 1), call.arguments.get("label_smoothing", 0)
    scores = upcast_low_precision(x)
    scores = scores.op("LogSoftmax", axis=axis) if call.op == "cross_entropy_loss" else scores
    if weight is not None:
        weight = weight.to(scores.dtype)
        scores *= weight.op("Reshape", [-1] + [1] * (len(x.dims) - axis - 1))
    uniform_share = smoothing / x.get_size(axis).to(scores.dtype)
    if target.is_float:
        probabilities = target.to(scores.dtype) * (1 - smoothing) + uniform_share
        losses = -(scores * probabilities).op("ReduceSum", [axis], keepdims=0)
        weights = fill_like(losses, 1)
    else:
        is_counted = ~target.to(INT64).equals(call.arguments["ignore_index"])
        classes = where(is_counted, target.to(INT64), 0)
        selected = scores.op("GatherElements", classes.op("Unsqueeze", [axis]), axis=axis)
        if smoothing:
            selected = selected * (1 - smoothing) + scores.op("ReduceSum", [axis]) * uniform_share
        losses = where(is_counted, -selected.op("Squeeze", [axis]), 0)
        class_weights = scores.coerce(1) if weight is None else weight.op("Gather", classes)
        weights = where(is_counted, class_weights, 0)
    total_weight, reduction = weights.op("ReduceSum", keepdims=0), call.arguments["reduction"]
    if reduction != _NONE:
        losses = losses.op("ReduceSum", keepdims=0)
    elif axis:  # torch does not compute it for an unreduced batch.
        total_weight = scores.coerce(0)
    return [
        (losses / total_weight if reduction == _MEAN else losses).to(x.dtype),
        total_weight.to(x.dtype),
    ]


@register_translation("cross-entropy", "cross_entropy_loss")
def translate_cross_entropy(call: OpCall, x: Expr, target: Expr, weight: Any, *args: Any) -> Any:
    """Compute the cross entropy from its definition.

    Without this repair:
        `cross_entropy` ignores `label_smoothing`. With class probabilities as the target, or with
        an unbatched or empty input, its model is invalid or fails to run.
    """
    has_default_form = len(x.dims) > 1 and 0 not in x.dims and not target.is_float
    if has_default_form and not call.arguments["label_smoothing"]:
        return call.translate_default()
    return _compute_class_loss(call, x, target, weight)[0]


@register_decomposition("unreduced-loss", "cross_entropy_loss nll_loss nll_loss_nd")
def decompose_unreduced_loss(op: Any, x: Tensor, target: Tensor, *args: Any) -> Any:
    """Add a temporary spatial axis, for which torch infers the right shape.

    Without this repair:
        With `reduction="none"` and a dynamic batch, `cross_entropy` and `nll_loss` declare a 0-d
        result, which makes the model invalid.
    """
    if x.ndim != 2 or args[1] != _NONE or all(isinstance(size, int) for size in x.shape):
        return None
    loss = torch.ops.aten.nll_loss_nd.default if "nll" in op.__name__ else op
    return loss(x.unsqueeze(-1), target.unsqueeze(-1), *args).squeeze(-1)


@register_translation("total-weight", "nll_loss_forward")
def translate_total_weight(call: OpCall, x: Expr, target: Expr, weight: Any, *args: Any) -> Any:
    """Compute the total weight of the targets that are not ignored.

    Without this repair:
        The second output of `aten.nll_loss_forward` is the size of the first, not the total weight.
    """
    return [call.translate_default()[0], _compute_class_loss(call, x, target, weight)[1]]


@register_translation("empty-mse", "mse_loss")
def translate_empty_mse(call: OpCall, x: Expr, target: Expr, reduction: int) -> Any:
    """Return NaN for the mean of no errors.

    Without this repair:
        `mse_loss` of an empty input is 0, where torch gives NaN.
    """
    is_undefined = reduction == _MEAN and 0 in x.dims
    return make_constant(nan, x.dtype) if is_undefined else call.translate_default()


@register_rewrite("gaussian-nll-loss", "gaussian_nll_loss")
def rewrite_gaussian_nll_loss(
    func: Any,
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    """Compute the loss without the check for a negative variance, which is treated as `eps`.

    Without this repair:
        `gaussian_nll_loss` does not export, because it checks the values of `var`.
    """
    variance = var if isinstance(var, Tensor) else torch.full_like(input, var)
    if variance.ndim < input.ndim:
        variance = variance.unsqueeze(-1)
    variance = variance.clamp(min=eps)
    losses = 0.5 * (variance.log() + (input - target) ** 2 / variance)
    losses = losses + 0.5 * log(2 * pi) if full else losses
    return losses if reduction == "none" else getattr(losses, reduction)()
