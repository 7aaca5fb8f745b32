"""Repairs of ops that create a tensor without reading one."""

from typing import Any

import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from opparity.export.repair.expression import FLOAT, make_constant
from opparity.export.repair.registry import register_translation
from opparity.export.repair.translation import OpCall

_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


@register_translation(
    "constant-windows",
    "hann_window blackman_window blackman_window.periodic bartlett_window bartlett_window.periodic "
    "hamming_window hamming_window.periodic hamming_window.periodic_alpha "
    "hamming_window.periodic_alpha_beta kaiser_window kaiser_window.periodic kaiser_window.beta "
    "fft_fftfreq fft_rfftfreq",
)
def translate_window(call: OpCall, length: int, *args: Any) -> Any:
    """Store torch's values of a window function or of FFT frequencies as a constant.

    Without this repair:
        `hamming_window` has different coefficients from torch's, and a window of length 1 is 0.
        `bartlett_window`, `kaiser_window`, `fftfreq` and most windows with `periodic` have no
        translation.
    """
    arguments = [value for name, value in call.arguments.items() if name not in _TENSOR_OPTIONS]
    if call.op in ("hann_window", "blackman_window") and len(arguments) == 1 and length != 1:
        return call.translate_default()
    dtype = FLOAT if call.arguments["dtype"] in (None, -1) else call.arguments["dtype"]
    values = getattr(torch.ops.aten, call.op)(*arguments, dtype=to_torch_dtype(dtype), device="cpu")
    return make_constant(values.double().numpy(), dtype)
