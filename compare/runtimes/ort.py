"""The onnxruntime runtime, on any execution provider: `onnxruntime:PROVIDER,option=value,...`."""

import ctypes
import re
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

from opparity.compare.error_messages import summarize_error
from opparity.compare.rules.base import Array
from opparity.compare.runtimes import Loader, RuntimeUnavailableError, Session
from opparity.compare.runtimes.model_info import (
    build_minimal_model,
    find_shape_nodes,
    get_io_dtypes,
    make_no_kernel_error,
    parse_missing_kernel,
)
from opparity.compare.runtimes.tensor_files import check_free_space
from opparity.compare.stored_model import StoredModel, get_path_or_bytes

READS_FILES = FOLLOWS_LINKS = True
REPRODUCER = """\
def run(model, feeds):
    import ctypes
    from importlib import import_module
    from importlib.util import find_spec

    import onnxruntime as ort

    options = ort.SessionOptions()
    if RUNTIME.endswith("noopt"):
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    name, *pairs = (ARGUMENT or "CPU").split(",")
    name = name.lower().removesuffix("executionprovider")
    provider_options = {"use_tf32": "0"} if name == "cuda" else {}
    provider_options |= dict(pair.split("=", 1) for pair in pairs)
    providers = None
    if plugin := next(filter(find_spec, (f"onnxruntime_ep_{name}", f"onnxruntime_{name}")), None):
        plugin = import_module(plugin)
        ep_name = plugin.get_ep_name()
        if all(device.ep_name != ep_name for device in ort.get_ep_devices()):
            ort.register_execution_provider_library(ep_name, plugin.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == ep_name]
        device = devices[int(provider_options.pop("device_id", 0))]
        options.add_provider_for_devices([device], provider_options)
    else:
        if name in ("cuda", "tensorrt"):
            ort.preload_dlls()
        available = {provider.lower(): provider for provider in ort.get_available_providers()}
        providers = [(available[f"{name}executionprovider"], provider_options)]
    session = ort.InferenceSession(model.SerializeToString(), options, providers)
    # Use OrtValues, because `session.run` does not support bfloat16 arrays.
    helper, to_ort_value = onnx.helper, ort.OrtValue.ortvalue_from_numpy_with_onnx_type
    values = {
        name: to_ort_value(x, helper.np_dtype_to_tensor_dtype(x.dtype)) for name, x in feeds.items()
    }
    return [
        np.frombuffer(
            ctypes.string_at(x.data_ptr(), x.tensor_size_in_bytes()),
            helper.tensor_dtype_to_np_dtype(x.element_type()),
        ).reshape(x.shape())
        for x in session.run_with_ort_values(None, values)
    ]
"""

_CPU_PROVIDER = "CPUExecutionProvider"
_BUILD_PACKAGES = {
    "cann": "onnxruntime-cann",
    "cuda": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
    "tensorrt": "onnxruntime-gpu",
}
"""The onnxruntime build for each provider. Builds share a module name, so they cannot coexist."""
_PLUGIN_PACKAGES = {"qnn": "onnxruntime-qnn", "webgpu": "onnxruntime-ep-webgpu"}

# A function that creates an InferenceSession from a model and SessionOptions.
_SessionFactory = Callable[[bytes, Any], Any]


def open_optimized(argument: str) -> Loader:
    """Return a loader for the provider in `argument`, with all graph optimizations enabled.

    Raises:
        RuntimeUnavailableError: The provider is not installed or does not start.
    """
    return _open_provider(argument, ort.GraphOptimizationLevel.ORT_ENABLE_ALL)


def open_unoptimized(argument: str) -> Loader:
    """Return a loader as `open_optimized` does, but with graph optimizations disabled."""
    return _open_provider(argument, ort.GraphOptimizationLevel.ORT_DISABLE_ALL)


def _open_provider(argument: str, optimization_level: Any) -> Loader:
    ort.set_default_logger_severity(4)
    name, *pairs = (argument or _CPU_PROVIDER).split(",")
    if any("=" not in pair for pair in pairs):
        raise RuntimeUnavailableError(f"provider options must be key=value pairs, got {argument!r}")
    # By default, CUDA multiplies float32 matrices in TF32, which has a 10-bit mantissa.
    provider_options = {"use_tf32": "0"} if _normalize_name(name) == "cuda" else {}
    provider_options |= dict(pair.split("=", 1) for pair in pairs)
    provider, create_session, note = _find_provider(name, provider_options)
    if _normalize_name(provider) in ("cuda", "tensorrt"):
        ort.preload_dlls()  # Load CUDA and cuDNN from NVIDIA's Python packages.
    if provider != _CPU_PROVIDER:
        _check_provider_starts(provider, create_session)
    if provider_options.get("use_tf32", "0") != "0":
        note = ", ".join(filter(None, (note, "float32 products may have run in TF32")))
    return partial(_load, provider, create_session, optimization_level, note)


