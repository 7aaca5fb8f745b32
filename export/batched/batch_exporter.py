"""The batched export pipeline.

The modules are captured as one graph, which is partitioned into one subgraph per module. The
subgraphs that need decomposition are decomposed together. Each is then translated and optimized
separately, so that an unsupported op fails only its own request. A request that cannot be batched
is omitted, and the caller exports it unbatched.
"""

import logging
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph, Node
from torch.fx.traceback import get_current_meta

from opparity.export import batching_compat
from opparity.export.batched.capture import capture_subgraphs
from opparity.export.batched.partition import (
    Subgraph,
    find_owner_key,
    merge_subgraphs,
    partition_graph,
)
from opparity.export.errors import classify_export_error
from opparity.export.exporters import REPAIRED, Exporter, import_repairs
from opparity.export.repair.opsets import OpsetConversionError, get_translation_opset
from opparity.export.request import ExportOutcome, ExportRequest, RequestCallback, to_export_outcome

if TYPE_CHECKING:
    from opparity.export.repair.repair_set import RepairSet

Requests = Mapping[int, ExportRequest]
Subgraphs = Mapping[int, Subgraph]

_logger = logging.getLogger(__name__)


class BatchExporter:
    """The dynamo exporter at one opset, with a translation registry that is built once."""

    def __init__(
        self, exporter: Exporter, opset: int | None, repair_set: RepairSet | None = None
    ) -> None:
        self._repair_set = (
            (repair_set or import_repairs().RepairSet()) if exporter.applies_repairs else None
        )
        self._make_capture_mode = (
            self._repair_set.make_capture_mode if self._repair_set else nullcontext
        )
        self._registry = batching_compat.build_registry(
            opset, self._repair_set.build_table() if self._repair_set else {}
        )
        self._opset, self._translations = opset, batching_compat.list_translations()
        self._translation_opset = get_translation_opset(opset) if self._repair_set else opset

    def is_stale(self) -> bool:
        """Return whether the translations registered with onnxscript changed since construction."""
        return batching_compat.list_translations() != self._translations

    def export(self, module: torch.nn.Module, args: tuple[Any, ...], **options: Any) -> Any:
        """Export `module` like `torch.onnx.export` or `to_onnx`, reusing the registry."""
        export = partial(
            batching_compat.export_with_registry,
            self._registry,
            self._translation_opset,
            module,
            args,
            **options,
        )
        if self._repair_set is None:
            return export()
        self._repair_set.applied_names.clear()
        program = self._repair_set.translate_model(
            partial(export, optimize=False, input_names=None), module
        )
        try:
            self._repair_set.finalize_program(program, self._opset)
        except OpsetConversionError as error:
            if not (fallback := self._repair_set.make_fallback(error)):
                raise
            return BatchExporter(REPAIRED, self._opset, fallback[0]).export(module, args, **options)
        import_repairs().torch_compat.rename_interface(
            program.model, options.get("input_names"), None
        )
        return program

    def _optimize_program(self, program: Any) -> None:
        if self._repair_set is None:
            program.optimize()
        else:
            self._repair_set.finalize_program(program, self._opset)

    def export_batch(
        self, requests: Requests, on_request: RequestCallback
    ) -> Iterator[tuple[int, ExportOutcome]]:
        """Yield `(key, outcome)` pairs. The caller must export any omitted request unbatched."""
        on_request = (
            self._repair_set.track_applied_per_request(on_request)
            if self._repair_set
            else on_request
        )
        # torch captures some ops differently if any size is dynamic, so static and dynamic
        # requests go in separate batches.
        for is_dynamic in (False, True):
            batch = {
                key: request
                for key, request in requests.items()
                if request.is_dynamic == is_dynamic and not request.expects_error
            }
            for subgraphs in self._capture_requests(batch, on_request):
                for key, subgraph in self._lower_subgraphs(subgraphs, on_request):
                    on_request(key)
                    if outcome := self._translate_subgraph(subgraph, requests[key]):
                        yield key, outcome

    def _capture_requests(
        self, requests: Requests, on_request: RequestCallback
    ) -> Iterator[Subgraphs]:
        """Yield the subgraphs of one capture. If it fails, bisect `requests` and retry."""
        on_request(None)
        try:
            with self._make_capture_mode():
                subgraphs = capture_subgraphs(requests, on_request) if requests else {}
        except Exception:
            for half in _bisect_keys(list(requests)):
                yield from self._capture_requests({key: requests[key] for key in half}, on_request)
        else:
            yield subgraphs

    def _lower_subgraphs(
        self, subgraphs: Subgraphs, on_request: RequestCallback
    ) -> Iterator[tuple[int, Subgraph]]:
        """Yield each subgraph ready for translation, decomposing only those that need it."""
        undecomposed, mode = {}, self._repair_set and self._repair_set.make_capture_mode()
        for key, subgraph in subgraphs.items():
            if any(map(batching_compat.is_recurrent, subgraph.nodes)):
                continue
            if not (mode and any(map(mode.may_replace, subgraph.nodes))) and (
                batching_compat.is_decomposed(subgraph.nodes, subgraph.outputs, self._registry)
            ):
                yield key, subgraph
            elif not any(map(batching_compat.fails_decomposition, subgraph.nodes)):
                undecomposed[key] = subgraph
        yield from self._decompose_subgraphs(undecomposed, on_request)

    def _decompose_subgraphs(
        self, subgraphs: Subgraphs, on_request: RequestCallback
    ) -> Iterator[tuple[int, Subgraph]]:
        """Decompose `subgraphs` together. If that fails, retry in smaller groups."""
        if not subgraphs:
            return
        on_request(None)
        input_counts = {key: len(subgraph.user_inputs) for key, subgraph in subgraphs.items()}
        output_counts = {key: len(subgraph.outputs) for key, subgraph in subgraphs.items()}
        merged = merge_subgraphs(subgraphs.values())
        try:
            with self._make_decomposition_mode(on_request):
                program = batching_compat.decompose_subgraph(
                    merged.program, *merged.to_graph(), self._registry
                )
            decomposed = partition_graph(program, input_counts, output_counts)
        except Exception as error:
            groups = _regroup_keys(list(subgraphs), _find_failing_requests(error))
        else:
            yield from (
                (key, subgraph)
                for key, subgraph in decomposed.items()
                if subgraph.is_self_contained(input_counts[key])
            )
            return
        for group in groups:
            yield from self._decompose_subgraphs({key: subgraphs[key] for key in group}, on_request)

    def _make_decomposition_mode(self, on_request: RequestCallback) -> AbstractContextManager[Any]:
        """Return the repairs' mode, which records each repair for the request that it changes."""
        if (repair_set := self._repair_set) is None:
            return nullcontext()

        def record_repair(name: str) -> None:
            on_request(find_owner_key(get_current_meta()))
            repair_set.applied_names.add(name)
            on_request(None)

        return repair_set.make_capture_mode(record_repair)

    def _translate_subgraph(
        self, subgraph: Subgraph, request: ExportRequest
    ) -> ExportOutcome | None:
        """Return the outcome of `request`, or None if it must be exported unbatched."""
        try:
            model = batching_compat.translate_subgraph(
                subgraph.program,
                *subgraph.to_graph(),
                registry=self._registry,
                opset=self._translation_opset,
                optimize=self._optimize_program,
                input_names=request.input_names,
            )
        except OpsetConversionError as error:
            # A fallback repair set needs another registry, so the request is exported unbatched.
            return (
                None
                if self._repair_set and self._repair_set.make_fallback(error)
                else classify_export_error(error)
            )
        except torch.onnx.OnnxExporterError as error:
            return classify_export_error(error)
        except Exception:
            _logger.info(
                "Batched translation failed; exporting the request unbatched", exc_info=True
            )
            return None  # Not an exporter error, so partitioning may have caused it.
        return to_export_outcome(model, self._opset)


