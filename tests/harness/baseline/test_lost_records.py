"""Baseline entries are not overwritten by a concurrent writer, another model or another file."""

import os
import subprocess
import sys

import pytest

from opparity.baseline.store import read_baseline


def get_recorded_statuses(directory):
    (target_baseline,) = read_baseline(directory).values()
    return target_baseline.statuses


def test_concurrent_accepts_share_a_lock_regardless_of_tmpdir(results_file, tmp_path):
    processes, expected = [], {}
    for name in "abc":
        cases = {f"{name}{index}/dtype=f32": "pass" for index in range(100)}
        expected |= cases
        (tmp_path / name).mkdir()
        arguments = ["accept", results_file(f"{name}.json", cases), "--baseline=baseline"]
        environment = os.environ | {"TMPDIR": str(tmp_path / name)}
        command = [sys.executable, "-m", "opparity", *arguments]
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment))
    assert [process.wait(120) for process in processes] == [0] * 3
    assert get_recorded_statuses(tmp_path / "baseline") == expected
    assert [path.is_dir() for path in (tmp_path / "baseline").iterdir()] == [True]


@pytest.fixture
def write_results(results_file):
    def write_file(source, status):
        fields, scope = {"source": source}, {"sources": [source]}
        return results_file("results.json", {"model": status}, fields=fields, scope=scope)

    return write_file


@pytest.mark.parametrize("other_source", ["a/net.py:other", "b/net.py:build", "other.py:build"])
def test_a_scan_of_another_model_is_rejected(cli, write_results, tmp_path, other_source):
    cli("accept", write_results("a/net.py:build", "mismatch"), "--baseline=b")
    flags = ["--baseline=b", "--allow-regressions", "--remove-gone"]
    assert "a/net.py:build" in cli("accept", write_results(other_source, "pass"), *flags, expect=2)
    # The first model's recorded mismatch must not count as a known failure of the second.
    cli("report", write_results(other_source, "mismatch"), "--baseline=b", expect=2)
    assert get_recorded_statuses(tmp_path / "b") == {"model": "mismatch"}


def test_the_same_scan_from_another_directory_is_accepted(cli, write_results, tmp_path):
    cli("accept", write_results("a/net.py:build", "mismatch"), "--baseline=b")
    cli("accept", write_results("net.py:build", "pass"), "--baseline=b")
    assert get_recorded_statuses(tmp_path / "b") == {"model": "pass"}


def test_a_case_of_the_same_name_in_another_file_is_rejected(cli, write_results, tmp_path):
    (tmp_path / "first.py").touch()
    cli("accept", write_results("first.py", "mismatch"), "--baseline=b")
    results = write_results("second.py", "pass")
    assert "first.py" in cli("accept", results, "--baseline=b", expect=2)
    (tmp_path / "first.py").rename(tmp_path / "second.py")
    cli("accept", results, "--baseline=b")
