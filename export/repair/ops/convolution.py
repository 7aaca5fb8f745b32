"""Repairs of convolutions."""

from operator import lt
from typing import Any

from opparity.export.repair.expression import Expr
from opparity.export.repair.pooling_op import expand_per_axis
from opparity.export.repair.registry import register_translation
from opparity.export.repair.tensors import AXIS_END
from opparity.export.repair.translation import OpCall


@register_translation("convolution-arguments", "conv1d conv2d conv3d convolution", is_wrapper=True)
def translate_convolution_arguments(call: OpCall, x: Expr, weight: Expr, *args: Any) -> Any:
    """Repeat a single-element list for each spatial axis.

    Without this repair:
        A convolution whose stride, padding, dilation or output padding is a single-element list
        gives an invalid model. So does a convolution of integers, for which the repair raises.
    """
    if not x.is_float:
        raise NotImplementedError("ONNX's Conv accepts only floats; cast the input and the weight")
    rank = len(weight.dims) - 2
    if call.op == "convolution":  # The default translation repeats the other three.
        names = ["output_padding"] if call.arguments["transposed"] else []
    else:
        names = ["stride", "padding", "dilation"]
    if rank == 1 or all(len(call.arguments[name]) == rank for name in names):
        return call.translate_default()
    return call.translate_default(
        **{name: expand_per_axis(call.arguments[name], rank) for name in names}
    )


@register_translation("output-padding", "convolution")
def translate_output_padding(call: OpCall, x: Expr, weight: Expr, bias: Any, *args: Any) -> Any:
    """Compute a transposed convolution without padding, then extend and crop its result.

    Without this repair:
        A transposed convolution fails to run if `output_padding` is not below the stride, which
        torch allows with a dilation.
    """
    rank = len(weight.dims) - 2
    strides, paddings, output_paddings = (
        expand_per_axis(call.arguments[name], rank)
        for name in ("stride", "padding", "output_padding")
    )
    if not call.arguments["transposed"] or all(map(lt, output_paddings, strides, strict=True)):
        return call.translate_default()
    zeros, axes = [0] * rank, list(range(len(x.dims) - rank, len(x.dims)))
    result = call.translate_default(bias=None, padding=zeros, output_padding=zeros)
    result = result.op("Pad", [0] * (2 * len(x.dims) - rank) + list(output_paddings))
    result = result.op("Slice", list(paddings), [-size or AXIS_END for size in paddings], axes)
    return result if bias is None else result + bias.op("Reshape", [-1] + [1] * rank)
