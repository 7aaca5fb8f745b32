"""`accept`, `diff` and `report`: recording baselines and comparing runs with them."""

import json
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opparity import OpparityError, Status
from opparity.baseline.store import TargetBaseline, read_baseline, write_target
from opparity.core.results_file import read_run
from opparity.core.targets import Target

TARGET_DIRECTORY = "b/dynamo-default-onnxruntime"
OLD_STATUSES = {"a/1": "pass", "a/2": "mismatch", "b/1": "pass"}
allow_function_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def target_directory(cli, results_file, tmp_path):
    cli("accept", results_file("old.json", OLD_STATUSES), "--baseline=b")
    return tmp_path / TARGET_DIRECTORY


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_baseline_has_one_file_of_sorted_lines_per_op(target_directory):
    assert (target_directory / "a.txt").read_bytes() == b"a/1 pass\na/2 mismatch\n"
    assert sorted(read_files(target_directory)) == ["a.txt", "b.txt", "target.json"]


@pytest.mark.parametrize(
    ("changes", "exit_status", "strict_exit_status", "output_fragment"),
    [
        ({}, 0, 0, "Nothing regressed: no change; 1 known failure"),
        ({"a/1": "crash"}, 1, 1, "a/1  pass -> crash"),
        ({"a/1": "tolerated"}, 1, 1, "1 regressed"),
        ({"a/2": "export-error"}, 1, 1, "a/2  mismatch -> export-error"),
        ({"c": "timeout"}, 1, 1, "1 new and failing"),
        ({"b/1": None}, 1, 1, "b/1  pass -> gone"),
        ({"a/2": "pass"}, 0, 1, "opparity accept new.json --baseline b"),
        ({"c": "pass"}, 0, 1, "1 new and passing"),
        ({"c": "tolerated"}, 0, 1, "1 new and passing"),
    ],
)
def test_exit_status_and_output_for_each_kind_of_change(
    cli, results_file, target_directory, changes, exit_status, strict_exit_status, output_fragment
):
    files_before = read_files(target_directory)
    new_results = results_file(
        "new.json", {case: status for case, status in (OLD_STATUSES | changes).items() if status}
    )
    assert output_fragment in cli("report", new_results, "--baseline=b", expect=exit_status)
    cli("diff", "b", new_results, "--strict", expect=strict_exit_status)
    cli("diff", "old.json", new_results, expect=exit_status)
    assert read_files(target_directory) == files_before


def test_accept_needs_flags_for_regressions_and_removals(cli, results_file, target_directory):
    files_before = read_files(target_directory)
    new_results = results_file("new.json", {"a/1": "crash", "a/2": "pass"})
    assert "--allow-regressions" in cli("accept", new_results, "--baseline=b", expect=1)
    assert read_files(target_directory) == files_before
    assert "a/2  mismatch -> pass" in cli(
        "accept", new_results, "--baseline=b", "--allow-regressions"
    )
    assert (target_directory / "b.txt").exists()
    cli("accept", new_results, "--baseline=b", "--remove-gone")
    assert not (target_directory / "b.txt").exists()
    assert (target_directory / "a.txt").read_text() == "a/1 crash\na/2 pass\n"


def test_only_cases_in_the_scope_are_reported_as_removed(cli, results_file):
    ids_by_source = {
        "one.py": ["x/1", "x/2", "y/1"],
        "two.py": ["x/3"],
        "documented": ["floor/dtype=f32,shape=1"],
        "elementwise": ["floor/dtype=f32,shape=2", "sin/dtype=f32,shape=2"],
    }

    def write_results(source, ids, **scope):
        cases, scope = dict.fromkeys(ids, "pass"), {"sources": [source], **scope}
        return results_file("r.json", cases, fields={"source": source}, scope=scope)

    for source, ids in ids_by_source.items():
        cli("accept", write_results(source, ids), "--baseline=b", "--remove-gone")
    for source, ids in ids_by_source.items():
        cli("diff", "b", write_results(source, ids))
    cli("diff", "b", write_results("one.py", ["y/1"], selectors=["y"]))
    for source in ("one.py", "moved/one.py", "renamed.py"):
        assert "1 gone" in cli("diff", "b", write_results(source, ["x/1", "y/1"]), expect=1)
    output = cli(
        "diff", "b", write_results("elementwise", ids_by_source["elementwise"][:1]), expect=1
    )
    assert "sin/dtype=f32,shape=2  pass -> gone" in output and "1 gone" in output


