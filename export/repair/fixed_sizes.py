"""Detection of size arguments that were specialized where `dynamic-capture` cannot apply."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opparity.export.repair import export_context

_SIZE_ARGUMENTS = ("kernel_size", "stride", "padding", "dilation", "output_size", "size", "step")


def check_size_arguments(program: ExportedProgram, check_root: bool) -> None:
    """Raise if a size argument of a pool or `unfold` was specialized to the example's value.

    torch records the specialization as a guard such as `width // 2 == 4`, which the exporter drops.

    Args:
        program: The decomposed program.
        check_root: Whether to check the root graph in addition to the control-flow subgraphs.

    Raises:
        torch.onnx.OnnxExporterError: The model would be wrong at other sizes.
    """
    expressions = dict(_iterate_fixed_expressions(program))
    for name, module in program.graph_module.named_modules() if expressions else ():
        if isinstance(module, GraphModule) and (name or check_root):
            for op, parameter, size in _iterate_size_arguments(module):
                if size in expressions:
                    raise torch.onnx.OnnxExporterError(
                        f"torch.export fixed {parameter} of {op} to {size}, the example's value of "
                        f"{expressions[size]}, so the model would be wrong at other sizes. "
                        "Pass the module instead of an ExportedProgram, call the op outside "
                        "control flow, or pass skip='dynamic-capture' to accept the fixed value."
                    )


def _iterate_fixed_expressions(program: ExportedProgram) -> Iterator[tuple[int, Any]]:
    """Yield the value and the expression of each guard `expression == value` on dynamic sizes."""
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes = (size for example in examples for size in getattr(example, "shape", [example]))
    dynamic_sizes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    symbols = {symbol for size in dynamic_sizes for symbol in size.expr.free_symbols}
    if not symbols:
        return
    shape_env: Any = dynamic_sizes[0].shape_env
    assertions = (
        assertion for group in shape_env.deferred_runtime_asserts.values() for assertion in group
    )
    for guard in (*shape_env.guards, *assertions):
        condition = guard.expr
        # Broadcasting and parity tests give `== 1`, which is also the default of most arguments.
        is_fixed = condition.is_Equality and condition.rhs.is_Integer and condition.rhs > 1
        if is_fixed and condition.free_symbols & symbols:
            yield int(condition.rhs), condition.lhs


def _iterate_size_arguments(module: GraphModule) -> Iterator[tuple[Any, str, int]]:
    """Yield the op, the parameter and the value of each constant size of a pool or `unfold`."""
    for node in module.graph.nodes:
        op = node.target
        if hasattr(op, "_schema") and ("pool" in str(op) or op is torch.ops.aten.unfold.default):
            arguments = export_context.bind_op_arguments(op, node.args, node.kwargs)
            for parameter in _SIZE_ARGUMENTS:
                value = arguments.get(parameter)
                sizes = value if isinstance(value, list | tuple) else [value]
                yield from ((op, parameter, size) for size in sizes if isinstance(size, int))
