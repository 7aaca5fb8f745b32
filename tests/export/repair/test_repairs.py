import re
import runpy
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
from opparity.baseline.store import read_baseline
from opparity.core.targets import Target
from opparity.execution.eager_reference import make_export_request
from opparity.export import repairs, to_onnx
from opparity.export.dispatch import export_all
from opparity.export.exporters import DYNAMO, REPAIRED
from opparity.export.repair.repair_set import get_all_repairs
from opparity.export.structure import extract_structure
from opparity.models.catalog.builder import build_case
from opparity.models.families import FAMILY_BY_OP
from opparity.models.ids import get_op_name, split_id

pytestmark = pytest.mark.filterwarnings("ignore")

EXAMPLES = runpy.run_path(Path(__file__).with_name("repair_examples.py"))["EXAMPLES"]


def find_failures(cases, **options):
    return {
        result.case: result
        for result in opparity.check_all(cases, **options)
        if result.status != "pass"
    }


def export_models(cases, exporter):
    outcomes = dict(export_all(list(map(make_export_request, cases)), exporter, None))
    return [onnx.load_from_string(outcomes[index].model) for index in range(len(cases))]


@pytest.mark.slow
def test_default_exporter_still_needs_every_repair():
    """A repair whose example is not in `failures` is no longer needed: delete it."""
    failures = find_failures(EXAMPLES.values()) | find_failures(EXAMPLES.values(), opset=18)
    assert failures.keys() == get_all_repairs().keys()


@pytest.mark.parametrize(
    "opset", [None, *(pytest.param(opset, marks=pytest.mark.slow) for opset in (18, 23))]
)
@pytest.mark.pinned
def test_every_repair_fixes_its_example(opset):
    failures = find_failures(EXAMPLES.values(), exporter="repaired", opset=opset)
    # onnxruntime has no kernel for any random op from opset 22 on.
    expected = ("bernoulli", "multinomial") if opset == 23 else ()
    statuses = {name: failure.status for name, failure in failures.items()}
    assert statuses == dict.fromkeys(expected, "runtime-unsupported")


def test_an_area_resize_of_one_axis_follows_its_dynamic_size():
    ops = [
        lambda x: F.interpolate(x, scale_factor=0.6, mode="area"),
        lambda x: F.interpolate(x, x.shape[2] - 1, mode="area"),
    ]
    input_sets = {"inputs": (torch.randn(2, 3, 4),), "more_inputs": [(torch.randn(2, 3, 9),)]}
    cases = [Case(str(index), op, **input_sets) for index, op in enumerate(ops)]
    assert find_failures(cases, exporter="repaired") == {}


def test_a_float16_accumulation_rounds_its_terms_and_a_bool_clamp_takes_one_bound():
    terms, flags = torch.tensor([[1000.2, -1000], [1.0004, 3]]), torch.tensor([True, False])
    cases = [
        Case("cumsum", lambda x: x.cumsum(1, dtype=torch.float16), (terms,)),
        Case("prod", lambda x: x.prod(0, dtype=torch.float16), (terms[1, :1].repeat(40),)),
        Case("clamp", lambda x, y: x.clamp(max=y), (flags, ~flags)),
    ]
    assert len(find_failures(cases)) == 3
    assert find_failures(cases, exporter="repaired") == {}


def test_calls_that_need_no_repair_keep_the_default_graph():
    image, integers = torch.randn(2, 3, 8, 8), torch.arange(1, 5)
    calls = [
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True), image),
        (nn.AdaptiveAvgPool2d(4), image),
        (nn.AdaptiveAvgPool2d(1), image),
        (nn.MaxPool2d(2), image.to(torch.uint8)),
        (lambda x: (x.abs() + 1).floor().sin() ** 2, image),
        (lambda x: torch.div(x, 3, rounding_mode="trunc"), image),
        (lambda x: x % 3 + x.sign(), integers),
        (lambda x: torch.view_as_complex(x[..., :2].contiguous()).abs(), image),
        (lambda x: x.float().abs(), image.half()),
    ]
    cases = [Case("case", op, (x,)) for op, x in calls]
    default_graphs, repaired_graphs = (
        list(map(extract_structure, export_models(cases, exporter)))
        for exporter in (DYNAMO, REPAIRED)
    )
    assert default_graphs == repaired_graphs


def test_graph_size_stays_small_for_a_large_input():
    def apply_fractional_pool(x):
        return F.fractional_max_pool2d(x, 3, output_ratio=(0.5, 0.5), _random_samples=x[..., 0, :2])

    ops = [
        nn.MaxPool2d(3, return_indices=True),
        nn.AvgPool2d(3, ceil_mode=True, divisor_override=2),
        lambda x: F.adaptive_avg_pool2d(x, x.shape[-1] - 3),
        lambda x: F.adaptive_max_pool2d(x, 3, return_indices=True),
        apply_fractional_pool,
    ]
    image = torch.rand(1, 1, 2000, 2000)
    for model in export_models([Case("case", op, (image,)) for op in ops], REPAIRED):
        assert len(model.graph.node) < 60
        assert model.ByteSize() < image.nbytes / 50


@pytest.mark.parametrize(
    ("op", "low", "high"),
    [
        (torch.lgamma, -30, 200),
        (torch.digamma, -30, 200),
        (torch.erfinv, -1, 1),
        (torch.i0, -80, 80),
        (torch.special.erfcx, -5, 500),
        (F.logsigmoid, -200, 30),
    ],
)
@pytest.mark.pinned
def test_special_functions_keep_float64_precision(op, low, high):
    x = torch.linspace(low, high, 5_003, dtype=torch.float64)[1:-1]
    assert not find_failures([Case("case", op, (x,), prec=1e-10)], exporter="repaired")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 4, 3),
            nn.MaxPool2d(2, 3, ceil_mode=True),
            nn.AvgPool2d(2, 1, 1, divisor_override=1),
            nn.LogSigmoid(),
        )

    def forward(self, x):
        image, row = x, x[:, :, 0]
        x = self.layers(x * 50)
        x = torch.hypot(F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 3))
        return torch.lgamma(x + 1), F.max_pool1d(row, 2), F.adaptive_max_pool2d(image, (None, 2))


