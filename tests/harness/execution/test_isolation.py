"""A check sees the caller's op and state as they are, and no state from another file or call."""

import functools
import importlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_cos
from onnxscript.function_libs.torch_lib.registration import default_registry
from torch import nn
from torch.nn import functional as F

import opparity
from opparity import OpparityError

image = torch.ones(1, 1, 2, 2)

LIBRARY = """
import functools, os, torch
DIVISOR = None
class Pool(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 2, divisor_override=DIVISOR)
@functools.cache
def get_divisor():
    return DIVISOR
"""


@pytest.fixture
def mylib(tmp_path, monkeypatch):
    (tmp_path / "mylib.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("mylib")
    del sys.modules["mylib"]


def avg_pool(x, divisor):
    return F.avg_pool2d(x, 2, divisor_override=divisor)


@pytest.mark.slow
@pytest.mark.parametrize("file_order", ["ba", "ab"])
def test_two_case_files_import_different_modules_of_the_same_name(
    cli, case_file, statuses, tmp_path, file_order
):
    for name, divisor in (("a", None), ("b", 1)):
        cases = f"[Case('{name}', layer, (torch.ones(1, 1, 2, 2),))]"
        case_file(cases, f"{name}/cases.py", "from model import layer")
        source = f"import torch\nlayer = torch.nn.AvgPool2d(2, divisor_override={divisor})"
        (tmp_path / name / "model.py").write_text(source)
    cli(
        "check", *(f"{name}/cases.py" for name in file_order), "--json=r.json", "--jobs=1", expect=1
    )
    assert statuses("r.json") == {"a": "pass", "b": "mismatch"}


@pytest.mark.slow
def test_settings_and_patches_of_a_case_file_do_not_affect_other_cases(cli, case_file, statuses):
    prelude = "torch.set_default_dtype(torch.float64)\nF.logsigmoid = torch.sin"
    patching_file = case_file("[Case('patcher', abs, (torch.ones(2),))]", "patcher.py", prelude)
    overflow = "Case('overflow', torch.logaddexp, (torch.full((2,), 100.0),) * 2)"
    unpatched = "Case('unpatched', F.logsigmoid, (torch.tensor(-100.0),))"
    other_file = case_file(f"[{overflow}, {unpatched}]")
    built_in_id = "logsigmoid/dtype=f32,shape=16x16,data=large"
    selectors = ["patcher", "overflow", "unpatched", built_in_id]
    arguments = [patching_file, other_file, "--suite=elementwise", *selectors]
    cli("check", *arguments, "--json=r.json", "--jobs=1", expect=1)
    expected_failures = dict.fromkeys(("overflow", "unpatched", built_in_id), "mismatch")
    assert statuses("r.json") == {"patcher": "pass", **expected_failures}
    assert torch.get_default_dtype() is torch.float32


def test_patches_by_an_op_do_not_affect_the_next_check():
    def patch_torch(x):
        torch.nn.functional.logsigmoid = torch.sin
        torch.set_default_dtype(torch.float64)
        return x + 1

    opparity.check(patch_torch, torch.ones(2))
    assert opparity.check(lambda x: F.logsigmoid(x), torch.tensor(-100.0)).status == "mismatch"


def import_and_pool(x):
    import mylib

    return mylib.Pool()(x)


@pytest.mark.parametrize(
    "make_op",
    [
        lambda mylib: mylib.Pool(),
        lambda mylib: nn.Sequential(mylib.Pool()),
        lambda mylib: lambda x: mylib.Pool()(x),
        lambda mylib: lambda x, get_divisor=mylib.get_divisor: avg_pool(x, get_divisor()),
        lambda mylib: import_and_pool,
    ],
)
def test_check_sees_the_callers_module_globals(mylib, make_op):
    mylib.DIVISOR = 1
    assert opparity.check(make_op(mylib), image).status == "mismatch"


def test_check_sees_the_callers_environment_variables(monkeypatch):
    def op(x):
        return avg_pool(x, int(os.environ.get("DIVISOR", 4)))

    assert opparity.check(op, image).status == "pass"
    monkeypatch.setenv("DIVISOR", "1")
    assert opparity.check(op, image).status == "mismatch"


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (F, "avg_pool2d", functools.wraps(F.avg_pool2d)(lambda x, *args: x.digamma())),
        (nn.AvgPool2d, "forward", lambda self, x: x.digamma()),
        (torch.Tensor, "floor", torch.Tensor.digamma),
        (torch, "sin", torch.digamma),
    ],
)
def test_check_sees_the_callers_patches_of_torch(monkeypatch, owner, name, patch):
    monkeypatch.setattr(owner, name, patch)
    result = opparity.check(lambda x: torch.sin(nn.AvgPool2d(2)(x).floor()), image)
    assert result.status == "export-unsupported" and "prims.digamma" in result.cause


def test_check_sees_the_callers_default_dtype():
    def op(x):
        return x.to(torch.get_default_dtype()).erf()

    torch.set_default_dtype(torch.float64)
    try:
        result = opparity.check(op, image)
        assert result.status == "runtime-unsupported"
        assert "Erf" in result.cause and "float64" in result.cause
    finally:
        torch.set_default_dtype(torch.float32)
    assert opparity.check(op, image).status == "pass"


def test_check_sees_the_callers_custom_op():
    @torch.library.custom_op("isolation::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    result = opparity.check(lambda x: torch.ops.isolation.twice(x), image)
    assert result.status == "export-unsupported" and "isolation.twice" in result.cause


def test_an_op_that_cannot_be_pickled_is_checked():
    class ModuleWithLock(nn.Module):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

        def forward(self, x):
            with self.lock:
                return avg_pool(x, 1)

    assert opparity.check(ModuleWithLock(), image).status == "mismatch"


def test_check_sees_the_callers_custom_symbolic():
    torch.onnx.register_custom_op_symbolic("aten::sin", lambda graph, x: graph.op("Cos", x), 9)
    try:
        assert opparity.check(torch.sin, image, exporter="torchscript").status == "mismatch"
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::sin", 9)
    assert opparity.check(torch.sin, image, exporter="torchscript").status == "pass"


def test_a_translation_that_the_caller_registers_later_is_used(monkeypatch):
    assert opparity.check(torch.sin, image).status == "pass"
    monkeypatch.setattr(default_registry["aten::sin"], "overloads", [aten_cos])
    assert opparity.check(torch.sin, image).status == "mismatch"


def test_a_deadlock_on_a_thread_pool_from_before_the_fork_raises_an_error():
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        with pytest.raises(OpparityError, match="OPPARITY_START_METHOD=spawn"):
            opparity.scan(lambda x: x * executor.submit(int, "2").result(), image, timeout=60)


@pytest.mark.slow
def test_check_and_scan_work_without_stderr(python, case_file):
    source = (
        "import sys; sys.stderr = None; import torch, opparity; x = torch.ones(2);"
        "print(opparity.check(torch.sin, x).status, opparity.scan(torch.sin, x).model.status)"
    )
    assert python("-c", source).endswith("pass pass\n")
