"""The reference loop without opparity: export, validate, run and compare each case.

python benchmarks/plain_loop.py CASES.py STATUSES.json [EVERY]
"""

import json
import logging
import os
import runpy
import sys
import time
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves


class Wrapper(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, *inputs):
        return self.op(*inputs)


def is_close(actual, expected, precision):
    """Apply torch_npu's comparison rule in plain NumPy."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    nan_mask = np.isnan(expected)
    if not np.array_equal(np.isnan(actual), nan_mask):
        return False
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    error = np.where(nan_mask | (actual == expected), 0, np.abs(actual - expected))
    relative = error / (np.maximum(np.abs(actual), np.abs(expected)) + 1e-9)
    return min((error > precision).sum(), (relative > precision).sum()) <= actual.size * precision


def matches_eager(actual, expected, case):
    if case.rule == "torch":
        try:
            torch.testing.assert_close(
                torch.from_numpy(actual), expected.contiguous(), equal_nan=True
            )
        except AssertionError:
            return False
        return True
    precision = (case.prec16 or 1e-3) if expected.dtype == torch.float16 else (case.prec or 1e-4)
    return is_close(actual, expected.numpy(), precision)


def check_case(case):
    """Return a coarse status, which does not distinguish an unsupported op from an error."""
    module = Wrapper(case.op).eval()
    try:
        program = torch.onnx.export(module, tuple(x.clone() for x in case.inputs), verbose=False)
    except Exception:
        return "pass" if case.raises else "no model"
    model = program.model_proto
    try:
        onnx.checker.check_model(model, full_check=True)
    except Exception:
        return "invalid-model"
    feeds = {value.name: x.numpy() for value, x in zip(model.graph.input, case.inputs, strict=True)}
    try:
        outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    except Exception:
        return "does not run"
    expected_outputs = tree_leaves(module(*(x.clone() for x in case.inputs)))
    pairs = zip(outputs, expected_outputs, strict=False)
    is_match = len(outputs) == len(expected_outputs) and all(
        matches_eager(*pair, case) for pair in pairs
    )
    return "pass" if is_match else "mismatch"


def main(case_file, output_file, every="1"):
    logging.disable()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    torch.manual_seed(0)
    statuses, start_time = {}, None
    for index, case in enumerate(runpy.run_path(case_file)["CASES"]):
        if index % int(every) == 0:
            statuses[case.name] = check_case(case)
            start_time = start_time or time.perf_counter()  # Excludes the first case's warm-up.
    seconds_per_case = (time.perf_counter() - start_time) / max(len(statuses) - 1, 1)
    Path(output_file).write_text(
        json.dumps({"statuses": statuses, "seconds_per_case": seconds_per_case})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
