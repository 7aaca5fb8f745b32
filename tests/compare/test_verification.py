"""Tests of `verify_model` and the runtimes, with real and deliberately corrupted models."""

import os

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import opparity
from opparity.compare.outputs import ReferenceRun
from opparity.compare.rules import Rule
from opparity.compare.runtimes import RuntimeUnavailableError, open_runtime, openvino
from opparity.compare.status import Stage
from opparity.compare.verification import Expectation, verify_model

RUNTIMES = ["onnxruntime", "onnxruntime-noopt", "onnxruntime:cpu", "reference", "openvino", "tract"]
RUNTIMES += ["openvino:AUTO"]


class PoolModel(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.max_pool2d(
            x * torch.arange(1.0, 9), 3, 2, 1, return_indices=True
        )


@pytest.fixture(scope="module")
def exported():
    x = torch.rand(1, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    model = torch.onnx.export(PoolModel().eval(), (x,), verbose=False).model_proto
    reference_run = ReferenceRun({"x": x.numpy()}, [output.numpy() for output in PoolModel()(x)])
    return model, Expectation([reference_run], Rule())


def change_initializer(model, dtype, index, value):
    tensor = next(
        initializer for initializer in model.graph.initializer if initializer.data_type == dtype
    )
    array = onnx.numpy_helper.to_array(tensor).copy()
    array[index] = value
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def change_attribute(model):
    pool = next(node for node in model.graph.node if node.op_type == "MaxPool")
    next(attribute for attribute in pool.attribute if attribute.name == "pads").ints[:] = [
        0,
        0,
        2,
        2,
    ]


def append_node(model, index, op_type, *inputs, **attributes):
    output = model.graph.output[index]
    model.graph.node.append(helper.make_node(op_type, [output.name, *inputs], ["z"], **attributes))
    output.name = "z"
    output.type.tensor_type.elem_type = attributes.get("to", output.type.tensor_type.elem_type)


def change_one_index(model):
    shift = np.zeros((1, 2, 4, 4), np.int64)
    shift[0, 1, 2, 3] = 1
    model.graph.initializer.append(onnx.numpy_helper.from_array(shift, "shift"))
    append_node(model, 1, "Add", "shift")


@pytest.mark.parametrize(
    ("corrupt", "status", "stage", "fragment"),
    [
        (lambda model: None, "pass", None, ""),
        (
            lambda model: change_initializer(model, 1, 7, 8.01),
            "mismatch",
            Stage.COMPARISON,
            "elements differ",
        ),
        (change_attribute, "mismatch", Stage.COMPARISON, "elements differ"),
        (
            lambda model: append_node(model, 0, "Cast", to=11),
            "mismatch",
            Stage.COMPARISON,
            "dtype is float64",
        ),
        (
            change_one_index,
            "mismatch",
            Stage.COMPARISON,
            "output 1: 1 of 32 elements differ; worst at [0, 1, 2, 3]",
        ),
        (
            lambda model: append_node(model, 1, "Floor"),
            "invalid-model",
            Stage.CHECKER,
            "run anyway: runtime-error",
        ),
    ],
)
def test_corruption_is_caught(exported, corrupt, status, stage, fragment):
    model = onnx.ModelProto()
    model.CopyFrom(exported[0])
    corrupt(model)
    verdict = verify_model(model.SerializeToString(), exported[1], open_runtime("onnxruntime"))
    assert (verdict.status, verdict.stage) == (status, stage), verdict
    assert fragment in verdict.detail


def test_a_result_where_eager_raises_is_a_mismatch(exported):
    expectation = Expectation(exported[1].reference_runs, Rule(), expects_error=True)
    verdict = verify_model(
        exported[0].SerializeToString(), expectation, open_runtime("onnxruntime")
    )
    assert (verdict.status, verdict.stage) == ("mismatch", Stage.RUNTIME)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_each_runtime_takes_several_inputs_dtypes_and_sizes(runtime):
    def op(x, unused, integers):
        return x.floor(), integers + 1, x > 0

    def make_inputs(size):
        return torch.randn(size, 3) * 9, torch.ones(2), torch.arange(4, dtype=torch.int32)

    result = opparity.check(op, *make_inputs(2), more_inputs=[make_inputs(5)], runtime=runtime)
    assert result.status == "pass", result


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "tract"])
def test_a_missing_kernel_is_named_with_its_dtype(runtime):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> g (double[4, 4] x) => (double y) { y = Det(x) }'
        if runtime == "tract"
        else '<ir_version: 10, opset_import: ["" : 20, "z" : 1]> g (double[2] x) => (double[2] y) '
        + ("{ y = Erf(x) }" if runtime == "onnxruntime" else "{ y = z.Unknown(x) }")
    )
    x = np.ones((4, 4) if runtime == "tract" else 2)
    reference_run = ReferenceRun({"x": x}, [x[0, 0, ...] if runtime == "tract" else x])
    verdict = verify_model(
        model.SerializeToString(), Expectation([reference_run], Rule()), open_runtime(runtime)
    )
    assert verdict.status == "runtime-unsupported", verdict
    assert verdict.detail.startswith("no kernel for") and "float64" in verdict.detail


