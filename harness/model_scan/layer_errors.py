"""The error that each layer of an ONNX graph adds, as opposed to the error that it inherits.

Tools rename and fuse nodes, so the graph's tensors are matched to eager's activations by value.
Eager then runs again, and continues from the graph's tensor at each matched activation. Every
layer thus gets the same inputs on both sides, and any difference in its output is its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch

from opparity.compare.accuracy import compute_accuracy
from opparity.compare.graph_tensors import GraphTensors
from opparity.models.tracing.activations import Activation, record_activations, take_subsample
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.locations import SourceLocation
from opparity.models.tracing.model_under_test import ModelUnderTest

_MAX_PASSES = 10
_MAX_UNCHECKED_DISTANCE = 0.2
"""A more distant pair, at an SNR below 14 dB, matches only if its inputs match too."""
_SCALE_WEIGHT = 0.02
"""The weight of a difference in scale. It is low, so that a wrongly scaled tensor still matches."""


@dataclass(frozen=True)
class Segment:
    """The part of a graph between one matched tensor and the matched tensors before it."""

    location: SourceLocation
    """The first eager call with weights in the segment, or else the call that ends it."""
    snr: float
    """The SNR in dB of the segment's output, given the same inputs as eager."""
    nodes: list[ir.Node]


def measure_segments(
    model: ModelUnderTest, inputs: InputSet, tensors: GraphTensors
) -> list[Segment]:
    """Split the graph of `tensors` into segments, and return them in eager's order."""
    values = {value: torch.from_numpy(array) for value, array in tensors.arrays.items()}
    subsamples = {value: take_subsample(tensor) for value, tensor in values.items()}
    matches: dict[int, ir.Value] = {}
    activations = original_activations = record_activations(model, inputs, {})
    # Inherited errors blur the first matching. Each pass removes some, which sharpens the next.
    for _ in range(_MAX_PASSES):
        pairs = sorted(_find_nearest_pairs(activations, values, subsamples, matches))
        if (new_matches := _select_matches(pairs, activations, tensors, matches)) == matches:
            break
        replacements = {index: values[value] for index, value in new_matches.items()}
        new_activations = record_activations(model, inputs, replacements)
        if [x.size for x in new_activations] != [x.size for x in activations]:
            break  # The graph's values made eager take another branch.
        activations, matches = new_activations, new_matches
    boundaries = set(matches.values())
    return [
        Segment(
            _locate_segment(activations, index, matches),
            _compute_snr(subsamples[value], activations[index], original_activations[index]),
            tensors.find_segment(value, boundaries),
        )
        for index, value in matches.items()
    ]


def _compute_snr(actual: torch.Tensor, expected: Activation, original: Activation) -> float:
    """Return the SNR of the subsample `actual`, without saturation that an earlier error causes.

    A quantized tensor cannot exceed its calibrated range. That is the layer's own error only as far
    as the `original` activation, from a run without replacements, exceeds the range too.
    """
    low, high = torch.cat([actual, original.subsample]).aminmax()
    return compute_accuracy(actual.numpy(), expected.subsample.clamp(low, high).numpy()).snr


def _select_matches(
    pairs: Sequence[tuple[int, float, ir.Value]],
    activations: Sequence[Activation],
    tensors: GraphTensors,
    previous_matches: Mapping[int, ir.Value],
) -> dict[int, ir.Value]:
    """Return the `pairs`, given in eager's order, that are close or have the same matched inputs.

    The output of a faulty layer may resemble a neighboring activation more than its counterpart.
    A wrong match would persist, as its replacement distorts the counterpart. So a pass adds only
    the first distant pair that is not in `previous_matches`.
    """
    matches: dict[int, ir.Value] = {}
    is_upstream_replaced = True
    for index, distance, value in pairs:
        is_new = previous_matches.get(index) is not value
        if distance > _MAX_UNCHECKED_DISTANCE:
            if is_new and not is_upstream_replaced:
                continue
            boundaries = set(matches.values())
            nodes = tensors.find_segment(value, boundaries)
            indices = _find_segment(activations, index, matches)
            parents = {i for x in indices for i in activations[x].parent_indices if i in matches}
            inputs = boundaries.intersection(x for node in nodes for x in node.inputs)
            if inputs != {matches[i] for i in parents}:
                continue
            is_upstream_replaced &= not is_new
        matches[index] = value
    return matches


def _find_nearest_pairs(
    activations: Sequence[Activation],
    values: Mapping[ir.Value, torch.Tensor],
    subsamples: Mapping[ir.Value, torch.Tensor],
    matches: Mapping[int, ir.Value],
) -> Iterator[tuple[int, float, ir.Value]]:
    """Yield the index, distance and value of mutually nearest pairs. The earliest wins a tie.

    `matches` holds the replacements of the run. A mere copy of one is not a candidate.
    """
    indices_by_size, values_by_size = defaultdict(list), defaultdict(list)
    latest: torch.Tensor | None = None
    for index, activation in enumerate(activations):
        if latest is None or not torch.equal(activation.subsample, latest):
            indices_by_size[activation.size].append(index)
        latest = subsamples[matches[index]] if index in matches else latest
    for value, tensor in values.items():
        values_by_size[tensor.numel()].append(value)
    for size in indices_by_size.keys() & values_by_size.keys():
        indices, candidates = indices_by_size[size], values_by_size[size]
        distances = _compute_distances(
            torch.stack([activations[index].subsample for index in indices]),
            torch.stack([subsamples[value] for value in candidates]),
        )
        best_rows = distances.argmin(0).tolist()
        for row, column in enumerate(distances.argmin(1).tolist()):
            if best_rows[column] == row and (distance := distances[row, column]).isfinite():
                yield indices[row], float(distance), candidates[column]


def _compute_distances(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the distance between each row of `first` and each row of `second`.

    It is the distance of the centered unit vectors, plus small terms for the scale and the mean.
    A constant row of `first` is near only to a row of the same constant. A row that is not finite
    has an infinite distance.
    """
    means = [x.mean(1, keepdim=True) for x in (first, second)]
    first, second = first - means[0], second - means[1]
    scales = [x.square().mean(1, keepdim=True).sqrt() for x in (first, second)]
    correlations = (first / scales[0]) @ (second / scales[1]).T / first.shape[1]
    offsets = ((means[0] - means[1].T) / scales[0]).abs().clamp(max=1)
    penalties = _SCALE_WEIGHT * ((scales[0] / scales[1].T).log().abs() + offsets)
    # Rounding makes copies of one tensor tie, whatever order the product adds them in.
    distances = (2 - 2 * correlations).round(decimals=12).clamp(min=0).sqrt() + penalties
    constant_distances = 100 * ((means[0] - means[1].T).abs() + scales[1].T) / means[0].abs()
    return distances.where(scales[0] > 0, constant_distances).nan_to_num(torch.inf)


def _locate_segment(
    activations: Sequence[Activation], index: int, matches: Mapping[int, ir.Value]
) -> SourceLocation:
    """Return the location of the segment that ends at `index`, such as a fused convolution's."""
    segment = (activations[i] for i in _find_segment(activations, index, matches))
    return next((x for x in segment if x.has_weights), activations[index]).location


def _find_segment(
    activations: Sequence[Activation], index: int, matches: Mapping[int, ir.Value]
) -> list[int]:
    """Return the sorted indices of the activations that lead from matched ones to `index`."""
    indices, pending = {index}, [index]
    while pending:
        parents = {i for i in activations[pending.pop()].parent_indices if i not in matches}
        pending += parents - indices
        indices |= parents
    return sorted(indices)
