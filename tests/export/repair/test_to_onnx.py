"""The metadata, options and graph properties that `to_onnx` adds to `torch.onnx.export`."""

import io

import onnx
import pytest
import torch
from torch import nn

from opparity.export import to_onnx

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGE = torch.linspace(-3, 3, 3 * 8 * 8).reshape(1, 3, 8, 8)


def list_op_types(program):
    return [node.op_type for node in program.model_proto.graph.node]


def get_applied_repairs(model):
    return {entry.key: entry.value for entry in model.metadata_props}["opparity.repairs"]


def test_metadata_and_stdout_list_the_applied_repairs(tmp_path, capsys):
    model = nn.Sequential(nn.AvgPool2d(2, divisor_override=1), nn.Tanh()).eval()
    to_onnx(model, (IMAGE,), tmp_path / "model.onnx")
    assert get_applied_repairs(onnx.load(tmp_path / "model.onnx")) == "divisor-override"
    lines = [line for line in capsys.readouterr().out.splitlines() if "opparity" in line]
    assert lines == ["[opparity] Repairs that changed the model: divisor-override"]

    to_onnx(model[1], (IMAGE,), stream := io.BytesIO(), verbose=False)
    assert get_applied_repairs(onnx.load_from_string(stream.getvalue())) == "none"
    assert capsys.readouterr().out == ""


def test_max_pool_propagates_nan_unless_finite_is_set():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.MaxPool2d(2)).eval()
    default_program = torch.onnx.export(model, (IMAGE,), verbose=False)
    assert list_op_types(to_onnx(model, (IMAGE,), finite=True, verbose=False)) == list_op_types(
        default_program
    )
    image_with_nans = IMAGE.masked_fill(IMAGE.abs() < 0.1, torch.nan)
    (actual,) = to_onnx(model, (IMAGE,), verbose=False)(image_with_nans)
    torch.testing.assert_close(actual, model(image_with_nans), equal_nan=True)


@pytest.mark.parametrize("opset", [14, 17])
@pytest.mark.parametrize("dynamic_shapes", [None, ({2: "height", 3: "width"},)])
def test_global_max_pool_has_few_nodes_at_the_requested_opset(opset, dynamic_shapes):
    pool = nn.AdaptiveMaxPool2d(1).eval()
    program = to_onnx(
        pool, (IMAGE,), opset_version=opset, dynamic_shapes=dynamic_shapes, verbose=False
    )
    assert program.model.opset_imports[""] == opset
    assert len([op_type for op_type in list_op_types(program) if op_type != "Constant"]) <= 10
    assert torch.equal(program(IMAGE)[0], pool(IMAGE))


class ClampRelu(nn.Module):
    def __init__(self, low, high):
        super().__init__()
        self.bounds = low, high

    def forward(self, x):
        return x.clamp(*self.bounds).relu()


def test_rewrite_guard_keeps_valid_fusions_and_does_not_affect_torch_onnx_export():
    assert list_op_types(to_onnx(ClampRelu(-5.0, 2.0).eval(), (IMAGE,), verbose=False)) == ["Clip"]
    disjoint_bounds_model = ClampRelu(-5.0, -2.0).eval()
    assert to_onnx(disjoint_bounds_model, (IMAGE,), verbose=False)(IMAGE)[0].min() == 0
    assert torch.onnx.export(disjoint_bounds_model, (IMAGE,), verbose=False)(IMAGE)[0].min() == -2


def test_verify_works_on_a_capture_that_was_repaired():
    pool = nn.MaxPool1d(2).eval()
    program = to_onnx(pool, (IMAGE[0],), dynamic_shapes=({2: "length"},), verify=True)
    assert torch.equal(program(IMAGE[0, :, :, :5])[0], pool(IMAGE[0, :, :, :5]))


@pytest.mark.parametrize("selection", [{"skip": "adaptive-avg-pool"}, {"only": "bfloat16"}])
def test_excluding_a_repair_restores_the_default_graph(selection):
    pool = nn.AdaptiveAvgPool2d(2).eval()
    assert list_op_types(to_onnx(pool, (IMAGE,), verbose=False, **selection)) == ["AveragePool"]
