"""The torch function mode that applies repairs during graph capture and decomposition."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.overrides import TorchFunctionMode

from opparity.export.repair.export_context import bind_op_arguments
from opparity.export.repair.registry import Repair
from opparity.export.repair.torch_compat import HigherOrderOperator, OpOverloadPacket

_FUNCTION_TYPES = (BuiltinFunctionType, FunctionType, MethodDescriptorType)
_CONTROL_FLOW_OPS = {"cond", "while_loop", "scan", "map_impl"}


class RewriteMode(TorchFunctionMode):
    """A mode that dispatches calls of torch functions to the rewrites registered for them.

    Attributes:
        buffer_rank_changed: Whether a call has changed the rank of its `out=` buffer.
    """

    def __init__(
        self, repairs: Iterable[tuple[Repair, Any]], on_applied: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._on_applied, self.buffer_rank_changed = on_applied, False
        self._repairs_by_function: dict[Any, list[Repair]] = defaultdict(list)
        for repair, target in repairs:  # A rewrite's target is a name, a decomposition's an op.
            self._repairs_by_function[target].append(repair)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # If torch falls back to strict capture, Dynamo must not trace the repair code itself.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if isinstance(func, HigherOrderOperator) and func.name() in _CONTROL_FLOW_OPS:
            return func(*map(self._extend_to_subgraph, args), **kwargs)
        function = getattr(func, "overloadpacket", func)
        for repair in self._find_rewrites(function):
            if _can_bind_arguments(repair.function, function, *args, **kwargs):
                result = repair.function(function, *args, **kwargs)
                if result is not None:
                    self._on_applied(repair.name)
                    return result
        for repair in self._repairs_by_function.get(func, ()):
            with self:
                result = repair.function(func, *bind_op_arguments(func, args, kwargs).values())
            if result is not None:
                self._on_applied(repair.name)
                is_in_place = function.__name__.endswith("_")
                return args[0].copy_(result) if is_in_place else result
        buffer = kwargs.get("out")
        rank = buffer.ndim if isinstance(buffer, torch.Tensor) else None
        result = func(*args, **kwargs)
        self.buffer_rank_changed |= rank is not None and buffer.ndim != rank
        return result

    def may_replace(self, node: Node) -> bool:
        """Return whether a rewrite or a decomposition is registered for the op of `node`."""
        packet = getattr(node.target, "overloadpacket", None)
        return packet is not None and bool(
            node.target in self._repairs_by_function or self._find_rewrites(packet)
        )

    def _find_rewrites(self, function: Any) -> list[Repair]:
        if isinstance(function, OpOverloadPacket) and str(function).startswith("aten."):
            return [
                repair
                for repair in self._repairs_by_function.get(function.__name__, ())
                if repair.on_aten_ops
            ]
        is_torch_function = isinstance(function, _FUNCTION_TYPES) and _is_defined_in_torch(function)
        return self._repairs_by_function.get(function.__name__, []) if is_torch_function else []

    def _extend_to_subgraph(self, argument: Any) -> Any:
        """Wrap a control-flow subgraph so that it runs in this mode, which torch suspends for it.

        Any other argument, and a subgraph with no op to rewrite, is returned unchanged.
        """
        if not isinstance(argument, GraphModule):
            return argument
        graphs = (module.graph for module in argument.modules() if isinstance(module, GraphModule))
        if not any(self.may_replace(node) for graph in graphs for node in graph.nodes):
            return argument

        def run_subgraph(*operands: Any) -> Any:
            with self:
                return Interpreter(argument).run(*operands)

        return run_subgraph


def _is_defined_in_torch(func: Any) -> bool:
    return str(getattr(func, "__module__", None) or "torch").partition(".")[0] == "torch"


def _can_bind_arguments(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
