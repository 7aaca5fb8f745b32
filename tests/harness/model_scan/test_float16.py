"""Scans of 16-bit models and files, whose overflows onnxruntime's CPU provider hides."""

import copy

import onnx
import pytest
import torch
from onnxconverter_common.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn

import opparity
from opparity.compare.status import RootCause

pytestmark = pytest.mark.filterwarnings("ignore")


class Magnitude(nn.Module):
    def forward(self, x):
        return (x * x).sqrt()


class RMSNorm(nn.Module):
    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


class Variance(nn.Module):
    def forward(self, x):
        return (x * x).mean(-1) - x.mean(-1) * x.mean(-1)


def make_mlp(first_scale=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(32, 32), nn.ReLU())))
    with torch.no_grad():
        for layer, scale in ((model[2], 2e4), (model[4], 1 / 2e4)) if first_scale > 1 else ():
            layer.weight *= scale
    return model.eval(), make_input(8, 32) * first_scale


def make_input(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def convert(tmp_path):
    """Return a function that exports a model, converts it to float16, and returns its path."""
    protos = {}

    def write_file(model, x, **options):
        if model not in protos:
            protos[model] = torch.onnx.export(model.eval(), (x,), verbose=False).model_proto
        converted = convert_float_to_float16(copy.deepcopy(protos[model]), **options)
        onnx.save(converted, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write_file


@pytest.mark.parametrize(
    ("model", "x", "cause", "layer"),
    [
        (nn.Sequential(nn.ReLU(), Magnitude()), torch.full((4,), 300.0), "overflow", "1"),
        (nn.Sequential(nn.ReLU(), RMSNorm()), make_input(4, 64) * 400, "overflow", "1"),
        (nn.Sequential(nn.ReLU(), Magnitude()), make_input(64) / 1e4, "underflow", "1"),
        (*make_mlp(first_scale=200), "overflow", "2"),
    ],
)
def test_a_hidden_range_error_is_located_and_fixed(convert, model, x, cause, layer):
    results = opparity.scan(model, x, onnx=convert(model, x))
    result = results.model
    assert (result.status, result.root_cause) == ("mismatch", RootCause.PRECISION)
    assert (result.cause, result.where.split()[0]) == (f"float16 {cause}", layer)
    assert "onnxruntime hides this" in result.detail
    assert "OnnxModel" not in result.note
    assert 2 <= len(results.float32_nodes) <= 5
    fixed_file = convert(model, x, node_block_list=results.float32_nodes)
    fixed = opparity.scan(model, x, onnx=fixed_file, runtime="onnxruntime-strict")
    assert not fixed.model.status.fails() and not fixed.float32_nodes


def test_an_overflow_with_two_consumers_names_the_converter_that_can_fix_it(convert, tmp_path):
    class Center(nn.Module):
        def forward(self, x):
            square = x * x
            return (square - square.mean()) / 1000

    model, x = Center().eval(), torch.tensor([300.0, 100.0, 20.0])
    results = opparity.scan(model, x, onnx=convert(model, x))
    assert "OnnxModel.convert_float_to_float16" in results.model.note
    nodes = list(results.float32_nodes)
    assert opparity.scan(model, x, onnx=convert(model, x, node_block_list=nodes)).float32_nodes
    converter = OnnxModel(torch.onnx.export(model, (x,), verbose=False).model_proto)
    converter.convert_float_to_float16(node_block_list=nodes)
    converter.save_model_to_file(str(tmp_path / "fixed.onnx"))
    fixed = opparity.scan(model, x, onnx=tmp_path / "fixed.onnx", runtime="onnxruntime-strict")
    assert not fixed.model.status.fails()


def test_the_command_prints_the_magnitude_the_limit_and_the_nodes(convert, cli, tmp_path):
    path = convert(Magnitude(), torch.ones(4))
    source = "import torch\nbuild = lambda: (lambda x: (x * x).sqrt(), torch.full((4,), 300.0))"
    (tmp_path / "net.py").write_text(source)
    names = [node.name for node in onnx.load(path).graph.node]
    scan_output = cli("scan", "net.py:build", "--onnx", path, "--json=r.json", expect=1)
    for output in (scan_output, cli("report", "r.json", expect=1)):
        assert "90,000" in output and "65,504" in output and str(names) in output
    assert "hides" not in cli(
        "scan", "net.py:build", "--onnx", path, "--runtime=onnxruntime-strict", expect=1
    )


def test_rounding_that_a_subtraction_amplifies_is_a_mismatch(convert):
    model, x = Variance(), (make_input(4, 64) + 100).half().float()
    results = opparity.scan(model, x, onnx=convert(model, x, keep_io_types=True))
    assert (results.model.status, results.model.cause) == ("mismatch", "float16 rounding")
    assert results.float32_nodes


def test_the_export_of_a_float16_model_is_run_strictly():
    class Norm(nn.Module):
        def forward(self, x):
            return torch.linalg.vector_norm(x, 3, -1)

    result = opparity.scan(nn.Sequential(Norm()), torch.full((2, 4), 50.0).half()).model
    assert (result.status, result.cause) == ("mismatch", "float16 overflow")
    assert result.where.startswith("0 ")


def test_a_sound_conversion_and_a_harmless_overflow_are_not_failures(convert):
    class Gate(nn.Module):
        def forward(self, x):
            return (x * x).tanh()

    for model, x in (make_mlp(), (RMSNorm(), make_input(4, 64)), (Gate(), make_input(64) * 400)):
        results = opparity.scan(model, x, onnx=convert(model, x))
        assert not results.model.status.fails() and not results.float32_nodes


def test_a_weight_that_is_off_by_one_percent_is_located(convert):
    model, x = make_mlp()
    faulty_model = copy.deepcopy(model)
    with torch.no_grad():
        faulty_model[2].weight *= 1.01
    result = opparity.scan(model, x, onnx=convert(faulty_model, x)).model
    assert (result.status, result.where.split()[0]) == ("mismatch", "2")
