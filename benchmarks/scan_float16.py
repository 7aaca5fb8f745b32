"""Scan float16 conversions of pretrained models, half of them with a planted overflow.

The independent reference is the torch model itself in float16. Each list of nodes that a scan
prints is passed to onnxconverter-common, or to onnxruntime's converter if the scan says so. The
new file is scanned on `onnxruntime-strict`.
"""

import copy
import tempfile
import time
import warnings
from pathlib import Path

import click
import onnx
import torch
from onnxconverter_common.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from reduced_precision import CHECKPOINTS, export_model, load_model
from torch import nn

import opparity


class ScaledReLU(nn.Module):
    def forward(self, x):
        return (x * 1000 * 1000).relu() / 1000 / 1000


class ScaledLayerNorm(nn.Module):
    """A hand-written layer norm on large activations, as in T5."""

    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias

    def forward(self, x):
        x = x * 400
        x = x - x.mean(-1, keepdim=True)
        return x * (x.pow(2).mean(-1, keepdim=True) + 0.01).rsqrt() * self.weight + self.bias


PLANTS = {
    "resnet18": ("model.resnet.encoder.stages.2.layers.0.activation", lambda relu: ScaledReLU()),
    "minilm": ("model.encoder.layer.2.output.LayerNorm", ScaledLayerNorm),
    "dinov2": ("model.encoder.layer.9.norm2", ScaledLayerNorm),
}


def is_right_in_float16(model, x):
    with torch.no_grad():
        expected = model(x)
        actual = copy.deepcopy(model).half()(x.half() if x.is_floating_point() else x)
    return bool((actual - expected).abs().max() <= 0.05 * expected.abs().max())


def convert_with_onnxruntime(proto, **options):
    converter = OnnxModel(proto)
    converter.convert_float_to_float16(**options)
    converter.topological_sort()
    return converter.model


def convert_file(directory, convert=convert_float_to_float16, **options):
    """Write the float16 conversion, and return its path and the names of the original nodes."""
    proto = onnx.load(directory / "float32.onnx")
    names = [node.name for node in proto.graph.node]
    with warnings.catch_warnings(action="ignore"):
        onnx.save(convert(proto, **options), directory / "float16.onnx")
    return directory / "float16.onnx", names


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(CHECKPOINTS)))
def main(names):
    for name in names or CHECKPOINTS:
        model, x = load_model(name)
        layer, make_module = PLANTS.get(name, ("", None))
        if layer:
            model.set_submodule(layer, make_module(model.get_submodule(layer)).eval())
        with tempfile.TemporaryDirectory() as directory:
            export_model(model, x, Path(directory, "float32.onnx"))
            path, node_names = convert_file(Path(directory))
            start_time = time.perf_counter()
            results = opparity.scan(model, x, onnx=path)
            seconds = time.perf_counter() - start_time
            result, torch_verdict = results.model, is_right_in_float16(model, x)
            print(f"{name}: {result.status} in {seconds:.0f} s; torch in float16 is", end=" ")
            print(f"{'right' if torch_verdict else 'wrong'}\n  {result.detail}\n  {result.note}")
            if results.float32_nodes:
                is_shared = "OnnxModel" in result.note
                convert = convert_with_onnxruntime if is_shared else convert_float_to_float16
                nodes = list(results.float32_nodes)
                path, _ = convert_file(Path(directory), convert, node_block_list=nodes)
                fixed = opparity.scan(model, x, onnx=path, runtime="onnxruntime-strict").model
                count = len(set(node_names) & set(results.float32_nodes))
                print(f"  planted in {layer or 'no layer'}, reported at {result.where}")
                print(f"  with {count} of {len(node_names)} nodes in float32: {fixed.status}")


main()
