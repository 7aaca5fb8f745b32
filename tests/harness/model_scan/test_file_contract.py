"""Scans of an existing ONNX file: its inputs and outputs, and the tolerance for its precision."""

import copy

import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import opparity
from opparity.compare.status import RootCause, Stage

pytestmark = pytest.mark.filterwarnings("ignore")

VECTOR = torch.tensor([1.0, 1.01, 0.99, 1.02])


@pytest.fixture
def text_scanner(tmp_path):
    """Return a function that scans a model against a graph in ONNX's text format."""

    def scan_model(model, text, *inputs, **options):
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {text}')
        onnx.save(proto, tmp_path / "text.onnx")
        return opparity.scan(model, *inputs or [VECTOR], onnx=tmp_path / "text.onnx", **options)[0]

    return scan_model


@pytest.fixture
def export_scanner(tmp_path):
    """Return a function that scans a model against the export of `exported_model`."""

    def scan_model(model, exported_model, *inputs, **options):
        torch.onnx.export(exported_model.eval(), inputs, tmp_path / "export.onnx", dynamo=False)
        return opparity.scan(model, *inputs, onnx=tmp_path / "export.onnx", **options)[0]

    return scan_model


class PaddedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2)

    def forward(self, x):
        mask = torch.zeros(8, 8)
        mask[-2:] = -1e9
        return self.attention(x, x, x, attn_mask=mask)[0]


def test_zeroed_output_is_a_mismatch_despite_a_padding_mask(export_scanner):
    torch.manual_seed(0)
    model, x = PaddedAttention(), torch.randn(8, 1, 16) * 3
    zeroed_model = copy.deepcopy(model)
    nn.init.zeros_(zeroed_model.attention.out_proj.weight)
    assert export_scanner(model, model, x).status == "pass"
    assert export_scanner(model, zeroed_model, x).status == "mismatch"


class LowPrecisionLayer(nn.Module):
    """A layer that computes in `dtype`, and casts its output back to the input's dtype."""

    def __init__(self, layer, dtype):
        super().__init__()
        self.layer, self.dtype = copy.deepcopy(layer).to(dtype), dtype

    def forward(self, x):
        return self.layer(x.to(self.dtype)).to(x.dtype)


def zero_channel(layer):
    layer.weight.data[7] = layer.bias.data[7] = 0


def shift_bias(layer):
    layer.bias.data[7] += 0.09


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize(
    ("dtype", "channel_count", "corrupt_layer", "runtime"),
    [
        (torch.bfloat16, 128, zero_channel, "reference"),
        (torch.float16, 1000, shift_bias, "onnxruntime"),
    ],
)
def test_one_corrupted_channel_in_16_bits_is_a_mismatch(
    export_scanner, dtype, channel_count, corrupt_layer, runtime, is_converted
):
    torch.manual_seed(0)
    model_dtype = torch.float32 if is_converted else dtype
    model, x = nn.Linear(64, channel_count).to(model_dtype), torch.randn(4, 64).to(model_dtype)
    converted = LowPrecisionLayer(model, dtype)
    assert not export_scanner(model, converted, x, runtime=runtime).status.fails()
    corrupt_layer(converted.layer)
    assert export_scanner(model, converted, x, runtime=runtime).status == "mismatch"


@pytest.mark.parametrize(
    ("constant", "nodes"),
    [
        (", bfloat16[1] h = {0}", "y = Identity(r)"),
        ("", "unused = Cast<to=16>(x)  y = Identity(r)"),
        (", bfloat16[1] h = {0}", "zero = Cast<to=1>(h)  y = Add(r, zero)"),
        ("", "h = Cast<to=16>(x)  s = Shape(h)  y = Reshape(r, s)"),
    ],
)
@pytest.mark.parametrize(
    ("model", "factor", "offset"),
    [(lambda x: x * 2, 2.014, 0), (lambda x: x * 1.045 - 1, 1.052, 1)],
)
def test_16_bit_value_that_rounds_no_output_does_not_relax_the_tolerance(
    text_scanner, model, factor, offset, constant, nodes
):
    text = f"""(float[4] x) => (float[4] y)
        <float k = {{{factor}}}, float c = {{{offset}}}{constant}>
        {{ p = Mul(x, k)  r = Sub(p, c)  {nodes} }}"""
    assert text_scanner(model, text).status == "mismatch"


def test_precision_is_determined_per_output(text_scanner):
    text = """(float[4] x) => (float[4] y, float[4] z) <float k = {%s}>
        { h = Cast<to=16>(x)  y = Cast<to=1>(h)  z = Mul(x, k) }"""
    statuses = [
        text_scanner(lambda x: (x + 0, x * 2), text % factor).status for factor in (2, 2.014)
    ]
    assert statuses == ["pass", "mismatch"]


