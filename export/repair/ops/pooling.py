"""Repairs of average, max, adaptive and fractional pools."""

from typing import Any

from opparity.export.repair import custom_ops, export_context  # noqa: F401
from opparity.export.repair.expression import (
    DOUBLE,
    INT8,
    INT64,
    UINT8,
    Expr,
    arange,
    make_vector,
    to_expr,
    upcast_low_precision,
    where,
)
from opparity.export.repair.extrema import reduce_extremum
from opparity.export.repair.pooling_op import PoolingOp
from opparity.export.repair.registry import register_custom_op, register_translation
from opparity.export.repair.translation import OpCall
from opparity.export.repair.windows import (
    count_window_elements,
    find_global_max_index,
    find_window_maxima,
    make_adaptive_windows,
    sum_windows,
)

_AVG_POOL_OPS = "avg_pool1d avg_pool2d avg_pool3d"
_MAX_POOL_OPS = (
    "max_pool1d max_pool2d max_pool3d "
    "max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices"
)


def _get_pool_rank(call: OpCall) -> int:
    return int(next(character for character in call.op if character.isdigit()))


def _parse_avg_pool(call: OpCall, x: Expr, *args: Any) -> tuple[PoolingOp, bool, int | None]:
    """Return the pool, `count_include_pad` and `divisor_override` of an average pool call."""
    kernel, stride, padding, ceil_mode, count_include_pad, divisor, *_ = *args, None
    return (
        PoolingOp.from_arguments(_get_pool_rank(call), x, kernel, stride, padding, 1, ceil_mode),
        count_include_pad,
        divisor,
    )


def _select_outputs(call: OpCall, results: list[Expr]) -> Any:
    return results if call.op.endswith("with_indices") else results[0]


@register_translation("list-of-one", "avg_pool2d avg_pool3d", is_wrapper=True)
def translate_single_element_sizes(call: OpCall, x: Expr, *args: Any) -> Any:
    """Repeat a single-element size list for each pooled axis.

    Without this repair:
        An average pool whose kernel, stride or padding is a single-element list gives an invalid
        model.
    """
    sizes = {name: call.arguments[name] for name in ("kernel_size", "stride", "padding")}
    single_sizes = {
        name: size for name, size in sizes.items() if isinstance(size, list) and len(size) == 1
    }
    return call.translate_default(
        **{name: size * _get_pool_rank(call) for name, size in single_sizes.items()}
    )


@register_translation("integer-avg-pool", _AVG_POOL_OPS)
def translate_integer_avg_pool(call: OpCall, x: Expr, *args: Any) -> Any:
    """Compute an average pool of integers by gathering and summing its windows.

    Without this repair:
        An average pool of integers gives an invalid model.
    """
    if x.is_float:
        return call.translate_default()
    return _average_by_gather(*_parse_avg_pool(call, x, *args))


def _average_by_gather(pool: PoolingOp, count_include_pad: bool, divisor: int | None) -> Expr:
    """Compute an average pool without AveragePool, which needs floats and a static kernel."""
    lengths = [windows.lengths for windows in pool.windows]
    if count_include_pad:
        lengths = [
            (size + window.padding - window.compute_starts(size)).min(window.kernel)
            for window, size in pool.pooled_axes
        ]
    sums = sum_windows(upcast_low_precision(pool.x), pool.windows)
    return (sums / (divisor or count_window_elements(lengths).to(sums.dtype))).to(pool.x.dtype)


@register_translation("divisor-override", "avg_pool2d avg_pool3d")
def translate_divisor_override(call: OpCall, x: Expr, *args: Any) -> Any:
    """Rescale the window means, so that each window's sum is divided by `divisor_override`.

    Without this repair:
        `divisor_override` is ignored.
    """
    pool, _, divisor = _parse_avg_pool(call, upcast_low_precision(x), *args)
    if divisor is None or not x.is_float:
        return call.translate_default()
    return pool.compute_scaled_sums(divisor).to(x.dtype)


