"""Pooling windows as index tensors.

The indices are constants for a static axis, and are computed at run time for a dynamic one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any

from opparity.export.repair.expression import (
    INT64,
    Expr,
    arange,
    make_vector,
    ones,
    to_expr,
    upcast_low_precision,
    where,
)
from opparity.export.repair.extrema import find_extremum_index


@dataclass(frozen=True, eq=False)
class Windows:
    """The input elements that each output position pools along one axis.

    Attributes:
        starts: The index of each window's first element.
        lengths: The number of elements in each window.
        step: The distance between consecutive elements of a window.
    """

    starts: Expr
    lengths: Expr
    step: Any = 1

    def compute_indices(self) -> tuple[Expr, Expr]:
        """Return the input indices, one row per window, and a mask of the valid entries.

        A window shorter than the longest repeats its last index, and those entries are not valid.
        """
        lengths = self.lengths.op("Unsqueeze", [1])
        offsets = arange(self.lengths.op("ReduceMax", keepdims=0).max(1))
        indices = self.starts.op("Unsqueeze", [1]) + offsets.min(lengths - 1) * self.step
        return indices, offsets < lengths


def make_adaptive_windows(size: Expr, output_size: Expr | int) -> Windows:
    """Return the windows of an adaptive pool, which cover the axis evenly and may overlap."""
    output_size = to_expr(output_size, INT64)
    output_indices = arange(output_size)
    starts = output_indices * size / output_size
    return Windows(starts, ((output_indices + 1) * size + output_size - 1) / output_size - starts)


@dataclass(frozen=True)
class SlidingWindow:
    """The window parameters of one axis: ints, or scalar `Expr`s if they are dynamic."""

    kernel: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: bool

    @property
    def effective_kernel_size(self) -> Any:
        """The number of input elements that the kernel spans, including dilation gaps."""
        return (self.kernel - 1) * self.dilation + 1

    def compute_starts(self, size: Expr) -> Expr:
        """Return each window's start on an axis of `size`. A start in the padding is negative."""
        overhang = self.stride - 1 if self.ceil_mode else 0
        max_offset = size + (2 * self.padding - self.effective_kernel_size + overhang)
        # No window starts past the input.
        last_index = max_offset.min(size + (self.padding - 1)) / self.stride
        starts: Expr = arange(last_index + 1) * self.stride - self.padding
        return starts

    def make_windows(self, size: Expr) -> Windows:
        """Return the windows on an axis of `size`, clipped to exclude the padding."""
        padded_starts = self.compute_starts(size)
        # Skip the elements in the padding. The dividend is kept non-negative, because runtimes
        # differ on the division of negative integers.
        skipped_steps = ((0 - padded_starts).max(0) + (self.dilation - 1)) / self.dilation
        starts = padded_starts + skipped_steps * self.dilation
        ends = (padded_starts + self.effective_kernel_size).min(size)
        return Windows(starts, (ends - starts + (self.dilation - 1)) / self.dilation, self.dilation)

    def compute_end_padding(self, size: int | None) -> int:
        """Return the end padding with which ONNX below opset 22 has torch's window count.

        A negative result is the number of elements to crop from the end of the input.
        """
        if size is None or not self.ceil_mode:
            return int(self.padding)
        last_index = -((self.effective_kernel_size - size - 2 * self.padding) // self.stride)
        if last_index * self.stride < size + self.padding:
            return int(self.padding)
        last_end = (last_index - 1) * self.stride + self.effective_kernel_size
        return int(last_end - size - self.padding)


def sum_windows(x: Expr, windows: Sequence[Windows], weights: Sequence[Expr] | None = None) -> Expr:
    """Sum each window over the last axes of `x`, one axis at a time.

    The pooled axes are transposed to the front, so that runtimes gather and add contiguous blocks.

    Args:
        x: The input.
        windows: The windows of each pooled axis.
        weights: The weights for each pooled axis, shaped like `Windows.compute_indices`'s result.
    """
    rank, pooled_rank = len(x.dims), len(windows)
    leading_rank = rank - pooled_rank
    sizes = [x.get_size(axis) for axis in range(leading_rank, rank)]
    sums = x.op("Transpose", perm=[*range(leading_rank, rank), *range(leading_rank)])
    for axis, (axis_windows, size) in enumerate(zip(windows, sizes, strict=True)):
        indices, valid_mask = axis_windows.compute_indices()
        if valid_mask.constant_value is None or not valid_mask.constant_value.all():
            # Redirect the invalid indices to a row of zeros appended to the axis.
            sums = sums.op("Pad", [0] * rank + [int(axis == i) for i in range(rank)])
            indices = where(valid_mask, indices, size)
        gathered = sums.op("Gather", indices, axis=axis)
        if weights is not None:
            gathered = gathered * weights[axis].op("Unsqueeze", list(range(axis + 1 - rank, 0)))
        if x.is_float:
            sums = gathered.op("ReduceSum", [axis + 1], keepdims=0)
        else:  # onnxruntime's ReduceSum adds integers as float64.
            cumulative_sums = gathered.op("CumSum", indices.coerce(axis + 1))
            sums = cumulative_sums.op("Gather", indices.coerce(-1), axis=axis + 1)
    return sums.op("Transpose", perm=[*range(pooled_rank, rank), *range(pooled_rank)])


def count_window_elements(lengths: Sequence[Expr]) -> Expr:
    """Return each window's element count: the outer product of the per-axis `lengths`."""
    product = lengths[0]
    for axis_lengths in lengths[1:]:
        product = product.op("Unsqueeze", [-1]) * axis_lengths
    return product


def find_window_maxima(x: Expr, windows: Sequence[Windows], finite: bool) -> list[Expr]:
    """Return each window's maximum, and its flat index within the pooled axes.

    The index is that of the last NaN, or else of the first maximum.
    """
    rank = len(x.dims)
    values, indices = upcast_low_precision(x), None
    stride = to_expr(1, INT64)
    for axis, axis_windows in reversed(list(enumerate(windows, rank - len(windows)))):
        window_indices = axis_windows.compute_indices()[0]
        values = values.op("Gather", window_indices, axis=axis)
        max_index = _find_max_index(values, axis + 1, finite)
        offsets = window_indices * stride
        offsets = (
            offsets.op("Unsqueeze", list(range(axis + 1 - rank, 0))) if axis + 1 < rank else offsets
        )
        if indices is None:
            indices = offsets.op("Expand", values.get_sizes())
        else:
            indices = indices.op("Gather", window_indices, axis=axis) + offsets
        values, indices = (
            tensor.op("GatherElements", max_index, axis=axis + 1).op("Squeeze", [axis + 1])
            for tensor in (values, indices)
        )
        stride = stride * x.get_size(axis)
    assert indices is not None
    return [values.to(x.dtype), indices]


def find_global_max_index(x: Expr, rank: int, finite: bool) -> Expr:
    """Return `find_window_maxima`'s index for one window that covers the last `rank` axes."""
    leading_rank = len(x.dims) - rank
    flat_shape = make_vector(
        [
            *map(x.get_size, range(leading_rank)),
            *[1] * (rank - 1),
            reduce(mul, map(x.get_size, range(-rank, 0))),
        ]
    )
    return _find_max_index(upcast_low_precision(x).op("Reshape", flat_shape), -1, finite)


def _find_max_index(values: Expr, axis: int, finite: bool) -> Expr:
    if finite or not values.is_float:
        return values.op("ArgMax", axis=axis)
    return find_extremum_index(values, axis, keepdim=True, largest=True, select_last_nan=True)


def make_flat_indices(x: Expr, rank: int) -> Expr:
    """Return the flat index of each element within the last `rank` axes of `x`.

    The indices are computed at run time, because a constant would be as large as those axes.
    """
    flat_indices = None
    for axis in range(-rank, 0):
        size = x.get_size(axis)
        axis_indices = ones(make_vector([size])).op("CumSum", 0, exclusive=1)
        flat_indices = (
            axis_indices
            if flat_indices is None
            else flat_indices.op("Unsqueeze", [-1]) * materialize_size(size) + axis_indices
        )
    assert flat_indices is not None
    return flat_indices


def materialize_size(size: Expr) -> Expr:
    """Convert a dynamic `size` to ordinary tensor data, and return a constant unchanged.

    tract keeps values that derive from a dynamic size symbolic, and then fails on them.
    """
    return (
        size
        if size.constant_value is not None
        else ones(make_vector([size])).op("ReduceSum", keepdims=0)
    )
