"""A run stays within the available memory."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

import opparity
from opparity import Case
from opparity.execution.caller import make_caller_item
from opparity.workers import memory

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": 3 * GIB,
                "job/memory.current": 2 * GIB,
                "job/memory.stat": f"anon 1\ninactive_file {GIB}",
            },
        ),
        (
            "5:cpu,cpuacct:/\n4:memory:/docker/host-side-id",
            {"memory/memory.limit_in_bytes": 3 * GIB, "memory/memory.usage_in_bytes": GIB},
        ),
    ],
)
def test_available_memory_is_capped_by_the_cgroup_limit(monkeypatch, tmp_path, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    assert memory.get_available_bytes() == 2 * GIB


def test_low_memory_limits_the_worker_count(monkeypatch, tmp_path):
    def op(x):
        (tmp_path / str(os.getpid())).touch()
        return x + 1

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2 * GIB))
    cases = [Case(str(i), op, (torch.ones(i + 1),)) for i in range(200)]
    results = opparity.check_all(cases, exporter="torchscript", jobs=4)
    assert {result.status for result in results} == {"pass"}
    assert len(list(tmp_path.iterdir())) == 1


def test_an_items_size_includes_its_weights():
    case = Case("case", torch.nn.Linear(100, 10), (torch.ones(100),))
    assert make_caller_item(case).nbytes == 4 * 1110


@pytest.mark.slow
def test_large_outputs_do_not_accumulate_in_a_worker(cli, case_file, statuses, tmp_path):
    prelude = (
        "import psutil\n"
        "def op(x):\n"
        "    print(psutil.Process().memory_info().rss, file=open('rss', 'a'))\n"
        "    return x[:2500, None] + x"
    )
    cases = "[Case(str(i), op, (torch.ones(10_000),)) for i in range(24)]"
    cli("check", case_file(cases, prelude=prelude), "--jobs=1", "--json=r.json")
    assert list(statuses("r.json").values()) == ["pass"] * 24
    rss_samples = list(map(int, (tmp_path / "rss").read_text().split()))
    assert max(rss_samples) - rss_samples[0] < 0.9 * GIB
