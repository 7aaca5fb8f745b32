"""Tests of `--runtime onnxruntime-web`, with the real npm package."""

import json
import subprocess

import pytest

from opparity.compare.runtimes import RuntimeUnavailableError, web

VERSION = "1.31.1"
CASES = """[
    *(Case(str(dtype), lambda x: x.flip(0), ((torch.arange(6) * 41).to(dtype),), rule="exact")
      for dtype in (torch.float16, torch.float32, torch.float64, torch.int8, torch.int32,
                    torch.int64, torch.uint8, torch.bool)),
    Case("bfloat16", lambda x: x.flip(0), (torch.ones(2).bfloat16(),)),
    Case("no kernel", torch.tan, (torch.ones(2).double(),)),
    Case("trap", torch.floor_divide, (torch.tensor([-2**63]), torch.tensor([-1]))),
    Case("dynamic", lambda x, y: (x + y, x.sum()), (torch.ones(2, 3), torch.tensor(2.0)),
         more_inputs=[(torch.ones(0, 3), torch.tensor(1.0))]),
    Case("wrong", torch.nn.AvgPool2d(2, divisor_override=1), (torch.ones(1, 1, 2, 2),)),
    Case("index", lambda x, i: x[i], (torch.ones(3), torch.tensor([7])), raises="out of bounds"),
]"""


@pytest.mark.installs
def test_every_dtype_and_every_failure_status(cli, case_file, statuses, tmp_path):
    install_command = [
        "npm",
        "install",
        "--prefix=.",
        "--ignore-scripts",
        f"onnxruntime-web@{VERSION}",
    ]
    subprocess.run(install_command, cwd=tmp_path, check=True, capture_output=True)
    cli("check", case_file(CASES), "--runtime=onnxruntime-web", "--json=r.json", expect=1)
    assert {case: status for case, status in statuses("r.json").items() if status != "pass"} == {
        "bfloat16": "runtime-unsupported",
        "no kernel": "runtime-unsupported",
        "trap": "crash",
        "wrong": "mismatch",
    }
    versions = json.loads((tmp_path / "r.json").read_text())["environment"]
    assert versions["onnxruntime-web"] == VERSION and "onnxruntime" not in versions


def test_a_missing_dependency_reports_its_install_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NODE_PATH", raising=False)
    with pytest.raises(RuntimeUnavailableError, match="npm install onnxruntime-web"):
        web.open_runtime("")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeUnavailableError, match="needs node"):
        web.open_runtime("")
