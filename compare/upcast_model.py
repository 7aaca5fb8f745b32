"""Verification of a model file that was converted to 16 bits, apart from that conversion.

Upcasting every 16-bit value to float32 removes the rounding error of the activations. The rounding
error of the 16-bit constants remains, and its effect is estimated by adding noise of that size.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from opparity.compare.dataflow import DTYPE_ATTRIBUTES, LOW_PRECISION_DTYPES
from opparity.compare.outputs import ReferenceRun, compare_outputs
from opparity.compare.rewritten_run import run_rewritten
from opparity.compare.rules import Rule
from opparity.compare.rules.base import Array, is_float
from opparity.compare.runtimes.tensor_files import to_output_arrays
from opparity.compare.status import Verdict
from opparity.compare.stored_model import StoredModel, iterate_messages, load_with_weights

_NOISE_DRAW_COUNT = 4
"""With few constants, a single draw may by chance be far below their actual rounding error."""


def verify_upcast_model(
    model: StoredModel, reference_runs: Sequence[ReferenceRun], temp_directory: Path
) -> Verdict:
    """Compare `model`, upcast to float32, with eager, allowing for the rounding of its constants.

    The model runs on onnxruntime's CPU provider, because this tests the file and not the target
    runtime. Errors from onnxruntime propagate. The inputs of `reference_runs` must not be 16-bit.
    """

    def run_upcast_model(generator: np.random.Generator | None) -> list[list[Array]]:
        _upcast_model(proto := load_with_weights(model), generator)
        feeds_by_set = [run.inputs for run in reference_runs]
        outputs_by_set = run_rewritten(proto, feeds_by_set, temp_directory, "onnxruntime")
        return [to_output_arrays(outputs, []) for outputs in outputs_by_set]

    outputs = run_upcast_model(None)
    for seed in range(_NOISE_DRAW_COUNT):
        noisy_outputs = run_upcast_model(np.random.default_rng(seed))
        runs = [
            (_add_noise_effect(run, clean, noisy), clean)
            for run, clean, noisy in zip(reference_runs, outputs, noisy_outputs, strict=True)
        ]
        # The noise models 16-bit rounding, so apply the rule's error cap for low precision.
        verdict = compare_outputs(runs, Rule(), False, lambda index: "bfloat16")
        if not verdict.status.fails():
            return verdict
    return compare_outputs(list(zip(reference_runs, outputs, strict=True)), Rule(), False)


def _add_noise_effect(
    reference_run: ReferenceRun, clean_outputs: Sequence[Array], noisy_outputs: Sequence[Array]
) -> ReferenceRun:
    """Return a reference run in which the effect of the noise appears as eager's rounding error.

    The original expected outputs become the float64 result, and the new ones are those plus
    `noisy_outputs - clean_outputs`.
    """
    expected = [
        np.asarray(
            eager_output + np.nan_to_num(noisy_output - clean_output, posinf=0, neginf=0),
            eager_output.dtype,
        )
        if is_float(eager_output) and clean_output.shape == noisy_output.shape == eager_output.shape
        else eager_output
        for eager_output, clean_output, noisy_output in zip(
            reference_run.expected, clean_outputs, noisy_outputs, strict=True
        )
    ]
    return ReferenceRun(
        {}, expected, {"float64": reference_run.expected}.get, reference_run.get_sort_keys
    )


def _upcast_model(model: onnx.ModelProto, generator: np.random.Generator | None) -> None:
    """Replace each 16-bit float dtype by float32 in place. `generator` draws the noise, if any."""
    for message in iterate_messages(model):
        match message:
            case TensorProto() if message.data_type in LOW_PRECISION_DTYPES:
                values = _upcast_constant(numpy_helper.to_array(message), generator)
                message.CopyFrom(numpy_helper.from_array(values, message.name))
            case onnx.TypeProto.Tensor() if message.elem_type in LOW_PRECISION_DTYPES:
                message.elem_type = TensorProto.FLOAT
            case onnx.AttributeProto() if message.name in DTYPE_ATTRIBUTES:
                if message.i in LOW_PRECISION_DTYPES:
                    message.i = TensorProto.FLOAT


def _upcast_constant(values: Array, generator: np.random.Generator | None) -> Array:
    upcast = values.astype(np.float32)
    # Integers, such as an exponent or a mask, were not rounded.
    if generator is None or np.array_equal(upcast, np.round(upcast)):
        return upcast
    with np.errstate(all="ignore"):
        ulps = np.nan_to_num(np.spacing(values).astype(np.float32), posinf=0, neginf=0)
    return np.asarray(upcast + ulps / 3 * generator.standard_normal(values.shape, np.float32))
