"""Input data generation for the named data sets.

Each data set targets one class of bug, so that one bug does not mask another.
"""

import math
import mmap
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from opparity.models.case_spec import DTYPES, FLOAT_DTYPES, Operand

Array = NDArray[Any]

_BLOCK_SIZE = 2**16
"""The number of elements to generate and scale at a time, so that they stay in the CPU cache."""
_FINITE_VALUES = [-2.5, -1.0, 0.5, 1.0, 3.0]


def _apply_both_signs(*magnitudes: float) -> list[float]:
    return [sign * magnitude for magnitude in magnitudes for sign in (1, -1)]


def _list_small_values(info: Any) -> list[float]:
    return [*_apply_both_signs(math.sqrt(info.tiny) / 4, info.eps / 4, 1e-3, 0.03), 1, -2.5]


def _list_large_values(info: Any) -> list[float]:
    root = math.sqrt(info.max)
    return [*_apply_both_signs(12.25, 20.5, 100, 1000.5, root * 1.75, info.max / 8), 1, -2.5]


def _list_wide_range_values(info: Any) -> list[float]:
    """Return values whose magnitudes cancel in a product, and whose sum absorbs the smaller one."""
    powers = (1, 2, 4) if info.max < 1e5 else (4, 8, 16)
    return [
        *_apply_both_signs(*(10.0**exponent for power in powers for exponent in (power, -power))),
        1,
        -3,
    ]


def _list_near_epsilon_values(info: Any) -> list[float]:
    return _apply_both_signs(*(info.eps * factor for factor in (0.1, 0.3, 0.9, 1.7)))


# Each function takes the dtype's finfo or iinfo, and returns at most 16 values, so that two 16x16
# operands can cover every pair.
_FIXED_VALUES: dict[str, Callable[[Any], list[Any]]] = {
    "nans": lambda _: [math.nan, *_FINITE_VALUES],
    "infinities": lambda _: [*_apply_both_signs(math.inf), *_FINITE_VALUES],
    "zeros": lambda _: [0.0, -0.0, *_FINITE_VALUES],
    "specials": lambda _: [math.nan, *_apply_both_signs(math.inf), 0.0, -0.0],
    "small": _list_small_values,
    "tiny": lambda info: [
        *_apply_both_signs(info.tiny * info.eps, info.tiny),
        *_list_small_values(info),
    ],
    "large": _list_large_values,
    "apart": _list_wide_range_values,
    "minute": _list_near_epsilon_values,
    "ties": lambda _: _apply_both_signs(0.1, 0.5, 1, 1.5, 2.5, 3, 6, 7.5),
    "negative": lambda _: [-100, -8, -7, -4, -3, -2, -1, 0, 1, 2, 3, 7],
    "past24": lambda _: _apply_both_signs(2**24 + 1, 2**24 + 2, 2**26 + 3, 1, 3, 7),
    "past53": lambda _: _apply_both_signs(2**53 + 1, 2**53 + 2, 2**58 + 3, 2**31 + 1, 1, 3, 7),
    "limits": lambda info: (
        [info.min, info.max, -1, 1, 2, -3] if info.min else [255, 128, 127, 1, 2]
    ),
}


def _get_torch_dtype(operand: Operand) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[operand.dtype][0])
    return dtype


def make_zeros(operand: Operand) -> torch.Tensor:
    """Return a zero-filled tensor for `operand`, backed by an anonymous memory map.

    Its pages use no memory until they are written to. An allocator would touch megabytes of them.
    """
    dtype = _get_torch_dtype(operand)
    buffer = mmap.mmap(
        -1, max(1, math.prod(operand.shape) * dtype.itemsize), access=mmap.ACCESS_COPY
    )
    return torch.from_numpy(np.ndarray(operand.shape, f"i{dtype.itemsize}", buffer)).view(dtype)


def generate_tensor(operand: Operand, operand_index: int, rng: Generator) -> torch.Tensor:
    """Generate the tensor for `operand`, which is the op's input at `operand_index`."""
    dtype = _get_torch_dtype(operand)
    element_count = math.prod(operand.shape)
    if operand.data == "every":
        bits = np.resize(np.arange(2**16, dtype=np.uint16), element_count).view(np.int16)
        return torch.from_numpy(bits).view(dtype).reshape(operand.shape)
    if operand.image_shape:
        values = _generate_grid(operand, rng)
    elif operand.data in _FIXED_VALUES:
        info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        values = _tile_pairwise(
            np.array(_FIXED_VALUES[operand.data](info)), element_count, operand_index, rng
        )
    else:
        values = _generate_values(operand, element_count, rng)
    tensor = torch.from_numpy(values).to(dtype).reshape(operand.shape)
    if dtype is torch.bfloat16:
        # On some processors the cast sets the sign bit of NaN.
        tensor = torch.where(tensor.isnan(), tensor.abs(), tensor)
    return tensor.masked_fill_(tensor == 0, 1) if operand.is_nonzero else tensor


