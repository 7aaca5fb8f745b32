"""Batched export must produce the same models and failures as unbatched export."""

import json
import os
import sys
from functools import partial
from itertools import islice
from random import Random

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from opparity import Case
from opparity.execution.eager_reference import make_export_request
from opparity.export import batching_compat
from opparity.export.batched.batch_exporter import BatchExporter
from opparity.export.batched.probe import passes_probe
from opparity.export.dispatch import export_all, prepare_exporter
from opparity.export.exporters import DYNAMO, REPAIRED, UNBATCHED_NOTE
from opparity.export.request import ExportedModel
from opparity.export.single import get_export_function
from opparity.export.structure import extract_structure
from opparity.models.catalog.builder import build_case
from opparity.models.catalog.suites import generate_random_ids

pytestmark = pytest.mark.filterwarnings("ignore")


def make_edge_cases():
    torch.manual_seed(0)
    x, image, weight = torch.randn(4), torch.randn(2, 3, 8, 9), torch.randn(4)
    larger_inputs = [(torch.randn(3, 3, 12, 10),)]
    shared_module = nn.PReLU(3)
    ops = {
        "unsupported": (torch.digamma, x),
        "unsupported and unused": (lambda x: (x.digamma(), x + 1)[1], x),
        "in place": (torch.floor_, x),
        "in place, returning another": (lambda x: x.add_(1) * 2, x),
        "several outputs": (nn.MaxPool2d(2, return_indices=True), image),
        "one output twice": (lambda x: (x.sin(),) * 2, x),
        "identity": (lambda x: x, x),
        "parameter": (shared_module, image),
        "the same module again": (shared_module, image),
        "buffers": (nn.BatchNorm2d(3), image),
        "closure": (lambda x: x * weight, x),
        "the same closure again": (lambda x: x + weight, x),
        "one tensor twice": (torch.add, x, x),
        "unused input": (lambda x, y: y.cos(), x, x),
        "no input": (lambda: torch.ones(3).cumsum(0),),
        "not contiguous": (lambda x: x.reshape(-1).exp(), image.transpose(1, 3)),
        "branches on data": (lambda x: x if x.sum() > 0 else -x, x),
        "subgraph": (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x),
        "resizes its input": (lambda x, y: torch.floor(x, out=y), x, torch.ones(2)),
        "fails in decomposition": (lambda x: x.polygamma_(1), x),
        "fails in promotion": (lambda x: torch.add(2.5, x), x.long()),
    }
    dynamic_ops = {
        "dynamic": nn.AvgPool2d(2),
        "dynamic, decomposed": nn.AdaptiveAvgPool2d(3),
        "dynamic, but specialized by the capture": nn.AdaptiveMaxPool2d((None, 3)),
    }
    return [
        *(Case(name, op, inputs) for name, (op, *inputs) in ops.items()),
        *(Case(name, op, (image,), more_inputs=larger_inputs) for name, op in dynamic_ops.items()),
        Case("raises", partial(F.avg_pool2d, kernel_size=20), (image,), raises="small"),
    ]


def describe_outcome(outcome):
    if isinstance(outcome, ExportedModel):
        return extract_structure(onnx.load_from_string(outcome.model))
    return outcome.is_unsupported, outcome.cause


def assert_batched_equals_unbatched(cases, exporter, opset):
    Random(0).shuffle(cases)
    requests = list(map(make_export_request, cases))
    batched, unbatched = (
        dict(export_all(requests, exporter, opset, batch=batch)) for batch in (True, False)
    )
    for index, case in enumerate(cases):
        assert describe_outcome(batched[index]) == describe_outcome(unbatched[index]), case.name
    return batched


@pytest.mark.slow
def test_batched_export_of_edge_cases_equals_unbatched():
    outcomes = assert_batched_equals_unbatched(make_edge_cases(), DYNAMO, None)
    assert 5 <= sum(not isinstance(outcome, ExportedModel) for outcome in outcomes.values()) <= 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "exporter", "opset"), [(1, DYNAMO, None), (2, REPAIRED, 23), (3, DYNAMO, 13)]
)
def test_batched_export_of_random_cases_equals_unbatched(seed, exporter, opset):
    assert_batched_equals_unbatched(
        [build_case(case_id) for case_id in islice(generate_random_ids(seed), 10)], exporter, opset
    )


