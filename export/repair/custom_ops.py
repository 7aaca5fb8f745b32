"""Custom pooling ops that keep their sizes dynamic where torch's ops specialize them.

They exist only between capture and translation, so they need a fake kernel but no real one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_WINDOW_PARAMETERS = "Tensor x, SymInt[] kernel, SymInt[] stride, SymInt[] padding"


def _make_pool_outputs(x: Tensor, output_sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return uninitialized values and indices whose last axes have `output_sizes`."""
    shape = (*x.shape[: -len(output_sizes)], *output_sizes)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _make_sliding_pool_outputs(
    x: Tensor, *window_arguments: Sequence[int], ceil_mode: bool
) -> tuple[Tensor, Tensor]:
    """Return uninitialized outputs for per-axis lists of kernel, stride, padding and dilation."""

    def count_windows(size: int, kernel: int, stride: int, padding: int, dilation: int) -> Any:
        max_offset = size + 2 * padding - (kernel - 1) * dilation - 1
        last_offset = (
            torch.sym_min(max_offset + stride - 1, size + padding - 1) if ceil_mode else max_offset
        )
        return last_offset // stride + 1

    return _make_pool_outputs(
        x,
        list(
            map(
                count_windows, x.shape[-len(window_arguments[0]) :], *window_arguments, strict=False
            )
        ),
    )


def _define_op(name: str, schema: str, fake_kernel: Any) -> None:
    torch.library.define(f"opparity::{name}", schema)
    torch.library.register_fake(f"opparity::{name}", fake_kernel)


_define_op(
    "adaptive_max_pool", "(Tensor x, SymInt[] sizes) -> (Tensor, Tensor)", _make_pool_outputs
)
_define_op(
    "fractional_max_pool",
    "(Tensor x, SymInt[] kernel, SymInt[] sizes, Tensor samples) -> (Tensor, Tensor)",
    lambda x, kernel, sizes, samples: _make_pool_outputs(x, sizes),
)
_define_op(
    "max_pool",
    f"({_WINDOW_PARAMETERS}, SymInt[] dilation, bool ceil_mode) -> (Tensor, Tensor)",
    lambda x, *args: _make_sliding_pool_outputs(x, *args[:4], ceil_mode=args[4]),
)
_define_op(
    "avg_pool",
    f"({_WINDOW_PARAMETERS}, bool ceil_mode, bool count_include_pad, int? divisor) -> Tensor",
    lambda x, *args: _make_sliding_pool_outputs(
        x, *args[:3], [1] * len(args[0]), ceil_mode=args[3]
    )[0],
)
