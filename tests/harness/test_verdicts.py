"""Cases that are easy to misclassify. Every entry point must report the expected status."""

import json

import pytest
import torch
from torch import nn

import opparity

PRELUDE = """
import random
import numpy as np
from torch import nn, tensor
buggy_pool = nn.AvgPool2d(2, divisor_override=1)
outlier_input = torch.zeros(1, 1, 256, 256)
outlier_input[0, 0, 0, 0] = 1e30
private_rng = random.Random()

def build_deep_half_network():
    layers = [
        layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())
    ]
    return nn.Sequential(*layers).half()

encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
encode_padded = lambda x: encoder(x, src_key_padding_mask=tensor([[False, False, True]]))
"""
CASES = {
    "small float32": ("buggy_pool, (torch.full((1, 1, 8, 8), 3e-5),)", "mismatch"),
    "small float16": ("buggy_pool, (torch.full((1, 1, 8, 8), 3e-4).half(),)", "mismatch"),
    "log1p": ("torch.log1p, (tensor([1e-8]),)", "mismatch"),
    "one huge outlier": ("buggy_pool, (outlier_input,)", "mismatch"),
    "half equality": ("lambda x: x == 0.1, (tensor([0.1]).half(),)", "mismatch"),
    "half overflow": ("lambda x: torch.nan_to_num(x * x), (tensor([300.0]).half(),)", "mismatch"),
    "half rounding": ("lambda x: x.cos().floor(), (tensor([0.001]).half(),)", "tolerated"),
    "half network": ("build_deep_half_network(), (torch.randn(16, 64).half(),)", "tolerated"),
    "zeros of a fast path": ("encode_padded, (torch.randn(1, 3, 8),)", "mismatch"),
    "gelu": ("F.gelu, (torch.full((64,), torch.inf),)", "pass"),
    "python random": ("lambda x: x + random.random(), (torch.ones(2),)", "bad-case"),
    "numpy random": ("lambda x: x + np.random.rand(), (torch.ones(2),)", "bad-case"),
    "private generator": ("lambda x: x + private_rng.random(), (torch.ones(2),)", "bad-case"),
    "rejected by ONNX": (
        "lambda x, n: x[n], (torch.ones(3), tensor([7])), raises='bounds'",
        "pass",
    ),
    "rejected by capture": ("nn.AvgPool1d(9), (torch.ones(1, 3),), raises='small'", "pass"),
    "not rejected": ("lambda n: F.one_hot(n, 3), (tensor([7]),), raises='smaller'", "mismatch"),
    "no translation": (
        "lambda n: F.one_hot(n, 3).float().digamma(), (tensor([7]),), raises='smaller'",
        "export-unsupported",
    ),
    "no kernel": (
        "lambda x, n: x[n].erf(), (torch.ones(3).double(), tensor([7])), raises='bounds'",
        "runtime-unsupported",
    ),
    "no capture": (
        "lambda x, n: x[n] if x.sum() else x, (torch.ones(3), tensor([7])), raises='bounds'",
        "export-error",
    ),
}
EXPECTED_STATUSES = {name: status for name, (_, status) in CASES.items()}


@pytest.fixture
def cases(case_file):
    case_sources = ", ".join(f"Case({name!r}, {source})" for name, (source, _) in CASES.items())
    return case_file(f"[{case_sources}]", prelude=PRELUDE)


def test_check_reports_the_expected_statuses(cli, cases, statuses, tmp_path):
    output = cli("check", cases, "--json=results.json", expect=1)
    assert statuses("results.json") == EXPECTED_STATUSES and output.endswith(
        "failed; 2 tolerated.\n"
    )
    document = json.loads((tmp_path / "results.json").read_text())
    rows = {row["case"]: row for row in document["results"]}
    assert rows["half rounding"]["max_abs_error"] == 1
    assert (rows["log1p"]["stage"], rows["no capture"]["stage"]) == ("comparison", "export")
    assert document["environment"]["processor"]


@pytest.mark.slow
def test_export_and_run_report_the_expected_statuses(cli, cases, statuses):
    cli("export", cases, "--out=out", expect=1)
    cli("run", "out", "--json=results.json", expect=1)
    assert statuses("results.json") == EXPECTED_STATUSES


@pytest.mark.slow
def test_pytest_plugin_reports_the_expected_statuses(pytester, cases, tmp_path):
    pytester.makepyfile(f"import opparity\ntest = opparity.parity_tests({str(tmp_path / cases)!r})")
    pytester.chdir()
    result = pytester.runpytest_subprocess("--opparity-results=out")
    result.assert_outcomes(passed=5, failed=len(CASES) - 5)
    result.stdout.fnmatch_lines(["*2 of the passed were only tolerated*", "*half rounding*"])
    (results_path,) = pytester.path.glob("out/*.json")
    rows = json.loads(results_path.read_text())["results"]
    assert {row["case"]: row["status"] for row in rows} == EXPECTED_STATUSES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "exit_status", "expected_output"),
    [
        ("small float32", 1, "mismatch: wrong values"),
        ("half rounding", 0, "tolerated: 16-bit rounding"),
    ],
)
def test_reproducer_reports_the_expected_status(
    cli, python, cases, name, exit_status, expected_output
):
    cli("explain", cases, name, "--out=out", expect=exit_status)
    assert expected_output in python("out/reproduce.py", expect=exit_status)


def test_summary_does_not_count_a_tolerated_result_as_a_pass(cli, results_file):
    results = results_file("results.json", {"a": "pass", "b": "tolerated"})
    assert cli("report", results).endswith("None of 2 failed; 1 tolerated.\n")
    assert cli("report", results, "--strict", expect=1).endswith("1 of 2 failed.\n")


def test_case_file_runs_on_the_portable_kernels(cli, case_file):
    op = "lambda x: x.floor() if torch._C._get_cpu_capability() == 'DEFAULT' else x.digamma()"
    cli("check", case_file(f"[Case('kernels', {op}, (torch.ones(2),))]"))


def test_failed_export_in_a_batch_does_not_change_another_modules_state():
    class CallCounter(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = []

        def forward(self, x):
            self.calls.append(1)
            return x * len(self.calls)

    ops = (CallCounter(), lambda x: x if x.sum() > 0 else -x, torch.sin)
    results = opparity.check_all(opparity.Case("case", op, (torch.ones(2),)) for op in ops)
    assert [result.status for result in results] == ["pass", "export-error", "pass"]