@register_translation("integer-max-pool", _MAX_POOL_OPS)
def translate_integer_max_pool(call: OpCall, x: Expr, *args: Any) -> Any:
    """Compute a max pool of integers wider than 8 bits by gathering its windows.

    Without this repair:
        A max pool of int32 or int64 gives an invalid model.
    """
    if x.is_float or x.dtype in (INT8, UINT8):
        return call.translate_default()
    pool = PoolingOp.from_arguments(_get_pool_rank(call), x, *args)
    return _select_outputs(call, find_window_maxima(x, pool.windows, True))


@register_translation("max-pool-nan", _MAX_POOL_OPS, for_non_finite=True)
def translate_max_pool_nan(call: OpCall, x: Expr, *args: Any) -> Any:
    """Propagate NaN and -inf through a max pool.

    Without this repair:
        A max pool does not propagate NaN, and turns a window of -inf into the lowest finite number.
    """
    if not x.is_float:
        return call.translate_default()
    pool = PoolingOp.from_arguments(_get_pool_rank(call), x, *args)
    return _select_outputs(call, pool.compute_maxima(call.op.endswith("with_indices"), call.finite))


@register_translation("dropped-window", f"{_AVG_POOL_OPS} {_MAX_POOL_OPS}")
def translate_dropped_window(call: OpCall, x: Expr, *args: Any) -> Any:
    """Adjust a pool's end padding so that ONNX computes as many windows as torch.

    Without this repair:
        With `ceil_mode`, torch drops a last window that starts in the padding. Below opset 22, ONNX
        counts that window, which makes the model invalid.
    """
    if call.op.startswith("avg"):
        pool, count_include_pad, _ = _parse_avg_pool(call, x, *args)
        return (
            pool.compute_average(count_include_pad)
            if pool.has_dropped_window
            else call.translate_default()
        )
    pool = PoolingOp.from_arguments(_get_pool_rank(call), x, *args)
    if not (pool.has_dropped_window or pool.can_drop_window):
        return call.translate_default()
    return _select_outputs(call, pool.compute_maxima(call.op.endswith("with_indices"), call.finite))


