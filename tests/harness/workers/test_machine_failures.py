"""A full disk or an out-of-memory error is never recorded as a case's status."""

import json
import os
import resource
import signal
from contextlib import contextmanager

import pytest
import torch

import opparity
from opparity import OpparityError
from opparity.workers import memory

pytestmark = pytest.mark.filterwarnings("ignore")

PRELUDE = """
import pathlib

def fail_in_export(x, failure_count):
    log = pathlib.Path(f"attempts-{failure_count}")
    if torch.compiler.is_exporting() and (not log.exists() or len(log.read_text()) < failure_count):
        log.write_text("x" + (log.read_text() if log.exists() else ""))
        raise MemoryError
    return x + 1

def raise_error(x):
    raise MemoryError() if torch.compiler.is_exporting() else ValueError("bad input")
"""
CASES = """[
    Case("passing", torch.floor, (torch.ones(2),)),
    Case("transient", lambda x: fail_in_export(x, 2), (torch.ones(2),)),
    Case("persistent", lambda x: fail_in_export(x, 99), (torch.ones(2),)),
    Case("must raise", raise_error, (torch.ones(2),), raises="bad input"),
    Case("allocator", lambda x: torch.empty(2**50), (torch.ones(2),)),
]"""


@pytest.mark.slow
def test_an_out_of_memory_case_is_retried_and_then_has_no_result(
    cli, case_file, statuses, tmp_path
):
    output = cli("check", case_file(CASES, prelude=PRELUDE), "--json=r.json", expect=2)
    assert statuses("r.json") == {"passing": "pass", "transient": "pass"}
    assert not json.loads((tmp_path / "r.json").read_text())["complete"]
    assert all(name in output for name in ("persistent", "must raise", "allocator"))


def test_an_oom_kill_is_not_a_crash(monkeypatch, tmp_path):
    vmstat = tmp_path / "vmstat"
    vmstat.write_text("oom_kill 0\n")
    monkeypatch.setattr(memory, "VMSTAT_FILE", vmstat)

    def simulate_oom_kill(x):
        vmstat.write_text(f"oom_kill {memory.count_oom_kills() + 1}\n")
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(OpparityError, match="Out of memory in simulate_oom_kill"):
        opparity.check(simulate_oom_kill, torch.ones(2))


@contextmanager
def limit_file_size(byte_count):
    """Simulate a full disk: writes beyond `byte_count` fail in this process and its forks."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_scan_that_cannot_write_its_model_raises_an_error(exporter):
    with limit_file_size(2**20), pytest.raises(OpparityError, match="a file operation failed"):
        opparity.scan(torch.nn.Linear(1024, 1024), torch.ones(1024), exporter=exporter)


def test_a_full_disk_in_a_command_runtime_does_not_count_as_the_expected_error():
    runtime = "command:sh -c 'echo write: No space left on device >&2; exit 1'"
    with pytest.raises(OpparityError, match="No space left on device"):
        opparity.check(
            lambda x, i: x[i], torch.ones(3), torch.tensor([7]), raises="bounds", runtime=runtime
        )
