"""Optimizer rules that revert a repair where the weights make it unnecessary.

A translation cannot decide this, because it has no access to the values of the weights.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import rewriter

PRELU_METADATA_KEY = "opparity.prelu"
"""The metadata key that marks the final node of a PRelu that `prelu-nan` expanded."""


def _match_expanded_prelu(op: Any, x: Any, weight: Any) -> Any:
    return op.Where(op.Greater(x, 0.0), x, op.Mul(x, weight))


def _has_finite_weight(context: Any, weight: ir.Value, **_: Any) -> bool:
    weight_tensor = None if weight.is_graph_input() else ir.convenience.get_const_tensor(weight)
    is_from_repair = PRELU_METADATA_KEY in context.root.metadata_props
    return (
        is_from_repair
        and weight_tensor is not None
        and bool(np.isfinite(weight_tensor.numpy()).all())
    )


def _build_prelu(op: Any, x: Any, weight: Any) -> Any:
    return op.PRelu(x, weight)


SIMPLIFICATION_RULES = [
    rewriter.RewriteRule(_match_expanded_prelu, _build_prelu, _has_finite_weight)
]