def _normalize_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def _find_provider(name: str, provider_options: dict[str, str]) -> tuple[str, _SessionFactory, str]:
    """Find a provider in the plugin `onnxruntime_ep_NAME` or `onnxruntime_NAME`, or a built-in one.

    Returns:
        The provider's full name, its session factory, and a note that names the selected device if
        a plugin has several.
    """
    short_name = _normalize_name(name)
    packages = (
        (f"onnxruntime_ep_{short_name}", f"onnxruntime_{short_name}")
        if short_name.isidentifier()
        else ()
    )
    plugin = next(map(import_module, filter(find_spec, packages)), None)
    if plugin is not None and hasattr(plugin, "get_library_path"):
        if not _list_devices(short_name):
            # The registration name becomes the `ep_name` of the provider's devices.
            ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
        if not (devices := _list_devices(short_name)):
            raise RuntimeUnavailableError(f"provider {name} is installed, but finds no device")
        index = provider_options.pop("device_id", "0")
        if index not in map(str, range(len(devices))):
            raise RuntimeUnavailableError(
                f"device_id must be below {len(devices)} for {name}, got {index}"
            )
        device = devices[int(index)]

        def create_session(model: bytes, options: Any) -> Any:
            options.add_provider_for_devices([device], provider_options)
            return ort.InferenceSession(get_path_or_bytes(model), options, enable_fallback=False)

        note = f"{name} ran on device {index} of {len(devices)}" if devices[1:] else ""
        return device.ep_name, create_session, note
    available_providers = ort.get_available_providers()
    for provider in available_providers:
        if _normalize_name(provider) == short_name:
            return provider, partial(_create_session, [(provider, provider_options)]), ""
    package = _BUILD_PACKAGES.get(short_name, "<a build of onnxruntime that has it>")
    install_command = f"pip uninstall -y onnxruntime && pip install {package}"
    if short_name in _PLUGIN_PACKAGES:
        install_command = f"pip install {_PLUGIN_PACKAGES[short_name]}"
    provider_list = ", ".join(available_providers)
    raise RuntimeUnavailableError(
        f"onnxruntime has no provider {name} here (it has {provider_list}): {install_command}"
    )


def _list_devices(short_name: str) -> list[Any]:
    return [x for x in ort.get_ep_devices() if _normalize_name(x.ep_name) == short_name]


def _create_session(providers: list[tuple[str, dict[str, str]]], model: bytes, options: Any) -> Any:
    return ort.InferenceSession(get_path_or_bytes(model), options, providers, enable_fallback=False)


def _check_provider_starts(provider: str, create_session: _SessionFactory) -> None:
    """Raise if `provider` does not start. onnxruntime itself only logs a warning."""
    try:
        active_providers = create_session(
            build_minimal_model(), ort.SessionOptions()
        ).get_providers()
    except Exception as error:
        raise RuntimeUnavailableError(
            f"provider {provider} does not start: {summarize_error(error)}"
        ) from error
    if provider not in active_providers:
        raise RuntimeUnavailableError(
            f"provider {provider} does not start: check its driver and libraries"
        )


def _load(
    provider: str, create_session: _SessionFactory, optimization_level: Any, note: str, model: bytes
) -> Session:
    options = ort.SessionOptions()
    options.graph_optimization_level = optimization_level
    options.intra_op_num_threads = 1  # There is already one worker per core.
    options.log_severity_level = 4
    try:
        if provider != _CPU_PROVIDER:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            session = create_session(model, options)
        elif not isinstance(model, StoredModel) and "float16" in get_io_dtypes(model):
            session, note = _create_session_with_upcast_note(create_session, model, options)
        else:
            session = create_session(model, options)
    except Exception as error:
        if unsupported := parse_missing_kernel(model, error):
            raise unsupported from error
        raise
    if provider != _CPU_PROVIDER:
        _reject_cpu_fallback(session, model)
    has_only_tensors = not any(
        re.match("seq|map|opt", output.type) for output in session.get_outputs()
    )
    return Session(partial(_run, session, model, has_only_tensors), note)


def _create_session_with_upcast_note(
    create_session: _SessionFactory, model: bytes, options: Any
) -> tuple[Any, str]:
    """Return a session, and a note if the CPU provider upcast a float16 op to float32.

    The inserted casts are visible only in the optimized model, so that is written to a file.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "optimized.onnx")
        options.optimized_model_filepath = str(path)
        try:
            session = create_session(model, options)
        except Exception:
            # onnxruntime reports a failed write like an invalid model.
            check_free_space(directory, len(model))
            raise
        is_upcast = b"InsertedPrecisionFreeCast_" in path.read_bytes()
    return session, "float16 ran in float32" if is_upcast else ""


def _reject_cpu_fallback(session: Any, model: bytes) -> None:
    """Raise `Unsupported` if onnxruntime assigned a node to the CPU instead of the provider.

    Shape computations are exempt, because onnxruntime keeps them on the CPU by design.
    """
    subgraphs, shape_nodes = session.get_provider_graph_assignment_info(), find_shape_nodes(model)
    cpu_nodes = [
        node
        for subgraph in subgraphs
        if subgraph.ep_name == _CPU_PROVIDER
        for node in subgraph.get_nodes()
    ]
    if unsupported_ops := {node.op_type for node in cpu_nodes if node.name not in shape_nodes}:
        raise make_no_kernel_error(model, unsupported_ops)


def _run(
    session: Any, model: bytes, has_only_tensors: bool, feeds: Mapping[str, Array]
) -> list[Array]:
    # Use OrtValues, because `session.run` does not support bfloat16 arrays.
    values = {name: _to_ort(array) for name, array in feeds.items()}
    try:
        if not has_only_tensors:  # Python cannot read a sequence from an OrtValue.
            return list(session.run(None, values))
        return [_from_ort(value) for value in session.run_with_ort_values(None, values)]
    except Exception as error:
        if unsupported := parse_missing_kernel(model, error):
            raise unsupported from error
        raise


def _to_ort(array: Array) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        bits = array.view(np.uint16)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _from_ort(value: Any) -> Array:
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return np.asarray(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())
