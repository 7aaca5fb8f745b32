"""The `Repair` record, and the decorators that register repairs.

A repair function's docstring has a summary line, and then a section "Without this repair:" that
describes the exporter's fault. That section becomes `Repair.description`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch


class RepairStage(Enum):
    """The export stage at which a repair applies. Only translations work without `to_onnx`."""

    CAPTURE = auto()
    DECOMPOSITION = auto()
    TRANSLATION = auto()
    OPTIMIZATION = auto()


@dataclass(frozen=True)
class Repair:
    """One fault of the default exporter, and the function that fixes it."""

    name: str
    """The public name, as used in `only`, `skip` and the model's metadata."""
    description: str
    """The description of the fault, as listed in docs/repairs.md."""
    stage: RepairStage
    function: Callable[..., Any]
    targets: Sequence[Any]
    """Torch function names, torch ops or ONNX op types, depending on `stage`."""
    is_wrapper: bool = False
    """Whether the translation runs before the op's other repairs, and delegates to them."""
    for_non_finite: bool = False
    """Whether only NaN and infinities need the repair."""
    for_edge_values: bool = False
    """Whether the default translation is correct except for edge values, as near an overflow."""
    on_aten_ops: bool = False
    """Whether the rewrite also applies to the ATen ops that have the names in `targets`."""


REPAIRS: dict[str, Repair] = {}
CUSTOM_OPS: dict[Any, Repair] = {}
"""The translations of the `opparity::` ops, which only rewrites emit."""


def register_translation[Function: Callable[..., Any]](
    name: str,
    ops: str,
    is_wrapper: bool = False,
    for_non_finite: bool = False,
    for_edge_values: bool = False,
) -> Callable[[Function], Function]:
    """Return a decorator that registers a replacement for the translation of `ops`.

    The decorated function takes an `OpCall`, then all of the op's arguments in schema order.

    Args:
        name: The repair's public name.
        ops: Space-separated op names, such as `"div.Tensor prims::sum"`. The namespace defaults to
            `aten`, and the overload to `default`.
        is_wrapper: The function only adapts arguments or results, and delegates to the other
            repairs of the op, before which it runs.
        for_non_finite: Only NaN and infinities need the repair, so `finite=True` omits it.
        for_edge_values: Only edge values need the repair, so it may be omitted at a low opset.
    """
    targets = list(map(_resolve_op, ops.split()))
    return _make_decorator(
        name, RepairStage.TRANSLATION, targets, is_wrapper, for_non_finite, for_edge_values
    )


def register_rewrite[Function: Callable[..., Any]](
    name: str, function_names: str, on_aten_ops: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that registers a replacement for torch calls during graph capture.

    The decorated function takes the torch function, then the call's arguments. It returns the
    call's result, or None to leave the call unchanged. A call whose arguments do not bind to its
    signature is also left unchanged.

    Args:
        name: The repair's public name.
        function_names: Space-separated names of torch functions and tensor methods.
        on_aten_ops: Also apply while torch decomposes a captured graph, which covers an
            `ExportedProgram` and control-flow subgraphs.
    """
    return _make_decorator(
        name, RepairStage.CAPTURE, function_names.split(), on_aten_ops=on_aten_ops
    )


def register_decomposition[Function: Callable[..., Any]](
    name: str, ops: str
) -> Callable[[Function], Function]:
    """Return a decorator that registers a replacement for `ops` in terms of other torch ops.

    It applies to the ops of the captured graph, while torch decomposes it, and to the ATen ops that
    another such replacement calls. It does not see an op that torch's own decompositions emit.

    The decorated function takes the op, then all of its arguments in schema order. It returns the
    op's result, or None to leave the call unchanged. For an in-place op, the result is then copied
    to the first argument. The result of a view must be a view too, as the model may write to it.

    Args:
        name: The repair's public name.
        ops: Space-separated op names, as in `register_translation`.
    """
    return _make_decorator(name, RepairStage.DECOMPOSITION, list(map(_resolve_op, ops.split())))


def register_guard[Function: Callable[..., Any]](
    name: str, op_types: str
) -> Callable[[Function], Function]:
    """Return a decorator that registers a guard against incorrect optimizer rewrites.

    The decorated function takes the nodes that a rewrite rule matched, in reverse graph order. It
    returns True to block the rewrite.

    Args:
        name: The repair's public name.
        op_types: Space-separated ONNX op types. The guard runs only if every matched node has one
            of them.
    """
    return _make_decorator(name, RepairStage.OPTIMIZATION, op_types.split())


def register_custom_op[Function: Callable[..., Any]](name: str) -> Callable[[Function], Function]:
    """Return a decorator that registers the translation of the custom op `opparity::{name}`.

    The decorated function has the signature that `register_translation` describes.
    """

    def register_function(function: Function) -> Function:
        op = _resolve_op(f"opparity::{name}")
        CUSTOM_OPS[op] = Repair("", "", RepairStage.TRANSLATION, function, [op])
        return function

    return register_function


def _make_decorator[Function: Callable[..., Any]](
    name: str, stage: RepairStage, targets: Sequence[Any], *flags: bool, **keyword_flags: bool
) -> Callable[[Function], Function]:
    def register_function(function: Function) -> Function:
        _summary, _, body = (function.__doc__ or "").partition("Without this repair:")
        description = " ".join(body.split())
        REPAIRS[name] = Repair(name, description, stage, function, targets, *flags, **keyword_flags)
        return function

    return register_function


def _resolve_op(name: str) -> Any:
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")