def _tile_pairwise(values: Array, element_count: int, operand_index: int, rng: Generator) -> Array:
    """Tile `values` so that operands 0 and 1 cover every pair. Later operands are random."""
    index = np.arange(element_count)
    if operand_index == 1:
        index += index // len(values)
    elif operand_index > 1:
        index = rng.integers(len(values), size=element_count)
    return values[index % len(values)]


def _generate_values(operand: Operand, element_count: int, rng: Generator) -> Array:
    """Generate a flat array for a data set that is not in `_FIXED_VALUES`."""
    name = operand.data
    numpy_dtype = np.float64 if operand.dtype == "f64" else np.float32
    if bounds := re.fullmatch(r"(-?[\d.]+)to(-?[\d.]+)", name):
        low, high = map(float, bounds.groups())
        values: Array = np.empty(element_count, numpy_dtype)
        for start in range(0, element_count, _BLOCK_SIZE):
            block = rng.random(out=values[start : start + _BLOCK_SIZE], dtype=numpy_dtype)
            block *= high - low
            block += low
        return values
    if name == "ones":
        return np.ones(element_count)
    if name == "distinct":
        # Up to 256 such values are exactly representable in every dtype.
        offset = 0 if operand.dtype == "u8" else element_count // 2
        permutation = rng.permutation(element_count) - offset
        return permutation / 8 if operand.dtype in FLOAT_DTYPES else permutation
    if name == "ramp":
        return np.arange(1, element_count + 1)
    if name == "signed_indices":
        return rng.integers(-3, 3, size=element_count)
    if name == "unique_indices":  # No index occurs twice along any axis.
        index_count = max((3, *operand.shape))
        return rng.permutation(index_count)[np.indices(operand.shape).sum(0).ravel() % index_count]
    if name == "masked_row":  # The first row is all False, and no other row is.
        mask = rng.integers(2, size=operand.shape)
        mask[..., 0], mask[..., :1, :] = 1, 0
        return mask
    if operand.dtype == "bool":
        return rng.integers(2, size=element_count)
    if name == "dyadic":  # Sums of products of these are exact, so their order does not matter.
        integers = rng.integers(0 if operand.dtype == "u8" else -4, 5, size=element_count)
        return integers / 4 if operand.dtype in FLOAT_DTYPES else integers
    if name in ("repeats", "counts"):
        return rng.integers(3 if name == "repeats" else 6, size=element_count)
    if name == "ordinary":
        if operand.dtype not in FLOAT_DTYPES:
            return rng.integers(10, size=element_count)
        # At least half of the values lie in (-1, 1), which is the domain of many ops.
        return np.asarray(rng.uniform(-1, 1, element_count) * rng.choice([1, 6], element_count))
    values = rng.standard_normal(element_count, dtype=numpy_dtype)
    if name == "faint":
        return values * 1e-4
    if name == "normal":
        return (
            values if operand.dtype in FLOAT_DTYPES else _scale_to_integers(values, operand.dtype)
        )
    specials, probability = {
        "some_nan": ([math.nan], 0.15),
        "some_inf": (_apply_both_signs(math.inf), 0.15),
        "mostly_minus_inf": ([-math.inf], 0.9),
    }[name]
    return np.where(
        rng.random(element_count) < probability, rng.choice(specials, element_count), values
    )


def _scale_to_integers(normal: Array, dtype: str) -> Array:
    values = np.round(normal * 20)
    return np.asarray(np.abs(values) if dtype == "u8" else values)


def _generate_grid(operand: Operand, rng: Generator) -> Array:
    """Generate a sampling grid in torch's coordinate order, with the last image axis first."""
    name, shape = operand.data, operand.shape
    inside = rng.uniform(-1, 1, shape)
    if name == "inside":
        return inside
    if name == "border":
        return np.where(rng.random(shape) < 0.6, np.sign(inside), inside)
    if name == "outside":
        return inside * 4
    if name == "halfway":
        sizes = np.array(operand.image_shape[::-1])
        pixels = rng.integers(-1, sizes, shape) + 0.5
        scaled = 2 * pixels / (sizes - 1) if operand.align_corners else (2 * pixels + 1) / sizes
        return np.asarray(scaled - 1)
    special_values = {
        "nans": np.full(shape, math.nan),
        "infinities": np.copysign(math.inf, inside),
    }[name]
    return np.where(rng.random(shape) < 0.2, special_values, inside)
