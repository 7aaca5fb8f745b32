import logging
import random

import pytest
import torch
from torch import nn

import opparity
from opparity import Case, OpparityError

x = torch.linspace(-2, 2, 6)


class CallCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.weight = nn.Parameter(torch.ones(6))

    def forward(self, x):
        self.calls += 1
        return x.mul_(self.weight) + self.calls


class TrainReturnsNone(nn.Dropout):
    def train(self, mode=True):
        super().train(mode)  # Like many real overrides, it does not return self.


VALID_EDGE_CASES = [
    Case("overridden train", TrainReturnsNone(), (x,)),
    Case("no inputs", lambda: torch.ones(2) * 3, ()),
    Case("unused input", lambda x, y: y + 1, (x, x)),
    Case("nested outputs", lambda x: {"a": [x.sin(), None], "b": (x.cos(),)}, (x,)),
    Case("named outputs", lambda x: x.max(0), (x,)),
    Case("not contiguous", torch.exp, (x.reshape(2, 3).T[::2],)),
    Case("expanded", torch.exp, (x.expand(3, 6),)),
    Case("requires grad", torch.tanh_, (x.clone().requires_grad_() * 2,)),
    Case("training mode", nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3)), (x.reshape(2, 3),)),
    Case("half parameters", nn.PReLU().half(), (x.half(),)),
    Case("bare tensor", torch.floor, x),
    Case("0-d", torch.floor, (x[0],)),
    Case("empty", torch.floor, (x[:0],)),
    Case("bfloat16", lambda x: x.reshape(2, 3), (x.bfloat16(),)),
    Case("expected error", nn.AvgPool1d(9), (x[None],), raises="too small"),
    Case("dynamic", nn.AvgPool1d(2), (x[None, None],), more_inputs=[(torch.ones(3, 1, 9),)]),
]


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_valid_edge_cases_pass_and_results_keep_their_order(exporter):
    results = opparity.check_all(VALID_EDGE_CASES, exporter=exporter)
    assert [result.case for result in results] == [case.name for case in VALID_EDGE_CASES]
    assert [result for result in results if result.status != "pass"] == []


@pytest.mark.parametrize(
    ("op", "raises", "fragment"),
    [
        (torch.rand_like, None, "random numbers"),
        (lambda x: x.reshape(5), None, "eager raises RuntimeError"),
        (lambda x: x.reshape(5), "another error", "does not match"),
        (torch.floor, "any", "eager gives a result"),
        (lambda x: None, None, "returns no tensor"),
        (lambda x: (x, "text"), None, "returns a str"),
        (lambda x: x.to_sparse(), None, "cannot be compared"),
    ],
)
def test_a_case_that_eager_rejects_is_a_bad_case(op, raises, fragment):
    result = opparity.check(op, x, raises=raises)
    assert (result.status, result.stage) == ("bad-case", "eager torch")
    assert fragment in result.detail


def test_check_preserves_the_callers_state():
    def get_state():
        logger = logging.getLogger("torch.onnx")
        generators = torch.get_rng_state().tolist(), random.getstate()
        return generators, torch.get_num_threads(), logger.level, logging.root.manager.disable

    module, data, initial_state = CallCounter(), x.clone(), get_state()
    with torch.no_grad():
        module.weight *= 2
    assert opparity.check(module, data).status == "pass"
    assert get_state() == initial_state and torch.equal(data, x)
    assert module.training and module.calls == 0


@pytest.mark.slow
def test_an_opset_that_the_exporter_cannot_produce_is_unsupported():
    result = opparity.check(nn.Mish(), x, opset=9)
    assert result.status == "export-unsupported" and "opset 9" in result.detail
    assert opparity.check(torch.floor, x, opset=13).model_opset == 13
    assert opparity.check(torch.floor, x, opset=99, exporter="torchscript").status != "pass"


def test_a_cases_rule_takes_precedence_over_the_rule_argument():
    case = Case("gelu", nn.GELU(), (torch.linspace(-5, 5, 999),))
    assert opparity.check_all([case], rule="exact")[0].status == "mismatch"
    case_with_rule = Case("gelu", case.op, case.inputs, rule="torch")
    assert opparity.check_all([case_with_rule], rule="exact")[0].rule == "torch"


def test_assert_parity_returns_a_pass_and_raises_on_a_mismatch():
    assert opparity.assert_parity(nn.AvgPool1d(2), x[None]).op == "avg_pool1d"
    with pytest.raises(AssertionError, match=r"logsigmoid on dynamo.*mismatch.*got -inf"):
        opparity.assert_parity(nn.functional.logsigmoid, x * 100)


def test_the_error_for_an_invalid_argument_names_the_cause():
    for error_type, fragment, call in (
        (TypeError, "inputs .* tensors.* int", lambda: opparity.check(torch.add, x, 2)),
        (TypeError, "op .*callable", lambda: opparity.check("floor", x)),
        (ValueError, "unknown rule", lambda: opparity.check(torch.floor, x, rule="lax")),
        (ValueError, "one line", lambda: Case("a\nb", torch.floor, (x,))),
        (ValueError, "dtype and rank", lambda: Case("a", abs, (x,), more_inputs=[(x[None],)])),
        (ValueError, "^jobs .* got 0$", lambda: opparity.check_all([], jobs=0)),
        (ValueError, "^timeout .* got 0$", lambda: opparity.check(abs, x, timeout=0)),
        (ValueError, "^timeout .* got nan$", lambda: opparity.check(abs, x, timeout=torch.nan)),
        (TypeError, r"^cases\[0\] .* got str$", lambda: opparity.check_all(["floor"])),
        (OpparityError, "^opset .* got 0$", lambda: opparity.check(abs, x, opset=0)),
        (OpparityError, "'dynamo'", lambda: opparity.check(torch.floor, x, exporter="dinamo")),
        (OpparityError, "limit is 1 GiB", lambda: opparity.check(abs, x[:1].expand(2**30))),
    ):
        with pytest.raises(error_type, match=fragment):
            call()
    assert opparity.check_all([]) == []


SCRIPT = """
import importlib, pathlib, torch, opparity, helper
print("top of the script")
scale = 2
class ScaledOp(torch.nn.Module):
    def forward(self, x):
        return helper.op(x) * scale
print(opparity.check(ScaledOp(), torch.ones(3)).status)
pathlib.Path("helper.py").write_text("from torch import digamma as op")
importlib.reload(helper)
print(opparity.check(ScaledOp(), torch.ones(3)).status)
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_may_reload_its_modules(python, tmp_path):
    (tmp_path / "helper.py").write_text("from torch import floor as op")
    (tmp_path / "script.py").write_text(SCRIPT)
    assert python("script.py") == "top of the script\npass\nexport-unsupported\n"


def test_importing_loads_no_slow_library_and_disables_telemetry(python, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT")
    code = (
        "import os, sys, opparity.cli, opparity.pytest_plugin;"
        "print({'torch', 'numpy', 'onnx'} & set(sys.modules),"
        "os.environ['ORT_DISABLE_TELEMETRY'], os.environ['OPENVINO_TELEMETRY_OPTOUT'])"
    )
    assert python("-c", code) == "set() 1 1\n"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_changes_no_verdict(mode):
    with mode():
        tied = torch.tensor([-1.0] * 30 + [2, 1] + [-1.0] * 8)
        cases = [*VALID_EDGE_CASES, Case("tie", lambda x: x.relu().topk(5), (tied,))]
        results = opparity.check_all(cases)
    assert {result.case: result.status for result in results if result.status != "pass"} == {
        "tie": "tolerated"
    }
