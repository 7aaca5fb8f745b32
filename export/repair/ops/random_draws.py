"""Repairs of ops that draw random numbers."""

from typing import Any

from opparity.export.repair.expression import (
    FLOAT,
    INT64,
    Expr,
    make_constant,
    make_vector,
    opset18,
    to_ir_value,
)
from opparity.export.repair.registry import register_translation
from opparity.export.repair.tensors import fill_like
from opparity.export.repair.translation import OpCall


@register_translation("bernoulli", "bernoulli")
def translate_bernoulli(call: OpCall, x: Expr, generator: Any) -> Any:
    """Compare uniform samples with the probabilities.

    Without this repair:
        On onnxruntime, `bernoulli(p)` gives 1 with probability `1 - p`.
    """
    probabilities = x.to(FLOAT)
    return (probabilities.op("RandomUniformLike") < probabilities).to(x.dtype)


@register_translation("multinomial", "multinomial")
def translate_multinomial(
    call: OpCall, x: Expr, sample_count: Any, replacement: bool, generator: Any
) -> Any:
    """Sample without replacement by dividing the weights by exponential noise, as torch does.

    Without this repair:
        `multinomial` always samples with replacement. One sample from a vector gives an invalid
        model.
    """
    if len(x.dims) == 2 if sample_count == 1 else replacement:
        return call.translate_default()
    weights = x.to(FLOAT)
    keys = weights / -weights.op("RandomUniformLike", low=1e-30).op("Log")
    return Expr(opset18.TopK(to_ir_value(keys), to_ir_value(make_vector([sample_count])))[1], INT64)


@register_translation(
    "certain-outcome", "normal.float_float normal_functional dropout native_dropout"
)
def translate_certain_outcome(call: OpCall, x: Any, *args: Any) -> Any:
    """Return the only possible result without drawing random numbers.

    Without this repair:
        onnxruntime aborts on `normal` with `std=0`, and rejects `dropout` with `p=1` in training.
    """
    arguments = call.arguments
    if "dropout" in call.op:
        if not (arguments["p"] == 1 and arguments["train"]):
            return call.translate_default()
        return x * 0 if call.op == "dropout" else [x * 0, fill_like(x, 0) > 0]
    if arguments["std"] != 0:
        return call.translate_default()
    if "size" not in arguments:
        return fill_like(x, arguments["mean"])
    dtype = FLOAT if arguments["dtype"] in (None, -1) else arguments["dtype"]
    return make_constant(x, dtype).op("Expand", make_vector(arguments["size"]))
