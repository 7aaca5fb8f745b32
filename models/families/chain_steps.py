"""The steps of a chain, and the generation of a chain's source from them.

A step is a name followed by its arguments, joined by `_`, as in `clamp_-5_-2`. The arguments are:

| `2`, `-0.5`, `none` | that Python value |
| `t2`, `v2`          | a 0-D or 1-D tensor with that value |
| `w2`                | a 5-D tensor with that value, which broadcasts a 4-D input to 5-D |
| `c2`, `r2`          | a tensor with a value close to it for each channel, or for each column |
| `k2`, `f2`          | a vector of 3 values that are close to it, or equal to it |
| `x`                 | the chain's input |

The token `out` after a step makes that step's result an additional output.
"""

import re
from collections.abc import Sequence

from opparity.models.case_spec import DTYPES, format_literal

OUT = "out"

_F = "torch.nn.functional"
_MEAN = "y.mean(-1, keepdim=True)"


def _format_weight(*sizes: str) -> str:
    """Return the source of a constant whose values are multiples of 1/4, so that sums are exact."""
    values = f"[(i * 7 % 11 - 4) / 4 for i in range({' * '.join(sizes)})]"
    return f"torch.tensor({values}, dtype=y.dtype).reshape({', '.join(sizes)})"


_KERNEL = _format_weight("3", "(3 // {2})", "3", "3")
_STATISTICS = "torch.tensor([0, -1, 2], dtype=y.dtype), torch.tensor([1, 2, 3], dtype=y.dtype)"
_ROWS = "torch.arange(y.shape[0])"


def _format_branches(layer: str, *weight_sizes: str) -> str:
    """Return the source of a sum of two normalized calls of `layer` with the same weight `w`."""
    branch = f"lambda y, w, *s: {_F}.batch_norm({layer}, *s)"
    constants = f"{_format_weight(*weight_sizes)}, {_STATISTICS}"
    return f"(lambda f, *c: f(y, *c) + f(y.flip(-1), *c))({branch}, {constants})"


STEPS = {
    **{
        name: f"y.{name}()"
        for name in ["abs", "erf", "exp", "floor", "log", "neg", "reciprocal", "relu", "round"]
    },
    **{
        name: f"y.{name}()"
        for name in ["rsqrt", "sigmoid", "sign", "sqrt", "square", "tanh", "trunc"]
    },
    **{
        name: f"{_F}.{name}(y)"
        for name in ["elu", "gelu", "hardsigmoid", "hardswish", "relu6", "silu"]
    },
    **{name: f"y.to(torch.{dtype})" for name, (dtype, _) in DTYPES.items()},
    "add": "y + {0}",
    "radd": "{0} + y",
    "sub": "y - {0}",
    "rsub": "{0} - y",
    "mul": "y * {0}",
    "rmul": "{0} * y",
    "div": "y / {0}",
    "rdiv": "{0} / y",
    "pow": "y ** {0}",
    "gt": "y > {0}",
    "not": "~y",
    "where": "torch.where(y, {0}, {1})",
    "clamp": "y.clamp({0}, {1})",
    "hardtanh": f"{_F}.hardtanh(y, {{0}}, {{1}})",
    "leaky": f"{_F}.leaky_relu(y, {{0}})",
    "maximum": "torch.maximum(y, {0})",
    "minimum": "torch.minimum(y, {0})",
    "dropout": f"{_F}.dropout(y, 0.5, False)",
    "softmax": "y.softmax(-1)",
    "expand": "y.expand({0}, *y.shape)",
    "fill": "torch.full_like(y, {0})",
    "pad": f"{_F}.pad(y, ({{0}}, {{1}}, {{0}}, {{1}}), value={{2}})",
    "reflect": f"{_F}.pad(y, ({{0}},) * 4, 'reflect')",
    # The arguments are kernel_size, padding and ceil_mode. The stride is 2.
    "maxpool": f"{_F}.max_pool2d(y, {{0}}, 2, {{1}}, ceil_mode=bool({{2}}))",
    "avgpool": f"{_F}.avg_pool2d(y, {{0}}, 2, {{1}}, bool({{2}}))",
    "innerpool": f"{_F}.avg_pool2d(y, {{0}}, 2, {{1}}, bool({{2}}), count_include_pad=False)",
    "globalpool": f"{_F}.adaptive_avg_pool2d(y, 1)",
    # Decomposed patterns that runtimes fuse. Each argument is a constant that the fusion checks.
    "erfgelu": "y * {0} * (torch.erf(y / {1}) + 1)",
    "tanhgelu": "0.5 * y * (1 + torch.tanh({0} * (y + {1} * y**3)))",
    "quickgelu": "y * torch.sigmoid(y * {0})",
    "handswish": "y * (y + {0}).clamp(0, {1}) / 6",
    "handmish": "y * torch.tanh(torch.log(1 + torch.exp(y)))",
    "layernorm": f"(d := y - {_MEAN}) / (d.pow({{0}}).mean({{1}}, keepdim=True) + {{2}}).sqrt()",
    "rmsnorm": "y / (y.pow({0}).mean({1}, keepdim=True) + {2}).sqrt()",
    "l2norm": "y / (y.norm(dim=-1, keepdim=True) + {0})",
    # The arguments are stride, padding, groups and bias.
    "conv": f"{_F}.conv2d(y, {_KERNEL}, {{3}}, {{0}}, {{1}}, groups={{2}})",
    "deconv": f"{_F}.conv_transpose2d(y, {_KERNEL}, {{3}}, {{0}}, {{1}}, groups={{2}})",
    "sameconv": f"{_F}.conv2d(y, {_format_weight('3', '3', '{0}', '{0}')}, padding='same')",
    "batchnorm": f"{_F}.batch_norm(y, {_STATISTICS}, {{0}}, {{1}}, eps={{2}})",
    "padaxis": f"{_F}.pad(y, (0, 0) * (3 - {{0}}) + ({{1}}, {{2}}))",
    "matmul": f"y @ {_format_weight('y.shape[-1]', '{0}')}",
    "rmatmul": f"{_format_weight('{0}', 'y.shape[-2]')} @ y",
    "linear": f"{_F}.linear(y, {_format_weight('3', 'y.shape[-1]')}, {{0}})",
    "addmm": f"torch.addmm({{0}}, y, {_format_weight('y.shape[1]', '3')}, beta={{1}}, alpha={{2}})",
    # A product of two reshaped operands. The arguments are its batch, row and inner sizes.
    "bmm": "y.reshape({0}, {1}, {2}) @ x0.mT.reshape({0}, {2}, {1})",
    # Two branches that share their constants.
    "twinconv": _format_branches(f"{_F}.conv2d(y, w, padding=1)", "3", "3", "3", "3"),
    "twinlinear": _format_branches(f"{_F}.linear(y.flatten(0, -2), w)", "3", "y.shape[-1]"),
    "twinreshape": "torch.cat([v.reshape({0}, -1).reshape({1}, -1) for v in (y, y[:, :1])], 1)",
    "twinrepeat": "torch.cat([v.reshape({0}, -1).repeat_interleave(2) for v in (y, y[:, :1])])",
    "truncdiv": "torch.div(y, {0}, rounding_mode='trunc')",
    "floordiv": "torch.div(y, {0}, rounding_mode='floor')",
    "clampmin": "y.clamp_min({0})",
    "clampmax": "y.clamp_max({0})",
    "gram": "y @ y.mT",
    "reshape2": "y.reshape({0}, {1})",
    "reshape3": "y.reshape({0}, {1}, {2})",
    "reshape4": "y.reshape({0}, {1}, {2}, {3})",
    "restore": "y.reshape(x0.shape)",
    "flatten": "y.flatten({0}, {1})",
    "transpose": "y.transpose({0}, {1})",
    "permute": "y.permute({0}, {1}, {2}, {3})",
    "squeeze": "y.squeeze({0})",
    "unsqueeze": "y.unsqueeze({0})",
    "slice": "torch.ops.aten.slice(y, {0}, {1}, {2}, {3})",
    "swap": "torch.cat([y[..., {1}:], y[..., :{0}]], -1)",
    "split": "torch.cat(y.split({0}, {1})[::-1], {1})",
    "unbind": "torch.stack(y.unbind({0})[::-1], {1})",
    "cat": "torch.cat([y, x0], {0})",
    "sum": "y.sum({0}, keepdim=bool({1}))",
    "putrows": f"y.index_put(({_ROWS},), {{0}}, bool({{1}}))",
    "putreversed": f"y.index_put(({_ROWS}.flip(0),), {{0}}, bool({{1}}))",
    "putfirst": f"y.index_put(({_ROWS}[:1],), {{0}}[:1], bool({{1}}))",
    "putslice": "y.slice_scatter(torch.ops.aten.slice(x0, {0}, {1}, {2}, {3}), {0}, {1}, {2}, {3})",
}
"""The source template of each step, in which `y` is the result of the previous step."""

