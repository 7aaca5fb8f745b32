"""The OpenVINO runtime, on the CPU or on the device in `openvino:DEVICE`."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import openvino as ov

from opparity.compare.rules.base import Array
from opparity.compare.runtimes import Loader, RuntimeUnavailableError, Session
from opparity.compare.runtimes.model_info import (
    build_minimal_model,
    get_input_names,
    get_io_dtypes,
    make_no_kernel_error,
)
from opparity.compare.stored_model import get_path_or_bytes

READS_FILES = True
REPRODUCER = """\
def run(model, feeds):
    import openvino

    core = openvino.Core()
    graph = core.read_model(model.SerializeToString())
    config = {"INFERENCE_PRECISION_HINT": "f32"}
    if "NPU" in ARGUMENT:
        config = {}
    elif ARGUMENT.startswith("AUTO"):
        config = {"EXECUTION_MODE_HINT": "ACCURACY"}
    compiled = core.compile_model(graph, ARGUMENT or "CPU", config)
    return compiled(list(feeds.values())).to_tuple()
"""

# The dtype in which each device type computes a model's dtype, at its highest precision.
_CPU_COMPUTE_DTYPES = {
    "float16": "float32",
    "bfloat16": "float32",
    "float64": "float32",
    "int64": "int32",
}
_COMPUTE_DTYPES = {
    "CPU": _CPU_COMPUTE_DTYPES,
    "NPU": dict.fromkeys(("float32", "bfloat16", "float64"), "float16"),
}


def open_runtime(argument: str) -> Loader:
    """Return a loader for the device `argument`, or for the CPU if it is empty.

    Raises:
        RuntimeUnavailableError: OpenVINO cannot compile a model for the device.
    """
    core, device = ov.Core(), argument or "CPU"
    if device not in core.available_devices:
        # The list omits virtual devices such as AUTO, and plain GPU if there are several GPUs.
        try:
            _load(core, device, build_minimal_model())
        except RuntimeError as error:
            available_devices = ", ".join(core.available_devices)
            raise RuntimeUnavailableError(
                f"OpenVINO has no device {device} here (it has {available_devices})"
            ) from error
    return partial(_load, core, device)


def get_device_config(device: str, is_dynamic: bool = False) -> dict[str, str]:
    """Return the compile options that stop `device` from computing in 16 bits by default.

    An NPU gets none, because it supports no higher precision.
    """
    if "NPU" in device:
        return {}
    if device.startswith("AUTO"):
        return {"EXECUTION_MODE_HINT": "ACCURACY"}
    # On one thread, a dynamic size that does not fit raises no error and leaves stale outputs.
    thread_config = {"INFERENCE_NUM_THREADS": "2" if is_dynamic else "1"} if device == "CPU" else {}
    return {"INFERENCE_PRECISION_HINT": "f32", **thread_config}


def _load(core: Any, device: str, model: bytes) -> Session:
    try:
        graph = core.read_model(get_path_or_bytes(model))
        compiled = core.compile_model(graph, device, get_device_config(device, graph.is_dynamic()))
        request = compiled.create_infer_request()
    except RuntimeError as error:
        if match := re.search(r"No conversion rule found for operations: (.*)", str(error)):
            raise make_no_kernel_error(
                model, re.findall(r"(\w+)(?:-\d+)?(?:,|$)", match[1])
            ) from error
        raise
    input_names = get_input_names(onnx.load_from_string(model))

    def run(feeds: Mapping[str, Array]) -> list[Array]:
        request.infer([_to_openvino(feeds[name]) for name in input_names])
        return [_from_openvino(tensor) for tensor in request.output_tensors]

    is_virtual = device.partition(":")[0] in ("AUTO", "HETERO", "MULTI", "BATCH")
    execution_device = (
        "+".join(compiled.get_property("EXECUTION_DEVICES")) if is_virtual else device
    )
    compute_dtypes = _COMPUTE_DTYPES.get(execution_device.strip("()").partition(".")[0], {})
    notes = [
        f"{dtype} ran in {compute_dtypes[dtype]}"
        for dtype in sorted(get_io_dtypes(model) & compute_dtypes.keys())
    ]
    return Session(
        run, ", ".join([*notes, f"{device} chose {execution_device}"] if is_virtual else notes)
    )


def _to_openvino(array: Array) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return ov.Tensor(array.view(np.float16).copy(), list(array.shape), ov.Type.bf16)
    return array


def _from_openvino(tensor: Any) -> Array:
    array = np.array(tensor.data)
    return array.view(ml_dtypes.bfloat16) if tensor.element_type == ov.Type.bf16 else array
