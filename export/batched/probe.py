"""A self-test of batched export, for untested releases of torch and onnxscript."""

import onnx
import torch

from opparity.export.batched.batch_exporter import BatchExporter
from opparity.export.exporters import Exporter
from opparity.export.request import ExportedModel, ExportRequest
from opparity.export.single import ExportFunction, export_to_proto
from opparity.export.structure import extract_structure


class _ProbeModule(torch.nn.Module):
    """A module with a parameter, mutation, type promotion, decomposition and constant folding."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        image, counts = inputs
        pooled = torch.nn.functional.lp_pool2d(image, 2, 2)
        return (
            pooled,
            torch.nn.functional.softsign(self.weight * counts.add_(1)),
            image.half().abs(),
        )


def passes_probe(batch_exporter: BatchExporter, exporter: Exporter, export: ExportFunction) -> bool:
    """Return whether `batch_exporter` exports `_ProbeModule` to the same graph as `export`.

    Both `export_batch` and the unbatched `BatchExporter.export` are checked.
    """
    inputs = (torch.ones(2, 3, 6, 6), torch.ones(4, dtype=torch.int64))
    request = ExportRequest(lambda: _ProbeModule().eval(), inputs, ("a", "b"), ((0,), ()))
    outcome = dict(batch_exporter.export_batch({0: request, 1: request}, lambda key: None)).get(1)
    if not isinstance(outcome, ExportedModel):
        return False
    models = (
        onnx.load_from_string(outcome.model),
        export_to_proto(request, exporter, batch_exporter.export),
    )
    expected = extract_structure(export_to_proto(request, exporter, export))
    return all(extract_structure(model) == expected for model in models)
