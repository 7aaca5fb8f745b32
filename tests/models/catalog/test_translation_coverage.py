"""The catalog must reach every ATen op that the exporter translates, or list it with a reason."""

import pytest
from torch.onnx._internal.exporter import _dispatching

from opparity.execution.eager_reference import make_export_request
from opparity.export import batching_compat
from opparity.export.dispatch import export_all
from opparity.export.exporters import DYNAMO
from opparity.models.catalog.builder import build_case
from opparity.models.catalog.suites import get_suite_ids
from opparity.models.ids import split_id

UNREACHED_OPS_BY_REASON = {
    "has only a CUDA kernel": (
        "_scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention"
    ),
    "exists only in TorchScript, for Python numbers and strings": (
        "eq mul ne split tensor.bool tensor.float tensor.int"
    ),
    "the capture replaces it with other ops or a number": "conj is_nonzero sym_storage_offset",
}
OVERLOAD_KEYS = ("first", "second", "third", "rounding_mode", "decimals", "antialias", "dim")
"""The id keys whose presence selects another ATen overload."""


def select_representatives():
    """Return the first static case of each op, call form, mode, rank and choice of operands."""
    case_ids = {}
    for case_id, suite in get_suite_ids("all").items():
        op, params = split_id(case_id)
        is_variant = params.get("form") in ("inplace", "out", "out_input") or op == "chain"
        if suite != "documented" and "also" not in params and not is_variant:
            rank = params["shape"].count("x") if "mode" in params else None
            keys = (*(key in params for key in OVERLOAD_KEYS), "x" in params.get("dim", ""))
            case_ids.setdefault((op, params.get("form"), params.get("mode"), rank, keys), case_id)
    return list(case_ids.values())


def format_op(op):
    return str(op).removeprefix("aten.").removesuffix(".default")


@pytest.mark.slow
@pytest.mark.pinned
@pytest.mark.filterwarnings("ignore")
def test_every_translated_op_is_reached_or_listed(monkeypatch):
    reached_ops = set()
    dispatch, capture_program = _dispatching.dispatch, batching_compat.capture_program

    def record_dispatch(node, registry):
        reached_ops.add(format_op(node.target))
        return dispatch(node, registry)

    def record_capture(*args):
        program = capture_program(*args)
        reached_ops.update(format_op(node.target) for node in program.graph.nodes)
        return program

    # An op counts if it is captured, as torch decomposes most views before their translation runs.
    monkeypatch.setattr(batching_compat, "capture_program", record_capture)
    monkeypatch.setattr(_dispatching, "dispatch", record_dispatch)
    requests = [make_export_request(build_case(case_id)) for case_id in select_representatives()]
    for start in range(0, len(requests), 100):
        list(export_all(requests[start : start + 100], DYNAMO, None))

    registered_names = map(str, batching_compat.build_registry(None, {}).functions)
    translated_ops = {name[6:] for name in registered_names if name.startswith("aten::")}
    listed_ops = {op for ops in UNREACHED_OPS_BY_REASON.values() for op in ops.split()}
    assert translated_ops - reached_ops == listed_ops
    assert 0 < len(listed_ops) <= 0.05 * len(translated_ops)
