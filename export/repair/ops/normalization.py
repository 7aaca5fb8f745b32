"""Repairs of batch and layer normalization."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from opparity.export.repair.expression import (
    FLOAT,
    INT64,
    Expr,
    make_constant,
    upcast_low_precision,
)
from opparity.export.repair.registry import register_decomposition, register_translation
from opparity.export.repair.translation import OpCall


@register_translation(
    "batch-statistics",
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats "
    "_native_batch_norm_legit_functional",
)
def translate_batch_norm(call: OpCall, x: Expr, weight: Any, bias: Any, *args: Any) -> Any:
    """Normalize with the statistics of the batch, and update the running statistics.

    Without this repair:
        With `training=True`, `batch_norm` uses the running statistics instead of the batch's.
    """
    running: list[Any] = [call.arguments.get(name) for name in ("running_mean", "running_var")]
    if not call.arguments["training"] or (running[0] is None and x.dtype == FLOAT):
        return call.translate_default()
    axes, upcast = [0, *range(2, len(x.dims))], upcast_low_precision(x)
    mean = upcast.op("ReduceMean", axes)
    deviations = upcast - mean
    variance = (deviations * deviations).op("ReduceMean", axes)
    inverse_deviation = 1 / (variance + call.arguments["eps"]).op("Sqrt")
    output, channel_shape = deviations * inverse_deviation, [-1] + [1] * (len(axes) - 1)
    if weight is not None:
        output *= weight.to(upcast.dtype).op("Reshape", channel_shape)
    if bias is not None:
        output += bias.to(upcast.dtype).op("Reshape", channel_shape)
    statistics_dtype = (weight or bias or running[0] or x).dtype
    statistics = [mean, inverse_deviation]
    if call.op.endswith("functional"):
        count = prod(map(x.get_size, axes), start=make_constant(1, INT64)).to(upcast.dtype)
        momentum = call.arguments["momentum"]
        statistics += [
            new.op("Reshape", [-1]) * momentum + old.to(upcast.dtype) * (1 - momentum)
            for new, old in zip((mean, variance * count / (count - 1)), running, strict=True)
        ]
    return [output.to(x.dtype), *(y.op("Reshape", [-1]).to(statistics_dtype) for y in statistics)]


@register_decomposition("unused-statistics", "native_batch_norm _native_batch_norm_legit")
def decompose_evaluation_batch_norm(op: Any, x: Tensor, *args: Any) -> Any:
    """Return empty batch statistics in evaluation mode, as torch does.

    Without this repair:
        In evaluation mode, `native_batch_norm` returns statistics that make the model invalid.
    """
    *parameters, training, momentum, eps = args
    if training:
        return None
    outputs = torch.ops.aten._native_batch_norm_legit_no_training(x, *parameters, momentum, eps)
    running_mean = parameters[2]
    return outputs[0], running_mean.new_zeros(0), running_mean.new_zeros(0)


@register_translation("layer-statistics", "native_layer_norm")
def translate_layer_statistics(call: OpCall, x: Expr, shape: Any, weight: Any, *args: Any) -> Any:
    """Cast the mean and the inverse standard deviation to the dtype that torch gives them.

    Without this repair:
        The statistics that `native_layer_norm` returns are float32 for every input dtype.
    """
    if (dtype := (weight or x).dtype) == FLOAT:
        return call.translate_default()
    output, *statistics = call.translate_default()
    return [output, *(Expr(statistic.value, FLOAT).to(dtype) for statistic in statistics)]