def _find_equivalent_pool(x: Expr, output_sizes: list[Any]) -> PoolingOp | None:
    """Return the regular pool that equals an adaptive pool to `output_sizes`, or None.

    One exists if each axis either keeps its size, or is static and divisible by its output size.
    """
    kernel = []
    for axis, output_size in enumerate(output_sizes, -len(output_sizes)):
        size = x.dims[axis]
        if export_context.is_size_of(output_size, x.value, axis):
            kernel.append(1)
        elif size and isinstance(output_size, int) and output_size and size % output_size == 0:
            kernel.append(size // output_size)
        else:
            return None
    return PoolingOp.from_arguments(len(output_sizes), x, kernel, kernel, 0, 1, False)


def _make_windows_per_axis(x: Expr, output_sizes: list[Any]) -> list[Any]:
    return [
        make_adaptive_windows(x.get_size(axis), output_size)
        for axis, output_size in enumerate(output_sizes, -len(output_sizes))
    ]


@register_translation("adaptive-avg-pool", "_adaptive_avg_pool2d _adaptive_avg_pool3d")
def translate_adaptive_avg_pool(call: OpCall, x: Expr, output_sizes: list[Any]) -> Expr:
    """Compute an adaptive average pool from windows that follow the input size.

    Without this repair:
        An adaptive average pool uses the windows of the exported size at every other size. The 3-D
        pool has no translation.
    """
    if pool := _find_equivalent_pool(x, output_sizes):
        return pool.compute_average(True)
    upcast, windows = upcast_low_precision(x), _make_windows_per_axis(x, output_sizes)
    lengths = [axis_windows.lengths for axis_windows in windows]
    element_counts = count_window_elements(lengths).to(upcast.dtype)
    return (sum_windows(upcast, windows) / element_counts).to(x.dtype)


@register_translation("adaptive-max-pool", "adaptive_max_pool2d adaptive_max_pool3d")
def translate_adaptive_max_pool(call: OpCall, x: Expr, output_sizes: list[Any]) -> list[Expr]:
    """Compute an adaptive max pool from windows that follow the input size.

    Without this repair:
        An adaptive max pool exports only if the output size divides the input size. It then uses
        the windows of the exported size at every size, does not propagate NaN, and turns 16-bit
        floats into float32.
    """
    rank = len(output_sizes)
    is_global = all(isinstance(size, int) and size == 1 for size in output_sizes)
    if x.is_float and is_global:
        values = reduce_extremum(x, range(-rank, 0), True, True, call.finite)
        return [values, find_global_max_index(x, rank, call.finite)]
    pool = _find_equivalent_pool(x, output_sizes) if x.is_float and x.dtype != DOUBLE else None
    if pool is None:
        return find_window_maxima(x, _make_windows_per_axis(x, output_sizes), call.finite)
    return pool.compute_maxima(True, call.finite)


@register_translation("fractional-max-pool", "fractional_max_pool2d fractional_max_pool3d")
def translate_fractional_max_pool(
    call: OpCall, x: Expr, kernel: list[int], output_sizes: list[Any], random_samples: Expr
) -> list[Expr]:
    """Compute a max pool with stride 1, and gather the windows that `random_samples` selects.

    Without this repair:
        Fractional max pools have no translation.
    """
    rank = len(output_sizes)
    # Pool at every possible start. The samples then select among the results.
    pool = PoolingOp.from_arguments(rank, x, kernel, 1, 0, 1, False)
    results = pool.compute_maxima(True, call.finite)
    result_sizes = [
        x.get_size(axis) - kernel_size + 1 for axis, kernel_size in enumerate(kernel, -rank)
    ]
    dtype, random_samples = random_samples.dtype, upcast_low_precision(random_samples)

    def round_step(number: Expr) -> Expr:
        """Round to the samples' dtype, as torch does at each step. This affects window starts."""
        return upcast_low_precision(number.to(dtype))

    if len(x.dims) == rank + 1:
        random_samples = random_samples.op("Gather", to_expr(0, INT64))
    for axis, (kernel_size, output_size) in enumerate(zip(kernel, output_sizes, strict=True)):
        # The 2-D pool lists its samples from the last axis, the 3-D pool from the first.
        axis_samples = random_samples.op("Gather", [1 - axis if rank == 2 else axis], axis=-1)
        last_start, output_size = x.get_size(axis - rank) - kernel_size, to_expr(output_size, INT64)
        output_indices = arange(output_size)
        interval = round_step(round_step(last_start) / round_step((output_size - 1).max(1)))
        offsets = round_step(round_step(round_step(output_indices) + axis_samples) * interval)
        starts = offsets.to(INT64) - round_step(axis_samples * interval).to(INT64)
        starts = where(output_indices.equals(output_size - 1), last_start, starts)
        other_axes = [other_axis - rank for other_axis in range(rank) if other_axis != axis]
        result_sizes[axis] = output_size
        shape = make_vector([x.get_sizes(0, -rank), *result_sizes])
        indices = starts.op("Unsqueeze", other_axes).op("Expand", shape)
        results = [result.op("GatherElements", indices, axis=axis - rank) for result in results]
    return results


register_custom_op("adaptive_max_pool")(translate_adaptive_max_pool)
register_custom_op("fractional_max_pool")(translate_fractional_max_pool)


@register_custom_op("max_pool")
def _translate_dynamic_max_pool(call: OpCall, x: Expr, kernel: list[Any], *args: Any) -> list[Expr]:
    pool = PoolingOp.from_arguments(len(kernel), x, kernel, *args)
    return find_window_maxima(x, pool.windows, call.finite)


@register_custom_op("avg_pool")
def _translate_dynamic_avg_pool(call: OpCall, x: Expr, kernel: list[Any], *args: Any) -> Expr:
    stride, padding, ceil_mode, count_include_pad, divisor = args
    pool = PoolingOp.from_arguments(len(kernel), x, kernel, stride, padding, 1, ceil_mode)
    return _average_by_gather(pool, count_include_pad, divisor)