def _bisect_keys(keys: list[int]) -> list[list[int]]:
    """Return the two halves of `keys`, or no groups for fewer than two keys."""
    return [keys[: len(keys) // 2], keys[len(keys) // 2 :]] if len(keys) > 1 else []


def _regroup_keys(keys: list[int], failing_keys: set[int | None]) -> list[list[int]]:
    """Return the groups to retry after `keys` failed: all but `failing_keys`, or else two halves.

    Every group is smaller than `keys`, so the retries terminate.
    """
    remaining_keys = [key for key in keys if key not in failing_keys]
    return [remaining_keys] if len(remaining_keys) < len(keys) else _bisect_keys(keys)


def _find_failing_requests(error: Exception) -> set[int | None]:
    """Return the request keys of the FX nodes that probably caused `error`.

    These are the nodes that an FX pass in the traceback was visiting (its local variable `n`), and
    all calls of a mutating op that the message names, because an op that cannot be functionalized
    fails at every call. A false positive is only exported unbatched.
    """
    op_names = set(re.findall(r"(?:aten|prims)(?:::|\.)(\w+)", str(error).partition("\n")[0]))
    nodes: list[Node] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(node := frame.f_locals.get("n"), Node):
            nodes.append(node)
        nodes += [
            graph_node
            for graph in _find_local_graphs(frame)
            for graph_node in graph.nodes
            if _get_mutating_op_name(graph_node) in op_names
        ]
    return {find_owner_key(node.meta) for node in nodes}


def _find_local_graphs(frame: FrameType) -> list[Graph]:
    return [value for value in frame.f_locals.values() if isinstance(value, Graph)]


def _get_mutating_op_name(node: Node) -> str | None:
    """Return the name of the op that `node` calls if it mutates an input, otherwise None."""
    schema = getattr(node.target, "_schema", None)
    return schema.name.partition("::")[2] if schema and schema.is_mutable else None
