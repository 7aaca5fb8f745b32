"""Plant a scale that is four times too large in an int8 model, and see which tool ranks it first.

onnxruntime's `qdq_loss_debug` gets the float32 ONNX model. It has a hit if the planted tensor is
the worst in its weight SNR, its activation QDQ SNR or its cross-model SNR, whichever is best.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import click
import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug
from reduced_precision import export_model, load_model

import opparity

PLANT_COUNT = 10
WEIGHTED_OP_TYPES = ["Conv", "Gemm", "MatMul"]


class CalibrationData(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._feeds = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self._feeds, None)


def measure_seconds(function, *args, **kwargs):
    start_time = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start_time


def list_plants(float_path, tensor_kind):
    """Return (node name, tensor name) for evenly spaced nodes that have a weight."""
    graph = onnx.load(float_path).graph
    weights = {tensor.name for tensor in graph.initializer}
    consumers = {node.input[0]: node for node in graph.node if node.op_type == "Relu"}
    nodes = [x for x in graph.node if x.op_type in WEIGHTED_OP_TYPES and x.input[1] in weights]
    for index in np.linspace(0, len(nodes) - 1, PLANT_COUNT).round().astype(int):
        node = nodes[index]
        # The quantizer drops a Relu, and quantizes its output in place of its input.
        output = consumers.get(node.output[0], node).output[0]
        yield node.name, node.input[1] if tensor_kind == "weight" else output


def plant_scale(int8_path, tensor_name, output_path):
    proto = onnx.load(int8_path)
    (scale,) = (x for x in proto.graph.initializer if x.name == f"{tensor_name}_scale")
    scale.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(4), scale.name)
    )
    onnx.save(proto, output_path)


def find_worst_tensors(float_path, int8_path, x):
    """Return the worst tensor in each of the three tables of `qdq_loss_debug`."""
    activations = []
    for path in (int8_path, float_path):
        augmented_path = path.with_name("augmented.onnx")
        qdq_loss_debug.modify_model_output_intermediate_tensors(path, augmented_path)
        activations.append(qdq_loss_debug.collect_activations(augmented_path, CalibrationData(x)))
    errors = qdq_loss_debug.compute_activation_error(
        qdq_loss_debug.create_activation_matching(*activations)
    )
    weights = qdq_loss_debug.create_weight_matching(float_path, int8_path)
    tables = [qdq_loss_debug.compute_weight_error(weights)]
    for key in ("qdq_err", "xmodel_err"):
        tables.append({name: error[key] for name, error in errors.items() if key in error})
    return [min(table, key=table.get) for table in tables]


@click.command()
@click.argument("name", type=click.Choice(["resnet18", "minilm"]))
@click.argument("tensor_kind", type=click.Choice(["weight", "activation"]))
def main(name, tensor_kind):
    model, x = load_model(name)
    with tempfile.TemporaryDirectory() as directory:
        float_path, int8_path, path = (Path(directory, f"{stem}.onnx") for stem in "abc")
        export_model(model, x, float_path)
        proto = onnx.load(float_path)
        del proto.graph.value_info[:]  # The quantizer transposes a weight, but not its shape.
        onnx.save(proto, float_path)
        op_types = WEIGHTED_OP_TYPES if name == "minilm" else None
        quantization.quantize_static(
            float_path, int8_path, CalibrationData(x), op_types_to_quantize=op_types
        )
        float_seconds = median(
            measure_seconds(opparity.scan, model, x, onnx=float_path)[1] for _ in range(3)
        )
        print("sound:", opparity.scan(model, x, onnx=int8_path).model.detail)
        scan_hits, scan_seconds, peer_hits, peer_seconds = [], [], [], []
        for node_name, tensor_name in list_plants(float_path, tensor_kind):
            plant_scale(int8_path, tensor_name, path)
            results, seconds = measure_seconds(opparity.scan, model, x, onnx=path)
            worst = min(results.model.layer_errors, key=lambda error: error.snr)
            scan_hits.append(node_name in worst.nodes)
            scan_seconds.append(seconds)
            worst_tensors, seconds = measure_seconds(find_worst_tensors, float_path, path, x)
            peer_hits.append([tensor_name == tensor for tensor in worst_tensors])
            peer_seconds.append(seconds)
            print(f"{node_name}: {results.model.snr:.1f} dB; worst {worst}")
    print(f"scan: {sum(scan_hits)} of {PLANT_COUNT} first, in {median(scan_seconds):.1f} s")
    print(f"  {median(scan_seconds) / float_seconds:.1f} times a scan of the float32 file")
    print(f"qdq_loss_debug: {np.sum(peer_hits, 0).max()} first, in {median(peer_seconds):.1f} s")


main()
