"""Scans of models with masked errors, aliased inputs, mutable state, control flow and ties."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opparity
from opparity.compare.status import RootCause

pytestmark = pytest.mark.filterwarnings("ignore")

VECTOR = torch.arange(1.0, 5)
IMAGE = torch.full((1, 1, 4, 4), 2.0)


def run_misexported_pool(x):
    """Run a pooling op whose `divisor_override` the default exporter ignores."""
    return F.avg_pool2d(x, 2, divisor_override=1)


def get_statuses(results):
    return {result.op: result.status for result in results if result.status != "pass"}


def mask_error_with_threshold(x):
    return run_misexported_pool(x) > 1


def mask_error_after_view_write(x):
    output = torch.zeros(2, 4)
    output[0].add_(run_misexported_pool(x).flatten())
    return output.clamp(max=1)


def mask_error_in_cond(x):
    return torch.cond(x.sum() > 0, mask_error_with_threshold, lambda a: a[..., :2, :2] > 0, (x,))


@pytest.mark.parametrize(
    ("model", "exporter"),
    [
        (mask_error_with_threshold, "dynamo"),
        (mask_error_with_threshold, "torchscript"),
        pytest.param(mask_error_after_view_write, "dynamo", marks=pytest.mark.slow),
        pytest.param(mask_error_in_cond, "dynamo", marks=pytest.mark.slow),
    ],
)
def test_mismatching_call_fails_even_if_a_later_op_masks_the_error(model, exporter):
    results = opparity.scan(model, IMAGE, exporter=exporter)
    assert get_statuses(results) == {"avg_pool2d": "mismatch"}


def discard_pool_values(x):
    return x + torch.zeros_like(run_misexported_pool(x)).sum()


def skip_pool_during_export(x):
    return F.avg_pool2d(x, 2) * 4 if torch.compiler.is_exporting() else run_misexported_pool(x)


@pytest.mark.parametrize("model", [discard_pool_values, skip_pool_during_export])
def test_mismatching_call_unused_by_the_export_is_tolerated(model):
    assert get_statuses(opparity.scan(model, IMAGE)) == {"avg_pool2d": "tolerated"}


class Difference(nn.Module):
    def forward(self, a, b):
        return a - 2 * b


@pytest.mark.slow
def test_an_export_that_merges_aliased_inputs_is_a_mismatch_with_a_fix():
    other_inputs = (VECTOR * 3, VECTOR + 1)
    results = opparity.scan(Difference(), VECTOR, VECTOR, more_inputs=[other_inputs])
    assert results.model.status == "mismatch" and results.model.root_cause is RootCause.ALIASING
    assert "merges" in results.model.evidence
    program = opparity.export.to_onnx(Difference(), (VECTOR, VECTOR), **results.fix, verbose=False)
    assert torch.equal(program(*other_inputs)[0], Difference()(*other_inputs))


@pytest.mark.slow
def test_an_export_that_merges_an_input_with_a_parameter_is_a_mismatch():
    model = nn.Linear(4, 4)
    result = opparity.scan(model, model.bias, more_inputs=[(VECTOR,)]).model
    assert result.status == "mismatch" and result.root_cause is RootCause.ALIASING
    assert "merges" in result.evidence


def test_inputs_that_are_always_aliased_pass_with_a_note():
    result = opparity.scan(Difference(), VECTOR, VECTOR).model
    assert result.status == "pass"
    assert "a and b are the same tensor" in result.note


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.step, self.plain_tensor, self.count, self.table = step, torch.zeros(4), 0, None
        self.cache = SimpleNamespace(rows=[], array=np.zeros(1))

    def forward(self, x):
        return self.step(self, x)


def add_to_buffer(model, x):
    model.total += x
    return model.total * 2


def add_epsilon_to_buffer(model, x):
    model.total += 1e-6
    return x + model.total


def add_to_attribute(model, x):
    return x + model.plain_tensor.add_(1)


def change_output_on_fifth_call(model, x):
    model.count += 1
    return x * (2 if model.count > 4 else 3)


def append_to_nested_list(model, x):
    model.cache.rows.append(1)
    return x * len(model.cache.rows)


def add_to_nested_array(model, x):
    model.cache.array += 1
    return x * float(model.cache.array[0])


def change_only_unused_state(model, x):
    model.count += 1
    model.total += 1
    return x * 2


def fill_cache(model, x):
    if model.table is None:
        model.table = torch.arange(4.0).cos()
    return x * model.table


def test_mutated_buffer_is_a_mismatch_that_reports_its_path():
    results = opparity.scan(nn.Sequential(nn.ReLU(), Stateful(add_to_buffer)), VECTOR)
    assert results.model.status == "mismatch" and "1.total" in results.model.detail
    assert results.model.root_cause is RootCause.STATE and results.fix is None


@pytest.mark.parametrize(
    ("step", "state_path"),
    [
        (add_to_buffer, "total"),
        (add_epsilon_to_buffer, "total"),
        (add_to_attribute, "plain_tensor"),
        (change_output_on_fifth_call, "count"),
        (append_to_nested_list, "cache.rows"),
        (add_to_nested_array, "cache.array"),
        (change_only_unused_state, None),
        (fill_cache, None),
    ],
)
def test_only_state_that_changes_a_later_output_fails(step, state_path, tmp_path):
    torch.onnx.export(Stateful(step), (VECTOR,), tmp_path / "model.onnx", dynamo=False)
    (result,) = opparity.scan(Stateful(step), VECTOR, onnx=tmp_path / "model.onnx")
    assert result.status == ("mismatch" if state_path else "pass")
    assert result.root_cause is (RootCause.STATE if state_path else None)
    assert state_path is None or f" in {state_path}," in result.detail


@pytest.mark.slow
def test_summary_reports_training_mode_and_a_mutated_input(cli, tmp_path):
    source = "import torch\ndef build(): return torch.nn.ReLU(inplace=True){}, -torch.ones(2)"
    (tmp_path / "training.py").write_text(source.format(""))
    output = cli("scan", "training.py:build", "--exporter=torchscript")
    assert "in training mode" in output and "modifies its input input" in output
    assert opparity.scan(nn.ReLU().eval(), VECTOR, exporter="torchscript").model.note == ""


def run_cond(x):
    return torch.cond(x.sum() > 0, run_misexported_pool, lambda a: F.max_pool2d(a, 2), (x,))


def run_while_loop(x):
    return torch.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, a * 2), (torch.tensor(0), x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        (run_cond, -IMAGE, {}),
        (run_cond, IMAGE, {"model": "mismatch", "avg_pool2d": "mismatch"}),
        (run_while_loop, IMAGE, {}),
    ],
)
def test_a_control_flow_op_gets_a_verdict(model, x, expected):
    assert get_statuses(opparity.scan(model, x)) == expected


TIED_VALUES = torch.tensor([[-1.0] * 30 + [2, 1] + [-1.0] * 8])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [lambda x: x.relu().topk(5), lambda x: torch.arange(40.0)[x.long().sort().indices] * 2],
)
def test_tie_is_tolerated_in_the_call_and_is_the_root_cause_of_the_model_mismatch(model):
    model_result, *call_results = opparity.scan(model, TIED_VALUES)
    assert model_result.status == "mismatch" and model_result.root_cause is RootCause.TIE
    assert list(get_statuses(call_results).values()) == ["tolerated"]


def test_tie_that_affects_no_output_is_tolerated():
    results = opparity.scan(lambda x: x.relu().topk(5).values, TIED_VALUES)
    assert get_statuses(results) == {"topk": "tolerated"}
