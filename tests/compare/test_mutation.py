"""Mutation tests of the default rule, on models that are numerically difficult.

Each model's unmodified export must not fail. With one injected error it must be a `mismatch`, if
that error reaches 0.5% of the output in float32, or 10% in 16 bits.
"""

from functools import cache, partial

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from opparity import Case
from opparity.compare.runtimes import open_runtime
from opparity.compare.verification import verify_model
from opparity.core.settings import Settings
from opparity.execution.eager_reference import EagerReference, make_export_request
from opparity.export.exporters import TORCHSCRIPT
from opparity.export.single import export_to_proto, get_export_function

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH, TOKEN_COUNT = 32, 12
MAX_UNDETECTED_ERROR = {torch.float32: 0.005, torch.float16: 0.1, torch.bfloat16: 0.1}


class PaddedAttention(nn.Module):
    """Attention whose mask absorbs the scores of a padded row in eager's dtype, not in float64."""

    def __init__(self, padded_rows, gain):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.padded_rows, self.gain = padded_rows, gain

    def forward(self, x):
        mask = torch.zeros(TOKEN_COUNT, TOKEN_COUNT, dtype=x.dtype)
        mask[-self.padded_rows :] = -6e4 if x.dtype is torch.float16 else -1e9
        query, key, value = self.qkv(x).chunk(3, -1)
        weights = (query @ key.transpose(1, 2) / 2 + mask).softmax(-1)
        return self.out(x + self.gain * (weights @ value))


class Threshold(nn.Module):
    """A comparison with 0.2, which some inputs equal in eager's dtype but not in float64."""

    def __init__(self, gain):
        super().__init__()
        self.inner, self.out, self.gain = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), gain

    def forward(self, x):
        gate = (x > 0.2).to(x.dtype) - (x < 0.2).to(x.dtype)
        return self.out(self.inner(x) + self.gain * gate)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + 0.2 * self.linear(x.relu())


class MixedScale(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("scale", torch.logspace(0, 3, WIDTH))

    def forward(self, x):
        output = self.inner(x)
        return output * self.scale, output / 1024


MODELS = {
    "padded attention": partial(PaddedAttention, 3, 1),
    "mostly padded attention": partial(PaddedAttention, 11, 1),
    "low-gainpadded attention": partial(PaddedAttention, 6, 0.03),
    "threshold": partial(Threshold, 1),
    "low-gainthreshold": partial(Threshold, 0.03),
    "60 layers": lambda: nn.Sequential(*(Residual() for _ in range(60))),
    "mixed scale": lambda: MixedScale(nn.Sequential(Residual(), Residual())),
    "padded mixed scale": lambda: MixedScale(PaddedAttention(3, 1)),
    "wide head": lambda: nn.Sequential(Residual(), nn.Linear(WIDTH, 20_000)),
}


def export_model(name, dtype):
    """Return the ONNX model, its `Expectation`, and a runtime that has kernels for `dtype`."""
    torch.manual_seed(0)
    x = torch.randn(2, TOKEN_COUNT, WIDTH)
    x[..., ::5] = 0.2
    case = Case(name, MODELS[name]().to(dtype), (x.to(dtype),))
    expectation = EagerReference.from_case(case, Settings()).expectation
    (reference_run,) = expectation.reference_runs
    vars(reference_run)["get_upcast_outputs"] = cache(reference_run.get_upcast_outputs)
    runtime = open_runtime("reference" if dtype is torch.bfloat16 else "onnxruntime")
    return (
        export_to_proto(
            make_export_request(case), TORCHSCRIPT, get_export_function(TORCHSCRIPT, 20)
        ),
        expectation,
        runtime,
    )


def scale_weight(layer_index, channel, model, error):
    """Scale one layer's weights, or those of one of its output channels, by `1 + error`."""
    tensor = [initializer for initializer in model.graph.initializer if len(initializer.dims) == 2][
        layer_index
    ]
    weight = numpy_helper.to_array(tensor).copy()
    weight[:, channel] = weight[:, channel].astype(np.float32) * (1 + error)
    tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))


def scale_output(reference_run, output_index, channel, model, error):
    output, expected = model.graph.output[output_index], reference_run.expected[output_index]
    factors = np.ones(expected.shape[-1])
    factors[channel] += error
    model.graph.initializer.append(numpy_helper.from_array(factors.astype(expected.dtype), "f"))
    model.graph.node.append(helper.make_node("Mul", [output.name, "f"], ["mutated"]))
    output.name = "mutated"


def apply_mutation(mutate, model, error):
    mutant = onnx.ModelProto()
    mutant.CopyFrom(model)
    mutate(mutant, error)
    return mutant.SerializeToString()


def measure_error(actual_outputs, expected_outputs):
    """Return the largest error of any output, relative to that output's largest magnitude."""
    return max(
        np.abs(actual.astype(float) - expected.astype(float)).max() / float(np.abs(expected).max())
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True)
    )


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.pinned)],
    ids=str,
)
@pytest.mark.parametrize("name", MODELS)
def test_the_export_does_not_fail_and_each_mutant_is_a_mismatch(name, dtype):
    model, expectation, runtime = export_model(name, dtype)
    (reference_run,), limit = expectation.reference_runs, MAX_UNDETECTED_ERROR[dtype]
    verdict = verify_model(model.SerializeToString(), expectation, runtime)
    assert not verdict.status.fails(), verdict

    unmutated = runtime(model.SerializeToString()).run(reference_run.inputs)
    layer_count = sum(len(initializer.dims) == 2 for initializer in model.graph.initializer)
    channels = [slice(None), 3, WIDTH - 1]
    mutations = [
        *(
            partial(scale_weight, i, channel)
            for i in {0, layer_count // 2, layer_count - 1}
            for channel in channels
        ),
        *(
            partial(scale_output, reference_run, i, channel)
            for i in range(len(reference_run.expected))
            for channel in channels
        ),
    ]
    mutant_count = 0
    for mutate in mutations:
        # Find a small mutation that reaches the limit. The output's error is about linear in it.
        size = limit
        for _ in range(4):
            mutant = apply_mutation(mutate, model, size)
            error = measure_error(runtime(mutant).run(reference_run.inputs), unmutated)
            if error >= limit:
                verdict = verify_model(mutant, expectation, runtime)
                assert verdict.status == "mismatch", (mutate.args[-2:], error, verdict)
                mutant_count += 1
                break
            size *= min(1.05 * limit / (error or 1e-9), 50)
    assert mutant_count >= len(mutations) / 2


@pytest.mark.parametrize("name", MODELS)
def test_half_a_percent_of_one_small_float32_channel_is_a_mismatch(name):
    """The error is relative to one channel, and so is far smaller relative to the whole output."""
    model, expectation, runtime = export_model(name, torch.float32)
    mutate = partial(scale_output, expectation.reference_runs[0], 0, WIDTH // 2)
    assert (
        verify_model(apply_mutation(mutate, model, 0.005), expectation, runtime).status
        == "mismatch"
    )
