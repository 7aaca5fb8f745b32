"""`scan --onnx`: verification and localization of an existing, possibly optimized, file."""

import copy

import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import opparity
from opparity import OpparityError
from opparity.compare.status import RootCause

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.pool = nn.AvgPool2d(3, 1, 1)

    def forward(self, x):
        return x + self.pool(self.norm(self.conv(x)).relu())


@pytest.fixture(scope="module")
def exported_models(tmp_path_factory):
    """Return a model, its input and a directory with a correct and a faulty export."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(4)), nn.Flatten(), nn.Linear(1024, 9)).eval()
    x, directory = torch.randn(1, 16, 8, 8), tmp_path_factory.mktemp("files")
    faulty_model = copy.deepcopy(model)
    faulty_model[2].pool.count_include_pad = False
    for name, module in (("correct", model), ("faulty", faulty_model)):
        torch.onnx.export(
            module, (x,), directory / f"{name}.onnx", verbose=False, external_data=True
        )
    return model, x, directory


def keep_file(source_path, output_path):
    return source_path


def optimize_file(source_path, output_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(output_path), 3
    onnxruntime.InferenceSession(onnx.load(source_path).SerializeToString(), options)
    return output_path


def convert_file_to_float16(source_path, output_path):
    onnx.save(convert_float_to_float16(onnx.load(source_path)), output_path)
    return output_path


@pytest.mark.parametrize("transform", [keep_file, optimize_file, convert_file_to_float16])
def test_correct_file_does_not_fail_and_a_faulty_file_is_localized(
    exported_models, tmp_path, transform
):
    model, x, directory = exported_models
    correct_path = transform(directory / "correct.onnx", tmp_path / "correct.onnx")
    (result,) = opparity.scan(model, x, onnx=correct_path)
    is_converted = transform is convert_file_to_float16
    assert result.status in (("pass", "tolerated") if is_converted else ("pass",)), result
    faulty_path = transform(directory / "faulty.onnx", tmp_path / "faulty.onnx")
    (result,) = opparity.scan(model, x, onnx=faulty_path)
    assert result.status == "mismatch" and result.where.startswith("2.pool ("), result
    assert result.root_cause is RootCause.LAYER


def test_error_is_not_attributed_to_a_module_that_only_propagates_it(tmp_path):
    class Fused(nn.Module):
        def forward(self, x):
            return x.tanh() + x.clamp(-5, -2).relu()  # The optimizer's fused Clip gives -2, not 0.

    model, x = nn.Sequential(nn.Linear(8, 8), Fused(), nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", verbose=False)
    assert opparity.scan(model, x, onnx=tmp_path / "model.onnx").model.where.startswith("1 (")


def test_float16_overflow_is_not_tolerated_as_rounding(tmp_path):
    class Variance(nn.Module):
        def forward(self, x):
            return x * 300 / (x * 300).square().mean().sqrt()

    model, x = nn.Sequential(nn.ReLU(), Variance()).eval(), torch.arange(1.0, 9)
    graph = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[8] x) => (float[8] y) <float k = {300}> {
            r = Relu(x)  a = Mul(r, k)  s = Mul(a, a)  h = Cast<to=10>(s)  w = Cast<to=1>(h)
            m = ReduceMean(w)  d = Sqrt(m)  y = Div(a, d) }""")
    onnx.save(graph, tmp_path / "model.onnx")
    (result,) = opparity.scan(model, x, onnx=tmp_path / "model.onnx", runtime="onnxruntime-noopt")
    assert result.status == "mismatch" and result.where.startswith("1 ("), result


def test_external_data_outside_the_model_directory_is_rejected(exported_models, tmp_path):
    model, x, directory = exported_models
    (tmp_path / "link.data").symlink_to(directory / "correct.onnx.data")
    for location in ("../correct.onnx.data", str(directory / "correct.onnx.data"), "link.data"):
        proto = onnx.load(directory / "correct.onnx", load_external_data=False)
        for tensor in proto.graph.initializer:
            for entry in tensor.external_data:
                entry.value = location if entry.key == "location" else entry.value
        (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(OpparityError, match="outside its directory"):
            opparity.scan(model, x, onnx=tmp_path / "model.onnx")


def test_invalid_file_and_mismatched_inputs_are_rejected(exported_models, tmp_path):
    model, x, directory = exported_models
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(OpparityError, match=r"text\.onnx.* ONNX model"):
        opparity.scan(model, x, onnx=tmp_path / "text.onnx")
    with pytest.raises(OpparityError, match=r"\(input\).* 2 input tensors"):
        opparity.scan(lambda a, b: a + b, x, x, onnx=directory / "correct.onnx")


@pytest.mark.parametrize("command", ["check", "scan", "run", "report", "explain", "list"])
def test_onnx_file_argument_suggests_the_onnx_option(cli, tmp_path, command):
    (tmp_path / "model.onnx").touch()
    output = cli(command, "model.onnx", expect=2)
    assert "opparity scan FILE.py:FUNCTION --onnx model.onnx" in output
