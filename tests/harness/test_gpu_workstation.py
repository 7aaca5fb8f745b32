"""A simulated GPU machine: CUDA is reported as available, and using it raises as in a fork."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import opparity

pytestmark = pytest.mark.filterwarnings("ignore")

FAKE_GPU = """
import torch
torch.cuda.is_available = lambda: True

def get_rng_state(*args):
    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

torch.cuda.get_rng_state = get_rng_state
"""
SCRIPT = """
import torch, opparity, opparity.export.batching_compat
opparity.export.batching_compat.IS_TESTED = False
model, x = torch.nn.Sequential(torch.nn.Softsign()).eval(), torch.ones(2)
result = opparity.check(model, x)
print(result.status, repr(result.note), opparity.scan(model, x).model.status)
print(torch.cuda.is_available())
"""


@pytest.mark.slow
def test_exports_do_not_initialize_cuda(python):
    assert python("-c", FAKE_GPU + SCRIPT).splitlines() == ["pass '' pass", "True"]


class DeviceTensor(torch.Tensor):
    """A tensor on a non-CPU device that supports only `detach` and copying to the CPU."""

    @staticmethod
    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="lazy")
        tensor.values_on_device = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args = tree_map_only(cls, lambda tensor: tensor.values_on_device, args)
        if func is torch.ops.aten.detach.default:
            return cls(args[0])
        assert func is torch.ops.aten._to_copy.default, func
        return args[0].clone()


class DeviceModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(DeviceTensor(torch.full((2,), 2.0)))
        self.register_buffer("offset", DeviceTensor(torch.ones(2)))
        self.device, self.pool = torch.device("lazy"), nn.AvgPool2d(2, divisor_override=1)

    def forward(self, x):
        return self.pool(x * self.weight + self.offset + torch.ones(2, device=self.device))


@pytest.mark.parametrize(
    "make_op", [lambda model: model, lambda model: model.forward, lambda model: lambda x: model(x)]
)
def test_a_model_on_a_device_is_checked_as_a_cpu_copy(make_op):
    model, x = DeviceModel(), DeviceTensor(torch.ones(1, 1, 2, 2))
    results = [
        opparity.check(make_op(model), x),
        opparity.scan(make_op(model), x, exporter="torchscript")[0],
    ]
    for result in results:
        # Eager sums four elements of 4.0. ONNX ignores divisor_override and averages them.
        assert result.status == "mismatch"
        assert (result.max_abs_error, result.max_rel_error) == (12, 0.75)
    assert {tensor.device.type for tensor in (x, model.weight, model.offset)} == {"lazy"}


OFFSET = DeviceTensor(torch.ones(2))


def test_a_global_on_a_device_is_copied():
    assert opparity.check(lambda x: x + OFFSET, torch.ones(2)).status == "pass"
