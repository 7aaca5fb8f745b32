"""Detection of errors that appear only with real 16-bit storage, and the search for their fix."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opparity.compare.outputs import ReferenceRun, RunPairs
from opparity.compare.rewritten_run import run_rewritten
from opparity.compare.rules.base import Array, is_float
from opparity.compare.runtimes.tensor_files import to_output_arrays
from opparity.compare.status import Verdict
from opparity.compare.stored_model import load_with_weights
from opparity.compare.strict_model import (
    UNROUNDED_SUFFIX,
    get_node_name,
    is_low_precision_value,
    is_rewritten,
    load_typed_model,
    make_float32_model,
    make_strict_model,
)

_MAX_ROUNDING_ULPS = 50
"""Rounding may change an output by this many ULPs of its largest magnitude: 5% in float16."""
_MAX_ERROR_RATIO = 4
"""An overflow or underflow matters if it multiplies the error of the outputs by more than this."""
_MIN_UNDERFLOW_FRACTION = 0.01
_MAX_PRUNING_RUNS = 24


class ValueRange(NamedTuple):
    """The magnitudes that a 16-bit value reaches if the whole model is computed in float32."""

    value: ir.Value
    max_magnitude: float = 0.0
    """The largest finite magnitude."""
    underflow_fraction: float = 0.0
    """The fraction of the nonzero elements that are below the dtype's smallest normal number."""
    min_magnitude: float = 0.0
    """The smallest nonzero magnitude."""

    @property
    def node(self) -> ir.Node:
        """The node that computes the value."""
        node = self.value.producer()
        assert node is not None
        return node

    @property
    def underflows(self) -> bool:
        """Whether many elements lose precision near 0, or any is rounded to 0."""
        is_flushed = 0 < self.min_magnitude < float(self.limits.smallest_subnormal) / 2
        return is_flushed or self.underflow_fraction >= _MIN_UNDERFLOW_FRACTION

    @property
    def limits(self) -> np.finfo:
        """The limits of the value's dtype."""
        assert self.value.dtype is not None
        return ml_dtypes.finfo(self.value.dtype.numpy())

    @property
    def overflows(self) -> bool:
        """Whether the dtype cannot hold `max_magnitude`."""
        return self.max_magnitude > float(self.limits.max)


@dataclass(frozen=True)
class StrictFailure:
    """Outputs that are wrong with 16-bit storage, although the graph is right in float32."""

    verdict: Verdict
    """The `mismatch` of the strict run."""
    first_range: ValueRange | None
    """The first value that must not be rounded. None if no such value was found."""
    float32_nodes: tuple[str, ...]
    """Nodes with which a strict run is right if they stay in float32. Empty if there are none."""
    needs_shared_values: bool
    """Whether the fix fails if values with several uses are rounded between `float32_nodes`."""


