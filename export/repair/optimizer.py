"""The default exporter's optimizer passes, with the repairs' guards on the rewrite rules."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import rewriter
from onnxscript.rewriter import onnx_fusions

from opparity.export.repair.initializers import deduplicate_separately
from opparity.export.repair.registry import Repair
from opparity.export.repair.simplifications import SIMPLIFICATION_RULES
from opparity.export.repair.torch_compat import DEFAULT_REWRITE_RULES
from opparity.export.repair.torch_compat import constant_folding as folding

RepairCallback = Callable[[str], None]

FAILED_FOLDING = "failed-folding"
DYNAMIC_IRFFT = "dynamic-irfft"


def optimize_model(
    model: ir.Model,
    repairs: Sequence[Repair],
    applied_names: set[str],
    weight_names: Collection[str | None],
) -> None:
    """Optimize `model` in place.

    Args:
        model: The translated model.
        repairs: The selected repairs of the optimization stage.
        applied_names: The names of the repairs applied so far. Those that apply here are added.
        weight_names: The result of `find_weight_names` for the unoptimized model.
    """
    on_applied = applied_names.add
    guards = [repair for repair in repairs if repair.targets]
    rules = [_GuardedRule(rule, guards, on_applied) for rule in DEFAULT_REWRITE_RULES]
    repeated_passes = [
        _FoldConstantsPass(repairs, on_applied),
        rewriter.RewritePass([*rules, *SIMPLIFICATION_RULES]),
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
    ]
    ir.passes.Sequential(
        common.InlinePass(),
        ir.passes.PassManager(repeated_passes, steps=2, early_stop=True),
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
    )(model)
    _drop_split_counts(model)
    if applied_names:
        deduplicate_separately(model, weight_names)
        _set_default_fill_values(model)
    else:
        common.DeduplicateInitializersPass()(model)
    ir.passes.Sequential(
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)
    onnx_fusions.fuse(model)


def _drop_split_counts(model: ir.Model) -> None:
    """Below opset 18, remove the `num_outputs` that constant folding gives an even Split."""
    for node in model.graph.all_nodes() if model.opset_imports.get("", 18) < 18 else ():
        if node.op_type == "Split":
            node.attributes.pop("num_outputs", None)


def _set_default_fill_values(model: ir.Model) -> None:
    """Make the float32 default value of ConstantOfShape explicit, as tract takes it for float64."""
    for node in model.graph.all_nodes():
        if node.op_type == "ConstantOfShape" and "value" not in node.attributes:
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor([0], ir.DataType.FLOAT))


class _GuardedRule(rewriter.RewriteRule):
    """A copy of an optimizer rewrite rule that matches only if no guard blocks the match."""

    def __init__(
        self, rule: rewriter.RewriteRule, guards: Sequence[Repair], on_applied: RepairCallback
    ) -> None:
        vars(self).update(vars(rule))
        self._guards, self._on_applied = guards, on_applied

    def match(self, *args: Any, **kwargs: Any) -> Any:
        match_result = super().match(*args, **kwargs)
        for guard in self._guards if match_result else ():
            nodes = match_result.nodes  # type: ignore[union-attr]
            if all(node.op_type in guard.targets for node in nodes) and guard.function(nodes):
                self._on_applied(guard.name)
                return None
        return match_result


class _FoldConstantsPass(folding.FoldConstantsPass):
    """Constant folding with the repairs `failed-folding` and `dynamic-irfft`, if selected."""

    def __init__(self, repairs: Sequence[Repair], on_applied: RepairCallback) -> None:
        super().__init__(
            shape_inference=True,
            input_size_limit=folding.DEFAULT_CONSTANT_FOLD_INPUT_SIZE_LIMIT,
            output_size_limit=folding.DEFAULT_CONSTANT_FOLD_OUTPUT_SIZE_LIMIT,
        )
        self._repairs, self._on_applied = {repair.name: repair for repair in repairs}, on_applied

    def process_node(self, node: ir.Node, *args: Any, **kwargs: Any) -> Any:
        try:
            replacement = super().process_node(node, *args, **kwargs)
        except Exception:
            if FAILED_FOLDING not in self._repairs:
                raise
            logging.getLogger(__name__).debug("Not folding %s", node.name, exc_info=True)
            self._on_applied(FAILED_FOLDING)
            return None
        if (repair := self._repairs.get(DYNAMIC_IRFFT)) and repair.function([node]):
            # A runtime keeps these names, so it takes no other value to have the same shape.
            (output,) = node.outputs
            names = [f"{output.name}_axis{axis}" for axis in range(len(output.shape or ()) - 1)]
            output.shape = ir.Shape([*names, 1]) if names else None
            self._on_applied(DYNAMIC_IRFFT)
        return replacement
