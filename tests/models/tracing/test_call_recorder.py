"""Recording of a model's torch calls, and their conversion to cases."""

import pytest
import torch
from torch.nn import functional as F

from opparity.models.tracing.call_cases import build_call_cases
from opparity.models.tracing.call_recorder import record_calls
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.model_under_test import ModelUnderTest
from opparity.models.tracing.tensor_copies import ActivationLimitError, TensorCopies


def record_call_cases(model, *input_sets, max_bytes=2**20):
    model_under_test = ModelUnderTest.from_callable(
        model, list(map(InputSet.from_arguments, input_sets)), None
    )
    copies = TensorCopies(model_under_test.module, max_bytes)
    return build_call_cases(
        [
            record_calls(model_under_test, inputs, copies).calls
            for inputs in model_under_test.input_sets
        ]
    )


def test_call_ids_use_canonical_op_names_and_parameter_names():
    def model(x, integers):
        x += 1
        x[0] = 2 - x[1]
        integers << 1, ~integers, x.clamp_(min=0.5), torch.special.erf(x), x[None].T, x.double()
        F.max_pool1d(x[None], 2, return_indices=True), F.gelu(x, approximate="tanh")
        F.avg_pool2d(x.view(1, 2, 2), 2, 1, 0, False, True, 3), torch.cumsum(x, 0), x.sum(0, True)
        return torch.arange(len(x)), F.leaky_relu(x, 0.2), x.topk(x.shape[0] // 2)

    assert [
        call.case.name for call in record_call_cases(model, (torch.ones(4), torch.arange(4)))
    ] == [
        "add/dtype=f32,form=inplace",
        "getitem/dtype=f32",
        "rsub/dtype=f32,form=reflected",
        "setitem/dtype=f32",
        "bitwise_left_shift/dtype=i64",
        "bitwise_not/dtype=i64",
        "clamp/dtype=f32,min=0.5,form=inplace",
        "erf/dtype=f32",
        "getitem/dtype=f32",
        "T/dtype=f32",
        "double/dtype=f32",
        "getitem/dtype=f32",
        "max_pool1d/dtype=f32,kernel_size=2,return_indices=1",
        "gelu/dtype=f32,approximate=tanh",
        "view/dtype=f32",
        "avg_pool2d/dtype=f32,kernel_size=2,stride=1,divisor_override=3",
        "cumsum/dtype=f32,dim=0",
        "sum/dtype=f32,dim=0,keepdim=1",
        "arange",
        "leaky_relu/dtype=f32,negative_slope=0.2",
        "topk/dtype=f32",
    ]


def test_sizes_and_integers_that_vary_between_runs_are_dynamic():
    def model(x):
        return x.expand(1 - len(x) % 2, len(x))

    (call,) = record_call_cases(model, torch.ones(3), torch.ones(6))
    assert call.case.dynamic_axes == ((0,), (0,))
    assert [call.case.op(*inputs).shape for inputs in call.case.input_sets] == [(0, 3), (1, 6)]


def test_inputs_are_copied_before_each_call_and_weights_are_shared():
    linear = torch.nn.Linear(2, 2)
    first, second, last = record_call_cases(lambda x: linear(x.add_(1).add_(1)), torch.zeros(2))
    assert [call.case.inputs[0][0].item() for call in (first, second, last)] == [0, 1, 2]
    assert last.case.inputs[1].data_ptr() == linear.weight.data_ptr()


def test_activations_over_max_bytes_raise():
    with pytest.raises(ActivationLimitError):
        record_call_cases(torch.relu, torch.ones(100), max_bytes=399)
