"""Dispatch of export requests: batched where torch allows it, otherwise one at a time."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from opparity.export.errors import classify_export_error
from opparity.export.exporters import UNBATCHED_NOTE, Exporter
from opparity.export.request import ExportOutcome, ExportRequest, RequestCallback, to_export_outcome
from opparity.export.single import ExportFunction, export_to_proto, get_export_function

if TYPE_CHECKING:
    from opparity.export.batched.batch_exporter import BatchExporter

_MIN_UNBATCHED_COUNT = 16
"""If this many requests all fail to batch, batching is broken and `UNBATCHED_NOTE` is added."""
_logger = logging.getLogger(__name__)


def prepare_exporter(exporter: Exporter, opset: int | None) -> None:
    """Run the one-time setup of `exporter`, so that it does not count toward a case's timeout.

    Rebuilds the cached registry if a translation was registered since it was built.
    """
    get_export_function(exporter, opset)
    if (
        isinstance(batch_exporter := _get_batch_exporter(exporter, opset), str)
        or not batch_exporter.is_stale()
    ):
        return
    _get_batch_exporter.cache_clear()
    _get_batch_exporter(exporter, opset)


def export_all(
    requests: Sequence[ExportRequest],
    exporter: Exporter,
    opset: int | None,
    *,
    batch: bool = True,
    optimize: bool = True,
    on_request: RequestCallback = lambda index: None,
    add_note: Callable[[str], None] = lambda text: None,
) -> Iterator[tuple[int, ExportOutcome]]:
    """Export `requests`, and yield `(index, outcome)` for each of them in any order.

    Args:
        requests: The modules to export.
        exporter: The exporter to use.
        opset: The requested opset, or None for the exporter's default.
        batch: If false, each request is one plain call of `torch.onnx.export` or `to_onnx`.
        optimize: If false, the exporter's optimizer is disabled, and so is batching.
        on_request: Called with a request's index before each step that works on it.
        add_note: Called with a note for the results if batching is unavailable or fails.
    """
    pending_requests, export = dict(enumerate(requests)), get_export_function(exporter, opset)
    if batch and optimize and exporter.dynamo:
        if isinstance(batch_exporter := _get_batch_exporter(exporter, opset), str):
            add_note(f"{UNBATCHED_NOTE}: {batch_exporter}")
        else:
            export = batch_exporter.export
            for index, outcome in batch_exporter.export_batch(dict(pending_requests), on_request):
                del pending_requests[index]
                yield index, outcome
            if (
                len(pending_requests) == len(requests)
                and sum(not request.expects_error for request in requests) >= _MIN_UNBATCHED_COUNT
            ):
                add_note(UNBATCHED_NOTE)
        _logger.info("Exporting %d of %d requests unbatched", len(pending_requests), len(requests))
    for index, request in pending_requests.items():
        on_request(index)
        request = (
            request if optimize else replace(request, options={exporter.optimizer_option: False})
        )
        try:
            outcome = to_export_outcome(export_to_proto(request, exporter, export), opset)
        except Exception as error:
            outcome = classify_export_error(error)
        yield index, outcome


def get_cached_export_function(exporter: Exporter, opset: int | None) -> ExportFunction:
    """Return an equivalent of `get_export_function` that reuses its translation registry.

    Falls back to `get_export_function` itself if batching is unavailable.
    """
    batch_exporter = _get_batch_exporter(exporter, opset)
    return (
        get_export_function(exporter, opset)
        if isinstance(batch_exporter, str)
        else batch_exporter.export
    )


@cache
def _get_batch_exporter(exporter: Exporter, opset: int | None) -> BatchExporter | str:
    """Return the cached `BatchExporter`, or the reason why batching is unavailable.

    Batching calls the exporter's private stages, which any release may move or change. It is
    therefore imported only here, and on an untested release it must first pass `passes_probe`.
    """
    if not exporter.dynamo:
        return "the TorchScript exporter does not support batching"
    try:
        from opparity.export.batched.batch_exporter import BatchExporter
        from opparity.export.batched.probe import passes_probe
        from opparity.export.batching_compat import IS_TESTED

        batch_exporter = BatchExporter(exporter, opset)
        if IS_TESTED or passes_probe(
            batch_exporter, exporter, get_export_function(exporter, opset)
        ):
            return batch_exporter
        return "batched and unbatched exports differ with the installed torch and onnxscript"
    except Exception as error:
        _logger.info("Batching is unavailable", exc_info=True)
        return f"batching fails with the installed torch and onnxscript ({error!r:.120})"
