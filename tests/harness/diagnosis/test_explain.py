"""Tests of `opparity explain`: root causes, shrinking, workarounds and reproducer scripts."""

import platform
import re

import pytest

pytestmark = pytest.mark.slow

KERNEL_13 = "avg_pool2d/dtype=f32,shape=18x43x12x400,kernel=13,stride=10,padding=6,ceil_mode=1"


@pytest.mark.parametrize(
    ("case", "root_cause", "workaround", "error"),
    [
        (
            "avg_pool2d/dtype=f32,shape=2x3x9x12,kernel=3,divisor_override=2",
            "the exporter (dynamo)",
            "--exporter repaired",
            "wrong values: eager gives [4.5], ONNX gives [1.]",
        ),
        (
            "erf/dtype=f64,shape=16x16",
            "the runtime (onnxruntime)",
            "--runtime openvino",
            "implementation for Erf",
        ),
        (
            KERNEL_13,
            "the exporter (dynamo)",
            "--opset 22",
            "Inferred shape and existing shape differ",
        ),
    ],
)
def test_root_cause_shrinking_and_reproducer(
    cli, python, tmp_path, case, root_cause, workaround, error
):
    output = cli("explain", case, "--out=out", expect=1)
    assert f"Root cause: {root_cause}" in output
    assert workaround in output.partition("Workarounds")[2]
    assert int(re.search(r"\((\d+) elements?\)", output)[1]) <= 200
    script = (tmp_path / "out/reproduce.py").read_text()
    assert "opparity" not in script and script in (tmp_path / "out/report.md").read_text()
    assert error in python("out/reproduce.py", expect=1)
    assert "is not overwritten" in cli("explain", case, "--out=out", expect=2)


def test_an_old_runtime_is_the_root_cause_of_a_pooling_mismatch(installed, python, case_file):
    op = "lambda x: F.avg_pool2d(x * weight, 3, 2, 1, ceil_mode=True)"
    cases = f"[Case('pool', {op}, (torch.arange(1., 17).reshape(1, 1, 4, 4),))]"
    case_path = case_file(cases, prelude="weight = torch.tensor(2.0)")
    old_runtime = {"PYTHONPATH": installed("onnxruntime==1.28.0"), "expect": 1}
    assert "Root cause: the runtime" in python(
        "-m", "opparity", "explain", case_path, "--opset=18", **old_runtime
    )
    assert "wrong values" in python("explain-pool/reproduce.py", **old_runtime)
    assert "No difference." in python("explain-pool/reproduce.py")


def test_runtimes_that_disagree_are_inconclusive(cli, python, case_file):
    pool = "torch.nn.AvgPool2d(3, 2, 1, ceil_mode=True)"
    case_path = case_file(f"[Case('pool', {pool}, (torch.ones(1, 1, 1, 2),))]")
    output = cli("explain", case_path, "--opset=22", "--runtime=openvino", expect=1)
    assert "inconclusive" in output and "--runtime onnxruntime" in output
    assert "wrong values" in python("explain-pool/reproduce.py", expect=1)


def test_explain_takes_one_case(cli):
    assert "takes one case" in cli("explain", "floor", expect=2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps")
def test_cross_check_runtimes_run_after_a_crash(cli, case_file):
    inputs = "(torch.tensor([-(2**63)]), torch.tensor([-1]))"
    output = cli("explain", case_file(f"[Case('div', torch.floor_divide, {inputs})]"), expect=1)
    assert "Root cause: the runtime" in output and re.search("runtime reference +pass", output)


def test_the_reproducer_exports_as_the_check_did(cli, python, case_file):
    """Without `to_onnx`, the capture would specialize the input size, and the export would fail."""
    op = "lambda x: F.max_pool1d(x, 2).double().erf()"
    cases = f"[Case('pool', {op}, (torch.ones(1, 1, 8),), more_inputs=[(torch.ones(1, 1, 12),)])]"
    cli("explain", case_file(cases), "--exporter=repaired", expect=1)
    assert "implementation for Erf" in python("explain-pool/reproduce.py", expect=1)


@pytest.mark.parametrize(
    ("steps", "shrunk_steps", "root_cause"),
    [
        ("neg+clamp_-5_-2+relu+exp", "clamp_-5_-2+relu", "the exporter's optimizer"),
        ("neg+rdiv_w1+mul_x", "rdiv_w1+mul_x", "the runtime's optimizer"),
    ],
)
def test_a_chain_is_shrunk_to_the_steps_that_cause_the_failure(
    cli, python, steps, shrunk_steps, root_cause
):
    output = cli("explain", f"chain/dtype=f32,shape=2x3x4x4,steps={steps},seed=1", expect=1)
    assert (
        f"Shrunk to the steps {shrunk_steps} on " in output
        and f"Root cause: {root_cause}" in output
    )
    assert "AssertionError" in python("explain-chain/reproduce.py", expect=1)
