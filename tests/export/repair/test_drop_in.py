"""`to_onnx` is a drop-in replacement: it matches `torch.onnx.export` for the same arguments."""

import inspect
import io
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from opparity.export import to_onnx
from opparity.export.structure import extract_structure

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]

MATRIX = torch.linspace(-1, 1, 12).reshape(3, 4)
IMAGE = torch.linspace(-3, 3, 3 * 8 * 8).reshape(1, 3, 8, 8)


class Stateful(nn.Module):
    """A module that needs no repair, and returns one of its inputs and a duplicated output."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(1, 2, 400).reshape(100, 4))

    def forward(self, x, state):
        y = F.linear(x, self.weight).sin() * 3
        return y, y, state


class Exportable(Stateful, torch.onnx.ExportableModule):
    def example_arguments(self):
        return (MATRIX,), {"state": -MATRIX}

    def input_names(self):
        return ["module_x", "module_state"]

    def output_names(self):
        return ["a", "b", "c"]

    def dynamic_shapes(self):
        return {"x": {0: "batch"}, "state": None}


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def translate_sin_as_cos(x):
    from onnxscript import opset18

    return opset18.Cos(x)


INPUTS = (MATRIX, -MATRIX)
NAMES = {"input_names": ["x_in", "state_in"], "output_names": ["a", "b", "state_out"]}
LEGACY_OPTIONS = {
    "training": torch.onnx.TrainingMode.PRESERVE,
    "operator_export_type": torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
    "do_constant_folding": False,
    "custom_opsets": {"custom": 2},
    "export_modules_as_functions": False,
    "autograd_inlining": False,
}
CALLS = {
    "names": {
        **NAMES,
        "dynamic_axes": {"x_in": {0: "batch"}, "state_in": [1], "a": {0: "batch"}},
        "keep_initializers_as_inputs": True,
        **LEGACY_OPTIONS,
    },
    "kwargs": {
        "args": (MATRIX,),
        "kwargs": {"state": -MATRIX},
        "dynamic_shapes": {"x": {0: Dim("batch")}, "state": {0: "rows", 1: "columns"}},
        "export_params": False,
        "opset_version": 15,
    },
    "artifacts": {
        "args": (MATRIX, {"state": -MATRIX}),
        **dict.fromkeys(("report", "verify", "dump_exported_program", "verbose"), True),
        "artifacts_dir": "artifacts",
        "external_data": False,
        "opset_version": 26,
        "custom_translation_table": {torch.ops.aten.sin.default: translate_sin_as_cos},
    },
    "exportable-module": {"model": Exportable().eval(), "args": (), "dynamo": False, "f": None},
    "exported-program": {
        "model": lambda: torch.export.export(
            Stateful(), INPUTS, dynamic_shapes=({0: Dim.AUTO}, {})
        ),
        "dynamic_shapes": ({0: "batch"}, None),
        "dynamo": False,
        "optimize": False,
        **NAMES,
    },
    "axes-with-the-same-name": {
        "model": FunctionModule(lambda x: x.reshape(x.shape[1], x.shape[0])).eval(),
        "args": MATRIX,
        "dynamic_shapes": ({0: "size", 1: "size"},),
        "f": io.BytesIO,
    },
    "torchscript": {"dynamo": False, "dynamic_axes": {"x_in": [0]}, **NAMES, **LEGACY_OPTIONS},
    "profile": {"profile": True, "f": None},  # Both raise unless pyinstrument is installed.
}
INVALID_CALLS = {
    "duplicate-names": {"output_names": ["a", "a"]},
    "malformed-dynamic-axes": {"dynamic_axes": {"x": "batch"}},
    "torchscript-with-dynamic-shapes": {"dynamo": False, "dynamic_shapes": ({0: "batch"}, None)},
    "unknown-parameter": {"no_such_parameter": 1},
}
DEFAULTS = {"model": Stateful().eval(), "args": INPUTS, "f": "model.onnx", "verbose": False}


def describe_model(model):
    graph = model.graph
    interface = [(value.name, value.type) for value in (*graph.input, *graph.output)]
    return interface, [tensor.name for tensor in graph.initializer], extract_structure(model)


def observe_export(export, call, directory, monkeypatch):
    """Return the error's type, or the return value, the saved model and the file names."""
    directory.mkdir()
    monkeypatch.chdir(directory)
    arguments = DEFAULTS | call
    if inspect.isfunction(arguments["model"]):
        arguments["model"] = arguments["model"]()
    if arguments["f"] is io.BytesIO:
        arguments["f"] = io.BytesIO()
    try:
        program = export(**arguments)
    except Exception as error:
        return type(error), list(directory.iterdir())
    destination = arguments["f"]
    if isinstance(destination, io.BytesIO):
        destination.seek(0)
    return (
        type(program),
        program and describe_model(program.model_proto),
        destination and describe_model(onnx.load(destination)),
        sorted(re.sub(r"\d", "", path.name) for path in directory.rglob("*")),
    )


def test_the_calls_cover_every_parameter():
    covered_parameters = {name for call in (DEFAULTS, *CALLS.values()) for name in call}
    assert inspect.signature(torch.onnx.export).parameters.keys() - covered_parameters == set()


@pytest.mark.parametrize("name", CALLS | INVALID_CALLS)
def test_model_that_needs_no_repair_matches_torch_onnx_export(name, tmp_path, monkeypatch):
    call = (CALLS | INVALID_CALLS)[name]
    expected = observe_export(torch.onnx.export, call, tmp_path / "torch", monkeypatch)
    assert observe_export(to_onnx, call, tmp_path / "repaired", monkeypatch) == expected
    assert name == "profile" or issubclass(expected[0], Exception) == (name in INVALID_CALLS)


class ConvNormPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.scale = nn.Parameter(torch.tensor(2.0))  # Equals a constant of the repair.

    def forward(self, x):
        y = F.max_pool2d(self.norm(self.convolution(x)), 2) * self.scale
        return y, y, x


def test_a_repaired_model_has_torchs_names_and_only_its_weights_as_inputs(tmp_path):
    model = ConvNormPool().eval()
    options = {"input_names": ["image"], "output_names": ["a", "b", "c"], "verbose": False}
    graphs = []
    for export in (torch.onnx.export, to_onnx):
        path = tmp_path / "inputs.onnx"
        program = export(model, (IMAGE,), path, keep_initializers_as_inputs=True, **options)
        graphs.append(onnx.load(path).graph)
    expected, actual = (
        sorted(value.name for value in (*graph.input, *graph.output)) for graph in graphs
    )
    assert actual == expected
    assert program.model.metadata_props["opparity.repairs"] == "max-pool-nan"

    path = tmp_path / "no_weights.onnx"
    program.save(path, include_initializers=False, keep_initializers_as_inputs=True)
    assert not onnx.load(path).graph.initializer
    weights = {
        name: value.const_value.numpy() for name, value in program.model.graph.initializers.items()
    }
    image = IMAGE.masked_fill(IMAGE.abs() < 0.1, torch.nan)
    feeds = weights | {"image": image.numpy(), "scale": np.array(0.5, np.float32)}
    session = onnxruntime.InferenceSession(path)
    (output,) = session.run(
        ["a"], {value.name: feeds[value.name] for value in session.get_inputs()}
    )
    np.testing.assert_allclose(output, model(image)[0].detach() / 4, atol=1e-5)


class WeightedSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, a, nested, *, row, view):
        return a - 2 * nested["b"][0] + row * self.weight + view.add_(1)


@pytest.mark.parametrize("shape_format", ["dict", "collection"])
def test_inputs_that_share_a_tensor_stay_distinct(shape_format):
    model, x, batch = WeightedSum().eval(), MATRIX.clone(), {0: Dim("batch")}
    shapes = {"a": batch, "nested": {"b": [batch]}, "row": None, "view": None}
    if shape_format == "collection":
        shapes = torch.export.ShapesCollection()
        shapes[x] = batch
    kwargs = {"row": model.weight, "view": x[0]}
    program = to_onnx(
        model, (x, {"b": [x]}), kwargs=kwargs, dynamic_shapes=shapes, only=[], verbose=False
    )
    a, b, row, view = torch.randn(5, 4), torch.randn(5, 4), torch.randn(4), torch.randn(4)
    (actual,) = program(a, b, row, view)
    torch.testing.assert_close(actual, model(a, {"b": [b]}, row=row, view=view))


def wrap_in_cond(function):
    def run_branch(x):
        return function(x).sum()

    return FunctionModule(
        lambda x: torch.cond(x.sum() >= 0, run_branch, lambda x: run_branch(x * 0), (x,))
    )


def wrap_in_while_loop(function):
    def run_loop(x):
        def run_body(index, x):
            return index + 1, function(x)

        return torch.while_loop(lambda index, x: index < 1, run_body, (torch.tensor(0), x))[1]

    return FunctionModule(run_loop)


def require_strict_capture(function):
    def call_if_strict(x):
        if not torch.compiler.is_dynamo_compiling():
            raise RuntimeError("the non-strict capture must fail")
        return function(x)

    return FunctionModule(call_if_strict)


def clamp_to_negative_bound(x):
    return x.clamp(-1, 1) + F.hardtanh(x, 0, 300)


@pytest.mark.parametrize("wrap", [wrap_in_cond, wrap_in_while_loop, require_strict_capture, None])
def test_out_of_range_bound_saturates_in_every_capture_mode(wrap):
    x = torch.tensor([0, 1, 100], dtype=torch.uint8)
    model = (wrap or FunctionModule)(clamp_to_negative_bound)
    program = to_onnx(model if wrap else torch.export.export(model, (x,)), (x,), verbose=False)
    assert "wrapped-bound" in program.model.metadata_props["opparity.repairs"]
    expected = clamp_to_negative_bound(x)
    assert torch.equal(program(x)[0], expected.sum() if wrap is wrap_in_cond else expected)


def test_a_size_exponent_stays_dynamic_in_an_exported_program():
    model, x = FunctionModule(lambda x: x.float_power(1 / x.shape[0])), torch.rand(5)
    exported_program = torch.export.export(
        model, (torch.rand(8),), dynamic_shapes=({0: Dim.DYNAMIC},)
    )
    torch.testing.assert_close(to_onnx(exported_program, verbose=False)(x)[0], model(x))


@pytest.mark.parametrize("wrap", [wrap_in_cond, None])
def test_kernel_size_specialized_by_the_capture_raises(wrap):
    model = (wrap or FunctionModule)(lambda x: F.avg_pool2d(x, x.shape[3] // 2))
    shapes = ({3: Dim.DYNAMIC},)
    if wrap is None:
        model = torch.export.export(model, (IMAGE,), dynamic_shapes=shapes)
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"kernel_size of aten\.avg_pool2d.* 4,"):
        to_onnx(model, (IMAGE,), dynamic_shapes=shapes, verbose=False)
