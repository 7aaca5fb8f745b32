"""Repairs of `interpolate`."""

from typing import Any

from opparity.export.repair.expression import (
    DOUBLE,
    FLOAT,
    INT64,
    UINT8,
    Expr,
    arange,
    to_expr,
    upcast_low_precision,
    where,
)
from opparity.export.repair.formulas import compute_cubic_weight
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall
from opparity.export.repair.windows import Windows, sum_windows


@register_translation("byte-resizing", "upsample_bilinear2d.vec", is_wrapper=True)
def translate_uint8_resize(call: OpCall, x: Expr, *args: Any) -> Any:
    """Resize uint8 in float32, and round the result.

    Without this repair:
        A `bilinear` resize of uint8 truncates, where torch rounds. The repair computes it in
        float32 and rounds, which may still differ from torch's fixed-point arithmetic.
    """
    if x.dtype != UINT8:
        return call.translate_default()
    return _round_to_uint8(call.translate_default(x.to(FLOAT), *args))


def _round_to_uint8(x: Expr) -> Expr:
    return (x.max(0).min(255) + 0.5).op("Floor").to(UINT8)


@register_translation(
    "nearest-exact",
    " ".join(f"_upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3)),
    for_edge_values=True,
)
def translate_nearest_exact(call: OpCall, x: Expr, output_sizes: Any, scale_factors: Any) -> Any:
    """Compute the source indices of `nearest-exact` as torch does, and gather them.

    Without this repair:
        At dynamic sizes, `nearest-exact` with a `scale_factor` selects a different pixel from torch
        at a tie.
    """
    result = x
    for index, axis in enumerate(range(2, len(x.dims))):
        input_size = x.get_size(axis)
        if scale_factors:
            output_size = (input_size.to(DOUBLE) * scale_factors[index]).to(INT64)
            scale = to_expr(1 / scale_factors[index], FLOAT)
        else:
            output_size = to_expr(output_sizes[index], INT64)
            scale = input_size.to(FLOAT) / output_size.to(FLOAT)
        source_indices = ((arange(output_size).to(FLOAT) + 0.5) * scale).op("Floor").to(INT64)
        result = result.op("Gather", source_indices.min(input_size - 1), axis=axis)
    return result


@register_translation("antialias", "_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def translate_antialias(
    call: OpCall, x: Expr, output_sizes: list[Any], align_corners: bool, *scale_factors: Any
) -> Any:
    """Compute an antialiased resize as weighted window sums, with torch's weights.

    Without this repair:
        With `antialias`, `interpolate` uses different weights from torch for `align_corners`, and
        for a `scale_factor` that gives a non-integer size.
    """
    axes = list(zip((-2, -1), output_sizes, scale_factors, strict=True))
    has_integer_sizes = all(
        _is_integer_size(x.dims[axis], output_size, scale_factor)
        for axis, output_size, scale_factor in axes
    )
    if (has_integer_sizes and not align_corners) or x.dims[-2:] == output_sizes:
        return call.translate_default()
    upcast, is_cubic = upcast_low_precision(x) if x.is_float else x.to(FLOAT), "cubic" in call.op
    filters = [
        _build_filter(
            upcast,
            x.get_size(axis),
            to_expr(output_size, INT64),
            align_corners,
            scale_factor,
            is_cubic,
        )
        for axis, output_size, scale_factor in axes
    ]
    windows, weights = zip(*filters, strict=True)
    result = sum_windows(upcast, windows, weights)
    return result.to(x.dtype) if x.is_float else _round_to_uint8(result)


def _is_integer_size(input_size: int | None, output_size: Any, scale_factor: float | None) -> bool:
    """Return whether `scale_factor` is None, or gives the output size without rounding."""
    if scale_factor is None:
        return True
    return (
        float(scale_factor).is_integer()
        if input_size is None
        else input_size * scale_factor == output_size
    )


def _build_filter(
    x: Expr,
    input_size: Expr,
    output_size: Expr,
    align_corners: bool,
    scale_factor: float | None,
    is_cubic: bool,
) -> tuple[Windows, Expr]:
    """Return one axis's windows and weights, computed in torch's order of operations and dtype."""
    input_length, output_length = input_size.to(x.dtype), output_size.to(x.dtype)
    if align_corners:
        scale = where(output_size > 1, (input_length - 1) / (output_length - 1).max(1), 0)
    else:
        scale = x.coerce(1 / scale_factor) if scale_factor else input_length / output_length
    is_unchanged = input_size.equals(output_size)  # torch does not filter such an axis.
    scale = where(is_unchanged, 1, scale)
    centers, filter_scale = (arange(output_size).to(x.dtype) + 0.5) * scale, scale.max(1)
    support = where(is_unchanged, 0.5, filter_scale * (2 if is_cubic else 1))
    starts = (centers - support + 0.5).op("Floor").to(INT64).max(0)
    ends = (centers + support + 0.5).op("Floor").to(INT64).min(input_size)
    windows = Windows(starts, ends - starts)
    indices, valid_mask = windows.compute_indices()
    distance = abs((indices.to(x.dtype) - centers.op("Unsqueeze", [1]) + 0.5) / filter_scale)
    weights = where(
        valid_mask, compute_cubic_weight(distance, -0.5) if is_cubic else (1 - distance).max(0), 0
    )
    return windows, weights / weights.op("ReduceSum", [1])
