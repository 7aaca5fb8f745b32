"""ONNX AveragePool and MaxPool nodes, built from the arguments of torch's pools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import inf, nan, prod
from operator import mul
from typing import Any

from opparity.export.repair import export_context, opsets
from opparity.export.repair.expression import (
    DOUBLE,
    FLOAT,
    INT64,
    Expr,
    make_constant,
    upcast_low_precision,
    where,
)
from opparity.export.repair.windows import (
    SlidingWindow,
    Windows,
    make_flat_indices,
    materialize_size,
)

Sizes = int | Sequence[int]


def expand_per_axis(sizes: Any, rank: int) -> list[Any]:
    """Return `sizes` as a list, in which a single size is repeated `rank` times."""
    size_list = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return size_list * rank if len(size_list) == 1 else size_list


@dataclass(frozen=True)
class PoolingOp:
    """A pooling operation over the last axes of `x`, with one sliding window per pooled axis."""

    x: Expr
    sliding_windows: Sequence[SlidingWindow]
    has_ceil_padding: bool = False
    """Whether extra end padding replaces `ceil_mode`. This is equivalent at every input size."""

    @classmethod
    def from_arguments(
        cls,
        rank: int,
        x: Expr,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> PoolingOp:
        """Create a pool over `rank` axes from the arguments of a torch pooling op."""
        sizes = (kernel, stride or kernel, padding, dilation)
        per_axis_sizes = zip(*(expand_per_axis(size, rank) for size in sizes), strict=True)
        windows = [
            SlidingWindow(kernel, stride, padding, dilation, bool(ceil_mode))
            for kernel, stride, padding, dilation in per_axis_sizes
        ]
        return cls(x, windows)

    @property
    def rank(self) -> int:
        """The number of pooled axes."""
        return len(self.sliding_windows)

    @property
    def pooled_axes(self) -> list[tuple[SlidingWindow, Expr]]:
        """The sliding window and the input size of each pooled axis."""
        return [
            (window, self.x.get_size(axis))
            for axis, window in enumerate(self.sliding_windows, -self.rank)
        ]

    @property
    def windows(self) -> list[Windows]:
        """The input ranges of the windows, for each pooled axis."""
        return [window.make_windows(size) for window, size in self.pooled_axes]

    @property
    def _end_pads(self) -> list[int]:
        """The ONNX end padding of each pooled axis. A negative value crops the input."""
        if self.has_ceil_padding:
            return [
                min(window.padding + window.stride, window.effective_kernel_size) - 1
                for window in self.sliding_windows
            ]
        sizes = self.x.dims[-self.rank :] if _is_dropped_window_counted() else [None] * self.rank
        return [
            window.compute_end_padding(size)
            for window, size in zip(self.sliding_windows, sizes, strict=True)
        ]

    @property
    def has_dropped_window(self) -> bool:
        """Whether torch drops a last window that ONNX would count at the current opset."""
        return self._end_pads != [window.padding for window in self.sliding_windows]

    @property
    def can_drop_window(self) -> bool:
        """Whether some dynamic size has a dropped window that `has_ceil_padding` can handle."""
        dynamic_windows = [
            window
            for window, size in self.pooled_axes
            if size.constant_value is None and window.ceil_mode
        ]
        is_undilated = all(window.dilation == 1 for window in self.sliding_windows)
        can_drop = any(
            window.stride + window.padding > window.effective_kernel_size
            for window in dynamic_windows
        )
        return (
            can_drop and is_undilated and not self.has_ceil_padding and _is_dropped_window_counted()
        )

    def compute_scaled_sums(self, divisor: int) -> Expr:
        """Return the sum of each window, divided by `divisor`."""
        padded_pool = replace(self, has_ceil_padding=self.sliding_windows[0].ceil_mode)
        kernel_volume = prod(window.kernel for window in self.sliding_windows)
        return padded_pool.compute_average(True) * (kernel_volume / divisor)

    def compute_average(self, count_include_pad: bool) -> Expr:
        """Return the mean of each window."""
        pooled = self._apply_op("AveragePool", self.x, count_include_pad=int(count_include_pad))
        return self._remove_batch_axis(pooled)

    def compute_maxima(self, with_indices: bool, finite: bool) -> list[Expr]:
        """Return the maximum of each window, followed by its index if `with_indices` is set.

        Unless `finite` is set, NaN propagates and a window of only -inf gives -inf, as in torch.
        Runtimes differ on both. The values never depend on the index nodes, so the optimizer
        removes those if the model does not use the indices.
        """
        if self.can_drop_window:
            return replace(self, has_ceil_padding=True).compute_maxima(with_indices, finite)
        x, is_finite = upcast_low_precision(self.x), finite or not self.x.is_float
        values = self._apply_max_pool(x)[0]
        values = (values if is_finite else self._restore_non_finite(x, values)).to(self.x.dtype)
        if not with_indices:
            return [values]
        indices = self._apply_max_pool(x, with_indices=True)[1]
        if not is_finite:
            spatial_size = prod(size or 2**24 for size in x.dims[-self.rank :])
            index_dtype = DOUBLE if spatial_size >= 2**24 - 2 else FLOAT
            classes = _classify_elements(x, make_flat_indices(x, self.rank).to(index_dtype) + 2)
            max_class, non_finite_indices = self._apply_max_pool(classes, with_indices=True)
            indices = where(max_class.equals(1), indices, non_finite_indices)
        return [values, indices]

    def _restore_non_finite(self, x: Expr, values: Expr) -> Expr:
        """Set `values` to NaN where a window of `x` has a NaN, and to -inf where it is all -inf."""
        is_undilated = all(window.dilation == 1 for window in self.sliding_windows)
        if is_undilated and x.dtype == FLOAT and export_context.is_non_negative(self.x.value):
            # The mean of a non-negative window is NaN only if the window contains NaN. These ops
            # preserve onnxruntime's blocked layout, which keeps the adjacent convolutions fast.
            mean = self._remove_batch_axis(self._apply_op("AveragePool", x))
            return values + mean.op("Tanh") * -0.0
        max_class = self._apply_max_pool(_classify_elements(x, make_constant(2, FLOAT)))[0]
        return where(max_class > 1, nan, where(max_class < 1, -inf, values))

    def _apply_max_pool(self, data: Expr, with_indices: bool = False) -> tuple[Expr, Expr]:
        dilations = [window.dilation for window in self.sliding_windows]
        values, flat_indices = self._apply_op("MaxPool", data, dilations=dilations).value
        indices = Expr(flat_indices, INT64)
        if with_indices:
            indices = self._remove_batch_axis(self._to_spatial_indices(indices))
        return self._remove_batch_axis(Expr(values, data.dtype)), indices

    def _to_spatial_indices(self, flat_indices: Expr) -> Expr:
        """Convert ONNX's indices into the whole, possibly cropped, input to torch's indices.

        torch's indices are flat within the pooled axes of the uncropped input.
        """
        if min(self._end_pads) >= 0:
            spatial_size = reduce(mul, (materialize_size(size) for _, size in self.pooled_axes))
            return flat_indices % spatial_size
        index, stride = flat_indices.coerce(0), flat_indices.coerce(1)
        padded_axes = list(zip(self.pooled_axes, self._end_pads, strict=True))
        for (_, size), end_pad in reversed(padded_axes):
            cropped_size = size + min(end_pad, 0)
            index = index + flat_indices % cropped_size * stride
            stride, flat_indices = stride * size, flat_indices / cropped_size
        return index

    def _apply_op(self, op_type: str, data: Expr, **attributes: Any) -> Expr:
        end_pads = self._end_pads
        if crops := {axis: pad for axis, pad in enumerate(end_pads, -self.rank) if pad < 0}:
            data = data.op("Slice", [0] * len(crops), list(crops.values()), list(crops))
        return (data.op("Unsqueeze", [0]) if self._is_unbatched else data).op(
            op_type,
            kernel_shape=[window.kernel for window in self.sliding_windows],
            strides=[window.stride for window in self.sliding_windows],
            pads=[window.padding for window in self.sliding_windows]
            + [max(pad, 0) for pad in end_pads],
            ceil_mode=int(self.sliding_windows[0].ceil_mode and not self.has_ceil_padding),
            **attributes,
        )

    @property
    def _is_unbatched(self) -> bool:
        return len(self.x.dims) == self.rank + 1

    def _remove_batch_axis(self, pooled: Expr) -> Expr:
        return pooled.op("Squeeze", [0]) if self._is_unbatched else pooled


def _is_dropped_window_counted() -> bool:
    """Return whether ONNX infers the pool's output shape at an opset below 22."""
    return not 22 <= export_context.get_current_opset() <= opsets.MAX_ONNXSCRIPT_OPSET


def _classify_elements(x: Expr, nan_class: Expr) -> Expr:
    """Map -inf to 0, NaN to `nan_class` and every other element to 1.

    A max pool of the result shows whether a window contains NaN or only -inf.
    """
    return where(x.isnan, nan_class, (x > -inf).to(nan_class.dtype))
