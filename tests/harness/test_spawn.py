"""Simulated Windows and macOS: `OPPARITY_START_METHOD=spawn`, and `os.fork` always raises."""

import os

import pytest
import torch

import opparity

NO_FORK = """
import os

def fork():
    open(os.environ["FORK_MARKER"], "w").close()
    raise OSError("this system has no fork")

os.fork = fork
"""
MODEL = """
import torch

def build():
    layers = torch.nn.BatchNorm2d(1), torch.nn.AvgPool2d(2, divisor_override=1)
    return torch.nn.Sequential(*layers), torch.ones(1, 1, 4, 4)
"""
API_SCRIPT = """
import copy, random, sys, threading
from concurrent.futures import ThreadPoolExecutor
import torch, opparity
from model import build

model, x = build()
total, executor = torch.zeros(()), ThreadPoolExecutor(1)
def get_state():
    tensors = [torch.get_rng_state(), x, total, *model.state_dict().values()]
    values = [tensor.tolist() for tensor in tensors]
    return values, random.getstate(), model.training, torch.get_num_threads()
state = get_state()

ops = [torch.floor_, model, torch.rand_like]
cases = [opparity.Case("case", op, (x,)) for op in ops]
print(*(result.status for result in opparity.check_all(cases)))
opparity.check(lambda x: model(x) + total.add_(1), x)
print(opparity.check(torch.sin, x, runtime="command:sh -c 'sleep 600'", timeout=1).status)
results = opparity.scan(model, x)
print(results.model.status, results.model.where.split()[0], results.fix)
print(opparity.scan(lambda x: x * executor.submit(int, "2").result(), x).model.status)
assert get_state() == state
program = opparity.export.to_onnx(model.eval(), (x,), **results.fix, verbose=False)
assert torch.allclose(program(x)[0], model(x))
"""


@pytest.fixture
def spawn_python(python, tmp_path):
    """Like the fixture `python`, but `os.fork` raises in the interpreter and its subprocesses."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(NO_FORK)
    (tmp_path / "model.py").write_text(MODEL)
    path = os.pathsep.join(filter(None, (str(tmp_path / "site"), os.environ.get("PYTHONPATH"))))
    variables = {"OPPARITY_START_METHOD": "spawn", "PYTHONPATH": path}
    yield lambda *args, **options: python(*args, **options, **variables, FORK_MARKER="forked")
    assert not (tmp_path / "forked").exists()


@pytest.mark.slow
def test_check_isolates_a_crash(spawn_python, case_file, statuses):
    cases = (
        "[Case('floor', torch.floor, (x,)), Case('fpe', lambda x: os.kill(os.getpid(), 8), (x,))]"
    )
    file_name = case_file(cases, prelude="x = torch.ones(2)")
    spawn_python("-m", "opparity", "check", file_name, "--json=r.json", "--jobs=1", expect=1)
    assert statuses("r.json") == {"floor": "pass", "fpe": "crash"}


@pytest.mark.slow
def test_the_api_preserves_the_callers_state(spawn_python):
    expected = ["pass mismatch bad-case", "timeout", "mismatch 1 {}", "pass"]
    lines = spawn_python("-c", API_SCRIPT).splitlines()
    assert lines[:4] == expected


@pytest.mark.slow
def test_parity_tests_runs_built_in_and_caller_cases(spawn_python, tmp_path):
    cases = "[opparity.Case('pool', *build()), opparity.Case('sin', torch.sin, build()[1])]"
    source = f"{MODEL}\nimport opparity\ntest = opparity.parity_tests('floor/shape=0x4', {cases})"
    (tmp_path / "test_it.py").write_text(source)
    assert "1 failed, 2 passed" in spawn_python("-m", "pytest", "test_it.py", expect=1)


@pytest.mark.slow
def test_the_scan_command_finds_the_layer_and_the_fix(spawn_python):
    output = spawn_python("-m", "opparity", "scan", "model.py:build", expect=1)
    assert "at 1 (" in output and 'to_onnx(model, args, "model.onnx")' in output


def test_the_error_names_an_unknown_start_method(monkeypatch):
    monkeypatch.setenv("OPPARITY_START_METHOD", "thread")
    with pytest.raises(opparity.OpparityError, match="must be fork or spawn, got 'thread'"):
        opparity.check(torch.sin, torch.ones(2))