def test_a_file_that_still_exists_is_not_treated_as_renamed(cli, results_file, tmp_path):
    def write_results(source, *ids):
        cases, scope = dict.fromkeys(ids, "pass"), {"sources": [source]}
        return results_file("r.json", cases, fields={"source": source}, scope=scope)

    (tmp_path / "one.py").touch()
    cli("accept", write_results("one.py", "moved", "unmoved"), "--baseline=b")
    cli("diff", "b", write_results("two.py", "moved"), "--strict")


def test_the_first_accept_reports_that_no_baseline_exists(cli, results_file):
    assert "There is no baseline yet" in cli(
        "accept", results_file("r.json", OLD_STATUSES), "--baseline=b"
    )
    assert "No version differs" in cli("accept", "r.json", "--baseline=b")


def test_a_case_id_may_resemble_a_conflict_marker(cli, results_file):
    results = results_file("r.json", dict.fromkeys(("======= a", "<<<<<<< b", ">>>>>>>"), "pass"))
    cli("accept", results, "--baseline=b")
    cli("diff", "b", results, "--strict")


def test_a_baseline_may_have_a_bom_crlf_and_extra_whitespace(cli, target_directory):
    for path in target_directory.iterdir():
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    cli("diff", "b", "old.json", "--strict")


@pytest.mark.parametrize(
    ("file_name", "content", "message_fragment"),
    [
        ("a.txt", b"a/1 pass\n<<<<<<< HEAD\n", "a.txt, line 2: a merge-conflict marker"),
        ("a.txt", b"a/1 passed\n", "a.txt, line 1: expected a case id and a status"),
        ("a.txt", b"a/1 pass\na/1 crash\n", "line 2: a/1 has conflicting statuses"),
        ("a.txt", b"\xff\xfe", "not UTF-8"),
        ("target.json", b'{"format": 2}', "upgrade opparity"),
        ("target.json", b'{"format": 1', "not valid JSON"),
        ("target.json", b'{"format": 1}', "damaged"),
    ],
)
def test_an_invalid_baseline_exits_with_status_2(
    cli, target_directory, file_name, content, message_fragment
):
    (target_directory / file_name).write_bytes(content)
    assert message_fragment in cli("report", "old.json", "--baseline=b", expect=2)
    assert message_fragment in cli("accept", "old.json", "--baseline=b", expect=2)


def test_a_missing_target_or_incomplete_results_exit_with_status_2(
    cli, results_file, target_directory
):
    other_target_results = results_file("other.json", OLD_STATUSES, fields={"opset": 18})
    assert "no target dynamo-18-onnxruntime" in cli("diff", "b", other_target_results, expect=2)
    assert "no target" in cli("diff", "old.json", other_target_results, expect=2)
    incomplete_results = results_file("incomplete.json", OLD_STATUSES, complete=False)
    for command in (
        ["report", incomplete_results, "--baseline=b"],
        ["diff", "b", incomplete_results],
        ["diff", incomplete_results, "old.json"],
    ):
        assert "are incomplete" in cli(*command, expect=2)
    assert "no results" in cli("report", results_file("none.json", {}), expect=2)


@pytest.mark.slow
def test_shards_are_merged_and_a_missing_shard_is_detected(cli, case_file, statuses, tmp_path):
    cases = case_file("[Case(f'floor/{i}', torch.floor, (torch.ones(i),)) for i in range(1, 6)]")
    cli("check", cases, "--shard=1/2", "--json=1.json")
    cli("check", cases, "--shard=2/2", "--json=2.json")
    assert "Shard 2/2 is missing" in cli("report", "1.json", expect=2)
    assert "overlap" in cli("report", "1.json", "1.json", "2.json", expect=2)
    cli("report", "2.json", "1.json", "--json=all.json")
    assert len(statuses("all.json")) == 5
    for shard_file in ("1.json", "2.json"):
        cli("accept", shard_file, "--baseline=b", "--remove-gone")
    cli("diff", "b", "all.json", "--strict")
    with (tmp_path / TARGET_DIRECTORY / "floor.txt").open("a") as file:
        file.write("floor/6 pass\n")
    assert "1 gone" in cli("check", cases, "--shard=1/2", "--baseline=b", expect=1)
    assert "1 gone" in cli("report", "1.json", "2.json", "--baseline=b", expect=1)


