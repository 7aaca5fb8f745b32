"""Built-in cases as plain data, which can be listed, sized and printed without importing torch."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

from opparity.models.ids import Params

Shape = tuple[int, ...]

DTYPES = {
    "f32": ("float32", 4),
    "f16": ("float16", 2),
    "bf16": ("bfloat16", 2),
    "f64": ("float64", 8),
    "i32": ("int32", 4),
    "i64": ("int64", 8),
    "u8": ("uint8", 1),
    "bool": ("bool", 1),
}
"""The torch name and the element size in bytes of each dtype, keyed by its name in case ids."""
FLOAT_DTYPES = ("f32", "f16", "bf16", "f64")
SIZE_EXPRESSIONS = {
    "width": "x0.shape[-1]",
    "half_width": "(x0.shape[-1] // 2)",
    "per_width": "(1 / x0.shape[-1])",
    "sides": "x0.shape[2:]",
    "half_sides": "[side // 2 for side in x0.shape[2:]]",
    "more_sides": "[side + 3 for side in x0.shape[2:]]",
}
"""The source of arguments that derive from the first input's shape, keyed by their name in ids."""


@dataclass(frozen=True)
class Operand:
    """The specification of one input tensor."""

    shape: Shape
    dtype: str
    data: str
    """The name of a data set in `opparity.models.catalog.data`."""
    is_nonzero: bool = False
    """Whether zeros are replaced with 1, as an integer divisor requires."""
    image_shape: Shape = ()
    """For a sampling grid: the spatial shape of the sampled input. Empty for other operands."""
    align_corners: bool = False
    """For a sampling grid: whether -1 and 1 are the centers of the corner pixels."""


@dataclass(frozen=True)
class CaseSpec:
    """The specification from which a built-in case is built."""

    source: str
    """A Python expression for the op, in which `torch` is the only free name."""
    input_sets: tuple[tuple[Operand, ...], ...]
    raises: str | None = None
    prepare_source: str | None = None
    """The source of an op that is applied to the operands first. Its outputs are the inputs."""
    may_be_invalid: bool = False
    """Whether the op may lack this call form, such as an in-place method or a scalar operand."""

    @property
    def nbytes(self) -> int:
        """The total size of all input sets, in bytes."""
        return sum(
            prod(x.shape) * DTYPES[x.dtype][1] for input_set in self.input_sets for x in input_set
        )


def parse_shape(value: Any) -> Shape:
    """Return an id's parameter `value` as a shape. An integer such as 16 is a 1-D shape."""
    shape = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError(f"a shape must consist of non-negative integers, got {value!r}")
    return shape


def parse_flag(value: Any) -> bool:
    """Return an id's parameter `value` as a bool. Ids write it as 1, 0, `true` or `false`."""
    if value not in (0, 1):
        raise ValueError(f"a flag must be 1, 0, true or false, got {value!r}")
    return bool(value)


def get_shapes(params: Params) -> list[Shape]:
    """Return the shape to export at (`shape`), then the additional shapes to run at (`also`)."""
    extra_shapes = params.get("also", [])
    return [
        parse_shape(shape)
        for shape in (
            params["shape"],
            *(extra_shapes if type(extra_shapes) is list else [extra_shapes]),
        )
    ]


def make_larger_shapes(
    shape: Shape, static_axes: Collection[int] = (1,), size_step: int = 1
) -> list[Shape]:
    """Return two shapes for `also`, with each non-static axis larger by 1 and 4 `size_step`s."""
    static_indices = {axis % len(shape) for axis in static_axes}
    return [
        tuple(
            size + (0 if axis in static_indices else step_count * size_step)
            for axis, size in enumerate(shape)
        )
        for step_count in (1, 4)
    ]


def format_call(function: str, args: Iterable[str] = (), kwargs: Params | None = None) -> str:
    """Return the source of a call. `args` are source strings, and `kwargs` are values."""
    keyword_args = [f"{key}={format_literal(value)}" for key, value in (kwargs or {}).items()]
    if not all(key.isidentifier() for key in kwargs or {}):
        raise ValueError(f"argument names must be identifiers, got {', '.join(kwargs or {})}")
    return f"{function}({', '.join([*args, *keyword_args])})"


def format_dtype_argument(dtype: str) -> str:
    """Return the source of torch's `dtype` keyword argument, which ids call `out_dtype`."""
    return f"dtype=torch.{DTYPES[dtype][0]}"


def format_literal(value: Any) -> str:
    """Return the source of `value`, or its expression if it is a key of `SIZE_EXPRESSIONS`."""
    if isinstance(value, str) and value in SIZE_EXPRESSIONS:
        return SIZE_EXPRESSIONS[value]
    text = repr(value)
    return f"float('{text}')" if text in ("inf", "-inf", "nan") else text
