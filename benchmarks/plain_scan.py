"""The reference check without opparity, for a model of examples/pretrained.py. Prints the outcome.

python benchmarks/plain_scan.py MODEL export    export with dynamic sizes, run and compare
python benchmarks/plain_scan.py MODEL verify    export at the first size, run `verify_onnx_program`
"""

import logging
import os
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import torch
from torch.onnx.verification import verify_onnx_program


def filter_tensors(values):
    return [value for value in values if isinstance(value, torch.Tensor)]


def export_and_run(model, input_sets):
    dynamic_shapes = dict.fromkeys(input_sets[0])
    for name, tensor in input_sets[0].items():
        if isinstance(tensor, torch.Tensor):
            dynamic_axes = [
                axis
                for axis, size in enumerate(tensor.shape)
                if size != input_sets[1][name].shape[axis]
            ]
            dynamic_shapes[name] = dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC)
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/model.onnx"
        try:
            torch.onnx.export(
                model, (), path, kwargs=input_sets[0], dynamic_shapes=dynamic_shapes, verbose=False
            )
            session = onnxruntime.InferenceSession(path)
        except Exception as error:
            return f"fails ({type(error).__name__})"
    max_error = 0
    for inputs in input_sets:
        feeds = {value.name: inputs[value.name].numpy() for value in session.get_inputs()}
        try:
            outputs = session.run(None, feeds)
        except Exception as error:
            return f"fails ({type(error).__name__})"
        with torch.no_grad():
            expected_outputs = filter_tensors(model(**inputs).values())
        for actual, expected in zip(outputs, expected_outputs, strict=True):
            if actual.shape != expected.shape:
                return "wrong (shape)"
            max_error = max(
                max_error, (torch.from_numpy(actual) - expected).abs().max() / expected.abs().max()
            )
    tolerance = 2e-2 if model.dtype is torch.float16 else 1e-3
    outcome = "correct" if max_error < tolerance else "wrong"
    return f"{outcome} (maximum error {max_error:.1e}, relative to the largest output)"


def export_and_verify(model, input_sets):
    program = torch.onnx.export(model, (), kwargs=input_sets[0], verbose=False)
    values = verify_onnx_program(program, args=(), kwargs=input_sets[0], compare_intermediates=True)
    return f"{len(values)} values compared"


logging.disable()
warnings.simplefilter("ignore")
torch.manual_seed(0)
name, mode = sys.argv[1:]
model, input_sets = runpy.run_path(Path(__file__).parents[1] / "examples/pretrained.py")[name]()
print({"export": export_and_run, "verify": export_and_verify}[mode](model.eval(), input_sets))