def make_60000_statuses(crashes_per_2400=0):
    return {
        f"op{i % 200}/{i}": "crash" if i % 2400 < crashes_per_2400 else "pass"
        for i in range(60_000)
    }


def test_changing_25_of_60000_statuses_changes_25_lines(cli, results_file, tmp_path):
    def read_lines():
        return {
            line
            for text in read_files(tmp_path / TARGET_DIRECTORY).values()
            for line in text.splitlines()
        }

    cli("accept", results_file("old.json", make_60000_statuses()), "--baseline=b")
    lines_before = read_lines()
    cli(
        "accept",
        results_file("new.json", make_60000_statuses(1)),
        "--baseline=b",
        "--allow-regressions",
    )
    assert len(lines_before - read_lines()) == len(read_lines() - lines_before) == 25


KILLED_ACCEPT_SCRIPT = """
import os, pathlib, sys
from opparity.cli import main
def write_prefix_and_exit(path, data):
    with open(path, "wb") as file:
        file.write(data[:5])
    os._exit(9)
pathlib.Path.write_bytes = write_prefix_and_exit
main(sys.argv[1:])
"""


def test_a_process_killed_during_accept_leaves_the_baseline_intact(
    cli, python, results_file, target_directory
):
    files_before = read_files(target_directory)
    new_results = results_file("new.json", OLD_STATUSES | {"a/2": "pass"})
    python("-c", KILLED_ACCEPT_SCRIPT, "accept", new_results, "--baseline=b", expect=9)
    assert files_before.items() <= read_files(target_directory).items()
    cli("diff", "b", "old.json", "--strict")
    cli("accept", new_results, "--baseline=b")
    assert read_files(target_directory).keys() == files_before.keys()


def test_concurrent_accepts_record_all_results(results_file, tmp_path):
    results_files = [
        results_file(f"{file_index}.json", {f"a/{file_index}-{i}": "pass" for i in range(3000)})
        for file_index in range(4)
    ]
    command = [sys.executable, "-m", "opparity", "accept", "--baseline=b"]
    processes = [subprocess.Popen([*command, path], cwd=tmp_path) for path in results_files]
    assert [process.wait() for process in processes] == [0] * 4
    assert len(read_baseline(tmp_path / "b")[Target()].statuses) == 12_000


case_ids = st.text(min_size=1).filter(lambda name: name.isprintable() and name == name.strip())


@allow_function_fixtures
@given(
    st.dictionaries(case_ids | st.sampled_from(["../up", "CON", "A", "a"]), st.sampled_from(Status))
)
def test_arbitrary_case_ids_round_trip_through_a_baseline(tmp_path, expected_statuses):
    target = Target(runtime="onnxruntime:x,path=../c:\\d")
    write_target(tmp_path / "b", target, TargetBaseline({}, expected_statuses))
    assert read_baseline(tmp_path / "b")[target].statuses == expected_statuses
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


arbitrary_values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3), st.lists, max_leaves=4
)
FIELD_NAMES = [
    "format",
    "environment",
    "complete",
    "results",
    "scope",
    "notes",
    "case",
    "opset",
    "status",
]


@allow_function_fixtures
@given(st.sampled_from(FIELD_NAMES), arbitrary_values)
def test_a_damaged_results_file_is_read_or_rejected(tmp_path, results_file, field, value):
    path = tmp_path / results_file("r.json", OLD_STATUSES)
    document = json.loads(path.read_text())
    row = document["results"][0]
    (row if field in row else document)[field] = value
    path.write_text(json.dumps(document))
    try:
        assert all(isinstance(result.status, Status) for result in read_run(path).results)
    except OpparityError as error:
        assert "r.json" in str(error)
