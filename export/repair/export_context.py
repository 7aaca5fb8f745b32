"""Queries about the export in progress: its opset, default translations and FX graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from opparity.export.repair.torch_compat import get_fx_node

_NON_NEGATIVE_OPS = {"abs", "exp", "hardsigmoid", "relu", "relu6", "sigmoid", "softmax", "softplus"}
_CLAMP_OPS = {"clamp", "clamp_min", "hardtanh"}
_VALUE_PRESERVING_OPS = {
    *("_to_copy", "cat", "clone", "permute", "select", "slice", "squeeze", "transpose"),
    *("unsqueeze", "view", "max_pool1d", "max_pool2d", "max_pool3d"),
}


def get_current_opset() -> int:
    """Return the target opset, or 18 if that is lower. Valid only during translation."""
    return int(onnxscript.evaluator.default().opset.version)  # type: ignore[attr-defined]


def get_default_translations(op: Any, opset: int) -> Sequence[Callable[..., Any]]:
    """Return the default exporter's translations of `op`, in order of preference."""
    try:
        from opparity.export import batching_compat

        return batching_compat.get_default_translations(op, opset)
    except AttributeError, ImportError, TypeError:
        # torch's private registry has moved. It loads nearly all its translations from this one.
        from onnxscript.function_libs.torch_lib.registration import default_registry

        return default_registry[op.name()].overloads if op.name() in default_registry else []


def get_default_translation(op: Any) -> Callable[..., Any]:
    """Return the default exporter's preferred translation of `op`.

    Raises:
        NotImplementedError: `op` has no default translation.
    """
    if not (translations := get_default_translations(op, get_current_opset())):
        raise NotImplementedError("only or skip excludes the repair that handles these arguments")
    return translations[0]


def bind_op_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return all arguments of `op` by name, in schema order, with defaults filled in."""
    return {
        parameter.name: args[index]
        if index < len(args)
        else kwargs.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(op._schema.arguments)
    }


def unbind_op_arguments(op: Any, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Split `arguments`, given in schema order, into positional and keyword arguments."""
    pairs = list(zip(op._schema.arguments, arguments, strict=True))
    kwargs = {
        parameter.name: value
        for parameter, value in pairs
        if parameter.kwarg_only and value is not None
    }
    return [value for parameter, value in pairs if not parameter.kwarg_only], kwargs


def get_unpromoted_dtype(value: ir.Value) -> ir.DataType | None:
    """Return the dtype of the FX node that produced `value`, before type promotion."""
    node = _get_source_node(value)
    tensor_meta = node.meta.get("tensor_meta") if node else None
    return from_torch_dtype(tensor_meta.dtype) if tensor_meta else None


def get_python_float(operand: Any) -> float | None:
    """Return the Python float that the model passed as `operand`, or None if it passed none.

    This also recovers a float that type promotion has converted to a tensor.
    """
    node = (
        _get_source_node(operand.value)
        if isinstance(getattr(operand, "value", None), ir.Value)
        else None
    )
    # Type promotion passes only `dtype`. A `scalar_tensor` call in the model also has a `device`.
    if node and _get_op_name(node) == "scalar_tensor" and node.kwargs.keys() == {"dtype"}:
        operand = node.args[0]
    return operand if isinstance(operand, float) else None


def is_finite(value: ir.Value) -> bool:
    """Return whether `value` derives from integers, such as a uint8 image, and so is finite."""

    def is_integral(node: Node) -> bool:
        return not getattr(node.meta.get("val"), "dtype", torch.float32).is_floating_point

    return _is_derived_from(value, is_integral)


def is_non_negative(value: ir.Value) -> bool:
    """Return whether the graph guarantees that no element is below 0. NaN may still occur."""

    def has_non_negative_output(node: Node) -> bool:
        name, bound = _get_op_name(node), (*node.args, None, None)[1]
        has_non_negative_bound = (
            name in _CLAMP_OPS and isinstance(bound, int | float) and bound >= 0
        )
        return name in _NON_NEGATIVE_OPS or has_non_negative_bound

    return _is_derived_from(value, has_non_negative_output)


def is_sign_multiplied_by_abs(value: ir.Value) -> bool:
    """Return whether `sign(value)` is only ever multiplied by `abs(value)`, as in an LP pool."""

    def is_abs_of_source(node: Any) -> bool:
        node = _skip_promotion_casts(node)
        node = _skip_promotion_casts(node.args[0]) if _get_op_name(node) == "relu" else node
        return _get_op_name(node) == "abs" and _skip_promotion_casts(node.args[0]) is source

    def get_consumers(node: Node) -> list[Node]:
        return [
            consumer
            for user in node.users
            for consumer in (get_consumers(user) if _is_promotion_cast(user) else [user])
        ]

    source = _get_source_node(value)
    source = source and _skip_promotion_casts(source)
    sign_nodes = [
        user for user in (get_consumers(source) if source else ()) if _get_op_name(user) == "sign"
    ]
    sign_consumers = [consumer for sign in sign_nodes for consumer in get_consumers(sign)]
    return bool(sign_consumers) and all(
        _get_op_name(consumer) == "mul" and any(map(is_abs_of_source, consumer.all_input_nodes))
        for consumer in sign_consumers
    )


def is_size_of(size: Any, value: ir.Value, axis: int) -> bool:
    """Return whether the operand `size` is the size of the dynamic `axis` of `value`."""
    node = _get_source_node(size.value) if hasattr(size, "value") else None
    return bool(node and value.shape and str(node.meta.get("val")) == str(value.shape[axis]))


def get_memory_layout(value: ir.Value) -> tuple[list[int], Any]:
    """Return the axes of `value` from the largest stride to the smallest, and its storage offset.

    Raises:
        NotImplementedError: The elements are not adjacent in memory.
    """
    axes, node = list(range(len(value.shape or ()))), _get_source_node(value)
    example: Any = node.meta.get("val") if node else None
    if not hasattr(example, "stride"):  # A model input is contiguous.
        return axes, 0
    if not example.is_contiguous():
        axes.sort(key=lambda axis: -optimization_hint(example.stride(axis)))
    if not example.permute(axes).is_contiguous():
        raise NotImplementedError(
            "ONNX has no storage outside a tensor's elements; call contiguous() on the input"
        )
    return axes, example.storage_offset()


def _is_derived_from(value: ir.Value, is_origin: Callable[[Node], bool]) -> bool:
    """Return whether all elements of `value` come from FX nodes that satisfy `is_origin`.

    The search follows only ops that copy, rearrange or select elements.
    """

    @cache
    def is_derived(node: Any) -> bool:
        if not isinstance(node, Node):
            return False
        if is_origin(node):
            return True
        # A cast to 16 bits may overflow.
        is_downcast = getattr(node.kwargs.get("dtype"), "itemsize", 4) < 4
        operand: Any = (
            node.args[0]
            if _get_op_name(node) in _VALUE_PRESERVING_OPS and not is_downcast
            else None
        )
        return all(map(is_derived, operand)) if isinstance(operand, list) else is_derived(operand)

    return is_derived(_get_source_node(value))


def _get_source_node(value: ir.Value) -> Node | None:
    producer = value.producer()
    return get_fx_node(producer) if producer else None


def _get_op_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _is_promotion_cast(node: Node) -> bool:
    """Return whether `node` is a cast that the exporter's type promotion inserted."""
    return _get_op_name(node) == "convert_element_type"


def _skip_promotion_casts(node: Any) -> Any:
    return _skip_promotion_casts(node.args[0]) if _is_promotion_cast(node) else node
