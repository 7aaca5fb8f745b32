"""The repair of calls whose dynamic sizes `torch.export` specializes before translation.

Each `_rewrite_*` function returns the call's result, or None to leave the call unchanged.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opparity.export.repair import custom_ops  # noqa: F401
from opparity.export.repair.pooling_op import expand_per_axis
from opparity.export.repair.registry import register_rewrite

_OPPARITY_OPS = torch.ops.opparity


def _format_pool_names(pools: str, ranks: str) -> str:
    """Return the space-separated function names of `pools` at `ranks`, with index variants."""
    names = [f"{pool}{rank}d" for pool in pools.split() for rank in ranks]
    return " ".join([*names, *(f"{name}_with_indices" for name in names if "max" in name)])


def _is_dynamic(*arguments: Any) -> bool:
    """Return whether any argument is a symbolic size, or a sequence that contains one."""
    return any(
        isinstance(size, torch.SymInt)
        for argument in arguments
        for size in expand_per_axis(argument, 1)
    )


@register_rewrite(
    "dynamic-capture",
    f"{_format_pool_names('max_pool avg_pool lp_pool adaptive_max_pool', '123')} "
    f"adaptive_avg_pool1d {_format_pool_names('fractional_max_pool', '23')} unfold interpolate",
)
def rewrite_dynamic_sizes(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Replace pooling, `unfold` and `area` resize calls with ones that keep sizes dynamic.

    Without this repair:
        `torch.export` specializes the dynamic sizes of `max_pool1d`, of fractional max pools, of an
        `area` resize of one axis, and of adaptive max pools that keep an axis unchanged. It also
        fixes a kernel or output size that is derived from a dynamic size to its value at export, as
        in `avg_pool2d(x, x.shape[2:])`.
    """
    if not _is_dynamic(input.shape, *args, *kwargs.values()):
        return None
    if func.__name__ == "unfold":
        return _rewrite_unfold(input, *args, **kwargs) if func is Tensor.unfold else None
    if func.__name__ == "interpolate":
        return _rewrite_interpolate(func, input, *args, **kwargs)
    name = func.__name__.removesuffix("_with_indices")
    result = _POOL_REWRITES[name[:-2]](int(name[-2]), input, *args, **kwargs)
    # `torch.adaptive_max_pool1d` always returns indices, unlike its `torch.nn.functional` version.
    returns_indices = name != func.__name__ or func is torch.adaptive_max_pool1d
    return (
        result[0]
        if isinstance(result, tuple) and not (returns_indices or kwargs.get("return_indices"))
        else result
    )


def _rewrite_max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window_arguments = [
        expand_per_axis(argument, rank)
        for argument in (kernel_size, stride or kernel_size, padding, dilation)
    ]
    # A dilated `ceil_mode` window can exceed the input, where OpenVINO's MaxPool corrupts memory.
    can_overhang = rank == 1 and ceil_mode and window_arguments[-1] != [1]
    if _is_dynamic(*window_arguments) or can_overhang:
        return _OPPARITY_OPS.max_pool(x, *window_arguments, ceil_mode)
    if rank > 1:
        return None
    arguments_2d = (
        [neutral, *sizes] for neutral, sizes in zip((1, 1, 0, 1), window_arguments, strict=True)
    )
    outputs = torch.ops.aten.max_pool2d_with_indices(x.unsqueeze(-2), *arguments_2d, ceil_mode)
    return tuple(output.squeeze(-2) for output in outputs)


def _rewrite_avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    window_arguments = [
        expand_per_axis(argument, rank)
        for argument in (kernel_size, stride or kernel_size, padding)
    ]
    if not _is_dynamic(*window_arguments):
        return None
    return _OPPARITY_OPS.avg_pool(
        x, *window_arguments, ceil_mode, count_include_pad, divisor_override
    )


def _rewrite_lp_pool(
    rank: int, x: Tensor, norm_type: float, kernel_size: Any, stride: Any, ceil_mode: bool
) -> Any:
    if norm_type == math.inf:
        return _rewrite_max_pool(rank, x.abs(), kernel_size, stride, ceil_mode=ceil_mode)
    if not _is_dynamic(kernel_size, stride):
        return None
    mean = _rewrite_avg_pool(rank, x.pow(norm_type), kernel_size, stride, ceil_mode=ceil_mode)
    return (mean * math.prod(expand_per_axis(kernel_size, rank))).pow(1 / norm_type)


def _rewrite_adaptive_max_pool(
    rank: int, x: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    sizes = expand_per_axis(output_size, rank)
    if not (_is_dynamic(sizes) or None in sizes):
        return None
    pairs = zip(sizes, x.shape[-rank:], strict=True)
    return _OPPARITY_OPS.adaptive_max_pool(
        x, [input_size if size is None else size for size, input_size in pairs]
    )


def _rewrite_adaptive_avg_pool(rank: int, x: Tensor, output_size: Any) -> Any:
    if not _is_dynamic(output_size):
        return None
    sizes = [1, *expand_per_axis(output_size, rank)]
    return torch.ops.aten._adaptive_avg_pool2d(x.unsqueeze(-2), sizes).squeeze(-2)


def _rewrite_fractional_max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Any = None,
) -> Any:
    if output_size is None:
        pairs = zip(x.shape[-rank:], expand_per_axis(output_ratio, rank), strict=True)
        output_size = [torch.sym_int(size * ratio) for size, ratio in pairs]
    if _random_samples is None:
        batch, channels = (1, *x.shape[:-rank])[-2:]
        _random_samples = torch.rand(batch, channels, rank, dtype=x.dtype)
    kernel, sizes = expand_per_axis(kernel_size, rank), expand_per_axis(output_size, rank)
    return _OPPARITY_OPS.fractional_max_pool(x, kernel, sizes, _random_samples)


def _rewrite_unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor | None:
    if not _is_dynamic(size, step):
        return None
    starts = torch.arange((x.shape[dimension] - size) // step + 1) * step
    window_indices = starts.unsqueeze(1) + torch.arange(size)
    index: Sequence[Tensor | None] = [None] * (x.ndim - 1) + [window_indices]
    windows: Tensor = torch.ops.aten.index(x.movedim(dimension, -1), index)
    return windows.movedim(-2, dimension % x.ndim)


def _rewrite_interpolate(
    func: Any, x: Tensor, size: Any = None, scale_factor: Any = None, **kwargs: Any
) -> Tensor | None:
    """Run a 1-D `area` resize as a 2-D one.

    The 1-D form calls `adaptive_avg_pool1d` internally, where no rewrite can intercept it.
    """
    if x.ndim != 3 or kwargs.get("mode") != "area" or not (scale_factor or _is_dynamic(size)):
        return None
    sizes = None if size is None else [1, *expand_per_axis(size, 1)]
    factors = None if scale_factor is None else [1.0, *expand_per_axis(scale_factor, 1)]
    result_2d: Tensor = func(x.unsqueeze(-2), sizes, factors, **kwargs)
    return result_2d.squeeze(-2)


_POOL_REWRITES: dict[str, Any] = {
    "max_pool": _rewrite_max_pool,
    "avg_pool": _rewrite_avg_pool,
    "lp_pool": _rewrite_lp_pool,
    "adaptive_max_pool": _rewrite_adaptive_max_pool,
    "adaptive_avg_pool": _rewrite_adaptive_avg_pool,
    "fractional_max_pool": _rewrite_fractional_max_pool,
}