def test_float32_error_is_a_mismatch_despite_one_bfloat16_layer(export_scanner):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))), torch.randn(4, 32)
    mixed_model = copy.deepcopy(model)
    mixed_model[0] = LowPrecisionLayer(mixed_model[0], torch.bfloat16)
    assert not export_scanner(model, mixed_model, x, runtime="reference").status.fails()
    mixed_model[5].weight.data *= 1.006
    assert export_scanner(model, mixed_model, x, runtime="reference").status == "mismatch"


@pytest.mark.parametrize("seed", range(3))
def test_float16_conversion_with_few_constants_does_not_fail(tmp_path, seed):
    torch.manual_seed(seed)
    a, b, c = (torch.rand(3) + 0.5).tolist()

    class Formula(nn.Module):
        def forward(self, x):
            return (x * a + b) ** 2 / c

    torch.onnx.export(Formula(), (VECTOR,), tmp_path / "model.onnx", dynamo=False)
    onnx.save(convert_float_to_float16(onnx.load(tmp_path / "model.onnx")), tmp_path / "half.onnx")
    assert not opparity.scan(Formula(), VECTOR, onnx=tmp_path / "half.onnx")[0].status.fails()


@pytest.mark.parametrize("inputs", ["float[4] x", "float[4] x, int64[4] mask"])
@pytest.mark.parametrize(
    ("model", "status"),
    [
        (lambda x, mask: x * mask, "mismatch"),
        (lambda x, mask: x + 0 if mask.all() else x * mask, "mismatch"),
        (lambda x, mask: x.view_as(mask) + 0, "pass"),
    ],
)
def test_file_must_use_each_input_that_the_outputs_depend_on(text_scanner, inputs, model, status):
    text = f"({inputs}) => (float[4] y) {{ y = Identity(x) }}"
    result = text_scanner(model, text, VECTOR, torch.ones(4, dtype=torch.int64))
    assert result.root_cause is (RootCause.INTERFACE if status == "mismatch" else None)
    assert (result.status, "input mask" in result.detail) == (status, status == "mismatch")


@pytest.mark.parametrize(("onnx_type", "dtype_name"), [("uint8", "uint8"), ("double", "float64")])
def test_an_input_of_another_dtype_is_a_mismatch(text_scanner, onnx_type, dtype_name):
    text = f"({onnx_type}[4] x) => (float[4] y) {{ y = Cast<to=1>(x) }}"
    result = text_scanner(lambda x: x + 0, text, torch.arange(4.0))
    assert result.status == "mismatch" and result.root_cause is RootCause.INTERFACE
    assert dtype_name in result.detail and "float32" in result.detail


class Cache:
    def __init__(self, tensor):
        self.layers = [{"keys": tensor}]


def test_tensor_in_an_object_is_compared_or_reported_as_unchecked(text_scanner):
    def model(x):
        return -x, Cache(x.abs())

    result = text_scanner(model, "(float[4] x) => (float[4] y) { y = Neg(x) }")
    assert result.status == "pass" and "unchecked: 1 tensor" in result.note
    text = "(float[4] x) => (float[4] y, float[4] z) { y = Neg(x)  z = %s(x) }"
    assert [text_scanner(model, text % op).status for op in ("Abs", "Exp")] == ["pass", "mismatch"]


@pytest.mark.parametrize("runtime", ["onnxruntime", "reference"])
def test_a_sequence_output_gets_a_verdict(text_scanner, runtime):
    text = "(float[4] x) => (seq(float[4]) y) { z = %s(x)  y = SequenceConstruct(x, z) }"
    results = [
        text_scanner(lambda x: [x + 0, -x], text % op, runtime=runtime) for op in ("Neg", "Abs")
    ]
    assert [result.status for result in results] == ["pass", "mismatch"]


def test_all_nan_outputs_are_a_bad_case(text_scanner):
    result = text_scanner(torch.log, "(float[4] x) => (float[4] y) { y = Sqrt(x) }", -VECTOR)
    assert result.status == "bad-case" and result.stage is Stage.EAGER and "all NaN" in result.cause


@pytest.mark.parametrize("runtime", ["onnxruntime", "reference", "openvino", "tract"])
def test_external_data_loads_through_symlinks_as_in_the_hugging_face_cache(tmp_path, runtime):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).eval(), torch.randn(2, 32)
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    path = snapshot / "model.onnx"
    torch.onnx.export(model, (x,), path, dynamo=False)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx_data")
    for index, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(index))
        file.symlink_to(f"../../blobs/{index}")
    assert opparity.scan(model, x, onnx=path, runtime=runtime)[0].status == "pass"
    model[1].weight.data *= 2
    assert opparity.scan(model, x, onnx=path, runtime=runtime)[0].where.startswith("1 (")
