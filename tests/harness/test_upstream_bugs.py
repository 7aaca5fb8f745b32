"""Known bugs in the pinned torch, onnxscript and onnxruntime, with the expected eager outputs."""

import platform
from collections import Counter
from math import inf, nan

import pytest
import torch
from torch import ones, tensor
from torch.nn import functional as F

import opparity
from opparity.compare.status import Stage
from opparity.core.results_file import read_run

pytestmark = pytest.mark.filterwarnings("ignore")

NAN_INPUT = tensor([[[nan, 1, 2, nan, nan, nan, 3, 4]]])
FLOAT16_SAMPLER_ID = (
    "grid_sampler_3d/dtype=f16,shape=2x1x2x3x4,size=1x2x2,align_corners=1,data=0to10"
)
TORCHSCRIPT = {"exporter": "torchscript"}
STAGE_BY_STATUS = {
    "pass": None,
    "export-unsupported": Stage.EXPORT,
    "export-error": Stage.EXPORT,
    "invalid-model": Stage.CHECKER,
    "runtime-unsupported": Stage.RUNTIME,
    "crash": Stage.RUNTIME,
    "mismatch": Stage.COMPARISON,
}


def pool_with_ceil_mode(x):
    return F.max_pool2d(x, 1, 3, ceil_mode=True)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "expected_values", "status", "detail_fragment"),
    [
        (
            lambda x: F.avg_pool2d(x, 2, divisor_override=1),
            [ones(1, 1, 2, 2)],
            {},
            [4],
            "mismatch",
            "expected 4.0, got 1.0",
        ),
        (
            lambda x: F.max_pool1d(x, 2),
            [NAN_INPUT],
            {},
            [nan, nan, nan, 4],
            "mismatch",
            "expected nan",
        ),
        (
            lambda x: F.adaptive_avg_pool2d(x, 2),
            [ones(1, 1, 6, 6)],
            {"more_inputs": [(ones(1, 1, 8, 10),)]},
            [1] * 4,
            "mismatch",
            "shape is 1x1x2x3",
        ),
        (pool_with_ceil_mode, [ones(1, 1, 5, 5)], {}, [1] * 4, "invalid-model", "(3) vs (2)"),
        (pool_with_ceil_mode, [ones(1, 1, 5, 5)], TORCHSCRIPT, [1] * 4, "invalid-model", "1x1x3x3"),
        (
            lambda x: F.adaptive_max_pool1d(x, 2),
            [ones(1, 1, 9)],
            {},
            [1, 1],
            "export-unsupported",
            "aten.adaptive_max_pool2d",
        ),
        (
            lambda x: F.avg_pool2d(x, (4, 5)),
            [ones(2, 4, 5)],
            TORCHSCRIPT,
            [1, 1],
            "invalid-model",
            "strides has incorrect size",
        ),
        (F.logsigmoid, [tensor(-100.0)], {}, [-100], "mismatch", "got -inf for input -100.0"),
        (torch.remainder, [tensor([-7.5]), tensor([-0.1])], {}, [-0.0999999], "mismatch", "got 0"),
        (torch.floor_divide, [tensor([-7]), tensor([2])], TORCHSCRIPT, [-4], "mismatch", "got -3"),
        (torch.abs, [-ones(1).half()], {}, [1], "mismatch", "float32, eager gives float16"),
        (torch.floor, [tensor([3])], {}, [3], "invalid-model", "Floor"),
        (torch.erf, [tensor([0.0]).double()], {}, [0], "runtime-unsupported", "Erf on float64"),
        pytest.param(
            torch.floor_divide,
            [tensor([-(2**63)]), tensor([-1])],
            {},
            [-(2**63)],
            "crash",
            "SIGFPE",
            marks=pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps"),
        ),
        (
            lambda x, y: torch.floor(x, out=y),
            [ones(1, 3), ones(2)],
            {},
            [1, 1, 1],
            "export-error",
            "IndexError",
        ),
        (torch.nan_to_num, [tensor([inf]).half()], {}, [65504], "pass", "within the rule"),
    ],
)
def test_known_upstream_bug_is_detected(
    op, inputs, options, expected_values, status, detail_fragment
):
    values = op(*(x.clone() for x in inputs)).flatten().tolist()
    assert values == pytest.approx(expected_values, nan_ok=True, rel=1e-6)
    result = opparity.check(op, *inputs, **options)
    assert result.status == status and detail_fragment in result.detail, result
    assert result.stage == STAGE_BY_STATUS[status]
    assert "\n" not in result.detail


@pytest.mark.slow
def test_documented_suite_statuses(python, cli, tmp_path):
    command = ["check", "--exporter=dynamo", "--exporter=repaired"]
    output = python("-m", "opparity", *command, "--json=default.json", expect=1)
    cli(*command, "--json=npu.json", "--rule=npu", expect=1)
    default_results, npu_results = (
        read_run(tmp_path / f"{name}.json").results for name in ("default", "npu")
    )
    assert Counter((result.exporter, result.status) for result in default_results) == {
        ("dynamo", "pass"): 81,
        ("dynamo", "export-unsupported"): 18,
        ("dynamo", "invalid-model"): 1,
        ("repaired", "pass"): 99,
        ("repaired", "tolerated"): 1,
    }
    # Eager rounds each step of this case to float16, and ONNX gives the float32 result.
    pairs = zip(default_results, npu_results, strict=True)
    assert [
        (default_result.case, npu_result.status)
        for default_result, npu_result in pairs
        if default_result.status != npu_result.status
    ] == [(FLOAT16_SAMPLER_ID, "pass")]
    assert {result.rule for result in npu_results} == {"npu"}
    assert "DispatchError" in next(
        result.log for result in default_results if result.op == "grid_sampler_3d"
    )
    unsupported = [result for result in default_results if result.status == "export-unsupported"]
    assert {(result.op, result.stage) for result in unsupported} == {
        ("grid_sampler_3d", Stage.EXPORT)
    }
    assert output.startswith("torch 2.") and output.endswith("19 of 200 failed; 1 tolerated.\n")
    assert "no translation for aten.grid_sampler_3d (18)" in output
    assert "warn" not in output.lower() and "torchvision" not in output


@pytest.mark.parametrize(
    ("old_requirement", "case", "options"),
    [
        (
            "onnxruntime==1.28.0",
            "lambda x: F.avg_pool2d(x, 3, 2, 1, True), (torch.arange(1., 17).reshape(1, 1, 4, 4),)",
            ["--opset=18"],
        ),
        ("onnxscript==0.7.1", "F.relu6, (torch.arange(-3, 9),)", []),
    ],
)
def test_baseline_detects_changes_between_dependency_releases(
    old_requirement, case, options, installed, python, cli, case_file
):
    cases = case_file(
        f"[Case('changed', {case}), Case('unchanged', torch.floor, (torch.ones(2),))]"
    )
    check_command = ["check", cases, *options]
    package, version = old_requirement.split("==")
    cli(*check_command, "--json=new.json")
    cli("accept", "new.json", "--baseline=good")
    gated_command = ["-m", "opparity", *check_command, "--baseline=good", "--json=old.json"]
    output = python(*gated_command, expect=1, PYTHONPATH=installed(old_requirement))
    heading = output.splitlines()[0]
    assert heading.startswith(f"Changed since the baseline: {package} ")
    assert heading.endswith(f"-> {version}")
    assert "changed  pass -> " in output and "1 regressed" in output
    cli("accept", "old.json", "--baseline=bad")
    output = cli("report", "new.json", "--baseline=bad")
    assert f"{package} {version} -> " in output and "1 fixed" in output
    assert "opparity accept new.json --baseline bad" in output
