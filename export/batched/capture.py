"""Capture of many modules as one program, omitting any module that raises."""

from collections.abc import Mapping

import torch

from opparity.export import batching_compat
from opparity.export.batched.partition import Subgraph, get_module_name, partition_graph
from opparity.export.request import ExportRequest, RequestCallback


def capture_subgraphs(
    requests: Mapping[int, ExportRequest], on_request: RequestCallback
) -> dict[int, Subgraph]:
    """Capture `requests` as one program, and return their subgraphs by key.

    A request is omitted if its module raises, or if its subgraph may differ from an unbatched
    capture. An exception from outside a module's `forward` propagates.
    """
    output_counts: dict[int, int] = {}

    # Export restores a module's attributes after tracing, so the counts are in a closure.
    class BatchModule(torch.nn.ModuleDict):
        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            outputs: list[torch.Tensor] = []
            remaining_inputs = iter(inputs)
            for key, request in requests.items():
                on_request(key)
                module_inputs = [next(remaining_inputs) for _ in request.inputs]
                module_outputs = _call_module(self[get_module_name(key)], module_inputs, request)
                output_counts[key] = len(module_outputs)
                outputs += module_outputs
            on_request(None)
            return tuple(outputs)

    modules = {get_module_name(key): request.make_module() for key, request in requests.items()}
    inputs = tuple(
        tensor for request in requests.values() for tensor in request.make_example_inputs()
    )
    # Unlike DYNAMIC, AUTO lets the capture specialize one module's axis without failing the batch.
    axes_per_input = [axes for request in requests.values() for axes in request.dynamic_axes]
    shapes = (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in axes_per_input),)
    program = batching_compat.capture_program(
        BatchModule(modules).eval(), inputs, shapes if any(axes_per_input) else None
    )
    input_counts = {key: len(request.inputs) for key, request in requests.items()}
    subgraphs = partition_graph(program, input_counts, output_counts)
    return {
        key: subgraph
        for key, subgraph in subgraphs.items()
        if _is_equivalent_to_unbatched(subgraph, requests[key])
    }


def _call_module(
    module: torch.nn.Module, inputs: list[torch.Tensor], request: ExportRequest
) -> tuple[torch.Tensor, ...]:
    """Return the outputs of `module`, or an empty tuple if it raises or resizes a static input."""
    outputs: tuple[torch.Tensor, ...] = ()
    with batching_compat.suppress_capture_errors():
        outputs = module(*inputs)
    for traced, original in zip(inputs, request.inputs, strict=True):
        if not request.is_dynamic and traced.shape != original.shape:
            traced.resize_(original.shape)  # Otherwise the whole capture fails.
            outputs = ()
    return outputs


def _is_equivalent_to_unbatched(subgraph: Subgraph, request: ExportRequest) -> bool:
    """Return whether `subgraph` has outputs, is self-contained and keeps every dynamic axis."""
    if not (subgraph.outputs and subgraph.is_self_contained(len(request.inputs))):
        return False
    pairs = zip(subgraph.user_inputs, request.dynamic_axes, strict=True)
    sizes = (node.meta["val"].shape[axis] for node, axes in pairs for axis in axes)
    ranges = subgraph.program.range_constraints
    return all(
        isinstance(size, torch.SymInt)
        and size.node.expr in ranges
        and not ranges[size.node.expr].is_singleton()
        for size in sizes
    )
