"""Repairs of grid sampling."""

from itertools import product
from math import nan
from typing import Any

from opparity.export.repair.expression import (
    FLOAT16,
    INT64,
    Expr,
    make_constant,
    make_vector,
    upcast_low_precision,
    where,
)
from opparity.export.repair.formulas import compute_cubic_weight
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_GRID_SAMPLER_OPS = "grid_sampler grid_sampler_2d grid_sampler_3d"


@register_translation("non-finite-grid", _GRID_SAMPLER_OPS, for_non_finite=True)
def translate_non_finite_grid(
    call: OpCall, x: Expr, grid: Expr, mode: int, padding_mode: int, align_corners: bool
) -> Any:
    """Replace non-finite grid coordinates so that the result matches torch's.

    Without this repair:
        Where a grid contains NaN or an infinity, runtimes sample different locations from torch.
    """
    if 0 in grid.dims:
        return call.translate_default()
    upcast_grid, is_2d = upcast_low_precision(grid), len(x.dims) == 4
    if is_2d and x.dtype == FLOAT16 and (mode, padding_mode) == (_NEAREST, _ZEROS):
        return call.translate_default()  # torch's float16 kernel already matches onnxruntime.
    non_finite_mask = upcast_grid.isnan | upcast_grid.isinf
    if padding_mode != _ZEROS and mode != _BICUBIC:
        # torch's 2-D kernel clamps NaN to the first pixel, its 3-D kernel to the last.
        edge = -1 if is_2d else 1
        clamped_grid = where(upcast_grid.isnan, edge, upcast_grid.max(-1).min(1))
        finite_grid = (
            clamped_grid if padding_mode == _BORDER else where(non_finite_mask, edge, upcast_grid)
        )
        return call.translate_default(
            x, finite_grid.to(grid.dtype), mode, padding_mode, align_corners
        )
    sampled = call.translate_default(
        x, where(non_finite_mask, 0, upcast_grid).to(grid.dtype), mode, padding_mode, align_corners
    )
    point_flags = non_finite_mask.to(upcast_grid.dtype).op("ReduceMax", [-1], keepdims=0)
    output_mask = point_flags.op("Unsqueeze", [1]) > 0
    is_nan_output = mode == _BICUBIC or (is_2d and mode == _BILINEAR)
    return where(output_mask, nan if is_nan_output else 0, sampled)


@register_translation("nearest-reflection", _GRID_SAMPLER_OPS)
def translate_nearest_reflection(
    call: OpCall, x: Expr, grid: Expr, mode: int, padding_mode: int, align_corners: bool
) -> Any:
    """Reflect the grid explicitly, then sample with `border` padding.

    Without this repair:
        In a `nearest` sampler with `reflection`, onnxruntime rounds before it reflects, so it
        selects a different pixel from torch halfway between two pixels.
    """
    if (mode, padding_mode) != (_NEAREST, _REFLECTION):
        return call.translate_default()
    upcast_grid = upcast_low_precision(grid)
    reflected = where(
        abs(upcast_grid) > 1, 1 - abs(abs(upcast_grid + 1).op("Mod", 4, fmod=1) - 2), upcast_grid
    )
    return call.translate_default(x, reflected.to(grid.dtype), mode, _BORDER, align_corners)


@register_translation("cubic-volume", "grid_sampler grid_sampler_3d")
def translate_bicubic_3d(
    call: OpCall, x: Expr, grid: Expr, mode: int, padding_mode: int, align_corners: bool
) -> Any:
    """Compute 3-D `bicubic` sampling as a weighted sum of 64 `nearest` samples.

    Without this repair:
        onnxruntime cannot run a `bicubic` sampler on a 3-D volume.
    """
    if mode != _BICUBIC or len(x.dims) == 4:
        return call.translate_default()
    volume = upcast_low_precision(x)
    points = upcast_low_precision(grid).op("Reshape", [0, -1, 1, 3])
    sizes = make_vector([x.get_size(axis) for axis in (4, 3, 2)]).to(points.dtype)
    coordinates = (
        (points + 1) / 2 * (sizes - 1) if align_corners else ((points + 1) * sizes - 1) / 2
    )
    # For each point, the four nearest pixels along each axis.
    neighbors = coordinates.op("Floor") + make_constant([[-1], [0], [1], [2]], points.dtype)
    weights = compute_cubic_weight(abs(coordinates - neighbors), -0.75).op("Reshape", [0, 0, 12])
    # Fetch them with `nearest` sampling, where `align_corners` only affects the reflection bounds.
    align_neighbors = align_corners and padding_mode == _REFLECTION
    neighbor_coordinates = (
        neighbors * 2 / (sizes - 1).max(1) if align_neighbors else (neighbors * 2 + 1) / sizes
    )
    neighbor_coordinates = (neighbor_coordinates - 1).op("Reshape", [0, 0, 12])

    def sum_depth_slice(depth: int) -> Expr:
        """Sum the 16 weighted neighbors at `depth`. All 64 at once need four times the memory."""
        neighbor_indices = [
            [
                [3 * column, 3 * row + 1, 3 * depth + 2]
                for column, row in product(range(4), repeat=2)
            ]
        ]
        indices = make_constant(neighbor_indices, INT64)
        slice_grid = neighbor_coordinates.op("Gather", indices, axis=2)
        sampled: Expr = call.translate_default(
            volume, slice_grid, _NEAREST, padding_mode, align_neighbors
        )
        weight = weights.op("Gather", indices, axis=2).op("ReduceProd", [-1], keepdims=0)
        return (sampled * weight.op("Unsqueeze", [1])).op("ReduceSum", [-1], keepdims=0)

    total = sum_depth_slice(0) + sum_depth_slice(1) + sum_depth_slice(2) + sum_depth_slice(3)
    return total.op("Reshape", make_vector([x.get_sizes(0, 2), grid.get_sizes(1, 4)])).to(x.dtype)


@register_translation("grid-sampler-3d", "grid_sampler_3d")
def translate_grid_sampler_3d(
    call: OpCall, x: Expr, grid: Expr, mode: int, padding_mode: int, align_corners: bool
) -> Any:
    """Translate `grid_sampler_3d` to GridSample.

    Without this repair:
        `grid_sampler_3d` has no translation.
    """
    return x.op(
        "GridSample",
        grid,
        align_corners=int(align_corners),
        mode=("bilinear", "nearest", "bicubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding_mode],
    )
