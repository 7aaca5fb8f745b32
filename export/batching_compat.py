"""The individual stages of `torch.onnx.export`, with every private import that batching needs.

Nothing is patched: these functions call the exporter's own functions in the original order. Any
release may move those, so import this module only where an import failure has a fallback.
"""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import onnx
import onnxscript
import torch
import torch.export._trace  # Otherwise every worker imports it in its first capture.
import torch.fx.config
import torch.fx.experimental._config as shape_config
from onnxscript.function_libs.torch_lib.registration import default_registry
from torch._decomp import decomposition_table
from torch._export.utils import _check_valid_to_preserve, _is_cia_op
from torch._ops import OpOverload
from torch.export import (
    ExportedProgram,
    ExportGraphSignature,
    ModuleCallEntry,
    ModuleCallSignature,
)
from torch.export.exported_program import (
    _decompose_exported_program,
    _split_decomp_table_to_cia_and_python_decomp,
)
from torch.export.graph_signature import OutputSpec
from torch.fx import Graph, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.onnx._constants import ONNX_DEFAULT_OPSET
from torch.onnx._internal._lazy_import import onnxscript_apis  # type: ignore[attr-defined]
from torch.onnx._internal.exporter._capture_strategies import CAPTURE_STRATEGIES
from torch.onnx._internal.exporter._constants import TORCHLIB_OPSET
from torch.onnx._internal.exporter._core import _exported_program_to_onnx_program, export
from torch.onnx._internal.exporter._decomp import (
    create_onnx_friendly_decomposition_table,
    get_onnx_implemented_overloads,
)
from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag
from torch.onnx._internal.exporter._fx_passes import (
    decompose_with_registry,
    remove_assertion_nodes,
)
from torch.onnx._internal.exporter._ir_passes import rename_inputs
from torch.onnx._internal.exporter._registration import OnnxDecompMeta, _get_overload
from torch.onnx._internal.exporter._registration import ONNXRegistry as Registry
from torch.onnx._internal.exporter._torchlib._torchlib_registry import get_torchlib_ops
from torch.onnx._internal.fx.passes.type_promotion import InsertTypePromotion, TypePromotionTable
from torch.utils._pytree import tree_structure

TranslationTable = Mapping[Any, Callable[..., Any]]

IS_TESTED = torch.__version__.startswith(("2.13.", "2.14.", "2.16."))
IS_TESTED &= onnxscript.__version__.startswith("0.7.")
"""Whether it is known which exporter steps can be skipped on the installed releases."""

_PROMOTION_RULES = TypePromotionTable()
_RECURRENT_OPS = {"gru", "lstm", "rnn_relu", "rnn_tanh"}


def _resolve_opset(opset: int | None) -> int:
    return ONNX_DEFAULT_OPSET if opset is None else opset


def build_registry(opset: int | None, table: TranslationTable) -> Registry:
    """Return a copy of the default translation registry for `opset`, extended with `table`.

    The default registry is cached, because building it takes most of an unbatched export's time.
    """
    registry = copy.copy(
        _get_default_registry(max(_resolve_opset(opset), TORCHLIB_OPSET), list_translations())
    )
    registry.functions = {op: list(entries) for op, entries in registry.functions.items()}
    for op, translation in table.items():
        registry.register_op(op, translation)
    return registry


def list_translations() -> tuple[object, ...]:
    """Return the translations currently registered with onnxscript, including a user's."""
    import_module("onnxscript.function_libs.torch_lib.ops")  # This fills `default_registry`.
    return tuple(
        function
        for registered in default_registry.values()
        for function in (*registered.overloads, *registered.complex)
    )


_registries: dict[int, tuple[object, Registry]] = {}


def _get_default_registry(opset: int, translations: object = None) -> Registry:
    """Return the cached default registry for `opset`.

    It is rebuilt if `translations` is set and differs from the translations that it was built from.
    """
    if opset not in _registries or translations not in (None, _registries[opset][0]):
        registry = (
            build_registry_without_signatures(opset)
            if IS_TESTED
            else Registry.from_torchlib(opset_version=opset)
        )
        _registries[opset] = list_translations(), registry
    return _registries[opset][1]


