"""A selection of repairs, applied at each export stage by `to_onnx` and by batched export."""

import pkgutil
from collections.abc import Callable, Iterable
from importlib import import_module
from itertools import chain
from typing import Any

import torch

from opparity.export.repair import export_context, initializers, ops, opsets
from opparity.export.repair.capture import RewriteMode
from opparity.export.repair.fixed_sizes import check_size_arguments
from opparity.export.repair.optimizer import optimize_model
from opparity.export.repair.registry import CUSTOM_OPS, REPAIRS, Repair, RepairStage
from opparity.export.repair.translation import build_translation

RepairNames = str | Iterable[str] | None
TranslationTable = dict[Any, Callable[..., Any]]

METADATA_KEY = "opparity.repairs"
GROWING_BUFFER = "growing-buffer"
DYNAMIC_CAPTURE = "dynamic-capture"
_MIN_WHERE_OPSET = 9
"""The first opset with Where, which every repair needs to handle NaN."""
_FX_NODE_KEY = "pkg.torch.onnx.fx_node"


def get_all_repairs() -> dict[str, Repair]:
    """Import every module in `ops`, and return all repairs by name in registration order."""
    for module in pkgutil.iter_modules(ops.__path__):
        import_module(f"{ops.__name__}.{module.name}")
    return REPAIRS


