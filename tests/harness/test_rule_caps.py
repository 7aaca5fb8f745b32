"""The limits on what the default rule tolerates are the same in `check`, `run` and reproducers."""

import pytest
import torch

import opparity

PRELUDE = """
torch.manual_seed(0)
mask = torch.zeros(8, 8)
mask[-2:] = -1e9
tied_values = torch.tensor([-1.0] * 30 + [2, 1] + [-1.0] * 8)

def pool_masked_softmax(scores):
    return F.avg_pool2d((scores + mask).softmax(-1), (1, 2), divisor_override=3)

def add_threshold(x):
    return F.avg_pool2d(x, 2, divisor_override=1) + (x[..., :1, :1] > 0.2)

def branch_on_dtype(x):
    return F.avg_pool2d(x, 2, divisor_override=1 if x.dtype == torch.float32 else None)

def clamp_to_finfo(x):
    return x.cos().floor().clamp(max=torch.finfo(x.dtype).max)
"""
CASES = """[
    Case("pad", pool_masked_softmax, (torch.randn(1, 8, 8),)),
    Case("threshold", add_threshold, (torch.full((1, 1, 2, 2), 0.2),)),
    Case("branch", branch_on_dtype, (torch.ones(1, 1, 2, 2),)),
    Case("finfo", clamp_to_finfo, (torch.tensor([0.001, 1.0]).half(),)),
    Case("tie", lambda x: x.relu().topk(5), (tied_values,)),
]"""
EXPECTED_STATUSES = dict.fromkeys(("pad", "threshold", "branch"), "mismatch")
EXPECTED_STATUSES |= dict.fromkeys(("finfo", "tie"), "tolerated")


@pytest.mark.slow
def test_check_and_run_limit_what_is_tolerated(cli, case_file, statuses):
    cases = case_file(CASES, prelude=PRELUDE)
    cli("check", cases, "--json=check.json", expect=1)
    cli("export", cases, "--out=exported")
    cli("run", "exported", "--json=run.json", expect=1)
    assert statuses("check.json") == statuses("run.json") == EXPECTED_STATUSES


@pytest.mark.slow
@pytest.mark.parametrize("name", ["threshold", "tie"])
def test_reproducer_limits_what_is_tolerated(cli, case_file, python, name):
    exit_status = int(EXPECTED_STATUSES[name] == "mismatch")
    cli("explain", case_file(CASES, prelude=PRELUDE), name, "--out=out", expect=exit_status)
    assert f"{EXPECTED_STATUSES[name]}: " in python("out/reproduce.py", expect=exit_status)


def test_upcast_run_with_different_calls_does_not_tolerate_a_mismatch():
    def pool_by_element_size(x):
        divisor = 1 if x.element_size() == 4 else None
        return torch.nn.functional.avg_pool2d(x, 2, divisor_override=divisor)

    assert opparity.check(pool_by_element_size, torch.ones(1, 1, 2, 2)).status == "mismatch"


def test_tie_order_of_a_stable_sort_is_not_tolerated():
    def sort_indices(x):
        return x.flip(0).argsort() if torch.compiler.is_exporting() else x.argsort(stable=True)

    assert opparity.check(sort_indices, torch.tensor([0.0, 0, 1, 1])).status == "mismatch"


def test_each_upcast_run_starts_from_the_initial_module_state():
    class CallCounter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros((), dtype=torch.float16))

        def forward(self, x):
            return (x * self.count.add_(1)).cos().floor() * self.count

    assert opparity.check(CallCounter(), torch.tensor([0.001]).half()).status == "tolerated"
