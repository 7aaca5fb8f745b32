"""Tensor arguments in case ids, such as `index=i3x2`: a letter for the kind, and then the shape.

A letter without a shape is a 0-d tensor. `_KINDS` lists the letters. A constant, `c`, has the
case's dtype and is stored in the model, like a weight. Every other kind is an input of the model.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from opparity.models.case_spec import DTYPES, Operand, Shape, format_literal

# The dtype and the data set of each kind. None stands for those of the case's first input.
_KINDS: dict[str, tuple[str | None, str | None]] = {
    "t": (None, None),
    "p": (None, "0.1to0.9"),
    "f": ("f32", None),
    "i": ("i64", "repeats"),
    "j": ("i32", "repeats"),
    "n": ("i64", "signed_indices"),
    "u": ("i64", "unique_indices"),
    "z": ("i64", "0to0"),
    "b": ("bool", "normal"),
    "e": ("bool", "masked_row"),
}
_TOKEN = re.compile(rf"([c{''.join(_KINDS)}])(\d+(?:x\d+)*)?")


def parse_token(value: Any) -> tuple[str, Shape] | None:
    """Return the kind and the shape of a tensor argument, or None for any other value."""
    if not (isinstance(value, str) and (match := _TOKEN.fullmatch(value))):
        return None
    return match[1], tuple(map(int, re.findall(r"\d+", value)))


def resize_token(value: Any, sizes: Mapping[int, int]) -> Any:
    """Return the argument `value` with each size of its input tensors replaced as in `sizes`."""
    if isinstance(value, list):
        return [resize_token(item, sizes) for item in value]
    if (token := parse_token(value)) is None or token[0] == "c":
        return value
    return token[0] + "x".join(str(sizes.get(size, size)) for size in token[1])


def map_sizes(shape: Shape, new_shape: Shape) -> dict[int, int]:
    """Map each size above 1 that differs in `new_shape` to its new value.

    An axis of a tensor argument follows the axis of the first input that has the same size.
    """
    return {old: new for old, new in zip(shape, new_shape, strict=True) if new != old > 1}


@dataclass
class TensorArguments:
    """The tensor arguments of one call, collected while its arguments are formatted."""

    dtype: str
    data: str
    input_tokens: list[str] = field(default_factory=list)
    constant_parameters: list[str] = field(default_factory=list)
    """The source of a lambda parameter for each constant, with the tensor as its default."""

    def format_argument(self, value: Any) -> str:
        """Return the source of an argument. A tensor becomes a parameter of the op's lambda."""
        if isinstance(value, list):
            return f"[{', '.join(map(self.format_argument, value))}]"
        if (token := parse_token(value)) is None:
            return format_literal(value)
        if token[0] != "c":
            self.input_tokens.append(value)
            return f"x{len(self.input_tokens)}"
        name = f"c{len(self.constant_parameters)}"
        # Multiples of 1/4, so that sums of products are exact in any order.
        values = f"(torch.arange({prod(token[1])}) * 7 % 11 - 4) / 4"
        torch_dtype = DTYPES[self.dtype][0]
        self.constant_parameters.append(
            f"{name}=({values}).reshape({token[1]}).to(torch.{torch_dtype})"
        )
        return name

    def make_operands(self, sizes: Mapping[int, int]) -> list[Operand]:
        """Return the inputs that follow the first one, with their sizes replaced as in `sizes`."""
        tokens = filter(None, map(parse_token, resize_token(self.input_tokens, sizes)))
        return [
            Operand(shape, _KINDS[kind][0] or self.dtype, _KINDS[kind][1] or self.data)
            for kind, shape in tokens
        ]
