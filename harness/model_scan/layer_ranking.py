"""The ranking of a quantized or converted file's layers by the error that each adds."""

import logging
from dataclasses import replace

from opparity.compare.accuracy import MAX_SNR
from opparity.compare.graph_tensors import GraphTensors, get_excludable_names, is_quantized
from opparity.compare.stored_model import load_with_weights
from opparity.compare.strict_model import load_typed_model, make_float32_model
from opparity.core.errors import OpparityError
from opparity.core.results import LayerError, Result
from opparity.model_scan.context import ScanContext
from opparity.model_scan.file_localization import Localization
from opparity.model_scan.formatting import ROOT_MODULE_LABEL
from opparity.model_scan.layer_errors import measure_segments
from opparity.model_scan.model_file import ModelFile
from opparity.models.tracing.locations import SourceLocation

Ranking = dict[SourceLocation, LayerError]
"""The error of each layer, in eager's order."""

_ROUNDING_SNR = {"float16": 50, "bfloat16": 32}
"""Rounding a layer's weights to the dtype leaves an SNR in dB that is well above this."""
_logger = logging.getLogger(__name__)


def rank_layers(
    context: ScanContext, model_file: ModelFile, result: Result
) -> tuple[Result, Localization | None]:
    """Add the accuracy figures and the layers' errors to the `result` of an inexact file.

    Returns:
        The result, which is unchanged unless the file is quantized or converted to 16 bits, and the
        worst layer. That is None if no layer adds more error than the conversion explains.
    """
    is_file_quantized = is_quantized(model_file.proto)
    if result.snr is None or not (is_file_quantized or model_file.converted_dtype):
        return result, None
    figures = f"SNR {result.snr:.1f} dB, cosine {result.cosine:.4f}"
    if result.top1_agreement is not None:
        figures += f", top-1 agreement {result.top1_agreement:.0%}"
    if is_file_quantized and result.min_snr is None:
        figures += "; the file is quantized, so set an accuracy budget with --min-snr DB"
    ranking = _measure_layers(context, model_file)
    detail = f"{result.detail}; {figures}"
    result = replace(result, detail=detail, layer_errors=tuple(ranking.values()))
    max_snr = MAX_SNR if is_file_quantized else _ROUNDING_SNR[str(model_file.converted_dtype)]
    location = min(ranking, key=lambda location: ranking[location].snr, default=None)
    if location is None or ranking[location].snr >= max_snr:
        return result, None
    evidence = f"the reported layer adds the most error, at an SNR of {ranking[location].snr} dB"
    return result, (location, evidence)


def _measure_layers(context: ScanContext, model_file: ModelFile) -> Ranking:
    """Return the worst error of each layer on any input set, or nothing if it cannot be measured.

    The file runs on onnxruntime's CPU provider, with any 16-bit nodes in float32.
    """

    def measure_layers() -> Ranking:
        ranking: Ranking = {}
        typed_model = load_typed_model(load_with_weights(model_file.stored_model))
        for inputs in context.model.input_sets:
            feeds = model_file.inputs.build_feeds(inputs)
            model = make_float32_model(typed_model)
            tensors = GraphTensors(model, feeds, context.task.temp_directory)
            for segment in measure_segments(context.model, inputs, tensors):
                location, snr = segment.location, round(segment.snr, 1)
                if location not in ranking or snr < ranking[location].snr:
                    path = location.module_path or ROOT_MODULE_LABEL
                    ranking[location] = LayerError(path, snr, get_excludable_names(segment.nodes))
        return ranking

    def try_measure_layers() -> Ranking:
        try:
            return measure_layers()
        except Exception:
            _logger.info("The layers cannot be ranked", exc_info=True)
            return {}

    try:
        return context.call_in_fork(try_measure_layers, "ranking the file's layers")
    except OpparityError:
        return {}
