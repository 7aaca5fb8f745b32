"""Files written by release 0.2.0 are read without loss."""

import json
import shutil

import pytest

from opparity.core.results_file import dump_run, read_run


@pytest.fixture(autouse=True)
def release_files(root, tmp_path):
    shutil.copytree(root / "tests/fixtures/release-0.2.0", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["results.json", "scan.json"])
def test_results_file_round_trips(tmp_path, name):
    path = tmp_path / name
    assert json.loads(dump_run(read_run(path))) == json.loads(path.read_text())


def test_exported_directory_is_verified_with_the_current_rule(cli, statuses):
    cli("run", "exported", "--json=run.json", expect=1)
    assert statuses("run.json") == {
        **dict.fromkeys(("floor", "dynamic", "index"), "pass"),
        "half": "tolerated",
        "refused": "export-unsupported",
        "threshold": "mismatch",  # Release 0.2.0 tolerated it.
    }


@pytest.mark.slow
def test_a_scan_baseline_gates_its_results_and_a_new_scan(cli):
    options = ["--baseline=scan-baseline", "--strict"]
    assert "no change; 2 known failures" in cli("report", "scan.json", *options)
    assert "no change; 2 known failures" in cli("scan", "cases.py:build_model", *options)


@pytest.mark.slow
def test_a_new_export_replaces_the_directory(cli, statuses):
    cli("export", "cases.py", "floor", "--out=exported")
    cli("run", "exported", "--json=run.json")
    assert statuses("run.json") == {"floor": "pass"}
