"""The `Case` class: an op and the inputs to check it on."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

Tensors = tuple[torch.Tensor, ...]


@dataclass(frozen=True, eq=False)
class Case:
    """An op and the inputs to check it on.

    List cases in the `CASES` variable of a case file, or pass them to `check_all`.

    Args:
        name: The case's id: one line of printable text, without leading or trailing whitespace.
            Reports and baselines group cases by the part before the first `/`, the op name.
        op: An `nn.Module` or any other callable. It takes the inputs as positional arguments, and
            returns tensors, which may be nested in tuples, lists, dicts or dataclasses. A module
            is checked as a copy, in evaluation mode.
        inputs: The tensors to call `op` with, as a tuple, a list or a single tensor. Bind any
            other argument in `op`, as in `lambda x: torch.add(x, 2)`.
        rule: The name of the precision rule for this case. It overrides the rule of the run.
        raises: A regular expression, for a case whose inputs are invalid. Eager torch must raise
            an error whose message matches it, and the export or the runtime must reject the
            inputs too. A missing translation or kernel does not count as a rejection.
        more_inputs: Additional input sets to run through the same exported model. Each must match
            `inputs` in tensor count, dtypes and ranks. An axis whose size differs between the
            input sets is exported as dynamic.
        prec: The tolerance of the `default` and `npu` rules, in [0, 1). The default is 1e-4.
        prec16: The tolerance for float16 and bfloat16 outputs, in [0, 1). The default is 1e-3,
            or 8e-3 for bfloat16 under the `default` rule.

    Raises:
        TypeError: `op` is not callable, or an input is not a tensor.
        ValueError: `name`, `raises`, `more_inputs`, `prec` or `prec16` is invalid.
    """

    name: str
    op: Callable[..., Any]
    inputs: Sequence[torch.Tensor]
    rule: str | None = None
    raises: str | None = None
    more_inputs: Sequence[Sequence[torch.Tensor]] = ()
    _: KW_ONLY
    prec: float | None = None
    prec16: float | None = None

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name and name == name.strip() and name.isprintable()):
            raise ValueError(
                "a case's name must be one line of printable text without leading or trailing "
                f"whitespace, got {name!r}"
            )
        if not callable(self.op):
            raise TypeError(f"case {name}: op must be callable, got {type(self.op).__name__}")
        if self.raises is not None:
            try:
                re.compile(self.raises)
            except (re.error, TypeError) as error:
                raise ValueError(
                    f"case {name}: raises must be a regular expression, "
                    f"got {self.raises!r}: {error}"
                ) from None
        for precision in (self.prec, self.prec16):
            if precision is not None and not 0 <= precision < 1:
                raise ValueError(f"case {name}: prec and prec16 must be in [0, 1), got {precision}")
        object.__setattr__(self, "inputs", self._to_tensor_tuple(self.inputs))
        object.__setattr__(self, "more_inputs", tuple(map(self._to_tensor_tuple, self.more_inputs)))
        if len({tuple((x.dtype, x.ndim) for x in input_set) for input_set in self.input_sets}) > 1:
            raise ValueError(
                f"case {name}: more_inputs must match inputs in count, dtype and rank, "
                "because one exported model runs all input sets"
            )

    def _to_tensor_tuple(self, values: Any) -> Tensors:
        values = values if isinstance(values, tuple | list) else (values,)
        for value in values:
            if not isinstance(value, torch.Tensor):
                raise TypeError(
                    f"case {self.name}: inputs must be tensors, got {type(value).__name__}; "
                    "bind other arguments in the op, as in lambda x: torch.add(x, 2)"
                )
        return tuple(values)

    @property
    def input_sets(self) -> list[Tensors]:
        """All input sets: `inputs`, followed by each item of `more_inputs`."""
        return [tuple(input_set) for input_set in (self.inputs, *self.more_inputs)]

    @property
    def dynamic_axes(self) -> tuple[tuple[int, ...], ...]:
        """For each input, the axes whose size differs between the input sets."""
        return tuple(map(find_dynamic_axes, zip(*self.input_sets, strict=True)))

    @property
    def weights(self) -> Tensors:
        """The parameters and buffers of `op`, or an empty tuple if it is not a module."""
        is_module = isinstance(self.op, torch.nn.Module)
        return (*self.op.parameters(), *self.op.buffers()) if is_module else ()  # type: ignore[attr-defined]

    @property
    def input_bytes(self) -> int:
        """The total size of all input sets, in bytes."""
        return sum(map(count_bytes, self.input_sets))


def find_dynamic_axes(values: Iterable[Any]) -> tuple[int, ...]:
    """Return the axes whose size differs between `values`: tensors of one rank, or numbers."""
    sizes_by_axis = zip(*(getattr(value, "shape", ()) for value in values), strict=True)
    return tuple(axis for axis, sizes in enumerate(sizes_by_axis) if len(set(sizes)) > 1)


def count_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Return the number of bytes that dense copies of `tensors` would occupy."""
    return sum(x.numel() * x.element_size() for x in tensors)
