"""Bugs of OpenVINO and tract that break a repaired model, each with a minimal reproducing graph.

never_worse.py exempts the cases that an entry matches, and docs/repairs.md lists the entries.
An entry must match only the ops, dtypes and data sets that are worse under `repaired` because of
its bug. Any other case that it matches can regress without failing the gate.
"""

import re
from collections.abc import Sequence
from math import inf, nan
from typing import NamedTuple


class RuntimeBug(NamedTuple):
    runtime: str
    description: str
    graph: str
    """The reproducer in ONNX's text format, with input `x` and output `y`."""
    x: list
    expected_y: list
    """The output that the ONNX specification requires."""
    case_patterns: Sequence[str] = ()
    """Regular expressions for the ids of any affected cases. One must match the whole id."""
    case_count: int = 0
    """The number of catalog cases that match. A test checks it, to expose an overbroad pattern."""
    is_processor_dependent: bool = False
    """Whether the bug is known to reproduce only on AMD processors without AVX-512."""

    def matches_case(self, case_id):
        return any(re.fullmatch(pattern, case_id) for pattern in self.case_patterns)


def format_graph(dtype, body, size=1, output_type=None):
    return f"({dtype}[{size}] x) => ({output_type or f'{dtype}[{size}]'} y) {body}"


# In a chain's steps, the operand `w` is a constant with more axes than the input.
MAX_THEN_MIN_STEPS = r"((maximum_t1|maximum_w1|clamp_1_none)\+minimum_w-1|maximum_w1\+minimum_t-1)"
RANK_LOSING_STEPS = (
    r"(maximum_v-2\+minimum_w-1|minimum_w-1\+maximum_v-2"
    r"|maximum_w1\+minimum_t2|minimum_t2\+maximum_w1)"
)

