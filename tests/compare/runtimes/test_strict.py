"""`onnxruntime-strict` rounds each node's result, where the CPU provider keeps float32."""

import json
from collections import defaultdict

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from opparity.compare.runtimes import open_runtime

SQRT_OF_SQUARE = "{ s = Mul(x, x) y = Sqrt(s) }"
LAYER_NORM = """{
    m = ReduceMean(x) d = Sub(x, m) two = Constant <value = float16 {16384}> () p = Pow(d, two)
    v = ReduceMean(p) e = Add(v, two) s = Sqrt(e) y = Div(d, s)
}"""
IF_BRANCH = """{
    c = Constant <value = bool {1}> ()
    y = If(c) <
        then_branch = a () => (float16[2] t) { s = Mul(x, x) t = Sqrt(s) },
        else_branch = b () => (float16[2] e) { e = Identity(x) }
    >
}"""
SEQUENCE = """{
    s = Mul(x, x) q = SequenceConstruct(s) i = Constant <value = int64 {0}> ()
    t = SequenceAt(q, i) y = Sqrt(t)
}"""


def parse_model(body, dtype="float16"):
    header = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(f"{header} g ({dtype}[2] x) => ({dtype}[2] y) {body}")


def run_model(runtime, model, x):
    return open_runtime(runtime)(model.SerializeToString()).run({"x": x})[0]


@pytest.mark.parametrize("body", [SQRT_OF_SQUARE, LAYER_NORM, IF_BRANCH, SEQUENCE])
@pytest.mark.parametrize("values", [[300, -301], [1e-4, 3e-3], [1.001, 7.77]])
def test_outputs_equal_those_of_the_reference_evaluator(body, values):
    model, x = parse_model(body), np.array(values, np.float16)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_array_equal(run_model("onnxruntime-strict", model, x), expected, strict=True)


def test_the_cpu_provider_alone_hides_the_overflow():
    model, x = parse_model(SQRT_OF_SQUARE), np.array([300, 2], np.float16)
    assert run_model("onnxruntime", model, x).tolist() == [300, 2]
    assert run_model("onnxruntime-strict", model, x).tolist() == [np.inf, 2]


@pytest.mark.slow
def test_verdicts_on_composite_float16_ops_are_those_of_the_reference_evaluator(cli, tmp_path):
    ops = ("remainder", "floor_divide", "addcmul", "logaddexp", "expm1", "log1p")
    runtimes = ("onnxruntime-strict", "reference", "onnxruntime")
    options = [f"--runtime={runtime}" for runtime in runtimes]
    cli("check", *(f"{op}/dtype=f16" for op in ops), *options, "--json=r.json", expect=1)
    mismatches = defaultdict(set)
    for row in json.loads((tmp_path / "r.json").read_text())["results"]:
        if row["status"] == "mismatch":
            mismatches[row["runtime"]].add(row["case"])
    assert mismatches["onnxruntime-strict"] == mismatches["reference"] > mismatches["onnxruntime"]


def test_a_cast_to_float16_and_back_rounds():
    model = parse_model("{ h = Cast <to = 10> (x) y = Cast <to = 1> (h) }", "float")
    x = np.array([2049, 1e5], np.float32)
    assert run_model("onnxruntime-strict", model, x).tolist() == [2048, np.inf]


def test_bfloat16_runs_without_bfloat16_kernels():
    model = parse_model("{ s = Mul(x, x) t = Add(s, x) y = Sub(t, s) }", "bfloat16")
    x = np.array([1024, 2], ml_dtypes.bfloat16)
    assert run_model("onnxruntime-strict", model, x).tolist() == [0, 2]


def test_the_result_of_a_contrib_op_and_of_later_nodes_is_rounded():
    model = parse_model("{ g = com.microsoft.Gelu(x) s = Mul(g, g) y = Sqrt(s) }")
    x = np.array([300, 16], np.float16)
    assert run_model("onnxruntime-strict", model, x).tolist() == [np.inf, 16]
