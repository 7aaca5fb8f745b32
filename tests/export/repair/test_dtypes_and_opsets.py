"""In every dtype and at every opset, `repaired` is correct wherever `dynamo` is."""

import runpy
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opparity
from opparity import Case
from opparity.execution.eager_reference import make_export_request
from opparity.export import to_onnx
from opparity.export.dispatch import export_all
from opparity.export.exporters import DYNAMO, REPAIRED
from opparity.export.request import ExportedModel
from opparity.models.eager_runner import to_arrays
from opparity.models.op_module import wrap_op

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]

EXAMPLES = runpy.run_path(Path(__file__).with_name("repair_examples.py"))["EXAMPLES"]
IMAGE = torch.linspace(-3, 3, 3 * 5 * 5).sin().reshape(1, 3, 5, 5)
DTYPES = [torch.int8, torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.bool]
DTYPES += [torch.complex64, torch.float64]
NORMALIZATION = nn.Sequential(nn.LayerNorm(5), nn.Tanh()).eval()


def run_eager(case):
    return to_arrays(wrap_op(case.op)(*(tensor.clone() for tensor in case.inputs)))


def is_correct(case, outcome):
    if not isinstance(outcome, ExportedModel):
        return False
    feeds = dict(zip(make_export_request(case).input_names, to_arrays(case.inputs), strict=True))
    try:
        onnx.checker.check_model(outcome.model, full_check=True)
        outputs = onnxruntime.InferenceSession(outcome.model).run(None, feeds)
        for actual, expected in zip(outputs, run_eager(case), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    except Exception:
        return False
    return True


def filter_correct(cases, exporter, opset):
    outcomes = dict(export_all(list(map(make_export_request, cases)), exporter, opset))
    return [case for index, case in enumerate(cases) if is_correct(case, outcomes[index])]


def assert_never_worse(cases, opset, min_count):
    expected = filter_correct(cases, DYNAMO, opset)
    actual = filter_correct(expected, REPAIRED, opset)
    assert [case.name for case in actual] == [case.name for case in expected]
    assert len(expected) >= min_count


def replace_inputs(case, dtype=None):
    """Return `case` with small positive inputs of `dtype`, or None if eager rejects them."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.rand(x.shape, generator=generator) * 5 + 1 for x in case.inputs]
    inputs = [value.to(dtype or x.dtype) for value, x in zip(values, case.inputs, strict=True)]
    case = replace(case, name=f"{case.name} {dtype}", inputs=inputs, more_inputs=())
    try:
        run_eager(case)
    except Exception:
        return None
    return case


def test_no_dtype_is_worse():
    cases = [replace_inputs(case, dtype) for case in EXAMPLES.values() for dtype in DTYPES]
    cases = Random(0).sample(list(filter(None, cases)), 100)
    for dtype in (torch.int8, torch.int16):
        x = torch.tensor([-7, -4, 0, 5], dtype=dtype)
        cases.append(Case(f"floor-divide {dtype}", lambda x: x // 2, (x,)))
    assert_never_worse(cases, None, min_count=25)


@pytest.mark.parametrize("opset", range(7, 29))
def test_no_opset_is_worse(opset):
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.MaxPool2d(2)).eval()
    cases = [
        Case("network", network, (IMAGE,)),
        Case("dropped-window", lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True), (IMAGE,)),
        Case("sigmoid", torch.sigmoid, (IMAGE,)),
        Case("sign-nan", torch.sign, (IMAGE,)),
        Case("log1p", lambda x: x.abs().log1p(), (IMAGE,)),
    ]
    examples = Random(opset).sample(list(EXAMPLES.values()), 4)
    assert_never_worse([*cases, *filter(None, map(replace_inputs, examples))], opset, 1)


def test_repair_applies_at_its_minimum_opset_and_warns_below():
    model, x = nn.LogSigmoid().eval(), torch.tensor([-100.0, 1])
    torch.testing.assert_close(to_onnx(model, (x,), opset_version=9, verbose=False)(x)[0], model(x))
    with pytest.warns(UserWarning, match="opset_version=8 cannot express .*: logsigmoid"):
        program = to_onnx(model, (x,), opset_version=8, verbose=False)
    assert program.model.opset_imports[""] == 8
    assert program.model.metadata_props["opparity.repairs"] == "none"


@pytest.mark.parametrize(
    ("opset", "op_types"), [(13, "LayerNormalization"), (99, "LayerNormalization, Tanh")]
)
def test_a_failed_conversion_names_the_ops_and_writes_no_file(opset, op_types, tmp_path):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"opset {opset},.*: {op_types}$"):
        to_onnx(NORMALIZATION, (IMAGE,), tmp_path / "model.onnx", opset_version=opset)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_conversion_is_export_unsupported():
    case, target = Case("case", NORMALIZATION, (IMAGE,)), {"exporter": "repaired", "opset": 13}
    results = [opparity.check_all([case], batch=batch, **target)[0] for batch in (True, False)]
    results.append(opparity.scan(NORMALIZATION, IMAGE, jobs=1, **target)[0])
    assert {result.status for result in results} == {"export-unsupported"}
    assert all("LayerNormalization" in result.detail for result in results)


@pytest.mark.parametrize(
    ("op", "opset", "default_status"),
    [
        (lambda x: x.chunk(3, 1), 17, "invalid-model"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :1, :1] > 0), 23, "runtime-error"),
    ],
)
@pytest.mark.pinned
def test_a_fault_of_one_opset_is_repaired(op, opset, default_status):
    x = torch.linspace(0, 1, 2 * 3 * 4 * 4).reshape(2, 3, 4, 4)
    assert opparity.check(op, x, opset=opset).status == default_status
    assert opparity.check(op, x, opset=opset, exporter="repaired").status == "pass"
