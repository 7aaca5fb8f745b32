"""In-process benchmarks: output comparison and a warm `check`, against torch's equivalents."""

import logging
import timeit
import tracemalloc
import warnings

import torch

import opparity
from opparity.compare.outputs import ReferenceRun, compare_outputs
from opparity.compare.rules import Rule


def measure_best_seconds(function):
    return min(timeit.repeat(function, setup="gc.enable()", number=1, repeat=4))


def benchmark_comparison(dtype, differing_fraction):
    """Time a comparison in which `differing_fraction` of the elements differ by 1 ULP."""
    expected = (torch.rand(38_000_000) * 100 + 1).to(dtype)
    actual = torch.where(
        torch.rand(expected.shape) < differing_fraction,
        torch.nextafter(expected, expected * 2),
        expected,
    )
    runs = [(ReferenceRun({}, [expected.numpy()]), [actual.numpy()])]
    opparity_seconds = measure_best_seconds(lambda: compare_outputs(runs, Rule()))
    torch_seconds = measure_best_seconds(lambda: torch.testing.assert_close(actual, expected))
    tracemalloc.start()
    compare_outputs(runs, Rule())
    extra_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print(
        f"{dtype}, {differing_fraction:.0%} differ: "
        f"{torch_seconds / opparity_seconds:.1f} times assert_close, {extra_mb:.1f} MB extra"
    )


def benchmark_warm_check():
    module, x = torch.nn.AvgPool2d(2).eval(), torch.randn(1, 3, 8, 8)
    opparity_seconds = measure_best_seconds(lambda: opparity.check(module, x))
    torch_seconds = measure_best_seconds(lambda: torch.onnx.export(module, (x,), verbose=False))
    print(f"time of a warm check / torch.onnx.export: {opparity_seconds / torch_seconds:.2f}")


logging.disable()
warnings.simplefilter("ignore")
for dtype in (torch.float32, torch.float16):
    for differing_fraction in (0, 0.01, 0.5):
        benchmark_comparison(dtype, differing_fraction)
benchmark_warm_check()