@pytest.mark.slow
def test_a_network_matches_eager_at_three_sizes(tmp_path):
    torch.manual_seed(0)
    network, path = Network().eval(), tmp_path / "network.onnx"
    axes = ({0: "batch", 2: "height", 3: "width"},)
    program = to_onnx(
        network, (torch.randn(2, 3, 20, 20),), path, dynamic_shapes=axes, verbose=False
    )
    assert isinstance(program, torch.onnx.ONNXProgram)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(path)
    for shape in ((1, 3, 11, 13), (2, 3, 20, 20), (5, 3, 37, 26)):
        x = torch.randn(shape)
        for actual, expected in zip(session.run(None, {"x": x.numpy()}), network(x), strict=True):
            np.testing.assert_allclose(actual, expected.detach(), rtol=1e-4, atol=1e-4)


def test_translation_table_works_in_torch_onnx_export_without_side_effects():
    def export_and_run(**options):
        pool = nn.AvgPool2d(2, divisor_override=1).eval()
        program = torch.onnx.export(pool, (torch.ones(1, 1, 2, 2),), verbose=False, **options)
        return program(torch.ones(1, 1, 2, 2))[0].item()

    assert export_and_run(custom_translation_table=repairs(only="divisor-override")) == 4
    assert export_and_run(custom_translation_table=repairs(skip=["avg_pool2d"])) == 1
    assert export_and_run() == 1


@pytest.mark.pinned
def test_only_and_skip_accept_repair_names_and_op_names():
    aten = torch.ops.aten
    assert repairs(only=["logsigmoid"]).keys() == {aten.log_sigmoid.default}
    assert repairs().keys() - repairs(skip="atan2").keys() == {aten.atan2.default}
    assert repairs(only=[]) == {}
    with pytest.raises(ValueError, match="'logsigmod'"):
        repairs(skip=["logsigmod"])


@pytest.fixture(scope="module")
def baseline_statuses(root):
    """Return the statuses in baselines/ under `dynamo` and under `repaired`, each by case id."""
    baseline = read_baseline(root / "baselines")
    return tuple(baseline[Target(exporter)].statuses for exporter in ("dynamo", "repaired"))


def check_repaired(case_ids):
    """Run catalog cases under `repaired`, and return their statuses by case id."""
    results = opparity.check_all(list(map(build_case, case_ids)), exporter="repaired")
    assert results
    return {result.case: result.status for result in results}


# The next three tests check the guarantees of docs/repairs.md. Each runs a sample of the relevant
# cases, so that a code change can fail it. Each also checks all of their baseline statuses, because
# `make gate` passes once a regression has been accepted into the baseline.


@pytest.mark.slow
@pytest.mark.pinned
def test_repaired_passes_wherever_the_default_exporter_passes(baseline_statuses):
    default, repaired = baseline_statuses
    case_ids = [case_id for case_id, status in default.items() if status == "pass"]
    assert [case_id for case_id in case_ids if repaired[case_id] != "pass"] == []

    repaired_ops = {
        get_op_name(case_id) for case_id in default if default[case_id] != repaired[case_id]
    }
    candidates = [case_id for case_id in case_ids if get_op_name(case_id) in repaired_ops]
    sample = Random(0).sample(sorted(candidates), 100)
    assert check_repaired(sample) == dict.fromkeys(sample, "pass")


@pytest.mark.slow
@pytest.mark.pinned
def test_docs_list_exactly_the_ops_that_are_not_repaired(baseline_statuses, root):
    section = (root / "docs/repairs.md").read_text().partition("## What is not repaired")[2]
    first_column = "".join(re.findall(r"^\|.*?\|", section, re.MULTILINE))
    documented_ops = set(re.findall(r"`(\w+)`", first_column))

    def find_unrepaired_cases(statuses):
        """Return one case id per op with a wrong result, an invalid model or a runtime error."""
        return {
            get_op_name(case_id): case_id
            for case_id, status in statuses.items()
            if status in ("mismatch", "invalid-model", "crash", "runtime-error")
        }

    _, repaired = baseline_statuses
    case_id_by_op = find_unrepaired_cases(repaired)
    assert case_id_by_op.keys() == documented_ops
    assert find_unrepaired_cases(check_repaired(case_id_by_op.values())) == case_id_by_op


@pytest.mark.slow
@pytest.mark.pinned
def test_repaired_pooling_and_sampling_ops_work_in_float32_and_float16(baseline_statuses):
    default, repaired = baseline_statuses
    unusual_size_argument = re.compile(r"(half_\w+|sides|=\d[+x]),")
    case_ids = [
        case_id
        for case_id in repaired
        if FAMILY_BY_OP[get_op_name(case_id)] in ("pooling", "sampling")
        and split_id(case_id)[1]["dtype"] in ("f32", "f16")
        and not unusual_size_argument.search(case_id)
    ]
    assert [case_id for case_id in case_ids if repaired[case_id].fails()] == []

    candidates = [case_id for case_id in case_ids if default[case_id].fails()]
    statuses = check_repaired(Random(0).sample(sorted(candidates), 50))
    assert [case_id for case_id, status in statuses.items() if status.fails()] == []