BUGS = [
    RuntimeBug(
        "openvino",
        "int64 is computed in int32",
        format_graph("int64", "{ y = Abs(x) }"),
        x=[2**40],
        expected_y=[2**40],
        case_patterns=[
            r"(amax|amin|aminmax)/dtype=i64,shape=\w+,data=(past53|limits)",
            r"(cummax|cummin)/dtype=i64,.*,data=(past53|limits)",
            r"floor_divide/dtype=i64,.*,first=7,form=operator,data=(past53|limits)",
            r"(ceil|fix|floor|round|trunc|fmax|fmin)/dtype=i64,.*,data=past53",
            r"(kthvalue|median)/dtype=i64,.*,form=values,data=(past53|limits)",
            r"median/dtype=i64,shape=(scalar|5x),form=all_axes,data=(past53|limits)",
            r"sort/dtype=i64,.*,form=stable,data=(past53|limits)",
        ],
        case_count=49,
    ),
    RuntimeBug(
        "openvino",
        "integers are summed in float32",
        format_graph("int32", "{ y = ReduceSum(x) }", 2, "int32[1]"),
        x=[2**24 + 1, -(2**24)],
        expected_y=[1],
        case_patterns=[r"nansum/dtype=i(32|64),.*,dim=(0|-1),data=past24"],
        case_count=3,
    ),
    RuntimeBug(
        "openvino",
        "float64 is computed in float32, and infinities become finite",
        format_graph("double", "{ y = Abs(x) }"),
        x=[inf],
        expected_y=[inf],
        case_patterns=[
            # An input or an output is infinite, or outside the range of float32.
            r"(copysign|fmax|fmin|hypot)/dtype=f64,.*,data=(infinities|large|specials)",
            r"(i0|rrelu)/dtype=f64,.*,data=(infinities|large)",
            r"(isinf|isneginf|isposinf)/dtype=f64,.*,data=large",
            r"cumprod/dtype=f64,.*,data=some_inf",
            r"interpolate/dtype=f64,shape=1x2x4x5x6,mode=area,.*,data=some_inf",
            # These data sets also contain poles of the function.
            r"(digamma|psi)/dtype=f64,.*,data=(infinities|large|tiny|zeros)",
            r"(erfinv|lgamma|gammaln|mvlgamma|multigammaln)/dtype=f64,.*"
            r",data=(infinities|large|nans|ties|tiny|zeros)",
            # One input is so close to a pole that rounding it to float32 changes the output.
            r"gammaln/dtype=f64,shape=16x16",
        ],
        case_count=60,
    ),
    RuntimeBug(
        "openvino",
        "`Mod` is not exact",
        format_graph("float", "<float b = {0.001}> { y = Mod <fmod = 1> (x, b) }"),
        x=[2.5],
        expected_y=[0.00099988],
        case_patterns=[
            r"remainder/dtype=f32,shape=16x16,(first=2\.5,)?data=small",
            r"floor_divide/dtype=f32,shape=16x16,first=2\.5,data=(ties|tiny)",
        ],
        case_count=4,
    ),
    RuntimeBug(
        "openvino",
        "NaN is cast to False",
        format_graph("float", "{ y = Cast <to = 9> (x) }", output_type="bool[1]"),
        x=[nan],
        expected_y=[True],
        case_patterns=[r"(all|any)/dtype=f32,.*,dim=scalar,data=some_nan"],
        case_count=2,
    ),
    RuntimeBug(
        "openvino",
        "`HardSigmoid` does not propagate NaN",
        format_graph("float", "{ y = HardSigmoid(x) }"),
        x=[nan],
        expected_y=[nan],
        case_patterns=[r"hardsigmoid/dtype=bf16,.*,data=nans"],
        case_count=1,
    ),
    RuntimeBug(
        "openvino",
        "`Max`, `Min`, `Clip` and `Relu` do not propagate NaN",
        format_graph("float", "<float b = {1}> { y = Max(x, b) }"),
        x=[nan],
        expected_y=[nan],
        case_patterns=[rf"chain/dtype=f(16|32),.*,steps={MAX_THEN_MIN_STEPS},data=nans"],
        case_count=6,
    ),
    RuntimeBug(
        "openvino",
        "`Exp` overflows early",
        format_graph("float", "{ y = Exp(x) }"),
        x=[88.7],
        expected_y=[3.3259768e38],
        case_patterns=[r"i0/dtype=f32,.*,data=-100to100"],
        case_count=1,
    ),
    RuntimeBug(
        "openvino",
        "subnormal numbers are not preserved",
        format_graph("float", "{ s = Sin(x) y = Div(s, x) }"),
        x=[1e-40],
        expected_y=[1],
        case_patterns=[r"sinc/dtype=bf16,.*,data=tiny"],
        case_count=1,
    ),
    RuntimeBug(
        "openvino",
        "a window that extends past the padding is divided by the full kernel size",
        "(float[1,1,3] x) => (float[1,1,2] y) { y = AveragePool <kernel_shape = [3], "
        "strides = [3], pads = [1, 1], ceil_mode = 1, count_include_pad = 1> (x) }",
        x=[[[3, 3, 3]]],
        expected_y=[[[2, 1.5]]],
        case_patterns=[
            r"avg_pool[23]d/dtype=f32,shape=1x2x6x5(x7)?,kernel=3,stride=3,padding=1,ceil_mode=1",
            r"avg_pool2d/dtype=f32,shape=18x43x12x400,kernel=13,stride=10,padding=6,ceil_mode=1",
        ],
        case_count=3,
    ),
    RuntimeBug(
        "openvino",
        "fusing `Max` and `Min` drops the extra axes of a constant",
        format_graph(
            "float",
            "<float[1,1] a = {0}, float b = {1}> { m = Max(x, a) y = Min(m, b) }",
            output_type="float[1,1]",
        ),
        x=[2],
        expected_y=[[1]],
        case_patterns=[rf"chain/dtype=f32,.*,steps={RANK_LOSING_STEPS}(,data=.*)?"],
        case_count=24,
    ),
    RuntimeBug(
        "openvino",
        "on some processors, the mean of equal numbers is inexact, and normalization amplifies "
        "the error",
        "(float[1,1,60] x) => (float[1,1,60] y) <float[1] s = {1}, float[1] b = {0}> "
        "{ y = InstanceNormalization(x, s, b) }",
        x=[[[1000] * 60]],
        expected_y=[[[0] * 60]],
        case_patterns=[r"group_norm/dtype=bf16,.*,data=1000to1001"],
        case_count=1,
        is_processor_dependent=True,
    ),
    RuntimeBug(
        "openvino",
        "a cast to 16 bits does not round",
        format_graph("float", "{ h = Cast <to = 10> (x) y = Cast <to = 1> (h) }"),
        x=[2049],
        expected_y=[2048],
        case_patterns=[r"fractional_max_pool2d/dtype=f16,.*,output_ratio=0\.5x0\.5"],
        case_count=1,
    ),
    RuntimeBug(
        "openvino",
        "with AVX2, `IsNaN` corrupts its input. No repair uses it, but torch's `xlog1py` does",
        format_graph("float", "{ n = Neg(x) c = IsNaN(n) y = Where(c, x, n) }", 2),
        x=[1, 2],
        expected_y=[-1, -2],
        case_patterns=[
            r"xlog1py/dtype=f16,shape=16x16,first=2\.5(,data=.*)?",
            r"xlog1py/dtype=f32,.*,also=.*,second=per_width",
        ],
        case_count=9,
    ),
    RuntimeBug(
        "openvino",
        "a formula that is only close to GELU is replaced with GELU",
        format_graph(
            "float",
            "<float h = {0.5}, float o = {1}, float t = {3}, float a = {0.8}, "
            "float b = {0.044715}> { p = Pow(x, t) q = Mul(p, b) s = Add(x, q) m = Mul(s, a) "
            "u = Tanh(m) v = Add(u, o) w = Mul(x, h) y = Mul(w, v) }",
        ),
        x=[1],
        expected_y=[0.84178],
    ),
    RuntimeBug(
        "openvino",
        "`DFT` transforms axis 1, whatever its `axis` input is",
        "(float[1,1,2,2] x) => (float[1,1,2,2] y) <int64 a = {2}> { y = DFT(x, , a) }",
        x=[[[[1, 0], [2, 0]]]],
        expected_y=[[[[3, 0], [-1, 0]]]],
        case_patterns=[r"i?fft/dtype=f32,shape=3x4x6,n=9", r"i?fft[2n]/.*,s=5\+7(,form=real)?"],
        case_count=8,
    ),
    RuntimeBug(
        "openvino",
        "an inverse real `DFT` loses its last axis",
        "(float[1,2,2] x) => (float[1,2,1] y) <int64 n = {2}> "
        "{ y = DFT <inverse = 1, onesided = 1> (x, n) }",
        x=[[[1, 0], [2, 0]]],
        expected_y=[[[1.5], [-0.5]]],
        case_patterns=[r"(hfft2|irfft2|irfftn)/.*,s=5\+7", r"istft/.*,also=.*"],
        case_count=6,
    ),
    RuntimeBug(
        "openvino",
        "an empty constant becomes a scalar",
        format_graph("float", "{ y = Constant <value = float[0] {}> () }", output_type="float[0]"),
        x=[1],
        expected_y=[],
        case_patterns=[
            r"(bartlett|kaiser)_window/.*,length=0",
            r"pdist/dtype=f32,shape=1x5,.*",
            r"triu_indices/.*,offset=9",
        ],
        case_count=4,
    ),
    RuntimeBug(
        "openvino",
        "on a dynamic axis, `TopK` does not keep the order of ties",
        "(float[n] x) => (int64[n] y) { k = Shape(x) v, y = TopK <largest = 0> (x, k) }",
        x=[1, 1, 0, 1, 0, 0],
        expected_y=[2, 4, 5, 0, 1, 3],
        case_patterns=[r"argsort/.*,also=.*,form=ties"],
        case_count=1,
    ),
    RuntimeBug(
        "openvino",
        "`TopK` sorts NaN between the numbers",
        format_graph("float", "<int64[1] k = {4}> { y, i = TopK <largest = 0> (x, k) }", 4),
        x=[2, nan, 3, 1],
        expected_y=[1, 2, 3, nan],
        case_patterns=[r"msort/dtype=bf16,.*,data=some_nan"],
        case_count=1,
    ),
    *(
        RuntimeBug(
            runtime,
            "the maximum of -inf is finite",
            format_graph("float", "{ y = ReduceMax(x) }", 2, "float[1]"),
            x=[-inf, -inf],
            expected_y=[-inf],
        )
        for runtime in ("openvino", "tract")
    ),
    RuntimeBug(
        "tract",
        "`Sigmoid` does not propagate NaN",
        format_graph("float", "{ y = Sigmoid(x) }"),
        x=[nan],
        expected_y=[nan],
    ),
    RuntimeBug(
        "tract",
        "`Max` and `Min` do not propagate NaN, even in the default translation of `maximum`",
        format_graph("float", "<float b = {1}> { y = Max(x, b) }"),
        x=[nan],
        expected_y=[nan],
        case_patterns=[
            rf"chain/dtype=f(16|32),.*,steps={MAX_THEN_MIN_STEPS},data=nans",
            rf"chain/dtype=f32,.*,steps={RANK_LOSING_STEPS},data=nans",
        ],
        case_count=10,
    ),
]
