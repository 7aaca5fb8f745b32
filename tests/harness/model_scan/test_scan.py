"""Scans of a whole model: the verdict, the location and root cause of a failure, and the fix."""

import copy
import re
import runpy
import threading

import onnxruntime
import pytest
import torch
from torch import nn
from torch.jit._script import script
from torch.jit._trace import trace
from torch.nn import functional as F

import opparity
from opparity import OpparityError
from opparity.compare.status import RootCause

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGE = torch.arange(16.0).reshape(1, 1, 4, 4)


def make_misexported_pool():
    """Return a layer whose `divisor_override` the default exporter ignores."""
    return nn.AvgPool2d(2, divisor_override=1)


def read_source_line(where):
    file, _, line = where.rstrip(")").rpartition("(")[2].rpartition(":")
    with open(file) as source:  # noqa: PTH123
        return source.readlines()[int(line) - 1]


def assert_fix_works(results, model, *input_sets):
    program = opparity.export.to_onnx(model.eval(), input_sets[0], **results.fix, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for inputs in input_sets:
        feeds = {
            value.name: x.numpy() for value, x in zip(session.get_inputs(), inputs, strict=True)
        }
        torch.testing.assert_close(torch.from_numpy(session.run(None, feeds)[0]), model(*inputs))


@pytest.mark.slow
def test_scan_localizes_and_fixes_the_example_models_failures(root):
    model, (x,) = runpy.run_path(root / "examples/small_model.py")["build"]()
    results = opparity.scan(model, x, scale=0.5)
    assert results[0] is results.model and results.model.case == "model"
    assert results.model.status == "mismatch" and results.model.where.startswith("head.pool (")
    assert "self.pool(x)" in read_source_line(results.model.where)
    assert results.fix == {"kwargs": {"scale": 0.5}}
    non_passing = {result.case: result for result in results[1:] if result.status != "pass"}
    assert {case: result.where.split()[0] for case, result in non_passing.items()} == {
        "avg_pool2d/dtype=f32,kernel_size=2,stride=2,divisor_override=1": "head.pool",
        "logsigmoid/dtype=f32": "head.doubtful",
    }
    assert all(result.repaired for result in non_passing.values())
    assert {"conv2d", "batch_norm", "relu"} < {result.op for result in results}
    assert not results.out_of_scope


def test_unresolvable_annotation_fails_the_export_but_not_the_scan():
    class Annotated(nn.Module):
        def forward(self, x: OnlyForTypeCheckers):  # noqa: F821
            return x.sin()

    model_result, sin_result = opparity.scan(Annotated(), x=IMAGE)
    assert model_result.status == "export-error" and "OnlyForTypeCheckers" in model_result.detail
    assert sin_result.status == "pass"


class Nested(nn.Module):
    def forward(self, x, count, mode="sum", *, extra, **kwargs):
        total = x[:count].sum(0) if mode == "sum" else x
        return {"total": total + extra["bias"], "rest": [None, (x * kwargs["factor"],)]}


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_keyword_and_non_tensor_inputs_and_nested_outputs(exporter):
    kwargs = {"factor": torch.ones(3), "extra": {"bias": torch.ones(3)}}
    extra_input_sets = [(torch.ones(6, 3), 4)]
    for more_inputs in ([], extra_input_sets):
        results = opparity.scan(
            Nested(), torch.ones(4, 3), 2, **kwargs, more_inputs=more_inputs, exporter=exporter
        )
        assert [result for result in results if result.status != "pass"] == []
        assert results.fix is None
        assert results.model.sizes.startswith("Checked at" if more_inputs else "Only these")


@pytest.mark.slow
def test_mismatch_that_occurs_only_at_another_input_size_is_found():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    assert opparity.scan(model, IMAGE).model.status == "pass"
    other_inputs = (torch.randn(1, 1, 5, 5),)
    named_shapes = {"input": {2: "side", 3: "side"}}
    for shapes in (None, named_shapes):
        results = opparity.scan(model, IMAGE, more_inputs=[other_inputs], dynamic_shapes=shapes)
        assert results.model.status == "mismatch" and results.model.where.startswith("1 (")
        assert [result.op for result in results if result.status.fails()] == [
            "model",
            "adaptive_avg_pool2d",
        ]
        assert_fix_works(results, model, (IMAGE,), other_inputs)
    assert results.fix == {"dynamic_shapes": named_shapes}


@pytest.mark.slow
def test_an_integer_from_a_dynamic_size_is_dynamic_in_its_call():
    def model(x):
        return (x.flatten(1).argmax(1) % (x.shape[3] + 1)).digamma(), x.reshape(-1, x.shape[3])

    results = opparity.scan(
        model, IMAGE, more_inputs=[(torch.ones(1, 1, 4, 6),)], exporter="dynamo"
    )
    failing = {result.op: result.status for result in results if result.status.fails()}
    assert failing.keys() == {"model", "remainder", "digamma"}


class Normalize(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("eps", torch.tensor(1e-8))

    def forward(self, x):
        return x / (x.norm(dim=-1, keepdim=True) + self.eps)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class ExportDependent(nn.Module):
    def forward(self, x):
        return x + float(torch.compiler.is_exporting())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("submodule", "status", "root_cause", "source"),
    [
        (Normalize(), "mismatch", RootCause.EXPORT_OPTIMIZER, "self.eps"),
        (Branching(), "export-error", RootCause.CAPTURE, "x.sum() > 0"),
        (ExportDependent(), "mismatch", RootCause.CAPTURE, "is_exporting"),
    ],
)
def test_failure_that_no_single_call_reproduces_is_localized(submodule, status, root_cause, source):
    model = nn.Sequential(
        nn.ReLU(), nn.Sequential(nn.Tanh(), submodule, nn.Tanh()), nn.Linear(4, 2)
    )
    x = torch.tensor([[0.0, 0, 0, 0], [1, 2, 3, 4]])
    results = opparity.scan(model, x)
    assert [result.case for result in results if result.status.fails()] == ["model"]
    assert results.model.status == status and results.model.where.startswith("1.1 (")
    assert results.model.root_cause is root_cause and results.model.evidence in results.model.detail
    assert [result.is_model for result in results] == [True] + [False] * (len(results) - 1)
    assert source in read_source_line(results.model.where)
    if isinstance(submodule, Normalize):
        assert_fix_works(results, model, (x,))
    else:
        assert results.fix is None


@pytest.mark.slow
def test_accumulation_dropped_by_the_optimizer_is_diagnosed_and_fixed():
    class Accumulate(nn.Module):
        def forward(self, x, y):
            return x.index_put((torch.arange(3),), y, accumulate=True)

    inputs = torch.ones(3, 4), torch.ones(3, 4)
    results = opparity.scan(Accumulate(), *inputs)
    assert results.model.status == "mismatch"
    assert results.model.root_cause is RootCause.EXPORT_OPTIMIZER
    assert_fix_works(results, Accumulate(), inputs)


def test_localization_skips_a_failing_call_whose_error_is_masked_in_its_block():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = make_misexported_pool()

        def forward(self, x):
            return x * self.pool(x).sum().sign()

    model = nn.Sequential(Gate(), nn.Sequential(nn.ReLU(), make_misexported_pool()))
    results = opparity.scan(model, IMAGE)
    assert results.model.status == "mismatch" and results.model.where.startswith("1.1 (")
    assert_fix_works(results, model, (IMAGE,))


def test_call_that_fails_only_in_isolation_is_tolerated():
    linear = nn.Linear(2, 2).half()

    def model(x):
        x.digamma()
        return linear(x.half().abs()), torch.where(x > 0, F.logsigmoid(x), x)

    results = opparity.scan(model, torch.tensor([-100.0, 1]))
    assert results.model.status == "pass"
    non_passing = {result.op: result for result in results if result.status != "pass"}
    # The whole model also computes its incorrect -inf, which `where` masks on these inputs.
    assert non_passing.pop("logsigmoid").status == "mismatch"
    assert non_passing.keys() == {"digamma", "abs"}
    assert all(
        result.status == "tolerated" and "the model passes" in result.detail
        for result in non_passing.values()
    )


class Threaded(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = make_misexported_pool()

    def forward(self, x):
        results = []
        thread = threading.Thread(target=lambda: results.append(self.pool(x)))
        thread.start()
        thread.join()
        return results[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_module", "name"),
    [
        (lambda: script(make_misexported_pool()), "avg_pool2d in TorchScript 1"),
        (lambda: trace(make_misexported_pool(), IMAGE), "avg_pool2d in TorchScript 1"),
        (Threaded, "avg_pool2d in another thread"),
    ],
)
def test_untraceable_call_is_out_of_scope_and_the_model_still_fails(make_module, name):
    results = opparity.scan(nn.Sequential(nn.ReLU(), make_module()), IMAGE)
    assert results.model.status.fails() and results.out_of_scope == {name: 1}
    assert results.model.where.startswith("1")


def test_custom_and_random_ops_are_out_of_scope():
    @torch.library.custom_op("scan::double_tensor", mutates_args=())
    def double_tensor(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def model(x):
        double_tensor(x), torch.rand(1)
        return x + 1

    double_tensor.register_fake(torch.empty_like)
    results = opparity.scan(model, IMAGE)
    assert results.model.status == "pass"
    assert results.out_of_scope == {
        "double_tensor (custom op scan.double_tensor.default)": 1,
        "rand (random)": 1,
    }


class Tagged(torch.Tensor):
    pass


class Locked(nn.Module):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def forward(self, x):
        with self.lock:
            return x.sin()


def grid_sample_under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.grid_sample(x.bfloat16(), x.reshape(1, 2, 4, 2) / 16, align_corners=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "unchecked_count"),
    [
        (Locked(), IMAGE, 0),
        (lambda x: torch.vmap(torch.sin)(x), IMAGE, 1),
        (lambda x: x.sin(), IMAGE.as_subclass(Tagged), 1),
        (grid_sample_under_autocast, IMAGE, 0),
    ],
)
def test_unusual_models_get_a_verdict(model, x, unchecked_count):
    results = opparity.scan(model, x)
    assert "bad-case" not in {result.status for result in results}
    assert bool(results.out_of_scope) == bool(unchecked_count), results.out_of_scope


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.history = nn.BatchNorm2d(1), []

    def encode(self, x):
        self.history.append(1)
        return self.norm(x.mul_(2)) * len(self.history)

    forward = encode


@pytest.mark.parametrize(
    "wrap_model",
    [lambda model: model, lambda model: model.encode, lambda model: lambda x: model(x)],
)
def test_the_callers_model_is_never_changed(wrap_model):
    model, x = Encoder(), IMAGE.clone()
    initial_state = copy.deepcopy(model.state_dict())
    results = opparity.scan(wrap_model(model), x)
    assert results.model.status == "mismatch" and results.model.root_cause is RootCause.STATE
    assert "history" in results.model.detail
    assert "norm (" in next(result.where for result in results if result.op == "batch_norm")
    torch.testing.assert_close(model.state_dict(), initial_state)
    assert model.training and model.history == [] and torch.equal(x, IMAGE)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"more_inputs": [(IMAGE.double(),)]}, r"more_inputs\[0\] must match"),
        ({"more_inputs": [(IMAGE[..., :1],)]}, r"does not run on more_inputs\[0\]: RuntimeError"),
        ({"dynamic_shapes": ({0: "batch"},)}, "needs more_inputs"),
        ({"onnx": "absent.onnx"}, "cannot read absent.onnx"),
        ({"onnx": "absent.onnx", "opset": 18}, "exporter and opset"),
    ],
)
def test_invalid_argument_raises_an_error_that_names_it(options, pattern):
    with pytest.raises(OpparityError, match=pattern):
        opparity.scan(nn.AvgPool2d(2), IMAGE, **options)