_TENSOR_TEMPLATES = {
    "t": "torch.tensor({0}, dtype=x0.dtype)",
    "v": "torch.tensor([{0}], dtype=x0.dtype)",
    "w": "torch.tensor([[[[[{0}]]]]], dtype=x0.dtype)",
    "k": "torch.tensor([{0} + i / 4 for i in range(3)], dtype=x0.dtype)",
    "f": "torch.full((3,), {0}, dtype=x0.dtype)",
    "c": "({0} + torch.arange(3).reshape(3, 1, 1) / 4).to(x0.dtype)",
    "r": "({0} + torch.arange(x0.shape[-1]) / 8).to(x0.dtype)",
}


def format_chain_source(steps: Sequence[str]) -> str:
    """Return the source of a lambda that applies `steps` in order.

    Raises:
        ValueError: A step has an unknown name or invalid arguments.
    """
    assignments, outputs = ["y := x0"], ["y"]
    for step in steps:
        if step == OUT:
            outputs.append(f"y{len(outputs)}")
            assignments.append(f"{outputs[-1]} := y")
            continue
        name, *arguments = str(step).split("_")
        if name not in STEPS or len(arguments) != count_arguments(name):
            raise ValueError(f"invalid step {step!r}: unknown name or wrong number of arguments")
        assignments.append("y := " + STEPS[name].format(*map(_format_argument, arguments)))
    result = f"({', '.join(outputs)})" if len(outputs) > 1 else "y"
    return f"lambda x0: [{', '.join(assignments)}, {result}][-1]"


def count_arguments(name: str) -> int:
    """Return the number of arguments that the step `name` takes."""
    return len(set(re.findall(r"\{\d\}", STEPS[name])))


def _format_argument(token: str) -> str:
    if token in ("x", "none"):
        return {"x": "x0", "none": "None"}[token]
    if token[:1] in _TENSOR_TEMPLATES:
        return _TENSOR_TEMPLATES[token[0]].format(_format_argument(token[1:]))
    return format_literal(int(token) if token.lstrip("-").isdigit() else float(token))