def build_registry_without_signatures(opset: int) -> Registry:
    """Return the equivalent of `Registry.from_torchlib`, without the translations' signatures.

    `from_torchlib` parses the source of every translation to infer them. That is unnecessary,
    because the exporter infers a missing signature on demand.
    """
    list_translations()
    entries = list(get_torchlib_ops())
    for name, registered in default_registry.items():
        if not name.startswith("internal::") and (op := _get_overload(name)) is not None:
            make_entry = partial(OnnxDecompMeta, fx_target=op, signature=None)
            entries += [
                make_entry(function, is_complex=is_complex, skip_signature_inference=True)
                for is_complex, functions in (
                    (False, registered.overloads),
                    (True, registered.complex),
                )
                for function in functions
            ]
    registry = Registry()
    registry._opset_version = opset
    for entry in entries:
        registry._register(entry.fx_target, entry)
    registry._cleanup_registry_based_on_opset_version()
    return registry


def export_with_registry(registry: Registry, opset: int | None, *args: Any, **kwargs: Any) -> Any:
    """Run the steps of `torch.onnx.export` that follow the construction of its registry."""
    # torch swaps these ops' kernels for an export with dynamic sizes, but keeps using any that an
    # earlier export in the process has cached. The sequence length would then be specialized.
    for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        op._dispatch_cache.clear()
    return export(*args, registry=registry, opset_version=_resolve_opset(opset), **kwargs)


@set_onnx_exporting_flag
def capture_program(
    module: torch.nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any
) -> ExportedProgram:
    """Capture `module` with the exporter's first capture strategy, and raise if that fails."""
    with _disable_stack_traces():
        result = CAPTURE_STRATEGIES[0]()(module, inputs, None, dynamic_shapes)
    program = result.exported_program
    if program is None:
        raise result.exception or RuntimeError("the capture strategy returned no ExportedProgram")
    return program


@contextmanager
def suppress_capture_errors() -> Iterator[None]:
    """Suppress an exception during a capture, and unwind the tracer's module stack."""
    module_stack = get_proxy_mode().tracer.module_stack  # type: ignore[union-attr]
    depth = len(module_stack)
    try:
        yield
    except Exception:
        while len(module_stack) > depth:
            module_stack.popitem()


def is_decomposed(nodes: Sequence[Node], outputs: Sequence[OutputSpec], registry: Registry) -> bool:
    """Return whether decomposition would leave the captured `nodes` unchanged.

    Decomposition also removes mutation, views and dead nodes, so `nodes` must contain none.
    """
    calls = [node for node in nodes if node.op != "placeholder"]
    output_names = {spec.arg.name for spec in outputs}
    return (
        IS_TESTED
        and len(output_names) == len(outputs)
        and output_names <= {node.name for node in calls}
        and all(node.users and _is_preserved(node, registry) for node in calls)
    )


def _is_preserved(node: Node, registry: Registry) -> bool:
    """Return whether `node` is known to pass through decomposition unchanged."""
    op = node.target
    if op is operator.getitem:
        return True
    return (
        isinstance(op, OpOverload)
        and op.namespace == "aten"
        and registry.is_registered(op)
        and isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
        and not node.meta.get("unbacked_bindings")
        and _check_valid_to_preserve(op)
        # An autograd kernel written in Python acts as a decomposition.
        and (_is_cia_op(op) or not any("Autograd" in key.name for key in op.py_kernels))
    )


def is_recurrent(node: Node) -> bool:
    """Return whether `node` calls an RNN, GRU or LSTM op.

    The exporter patches these ops during some stages, which differ between releases, so they are
    exported unbatched.
    """
    op = node.target
    return isinstance(op, OpOverload) and op.overloadpacket.__name__ in _RECURRENT_OPS


def fails_decomposition(node: Node) -> bool:
    """Return whether `node` calls a mutating op that torch cannot functionalize."""
    op = node.target
    return (
        isinstance(op, OpOverload)
        and op.namespace == "aten"
        and op._schema.is_mutable
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Functionalize)
        and not _is_cia_op(op)
    )