def test_unsupported_op_does_not_split_the_batch(monkeypatch):
    prepare_exporter(DYNAMO, None)
    monkeypatch.setattr(
        batching_compat, "export_with_registry", lambda *_, **__: pytest.fail("exported unbatched")
    )
    ops = [torch.tanh_, torch.digamma, nn.PReLU(), lambda x: x * torch.arange(3).to(x.dtype)]
    requests = [make_export_request(Case("case", op, (torch.ones(3),))) for op in ops]
    outcomes = dict(export_all(requests, DYNAMO, None))
    assert [isinstance(outcomes[index], ExportedModel) for index in range(4)] == [
        True,
        False,
        True,
        True,
    ]
    assert outcomes[1].is_unsupported
    assert outcomes[1].cause == "no translation for prims.digamma"


def test_op_or_decomposition_registered_between_batches_applies_to_the_next(monkeypatch):
    def export_op_types(op):
        request = make_export_request(Case("case", op, (torch.ones(3),)))
        ((_, outcome),) = export_all([request], DYNAMO, None)
        return [node.op_type for node in onnx.load_from_string(outcome.model).graph.node]

    monkeypatch.setattr(
        batching_compat, "export_with_registry", lambda *_, **__: pytest.fail("exported unbatched")
    )
    assert export_op_types(torch.tanh_) == ["Tanh"]
    library = torch.library.Library("defined_late", "DEF")
    library.define("custom_sin(Tensor x) -> Tensor")
    library.impl("custom_sin", torch.sin, "CompositeImplicitAutograd")
    assert export_op_types(torch.ops.defined_late.custom_sin) == ["Sin"]
    monkeypatch.setitem(
        torch._decomp.decomposition_table, torch.ops.aten.digamma.default, torch.cos
    )
    assert export_op_types(torch.digamma) == ["Cos"]


@pytest.mark.parametrize("opset", [18, 20, 23])
def test_registry_without_signatures_equals_torchs_registry(opset):
    def describe_registry(registry):
        entries = (entry for op_entries in registry.functions.values() for entry in op_entries)
        no_signature = {"signature": None, "skip_signature_inference": True}
        return registry.opset_version, [vars(entry) | no_signature for entry in entries]

    actual = batching_compat.build_registry_without_signatures(opset)
    expected = batching_compat.Registry.from_torchlib(opset_version=opset)
    assert list(actual.functions) == list(expected.functions)
    assert describe_registry(actual) == describe_registry(expected)


@pytest.mark.slow
def test_probe_detects_a_changed_exporter_stage():
    batch_exporter, export = BatchExporter(DYNAMO, None), get_export_function(DYNAMO, None)
    assert passes_probe(batch_exporter, DYNAMO, export)
    assert not passes_probe(batch_exporter, DYNAMO, partial(export, optimize=False))


class CallCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_shapes = []

    def forward(self, x):
        self.input_shapes.append(x.shape)
        return x * len(self.input_shapes)


@pytest.mark.slow
def test_batched_export_of_recurrent_and_stateful_modules_equals_unbatched():
    x, longer_inputs = torch.ones(5, 1, 3), [(torch.ones(8, 1, 3),)]
    cases = [
        Case("gru", nn.GRU(3, 2), (x,), more_inputs=longer_inputs),
        Case("dynamic", torch.sin, (x,), more_inputs=longer_inputs),
        Case("counts its calls", CallCounter(), (x,)),
        Case("fails in the capture", lambda x: x if x.sum() > 0 else -x, (x,)),
        Case("static", torch.sin, (x,)),
    ]
    assert_batched_equals_unbatched(cases, DYNAMO, None)


SITECUSTOMIZE_SOURCE = """
import importlib.abc, importlib.machinery, sys

class PatchingLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        source = self.get_source(name)
        assert {old!r} in source
        return compile(source.replace({old!r}, {new!r}), self.path, "exec")

class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "opparity.export.batching_compat":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            spec.loader = PatchingLoader(name, spec.origin)
            return spec

sys.meta_path.insert(0, Finder())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("exporter._fx_passes import", "exporter._moved import"),
        ("_core import _exported", "_core import _moved"),
        pytest.param(
            "registry._register(",
            "registry._moved(",
            marks=pytest.mark.skipif(
                not batching_compat.IS_TESTED, reason="only tested releases use it"
            ),
        ),
    ],
)
def test_moved_private_name_falls_back_to_unbatched_export(python, tmp_path, old, new):
    """Simulate the move by patching opparity's source, because torch needs its own names."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE.format(old=old, new=new))
    cases = ["avg_pool2d/dtype=f32,shape=2x3x9x12,kernel=3,divisor_override=2", "floor/shape=0x4"]
    options = ["--exporter=dynamo", "--exporter=repaired", "--json=r.json"]
    python_path = os.pathsep.join(["site", *sys.path])
    output = python("-m", "opparity", "check", *cases, *options, expect=1, PYTHONPATH=python_path)
    assert UNBATCHED_NOTE in output
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["status"] for result in results] == ["mismatch", "pass", "pass", "pass"]
