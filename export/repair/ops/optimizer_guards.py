"""Repairs of the exporter's optimizer. Each guard returns True to block a matched rewrite."""

from collections.abc import Mapping, Sequence
from math import copysign, inf, isnan
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opparity.export.repair.registry import register_guard

Nodes = Sequence[ir.Node]

# Each op's exact identity element. That of Add is -0.0, because `x + 0.0` turns -0.0 into 0.0.
_IDENTITY_ELEMENTS = {"Add": -0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}


def _get_constant(value: ir.Value | None) -> NDArray[np.float64] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().astype(np.float64)


@register_guard("dropped-constant", "Add Sub Mul Div")
def is_dropping_constant(nodes: Nodes) -> bool:
    """Block the removal of a constant operand that is not exactly the op's identity element.

    Without this repair:
        The optimizer removes a multiplication by a constant near 1 and an addition of a constant
        near 0, whether the constant is a number or a tensor: `x * 1.000005` becomes `x`.
    """
    node, identity = nodes[0], _IDENTITY_ELEMENTS[nodes[0].op_type]

    def is_identity(value: ir.Value | None) -> bool:
        constant = _get_constant(value)
        if value is None or constant is None or constant.size != 1 or constant.item() != identity:
            return False
        is_float = value.dtype is None or value.dtype.is_floating_point()
        return not is_float or copysign(1, constant.item()) == copysign(1, identity)

    operands = node.inputs if node.op_type in ("Add", "Mul") else node.inputs[1:]
    return len(nodes) == 1 and not any(map(is_identity, operands))


@register_guard("fused-bounds", "Clip Relu")
def is_unsafe_clamp_fusion(nodes: Nodes) -> bool:
    """Block the fusion of clamps if it changes the result or overwrites another node's bounds.

    Without this repair:
        The optimizer fuses two clamps whose ranges do not overlap: `x.clamp(-5, -2).relu()` gives
        -2.
    """
    bounds = [_get_bounds(node) for node in reversed(nodes)]
    lows, highs = zip(*bounds, strict=True)
    fused_range = [(max(lows), min(highs))]
    # Clamps that agree on both infinities agree on all numbers.
    is_different = any(
        _apply_clamps(infinity, bounds) != _apply_clamps(infinity, fused_range)
        for infinity in (-inf, inf)
    )
    return is_different or any(map(isnan, (*lows, *highs))) or _has_name_collision(nodes)


def _apply_clamps(number: float, bounds: Sequence[tuple[float, float]]) -> float:
    for low, high in bounds:
        number = min(max(number, low), high)
    return number


def _get_bounds(node: ir.Node) -> tuple[float, float]:
    if node.op_type == "Relu":
        return 0, inf
    low, high, *_ = (*map(_get_constant, node.inputs[1:]), None, None)
    return -inf if low is None else low.item(), inf if high is None else high.item()


@register_guard("fused-extremes", "Max Min")
def is_unsafe_min_max_fusion(nodes: Nodes) -> bool:
    """Block the fusion of Max and Min if it changes the result or overwrites another's bounds.

    Without this repair:
        The optimizer fuses a `maximum` and a `minimum` into a `Clip`, which loses the axes of their
        constants, or a NaN among those constants.
    """
    operand = nodes[-1].inputs[0]
    rank = 0 if operand is None or operand.shape is None else len(operand.shape)
    bounds = [
        bound
        for node in nodes
        for bound in map(_get_constant, node.inputs[1:])
        if bound is not None
    ]
    is_clip = len({node.op_type for node in nodes}) > 1
    is_lossy = any(bound.ndim > rank or np.isnan(bound).any() for bound in bounds)
    return (is_clip and is_lossy) or _has_name_collision(nodes)


def _has_name_collision(nodes: Nodes) -> bool:
    """Return whether fusing `nodes` would overwrite a bound that another node uses.

    A fusion names its bounds after its input, so two fusions on the same input collide.
    """
    graph = nodes[0].graph
    names = (value.name for node in nodes if (value := node.inputs[0]) is not None)
    initializers: Mapping[str, ir.Value] = graph.initializers if graph is not None else {}
    bounds = (initializers.get(f"{name}_{suffix}") for name in names for suffix in ("min", "max"))
    return any(
        user not in nodes for bound in bounds if bound is not None for user in bound.consumers()
    )


@register_guard("dropped-accumulation", "ScatterND")
def is_dropping_accumulation(nodes: Nodes) -> bool:
    """Block rewrites of a ScatterND node that has a reduction.

    Without this repair:
        The optimizer treats `index_put` with `accumulate=True` on all rows as a plain copy.
    """
    return nodes[0].attributes.get_string("reduction", "none") != "none"


@register_guard("dropped-reshapes", "Reshape MatMul")
def is_dropping_needed_reshapes(nodes: Nodes) -> bool:
    """Block the removal of the reshapes around a product unless they only regroup whole matrices.

    Without this repair:
        The optimizer removes the reshapes around a matrix product wherever the shapes still fit,
        even if they change which elements form a row.
    """
    if (product := next((node for node in nodes if node.op_type == "MatMul"), None)) is None:
        return False
    operands: Any = product.inputs
    sources = [x.producer().inputs[0] if x.producer() in nodes else x for x in operands]
    a, b, new_a, new_b = (tuple(x.shape or ()) for x in (*sources, *operands))
    has_one_right_matrix = b[-2:] == new_b[-2:] and set(b[:-2]) <= {1}
    if has_one_right_matrix:
        return a[-1:] != new_a[-1:]
    has_same_batches = set(a[:-2]) <= {1} or (a[:-2] == b[:-2] and new_a[:-2] == new_b[:-2])
    return not (has_same_batches and (a[-2:], b[-2:]) == (new_a[-2:], new_b[-2:]))


@register_guard("inferred-size", "Reshape")
def is_inferring_size_of_empty(nodes: Nodes) -> bool:
    """Block rewrites of a Reshape whose result has an empty axis and a dynamic one.

    Without this repair:
        The optimizer writes the dynamic size of a reshape as -1, which is invalid beside an empty
        axis, as in an empty cache.
    """
    shape = nodes[0].outputs[0].shape
    return shape is not None and 0 in shape.dims and not shape.is_static()


@register_guard("failed-folding", "")
def is_failed_folding(nodes: Nodes) -> bool:
    """Leave a node unfolded if constant folding raises on it.

    Without this repair:
        An error while the optimizer folds a node fails the export, as for a `split` into chunks of
        a dynamic size.
    """
    # Never called: folding has no rules to block. `optimize_model` looks this repair up by name.
    return False


@register_guard("dynamic-irfft", "")
def is_dynamic_irfft(nodes: Nodes) -> bool:
    """Return whether the node is an inverse real FFT of a dynamic length, whose shape is unknown.

    Without this repair:
        Shape inference gives an `irfft` or `hfft` of a dynamic length the length of its input, so
        onnxruntime may fail when it reuses a buffer.
    """
    # `optimize_model` looks this repair up by name, and calls it after each node's shape inference.
    (node,) = nodes
    return (
        node.op_type == "DFT"
        and all(node.attributes.get_int(name, 0) for name in ("inverse", "onesided"))
        and any(value is not None and _get_constant(value) is None for value in node.inputs[1:2])
    )