@set_onnx_exporting_flag
def decompose_subgraph(
    program: ExportedProgram, graph: Graph, signature: ExportGraphSignature, registry: Registry
) -> ExportedProgram:
    """Decompose the ops of `graph`, a subgraph of `program`, that `registry` cannot translate."""
    input_names = [str(name) for name in signature.user_inputs]
    tree_specs = (
        tree_structure((tuple(input_names), {})),
        tree_structure(tuple(signature.user_outputs)),
    )
    input_targets = {spec.target for spec in signature.input_specs}
    # Omit the example inputs, because torch would compile a guard for them in quadratic time.
    subprogram = ExportedProgram(
        root=program.graph_module,
        graph=graph,
        graph_signature=signature,
        state_dict={name: x for name, x in program.state_dict.items() if name in input_targets},
        range_constraints=program.range_constraints,
        module_call_graph=[
            ModuleCallEntry("", ModuleCallSignature([], [], *tree_specs, input_names))
        ],
        constants={name: x for name, x in program.constants.items() if name in input_targets},
        verifiers=program.verifiers,
    )
    with _use_decomposition_config():
        if not (IS_TESTED and all(map(_is_built_in, graph.nodes))):
            return decompose_with_registry(subprogram, registry)
        composite_table, python_table = _build_decomposition_tables(
            registry, tuple(decomposition_table.items())
        )
        decomposed: ExportedProgram = _decompose_exported_program(
            subprogram,
            cia_to_decomp=composite_table,
            python_decomp_table=python_table,
            joint_loss_index=None,
            decompose_custom_triton_ops=False,
        )
        return decomposed


def _is_built_in(node: Node) -> bool:
    """Return whether `node` calls an aten op, a Python function or nothing, not a custom op."""
    return getattr(node.target, "namespace", "aten") == "aten"


@cache
def _build_decomposition_tables(registry: Registry, cache_key: object) -> tuple[Any, ...]:
    """Return the composite and the Python decomposition tables for `registry`.

    The exporter builds them for each program, which takes half of the decomposition time. Cached
    tables lack custom ops that are defined later. `cache_key` only invalidates the cache when a
    decomposition is registered with torch.
    """
    translated_ops = set(get_onnx_implemented_overloads(registry))
    table: Any = create_onnx_friendly_decomposition_table(translated_ops)
    return _split_decomp_table_to_cia_and_python_decomp(table)


@set_onnx_exporting_flag
def translate_subgraph(
    program: ExportedProgram,
    graph: Graph,
    signature: ExportGraphSignature,
    *,
    registry: Registry,
    opset: int | None,
    optimize: Callable[[Any], None],
    input_names: Sequence[str],
) -> onnx.ModelProto:
    """Convert `graph`, a decomposed subgraph of `program`, to a standalone ONNX model.

    Runs type promotion, translation, opset conversion and `optimize`, and then renames the inputs.
    """
    module = _LazyGraphModule(torch.nn.Module(), graph)
    with _use_decomposition_config():
        try:
            InsertTypePromotion(module, _PROMOTION_RULES).run()
        except Exception as error:  # The exporter wraps these errors too.
            raise torch.onnx.OnnxExporterError("Failed to promote the graph's types") from error
        remove_assertion_nodes(module)
    program_state = program.state_dict | program.constants
    subgraph_state = {
        spec.target: program_state[spec.target] for spec in signature.input_specs if spec.target
    }
    subprogram: Any = SimpleNamespace(
        graph_module=module,
        graph_signature=signature,
        range_constraints={},
        named_parameters=tuple,
        named_buffers=tuple,
        constants=subgraph_state,
    )
    onnx_program = _exported_program_to_onnx_program(subprogram, registry=registry)
    onnx_program.model = onnxscript_apis.convert_version(onnx_program.model, _resolve_opset(opset))
    optimize(onnx_program)
    rename_inputs(onnx_program.model, input_names)
    return onnx_program.model_proto


def get_default_translations(op: Any, opset: int) -> list[Callable[..., Any]]:
    """Return the default translations of `op` for non-complex dtypes, in dispatch order."""
    entries = _get_default_registry(opset).get_decomps(op)
    return [entry.onnx_function for entry in entries if not entry.is_complex]


@contextmanager
def _use_decomposition_config() -> Iterator[None]:
    """Apply the configuration under which the exporter decomposes a program."""
    with _disable_stack_traces(), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


@contextmanager
def _disable_stack_traces() -> Iterator[None]:
    """Disable FX stack traces, which take a quarter of the capture time and are only metadata."""
    previous_value = torch.fx.config.do_not_emit_stack_traces
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = previous_value