class StrictAnalysis:
    """Strict runs of one 16-bit model on onnxruntime's CPU provider. Its errors propagate."""

    def __init__(
        self, model: bytes, reference_runs: Sequence[ReferenceRun], temp_directory: Path
    ) -> None:
        self.model = load_typed_model(load_with_weights(model))
        self._reference_runs, self._temp_directory = reference_runs, temp_directory
        self._nodes = list(filter(is_rewritten, self.model.graph.all_nodes()))
        self._values = [
            value for node in self._nodes for value in filter(is_low_precision_value, node.outputs)
        ]
        self._epsilon = max((float(ValueRange(x).limits.eps) for x in self._values), default=0)

    def make_float32_model(self) -> ir.Model:
        """Return the model with every node in float32."""
        return make_float32_model(self.model)

    def find_failure(self, compare: Callable[[RunPairs], Verdict]) -> StrictFailure | None:
        """Run the model strictly, and return how 16-bit storage makes its outputs wrong, or None.

        Strict outputs have more rounding error than those of a runtime that upcasts. So they count
        as wrong only if `compare` rejects them, and also either exceed `_MAX_ROUNDING_ULPS` or
        are much worse than with the values that overflow or underflow in float32.
        """
        runs = self._run_model(())
        errors = _measure_errors(runs)
        max_errors = _Errors(np.inf, _MAX_ROUNDING_ULPS * self._epsilon)
        if errors.elementwise <= 2 * _MAX_ERROR_RATIO * self._epsilon:
            return None
        out_of_range = [
            value_range.value
            for value_range in self._ranges
            if value_range.overflows or value_range.underflow_fraction >= _MIN_UNDERFLOW_FRACTION
        ]
        if out_of_range:
            in_range_errors = _measure_errors(self._run_model(out_of_range))
            if in_range_errors.is_within(max_errors):
                limit = _MAX_ERROR_RATIO * max(in_range_errors.elementwise, 2 * self._epsilon)
                max_errors = max_errors._replace(elementwise=limit)
        if errors.is_within(max_errors) or not (verdict := compare(runs)).status.fails():
            return None
        values = self._search_values(
            lambda values: _measure_errors(self._run_model(values)).is_within(max_errors)
        )
        # An overflow is the likelier cause than an underflow, which may be its consequence.
        ranges = [value_range for value_range in self._ranges if value_range.value in values]
        overflows = (x for x in ranges or self._ranges if x.overflows)
        first_range = next(overflows, next(iter(ranges), None))
        needs_shared_values = False
        if values:
            shared_runs = self._run_model(values, round_shared_values=True)
            needs_shared_values = not _measure_errors(shared_runs).is_within(max_errors)
        return StrictFailure(verdict, first_range, self._name_nodes(values), needs_shared_values)

    def _search_values(self, is_fixed_by: Callable[[list[ir.Value]], bool]) -> list[ir.Value]:
        """Return a small set of values that fix the outputs if they are not rounded, or none.

        The candidates are the values that overflow, then the others by decreasing underflow. The
        search extends a prefix of them until it is a fix. It then removes ever smaller groups, and
        keeps a removal only if the rest is still a fix, so the result has always been verified.
        """
        ranges = sorted(self._ranges, key=lambda x: (not x.overflows, -x.underflow_fraction))
        candidates = [value_range.value for value_range in ranges]
        overflow_count = sum(value_range.overflows for value_range in ranges)
        extra_count = 0 if overflow_count else 1
        if not is_fixed_by(candidates):
            return []
        while not is_fixed_by(values := candidates[: overflow_count + extra_count]):
            extra_count = 4 * extra_count or 1
        group_size, run_count = len(values), 0
        while group_size > 1 and run_count < _MAX_PRUNING_RUNS:
            group_size = (group_size + 1) // 2
            for group in batched(values[::-1], group_size, strict=False):
                remaining = [value for value in values if value not in group]
                if remaining and run_count < _MAX_PRUNING_RUNS:
                    run_count += 1
                    values = remaining if is_fixed_by(remaining) else values
        return values

    def _name_nodes(self, values: Collection[ir.Value]) -> tuple[str, ...]:
        """Return the names of the producers and consumers of `values`, in graph order."""
        nodes = {node for value in values for node in (value.producer(), *value.consumers())}
        return tuple(get_node_name(node) for node in self._nodes if node in nodes)

    def _run_model(
        self, float32_values: Collection[ir.Value], *, round_shared_values: bool = False
    ) -> RunPairs:
        names = set(self._name_nodes(float32_values))
        model = make_strict_model(self.model, names, round_shared_values=round_shared_values)
        return list(zip(self._reference_runs, self._get_outputs(model), strict=True))

    def _get_outputs(self, model: ir.Model) -> list[list[Array]]:
        feeds_by_set = [reference_run.inputs for reference_run in self._reference_runs]
        outputs_by_set = run_rewritten(model, feeds_by_set, self._temp_directory)
        return [to_output_arrays(outputs, []) for outputs in outputs_by_set]

    @cached_property
    def _ranges(self) -> list[ValueRange]:
        """The range of each 16-bit value, in graph order. Those in subgraphs are not measured."""
        model = self.make_float32_model()
        values = {x.name: x for node in model.graph for x in node.outputs}
        measured = [x for x in self._values if f"{x.name}{UNROUNDED_SUFFIX}" in values]
        model.graph.outputs[:] = [values[f"{x.name}{UNROUNDED_SUFFIX}"] for x in measured]
        arrays = dict(zip(measured, zip(*self._get_outputs(model), strict=True), strict=True))
        return [_measure_range(value, arrays.get(value, ())) for value in self._values]


def _measure_range(value: ir.Value, arrays: Sequence[Array]) -> ValueRange:
    magnitudes = np.abs(np.concatenate([np.zeros(0, np.float32), *map(np.ravel, arrays)]))
    magnitudes = magnitudes[(magnitudes > 0) & np.isfinite(magnitudes)]
    if not magnitudes.size:
        return ValueRange(value)
    underflow_fraction = np.mean(magnitudes < float(ValueRange(value).limits.smallest_normal))
    return ValueRange(
        value, float(magnitudes.max()), float(underflow_fraction), float(magnitudes.min())
    )


class _Errors(NamedTuple):
    """The largest errors of a model's outputs. Both are infinite for a wrong NaN or infinity."""

    elementwise: float
    """Relative to the element's magnitude plus the output's median one, which no mask inflates."""
    overall: float
    """Relative to the output's largest magnitude. For integers, the fraction that differ."""

    def is_within(self, limits: _Errors) -> bool:
        return self.elementwise <= limits.elementwise and self.overall <= limits.overall


def _measure_errors(runs: RunPairs) -> _Errors:
    errors = [
        _measure_output_errors(actual, expected)
        for reference_run, outputs in runs
        for actual, expected in zip(outputs, reference_run.expected, strict=True)
    ]
    return _Errors(*map(max, zip((0.0, 0.0), *errors, strict=True)))


def _measure_output_errors(actual: Array, expected: Array) -> _Errors:
    if actual.shape != expected.shape:
        return _Errors(np.inf, np.inf)
    if not is_float(expected):
        fraction = np.count_nonzero(actual != expected) / max(expected.size, 1)
        return _Errors(fraction, fraction)
    # Where eager is not finite, the runtime's own outputs have been compared already.
    finite_mask = np.isfinite(expected)
    x, y = (array[finite_mask].astype(np.float32) for array in (actual, expected))
    errors, magnitudes = np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf), np.abs(y)
    if not errors.any():
        return _Errors(0, 0)
    if not magnitudes.any():
        return _Errors(np.inf, np.inf)
    median = np.median(magnitudes[magnitudes > 0])
    return _Errors(float((errors / (magnitudes + median)).max()), errors.max() / magnitudes.max())
