"""Compact plot data from which the HTML report draws a mismatch.

`mismatch_mask` is a flat mask of the output, and `worst_index` is a flat index into it.
"""

from math import prod
from typing import Any

import numpy as np

from opparity.compare.rules.base import BLOCK_SIZE, Array

_MISMATCH_POINT_COUNT, _MATCH_POINT_COUNT = 14, 10
_MAX_ROWS, _MAX_COLUMNS = 16, 40


def build_error_plot(
    inputs: Array, actual: Array, expected: Array, mismatch_mask: Array, worst_index: int
) -> dict[str, Any]:
    """Return the input and error of some elements of `worst_index`'s block, sorted by input.

    The selection includes both mismatched and matching elements.
    """
    start = worst_index - worst_index % BLOCK_SIZE
    index = np.unravel_index(
        np.arange(start, min(start + BLOCK_SIZE, actual.size)), actual.shape or (1,)
    )
    x, actual_block, expected_block = (
        np.atleast_1d(array)[index].astype(np.float64) for array in (inputs, actual, expected)
    )
    mask_block = mismatch_mask[start : start + BLOCK_SIZE]
    selected = np.concatenate(
        [
            _select_evenly(x, mask_block, _MISMATCH_POINT_COUNT),
            _select_evenly(x, ~mask_block, _MATCH_POINT_COUNT),
        ]
    )
    selected = selected[np.argsort(x[selected], kind="stable")]
    # Mismatches that are equal in float64 (large integers, signed zeros) are plotted as one ULP.
    errors = np.where(
        mask_block,
        np.where(
            actual_block == expected_block,
            np.spacing(np.abs(expected_block)),
            np.abs(actual_block - expected_block),
        ),
        0,
    )
    return {
        "inputs": [f"{value:.4g}" for value in x[selected]],
        "errors": [f"{value:.2g}" for value in errors[selected]],
    }


def _select_evenly(x: Array, mask: Array, count: int) -> Array:
    """Return up to `count` indices in `mask`, evenly spaced over the unique values of `x`."""
    indices = np.flatnonzero(mask)
    indices = indices[np.unique(x[indices], return_index=True)[1]]
    return indices.take(np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(int))


def build_error_map(
    shape: tuple[int, ...], mismatch_mask: Array, worst_index: int
) -> dict[str, Any]:
    """Return a downsampled map of the plane of the last two axes that contains `worst_index`.

    A cell is `x` if it covers a mismatched element, and `.` otherwise.
    """
    shape = shape or (1,)
    row_count, column_count = (1, *shape)[-2:]
    plane_start = worst_index - worst_index % prod(shape[-2:])
    cells = np.zeros((min(row_count, _MAX_ROWS), min(column_count, _MAX_COLUMNS)), bool)
    for start in range(0, row_count * column_count, BLOCK_SIZE):
        indices = np.arange(start, min(start + BLOCK_SIZE, row_count * column_count))
        row, column = np.divmod(indices[mismatch_mask[plane_start + indices]], column_count)
        cells[row * cells.shape[0] // row_count, column * cells.shape[1] // column_count] = True
    leading_indices = [str(index) for index in np.unravel_index(worst_index, shape)[:-2]]
    return {
        "plane": f"[{', '.join(leading_indices + [':' for _ in shape[-2:]])}]",
        "rows": row_count,
        "columns": column_count,
        "map": [
            "".join("x" if has_mismatch else "." for has_mismatch in line)
            for line in cells.tolist()
        ],
    }
