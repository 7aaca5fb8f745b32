"""Scans of int8 files: the accuracy budget, and the ranking of layers."""

from operator import attrgetter

import onnx
import pytest
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from torch import nn

import opparity

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.conv2, self.norm2 = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)
        for norm in (self.norm1, self.norm2):
            norm.running_var.uniform_(0.1, 0.4)
            norm.running_mean.normal_(0, 0.1)

    def forward(self, x):
        return (x + self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))).relu()


class CalibrationData(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._feeds = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self._feeds, None)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Return a small residual network, its input and its float32 file."""
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), Block(), nn.Flatten(), nn.Linear(1024, 10)).eval()
    x, path = torch.randn(4, 16, 8, 8), tmp_path_factory.mktemp("export") / "model.onnx"
    proto = torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto
    del proto.graph.value_info[:]  # The quantizer transposes a Gemm's weight, but not its shape.
    onnx.save(proto, path)
    return model, x, path


def quantize(exported, form, path, **options):
    _, x, float_path = exported
    # Without `reduce_range`, processors that lack VNNI saturate their sums.
    options |= {"reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(float_path, path, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form]}
        options |= {"activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(float_path, path, CalibrationData(x), **options)
    return path


def multiply_scale(path, name, factor):
    proto = onnx.load(path)
    (scale,) = (tensor for tensor in proto.graph.initializer if tensor.name == name)
    array = numpy_helper.to_array(scale)
    scale.CopyFrom(numpy_helper.from_array((array * factor).astype(array.dtype), name))
    onnx.save(proto, path)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_wrong_scale_is_told_from_a_sound_file_and_ranked_first(exported, form, tmp_path):
    model, x, _ = exported
    path = quantize(exported, form, tmp_path / "int8.onnx")
    sound = opparity.scan(model, x, onnx=path, min_snr=20).model
    assert sound.status == "tolerated" and sound.snr >= 20 and sound.cosine > 0.99
    convolutions = {f"{block}.conv{index}" for block in range(3) for index in (1, 2)}
    assert convolutions <= {error.layer for error in sound.layer_errors}
    assert min(error.snr for error in sound.layer_errors) > 25

    multiply_scale(path, "1.conv1.weight_scale", 4)
    faulty = opparity.scan(model, x, onnx=path, min_snr=20).model
    assert (faulty.status, faulty.where.split()[0]) == ("mismatch", "1.conv1")
    worst, second, *_ = sorted(faulty.layer_errors, key=attrgetter("snr"))
    assert second.snr > worst.snr + 10  # Later layers only inherit the error.

    quantize(exported, form, path, nodes_to_exclude=list(worst.nodes))
    names = {tensor.name for tensor in onnx.load(path).graph.initializer}
    assert "1.conv1.weight_scale" not in names and "1.conv2.weight_scale" in names


def test_without_a_budget_the_mismatch_gives_the_figures_and_the_option(exported, tmp_path):
    model, x, _ = exported
    result = opparity.scan(model, x, onnx=quantize(exported, "QDQ", tmp_path / "int8.onnx")).model
    assert result.status == "mismatch" and result.top1_agreement is not None
    assert f"{result.snr:.1f} dB" in result.detail and "--min-snr" in result.detail
