"""Tests of `--runtime command:...`, with real programs."""

import json
import sys

import psutil
import pytest

DEVICE_SCRIPT = """
import os, signal, subprocess, sys, time
from pathlib import Path
import numpy as np, onnx, onnxruntime

mode, model, inputs, outputs = sys.argv[1], *map(Path, sys.argv[2:])
(outputs / "version.txt").write_text(os.environ.get("DEVICE_VERSION", "1.0") + "\\r\\n")
if mode == "unsupported":
    sys.exit("starting\\nUnsupported: no Floor on this chip\\nbye")
if mode == "error":
    sys.exit(f"starting\\ncannot map {model}")
if mode == "crash":
    os.kill(os.getpid(), signal.SIGSEGV)
if mode.isdigit():
    print("" if mode == "1" else "Bad input", file=sys.stderr)
    sys.exit(int(mode))
if mode == "hang":
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path("child.pid").write_text(str(child.pid))
    time.sleep(600)
session = onnxruntime.InferenceSession(model)
feeds = {x.name: np.load(inputs / f"input_{i}.npy") for i, x in enumerate(session.get_inputs())}
for i, y in enumerate([] if mode == "silent" else session.run(None, feeds)):
    if mode == "pb":
        onnx.save_tensor(onnx.numpy_helper.from_array(y), outputs / f"output_{i}.pb")
    elif mode in ("bin", "short"):
        (outputs / f"output_{i}.bin").write_bytes(y.tobytes()[: -1 if mode == "short" else None])
    else:
        np.save(outputs / f"output_{i}.npy", y + (mode == "wrong") if i == 0 else y)
"""
CASES = """[
    Case("two", lambda x, y: ((x - y).floor(), x > y), (torch.randn(2, 3), torch.randn(3)),
         more_inputs=[(torch.randn(4, 3), torch.randn(3))]),
    Case("index", lambda x, i: x[i], (torch.ones(3), torch.tensor([7])), raises="out of bounds"),
]"""


def make_runtime_option(mode):
    return f"--runtime=command:{sys.executable} 'my device.py' {mode}"


@pytest.fixture
def run_check(cli, case_file, tmp_path):
    (tmp_path / "my device.py").write_text(DEVICE_SCRIPT)
    cases = case_file(CASES)

    def run(*options, expect=1):
        output = cli("check", cases, *options, "--json=r.json", expect=expect)
        return output, json.loads((tmp_path / "r.json").read_text())["results"]

    return run


@pytest.mark.slow
def test_the_programs_behavior_determines_the_status_and_detail(run_check):
    # By mode: the status of the case "two", that of the case "index", and part of the first detail.
    expected = {
        "npy": ("pass", "pass", ""),
        "pb": ("pass", "pass", ""),
        "bin": ("pass", "pass", ""),
        "wrong": ("mismatch", "pass", "6 of 6 elements differ"),
        "short": ("runtime-error", "pass", "output_0.bin has 23 bytes"),
        "silent": ("runtime-error", "runtime-error", "no output_0.npy, .pb or .bin"),
        "unsupported": ("runtime-unsupported",) * 2 + ("Unsupported: no Floor on this chip",),
        "error": ("runtime-error", "pass", "exit status 1: cannot map ./model.onnx"),
        "crash": ("crash", "crash", "SIGSEGV"),
        "139": ("crash", "crash", "SIGSEGV"),
        "127": ("runtime-error", "runtime-error", "was not found"),
        "1": ("runtime-error", "runtime-error", "exit status 1, and no message"),
    }
    _, rows = run_check(*map(make_runtime_option, expected))
    for index, (mode, (status, raising_status, fragment)) in enumerate(expected.items()):
        row, raising_row = rows[index], rows[len(expected) + index]
        assert (row["status"], raising_row["status"]) == (status, raising_status), mode
        assert fragment in row["detail"]


@pytest.mark.slow
def test_a_timeout_kills_the_programs_child_processes(run_check, tmp_path):
    _, (row,) = run_check("two", make_runtime_option("hang"), "--timeout=8")
    assert (row["status"], row["stage"]) == ("timeout", "runtime")
    pid = int((tmp_path / "child.pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_baseline_check_reports_the_programs_version_change(run_check, cli, monkeypatch):
    run_check("two", make_runtime_option("npy"), expect=0)
    cli("accept", "r.json", "--baseline=b")
    monkeypatch.setenv("DEVICE_VERSION", "2.0")
    assert (
        "npy 1.0 -> 2.0"
        in run_check("two", make_runtime_option("npy"), "--baseline=b", expect=0)[0]
    )


@pytest.mark.parametrize(
    ("argument", "fragment"),
    [("", "command:PROGRAM"), ("absent;ls", "'absent;ls' was not found"), ("'a", "cannot parse")],
)
def test_a_command_that_cannot_run_raises_runtime_unavailable(argument, fragment):
    from opparity.compare.runtimes import RuntimeUnavailableError, open_runtime

    with pytest.raises(RuntimeUnavailableError, match=fragment):
        open_runtime(f"command:{argument}")