class RepairSet:
    """The repairs that `only`, `skip` and `finite` select, as in `opparity.export.repairs`.

    Attributes:
        applied_names: The names of the repairs that have changed the current model so far.
    """

    def __init__(
        self, only: RepairNames = None, skip: RepairNames = None, finite: bool = False
    ) -> None:
        pairs = [
            (repair, target)
            for repair in get_all_repairs().values()
            for target in repair.targets or [None]
        ]
        included_names, skipped_names = _validate_names(only, pairs), _validate_names(skip, pairs)
        self._selected = [
            (repair, target)
            for repair, target in pairs
            if (only is None or _get_selector_names(repair, target) & included_names)
            and not _get_selector_names(repair, target) & skipped_names
            and not (finite and repair.for_non_finite)
        ]
        self._finite, self._is_filtered = finite, only is not None or bool(skipped_names)
        self._only, self._skipped_names = None if only is None else included_names, skipped_names
        self.applied_names: set[str] = set()

    def build_table(self, include_custom_ops: bool = True) -> TranslationTable:
        """Return the selected translations as a `custom_translation_table`.

        Args:
            include_custom_ops: Whether to include the `opparity::` ops, which occur only in graphs
                captured under `make_capture_mode`.
        """
        repairs_by_op: dict[Any, list[Repair]] = {
            op: [repair] for op, repair in CUSTOM_OPS.items() if include_custom_ops
        }
        for repair, op in self._filter_by_stage(RepairStage.TRANSLATION):
            repairs_by_op.setdefault(op, []).append(repair)
        # torch does not decompose an op that has a table entry. Remove the entries that have only
        # wrappers and no default translation to delegate to.
        for op in list(repairs_by_op) if self._is_filtered else ():
            has_only_wrappers = all(repair.is_wrapper for repair in repairs_by_op[op])
            if has_only_wrappers and not export_context.get_default_translations(
                op, opsets.TRANSLATION_OPSET
            ):
                del repairs_by_op[op]
        on_applied = self.applied_names.add
        return {
            op: build_translation(op, group, self._finite, on_applied)
            for op, group in repairs_by_op.items()
        }

    def make_capture_mode(self, on_applied: Callable[[str], None] | None = None) -> RewriteMode:
        """Return the context manager that must enclose every export step before the optimizer.

        Args:
            on_applied: Receives the name of each repair that applies, instead of `applied_names`.
        """
        repairs = self._filter_by_stage(RepairStage.CAPTURE, RepairStage.DECOMPOSITION)
        return RewriteMode(repairs, on_applied or self.applied_names.add)

    def translate_model(self, export: Callable[[], Any], model: Any) -> Any:
        """Call `export` with the capture repairs active, and return its `ONNXProgram`.

        `export` must export `model` without optimizing it. If it fails after an `out=` buffer
        changed rank, it is retried with the `growing-buffer` repair.
        """
        with self.make_capture_mode() as mode:
            try:
                program = export()
            except torch.onnx.OnnxExporterError:
                can_retry = mode.buffer_rank_changed and isinstance(model, torch.nn.Module)
                if not (can_retry and self._is_selected(GROWING_BUFFER)):
                    raise
                self.applied_names.add(GROWING_BUFFER)
                hook = REPAIRS[GROWING_BUFFER].function
                with model.register_forward_pre_hook(hook, with_kwargs=True):
                    program = export()
        if self._is_selected(DYNAMIC_CAPTURE):
            is_precaptured = isinstance(model, torch.export.ExportedProgram)
            check_size_arguments(program.exported_program, check_root=is_precaptured)
        return program

    def finalize_program(self, program: Any, opset: int | None, optimize: bool = True) -> None:
        """Convert a translated program to `opset`, optimize it, and record the applied repairs.

        Raises:
            opsets.OpsetConversionError: The model cannot be converted to `opset`.
        """
        model, weight_names = program.model, initializers.find_weight_names(program.model)
        # Convert before and after optimizing, which both removes and adds unconvertible nodes.
        opsets.try_convert_opset(model, opset, is_repaired=bool(self.applied_names))
        if optimize:
            guards = {
                repair.name: repair for repair, _ in self._filter_by_stage(RepairStage.OPTIMIZATION)
            }
            optimize_model(model, list(guards.values()), self.applied_names, weight_names)
        opsets.convert_opset(model, opset)
        if self.applied_names:
            initializers.protect_constants(program, weight_names)
        model.metadata_props[METADATA_KEY] = (
            ", ".join(sorted(filter(None, self.applied_names))) or "none"
        )
        self.applied_names.clear()

    def make_fallback(self, error: opsets.OpsetConversionError) -> tuple[RepairSet, str] | None:
        """Return a smaller set that may avoid `error`, and a description of what it omits.

        Only repairs that ordinary values do not need are omitted, so the model is still correct
        wherever the default exporter's is. Returns None if no such set can help.
        """
        applied = [
            (repair, op)
            for repair, op in self._filter_by_stage(RepairStage.TRANSLATION)
            if repair.name in self.applied_names
        ]
        sources = {node.metadata_props.get(_FX_NODE_KEY) for node in error.nodes}
        repairs_by_source = [
            [repair for repair, op in applied if f"[target=torch.ops.{op}]" in source]
            for source in sources
            if source  # A node that the optimizer created may have no FX node.
        ]
        if not (repairs_by_source and all(repairs_by_source)):
            return None  # A default translation also blocks the conversion.
        blocking_repairs = chain.from_iterable(repairs_by_source)
        optional_names = {
            repair.name
            for repair in blocking_repairs
            if repair.for_non_finite or repair.for_edge_values
        }
        if optional_names:
            fallback = RepairSet(self._only, self._skipped_names | optional_names, self._finite)
            return fallback, ", ".join(sorted(optional_names))
        if error.opset < _MIN_WHERE_OPSET and not self._finite:
            return RepairSet(self._only, self._skipped_names, finite=True), "NaN and infinities"
        return None

    def track_applied_per_request[Key](
        self, on_request: Callable[[Key], None]
    ) -> Callable[[Key], None]:
        """Wrap `on_request` so that each request of a batch has separate `applied_names`.

        Calling the wrapper saves the names of the previous request and restores those of `key`.
        """
        applied_by_key: dict[Key | None, set[str]] = {}
        current_key: Key | None = None

        def switch_request(key: Key) -> None:
            nonlocal current_key
            applied_by_key[current_key], current_key = set(self.applied_names), key
            self.applied_names.clear()
            self.applied_names.update(applied_by_key.get(key, ()))
            on_request(key)

        return switch_request

    def _is_selected(self, name: str) -> bool:
        return any(repair.name == name for repair, _ in self._selected)

    def _filter_by_stage(self, *stages: RepairStage) -> list[tuple[Repair, Any]]:
        return [(repair, target) for repair, target in self._selected if repair.stage in stages]


def _get_selector_names(repair: Repair, target: Any) -> set[str]:
    """Return the names by which `only` and `skip` select `repair` on `target`."""
    if target is None or repair.stage is RepairStage.OPTIMIZATION:
        return {repair.name}
    name = (target if isinstance(target, str) else target.overloadpacket.__name__).strip("_")
    return {repair.name, name, name.removeprefix("special_").removesuffix("_with_indices")}


def _validate_names(requested: RepairNames, pairs: list[tuple[Repair, Any]]) -> set[str]:
    """Return `requested` as a set, or raise ValueError if a name selects none of `pairs`."""
    names = {requested} if isinstance(requested, str) else set(requested or ())
    if unknown_names := names.difference(*(_get_selector_names(*pair) for pair in pairs)):
        raise ValueError(
            f"no repair or repaired op is named {', '.join(sorted(map(repr, unknown_names)))}; "
            f"the repairs are {', '.join(sorted(REPAIRS))}"
        )
    return names
