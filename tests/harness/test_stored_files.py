"""Files that an earlier release wrote in format 1 are read without loss."""

import json
import shutil

import pytest

from opparity.baseline.store import read_baseline
from opparity.core.results_file import dump_run, read_run

RECORDED_STATUSES = {
    **dict.fromkeys(("floor", "half", "dynamic", "raises", "index", "no translation"), "pass"),
    "refused": "export-unsupported",
    "wrong": "mismatch",
}
# The earlier release wrongly reported these two cases as `pass`.
CURRENT_STATUSES = RECORDED_STATUSES | {"half": "tolerated", "no translation": "export-unsupported"}


@pytest.fixture(autouse=True)
def format1_files(root, tmp_path):
    shutil.copytree(root / "tests/fixtures/format1", tmp_path, dirs_exist_ok=True)


def test_results_file_round_trips(tmp_path):
    path = tmp_path / "results.json"
    assert json.loads(dump_run(read_run(path))) == json.loads(path.read_text())


def test_a_baseline_gates_its_results(cli, tmp_path):
    (baseline,) = read_baseline(tmp_path / "baseline").values()
    assert baseline.statuses == RECORDED_STATUSES and baseline.sources == {
        "cases.py": sorted(RECORDED_STATUSES)
    }
    assert "no change" in cli("report", "results.json", "--baseline=baseline", "--strict")


def test_exported_directory_is_verified_with_the_current_rule(cli, statuses):
    cli("run", "exported", "--json=current.json", expect=1)
    assert statuses("current.json") == CURRENT_STATUSES
    cli("run", "exported", "half", "--rule=npu", "--json=npu.json")
    assert statuses("npu.json") == {"half": "pass"}


@pytest.mark.slow
def test_check_and_export_accept_format_1_files(cli, statuses):
    output = cli("check", "cases.py", "--baseline=baseline", "--json=current.json", expect=1)
    assert "2 regressed" in output and statuses("current.json") == CURRENT_STATUSES
    cli("export", "cases.py", "floor", "--out=exported")
    cli("run", "exported", "--json=run.json")
    assert statuses("run.json") == {"floor": "pass"}