def test_float16_that_ran_in_float32_has_a_note():
    assert opparity.check(torch.floor, torch.ones(4).half()).note == "float16 ran in float32"
    assert opparity.check(torch.floor, torch.ones(4)).note == ""


def test_cpu_fallback_is_runtime_unsupported():
    """The Azure provider is in every build, and supports no standard op."""
    result = opparity.check(torch.floor, torch.ones(4), runtime="onnxruntime:Azure")
    assert (result.status, result.detail) == (
        "runtime-unsupported",
        "no kernel for Floor on float32",
    )


def test_a_missing_provider_reports_its_install_command():
    with pytest.raises(
        RuntimeUnavailableError, match="pip uninstall -y onnxruntime && pip install onnxruntime-gpu"
    ):
        open_runtime("onnxruntime:CUDAExecutionProvider")


@pytest.mark.slow
def test_runtimes_disagree_on_the_kernel_13_pool(cli):
    runtimes = [f"--runtime={name}" for name in ("onnxruntime", "tract", "openvino", "reference")]
    output = cli("check", "avg_pool2d/kernel=13", "--opset=22", *runtimes, expect=1)
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert "op onnxruntime tract openvino reference" in rows
    assert "avg_pool2d 1 pass 1 pass 1 mismatch 1 mismatch" in rows


def test_a_third_party_adds_a_runtime(root, tmp_path, installed, python, case_file, statuses):
    from shutil import copytree

    plugin = installed(str(copytree(root / "examples/runtime_plugin", tmp_path / "plugin")))
    cases = case_file("[Case(op, getattr(torch, op), (torch.rand(4),)) for op in ('rsqrt', 'sin')]")
    command = ["-m", "opparity", "check", cases, "--runtime", "tiny", "--json", "r.json"]
    assert "opparity-tiny-runtime 1.0" in python(*command, expect=1, PYTHONPATH=plugin)
    assert statuses("r.json") == {"rsqrt": "pass", "sin": "runtime-unsupported"}


@pytest.mark.pinned
def test_shape_computations_may_fall_back_to_the_cpu():
    def op(x):
        return x.reshape(x.shape[0] * 2, -1)

    options = {"more_inputs": [(torch.ones(5, 4),)], "runtime": "onnxruntime:Azure"}
    assert (
        opparity.check(op, torch.ones(3, 4), **options).detail == "no kernel for Reshape on float32"
    )


def test_each_openvino_device_gets_only_the_options_that_it_supports():
    assert openvino.get_device_config("NPU") == {}
    assert openvino.get_device_config("GPU.1") == {"INFERENCE_PRECISION_HINT": "f32"}
    with pytest.raises(RuntimeUnavailableError, match="no device TPU"):
        open_runtime("openvino:TPU")


CLOSING_PLUGIN_SOURCE = """
import os, pathlib
from opparity.compare.runtimes import Runtime, Session, open_runtime as open_builtin

def log_event(event):
    with pathlib.Path("events").open("a") as file:
        print(event, file=file)

def load(model):
    log_event("load")
    return Session(open_builtin("onnxruntime")(model).run, close=lambda: log_event("free"))

def open_runtime(argument):
    return Runtime(load, version=lambda: "7.1", close=lambda: log_event("close"))
"""


@pytest.mark.slow
def test_a_runtime_is_closed_and_reports_its_version(tmp_path, python):
    (tmp_path / "closing.py").write_text(CLOSING_PLUGIN_SOURCE)
    (dist_info := tmp_path / "closing-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: closing\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(
        "[opparity.runtimes]\nchip = closing:open_runtime\n"
    )
    cases = ["floor/shape=0x4", "ceil/shape=0x4"]
    assert "chip 7.1" in python("-m", "opparity", "check", *cases, "--runtime=chip", "--jobs=1")
    assert (tmp_path / "events").read_text().split() == ["load", "free"] * 2 + ["close"]


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="OpenVINO then always uses one thread")
def test_openvino_raises_for_a_dynamic_size_that_does_not_fit():
    graph = "(float[n] x) => (float[2] y) <int64[1] k = {2}> { y = Split(x, k) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {graph}')
    session = open_runtime("openvino")(model.SerializeToString())
    assert session.run({"x": np.ones(2, np.float32)})[0].tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="sum_of_splits"):
        session.run({"x": np.ones(3, np.float32)})