def test_lazy_model_and_model_without_evaluation_mode_are_rejected():
    with pytest.raises(OpparityError, match=r"^the model has a lazy layer"):
        opparity.scan(nn.LazyConv2d(2, 1), IMAGE)
    with pytest.raises(OpparityError, match=r"^the model has no evaluation mode"):
        opparity.scan(torch.export.export(make_misexported_pool(), (IMAGE,)).module(), IMAGE)


def test_nondeterministic_model_is_a_bad_case():
    results = opparity.scan(lambda x: F.dropout(x), torch.ones(400))
    assert results.model.status == "bad-case" and results.out_of_scope == {"dropout (random)": 1}


MODEL_SOURCE = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        x = torch.nn.functional.avg_pool2d(x, 2, divisor_override=1)
        x = torch.nn.functional.avg_pool2d(x, x.shape[2:]) / len(x[0, 0])
        return x.view(x.size(0), -1)[:, : x.shape[1]]
def build():
    return Net(), {inputs}
"""


@pytest.mark.slow
def test_command_prints_the_model_first_and_its_baseline_is_valid_at_a_new_size(cli, tmp_path):
    (tmp_path / "net.py").write_text(MODEL_SOURCE.format(inputs="torch.ones(1, 2, 8, 8)"))
    output = cli("scan", "net.py:build", "--json=results.json", "--markdown=report.md", expect=1)
    assert output.startswith("The whole model on dynamo-default-onnxruntime: mismatch\n")
    assert "at (the model) (net.py:5)" in output and 'to_onnx(model, args, "model.onnx")' in output
    assert output.endswith("1 failed alone. Only these input sizes were checked: 1x2x8x8.\n")
    assert "to_onnx" in (tmp_path / "report.md").read_text()
    assert cli("report", "results.json", expect=1) == output
    cli("accept", "results.json", "--baseline=baseline")
    (tmp_path / "net.py").write_text(
        MODEL_SOURCE.format(inputs="[torch.ones(batch_size, 3, 12, 6) for batch_size in (2, 3)]")
    )
    output = cli("scan", "net.py:build", "--baseline=baseline", "--strict")
    assert "no change; 2 known failures" in output and "2x3x12x6; 3x3x12x6" in output
    assert "did you mean 'build'?" in cli("scan", "net.py:buil", expect=2)


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
def test_scan_does_not_use_the_portable_mkl_kernels(python, tmp_path):
    source = "import torch\ndef build(): return torch.nn.Linear(32, 32), torch.ones(32, 32)"
    (tmp_path / "net.py").write_text(source)
    python("-m", "opparity", "scan", "net.py:build", "--log=log.txt", MKL_VERBOSE=1)
    modes = set(re.findall(r"CNR:(\w+)", (tmp_path / "log.txt").read_text()))
    assert modes and "COMPATIBLE" not in modes
