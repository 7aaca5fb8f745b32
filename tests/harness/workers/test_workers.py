"""A worker's crash or hang affects only the case that caused it."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

import opparity
from opparity import Case

x = torch.ones(3)


def make_op_that_acts_during_export(action):
    return lambda x: action() if torch.compiler.is_exporting() else x


def test_a_crash_affects_only_the_case_that_caused_it():
    ops = {
        "segfault": lambda x: ctypes.string_at(0),
        "killed": lambda x: os.kill(os.getpid(), signal.SIGKILL),
        "aborts the batch": make_op_that_acts_during_export(os.abort),
    }
    cases = []
    for name, op in ops.items():
        cases += [Case(name, op, (x,)), Case("passing", torch.floor, (x,))]
    results = opparity.check_all(cases)
    assert [result.status for result in results[1::2]] == ["pass"] * 3
    expected = [("SIGSEGV", "eager torch"), ("SIGKILL", "eager torch"), ("SIGABRT", "export")]
    for result, (signal_name, stage) in zip(results[::2], expected, strict=True):
        assert (result.status, result.stage) == ("crash", stage)
        assert signal_name in result.detail and stage in result.detail


def test_a_hang_is_a_timeout():
    """The short timeout is safe: the only stage before the hang just looks up the case."""
    result = opparity.check(lambda x: time.sleep(600), x, timeout=3)
    assert (result.status, result.stage) == ("timeout", "eager torch")
    assert " 3 s" in result.detail and "eager torch" in result.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "options", "fragment"),
    [
        ("time.sleep(600)", ["--timeout=2"], "timeout of 2 s"),
        ("os.abort()", [], "SIGABRT"),
    ],
)
def test_the_error_names_a_case_file_that_hangs_or_crashes(
    cli, case_file, prelude, options, fragment
):
    output = cli("check", case_file("[]", prelude=prelude), *options, expect=2)
    assert "running cases.py" in output and fragment in output


def find_fork_servers(process):
    with suppress(psutil.NoSuchProcess):
        return [child for child in process.children() if "popen_loky" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_worker_output_goes_to_the_log(cli, case_file, tmp_path):
    cases = case_file("[Case('a', lambda x: os.write(2, b'from the op') * x, (torch.ones(1),))]")
    assert "from the op" not in cli("check", cases, "--log=log.txt")
    log = (tmp_path / "log.txt").read_text()
    expected_order = [
        "Starting a worker",
        "{0: 'a'}",
        "stage: eager torch",
        "from the op",
        ": pass: ",
    ]
    assert sorted(expected_order, key=log.index) == expected_order


@pytest.fixture
def check_launcher(tmp_path, case_file):
    """Yield a function that starts `opparity check` and waits until an op has run.

    The run has `case_count` passing cases, followed by one whose op has the source `last_op`.
    """
    processes = []

    def start_check(last_op, jobs, case_count=60):
        prelude = "def op(x):\n    open('started', 'w').close()\n    return x.floor()"
        cases = f"[Case(str(i), op, (torch.ones(i + 1),)) for i in range({case_count})]"
        cases += f" + [Case('last', {last_op}, ())]"
        command = [sys.executable, "-m", "opparity", "check", case_file(cases, prelude=prelude)]
        process = psutil.Popen(
            [*command, "--json=r.json", f"--jobs={jobs}"],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        wait_until((tmp_path / "started").exists)
        return process

    yield start_check
    for process in processes:
        if process.poll() is None:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


HANGING_OP = "lambda: (open('hanging', 'w').close(), time.sleep(600))"


def assert_terminated(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert processes
    wait_until(lambda: not any(map(is_alive, processes)))


@pytest.mark.slow
def test_ctrl_c_stops_the_workers_and_keeps_the_results(check_launcher, tmp_path, cli):
    process = check_launcher(HANGING_OP, jobs=1, case_count=800)  # More than one chunk.
    wait_until((tmp_path / "hanging").exists)
    workers = process.children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 2 and "incomplete" in output and "Traceback" not in output
    assert_terminated(workers)
    document = json.loads((tmp_path / "r.json").read_text())
    assert document["complete"] is False
    assert {row["status"] for row in document["results"]} == {"pass"}
    assert "incomplete" in cli("accept", "r.json", "--baseline=b", expect=2)


@pytest.mark.slow
def test_workers_do_not_outlive_a_killed_parent(check_launcher, tmp_path):
    """The op starts a subprocess, and then never releases the GIL."""
    child = "os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '600')"
    process = check_launcher(
        f"lambda: ({child}, open('hanging', 'w').close(), sum(range(10**18)))", jobs=1
    )
    wait_until((tmp_path / "hanging").exists)
    workers = process.children(recursive=True)
    process.kill()
    assert_terminated(workers)


@pytest.mark.slow
def test_externally_killed_workers_change_no_result(check_launcher, statuses, tmp_path):
    """The last case blocks until the workers are killed, so the kills happen during the run."""
    wait_for_kills = "[time.sleep(0.01) for _ in iter(lambda: os.path.exists('killed'), True)]"
    process = check_launcher(f"lambda: ({wait_for_kills}, torch.ones(2))[1]", jobs=2)
    (fork_server,) = find_fork_servers(process)
    for child in (*fork_server.children(), fork_server):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    (tmp_path / "killed").touch()
    assert process.wait(120) == 0
    assert list(statuses("r.json").values()) == ["pass"] * 61
