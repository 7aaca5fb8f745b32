"""If an upgrade moves a private name of torch or onnxscript, opparity raises or warns."""

import pytest

from opparity.export.exporters import UNBATCHED_NOTE

pytestmark = pytest.mark.slow

PRELUDE = """
import torch, opparity
pool, x = torch.nn.AvgPool2d(2, divisor_override=1).eval(), torch.ones(1, 1, 2, 2)

def check_repaired():
    try:
        opparity.check(pool, x, exporter="repaired")
    except opparity.OpparityError as error:
        print(error)
"""


def test_a_moved_optimizer_module_breaks_only_the_repairs(python):
    source = """
import sys, onnxscript.optimizer
del onnxscript.optimizer._constant_folding
sys.modules["onnxscript.optimizer._constant_folding"] = None
print(*(opparity.check(pool, x, exporter=name).status for name in ("dynamo", "torchscript")))
print(opparity.scan(pool, x).model.status)
check_repaired()
"""
    check_statuses, scan_status, error = python("-c", PRELUDE + source).splitlines()
    assert (check_statuses, scan_status) == ("mismatch mismatch", "mismatch")
    assert "`repaired`" in error and "_constant_folding" in error


def test_repairs_raise_if_onnx_nodes_lack_fx_node_metadata(python):
    source = """
from torch.onnx._internal.exporter import _core
set_metadata = _core._set_node_metadata

def set_metadata_without_link(fx_node, ir_node):
    set_metadata(fx_node, ir_node)
    del ir_node.meta["node"]

_core._set_node_metadata = set_metadata_without_link
pool, x = torch.abs, x.half()
check_repaired()
"""
    assert "FX nodes" in python("-c", PRELUDE + source)


def test_unavailable_batching_adds_a_warning_and_a_note(python):
    source = """
import sys
sys.modules["opparity.export.batching_compat"] = None
result = opparity.check(pool, x)
print(result.status, result.note)
"""
    output = python("-c", PRELUDE + source)
    assert f"RuntimeWarning: {UNBATCHED_NOTE}" in output
    assert f"mismatch {UNBATCHED_NOTE}" in output
