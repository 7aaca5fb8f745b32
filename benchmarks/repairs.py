"""A Markdown table of each repair's run time on onnxruntime, against the default graph's."""

import logging
import runpy
import timeit
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from opparity.compare.runtimes import open_runtime
from opparity.execution.eager_reference import make_export_request
from opparity.export.dispatch import export_all
from opparity.export.exporters import DYNAMO, REPAIRED
from opparity.export.repair.repair_set import get_all_repairs
from opparity.export.request import ExportedModel
from opparity.models.eager_runner import to_arrays

EXAMPLES_PATH = Path(__file__).parents[1] / "tests/export/repair/repair_examples.py"
EXAMPLES = runpy.run_path(EXAMPLES_PATH)["EXAMPLES"]
ELEMENT_COUNT = 2**18
SIZE_DEPENDENT_REPAIRS = {
    "dropped-accumulation",
    "empty-mean",
    "empty-mse",
    "empty-result",
    "pdist",
    "scalar-nonzero",
    "scalar-reduction",
    "unbatched-istft",
    "total-weight",
    "truths",
    "variance",
}
"""The repairs whose examples cannot be enlarged, mostly as the fault depends on the input size."""
OPSET = 18  # The opset at which every repair applies.


def make_enlarged_request(name):
    """Build a request from the repair's example, with its inputs repeated along the first axis.

    The enlarged example still needs the repair.
    """
    case = EXAMPLES[name]
    if name in SIZE_DEPENDENT_REPAIRS:
        return make_export_request(case)
    repeat_count = ELEMENT_COUNT // max(x.numel() for x in case.inputs)
    inputs = tuple(
        torch.cat([x] * repeat_count) if x.ndim == case.inputs[0].ndim or x.ndim > 2 else x
        for x in case.inputs
    )
    return replace(make_export_request(case), inputs=inputs)


def measure_milliseconds(request, outcome):
    """Return the best time per run, or None if the model did not export or does not run."""
    if not isinstance(outcome, ExportedModel):
        return None
    feeds = dict(zip(request.input_names, to_arrays(request.inputs), strict=True))
    try:
        session = open_runtime("onnxruntime")(outcome.model)
        return 1000 * min(timeit.repeat(lambda: session.run(feeds), number=3, repeat=5)) / 3
    except Exception:
        return None


logging.disable()
warnings.simplefilter("ignore")
repairs = dict(sorted(get_all_repairs().items()))
requests = [make_enlarged_request(name) for name in repairs]
default_outcomes, repaired_outcomes = (
    dict(export_all(requests, exporter, OPSET)) for exporter in (DYNAMO, REPAIRED)
)
print("| Repair | Fault | Default, ms | Repaired, ms | Ratio |\n|---|---|--:|--:|--:|")
for index, repair in enumerate(repairs.values()):
    default_ms, repaired_ms = (
        measure_milliseconds(requests[index], outcomes[index])
        for outcomes in (default_outcomes, repaired_outcomes)
    )
    timing_cells = (
        f"{default_ms:.2f} | {repaired_ms:.2f} | {repaired_ms / default_ms:.1f}"
        if default_ms
        else f"- | {repaired_ms:.2f} | -"
    )
    print(f"| `{repair.name}` | {repair.description} | {timing_cells} |")
