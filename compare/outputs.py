"""Comparison of a runtime's outputs with eager's, and the verdict that describes the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np

from opparity.compare import plots
from opparity.compare.accuracy import (
    Accuracy,
    compute_accuracy,
    compute_top1_agreement,
    is_logits_shape,
)
from opparity.compare.metrics import (
    ErrorMetrics,
    compute_absolute_errors,
    compute_metrics,
    merge_metrics,
)
from opparity.compare.rules import Rule, default
from opparity.compare.rules.base import (
    BLOCK_SIZE,
    Array,
    ComparisonResult,
    ExpectedOutput,
    is_float,
    iterate_blocks,
)
from opparity.compare.status import WITHIN_BUDGET_CAUSE, RootCause, Stage, Status, Verdict

UpcastDtype = Literal["float32", "float64"]
UpcastFunction = Callable[[UpcastDtype], Sequence[Array] | None]
"""A function that returns eager's outputs computed in a higher precision, or None.

See `ExpectedOutput` for the meaning of each dtype.
"""
SortKeys = Mapping[int, tuple[Array, int]]
"""The results of `ExpectedOutput.get_sort_keys`, by output index."""


def _return_none(key: object) -> None:
    return None


@dataclass(frozen=True)
class ReferenceRun:
    """One input set, keyed by graph input name, and eager's outputs for it."""

    inputs: Mapping[str, Array]
    expected: Sequence[Array]
    get_upcast_outputs: UpcastFunction = _return_none
    get_sort_keys: Callable[[], SortKeys] = dict


RunPairs = Sequence[tuple[ReferenceRun, Sequence[Array]]]
"""Each reference run, paired with the ONNX model's outputs for the same inputs."""


def compare_outputs(
    runs: RunPairs,
    rule: Rule,
    elementwise: bool = True,
    get_low_precision: Callable[[int], str | None] = _return_none,
    is_converted: bool = False,
) -> Verdict:
    """Return the verdict on the worst output in `runs`, with the maximum errors over all outputs.

    Args:
        runs: The expected and actual outputs of each input set.
        rule: The precision rule.
        elementwise: Whether the op is elementwise. If so, the detail includes the input values at
            the index of the worst element.
        get_low_precision: Maps an output index to the 16-bit dtype in which the model computes
            that output, or to None.
        is_converted: Whether the model was converted to 16 bits from a higher precision. If so, an
            output that is computed in 16 bits is compared at the precision of that dtype.
    """
    worst_verdict = Verdict(status=Status.PASS, detail="every element is within the rule")
    output_metrics, accuracies, agreements = [], [], []
    for run_index, (reference_run, outputs) in enumerate(runs):
        run_prefix = f"more_inputs[{run_index - 1}]: " if run_index else ""
        if len(outputs) != len(reference_run.expected):
            detail = (
                f"{run_prefix}{len(outputs)} outputs, eager gives {len(reference_run.expected)}"
            )
            return _make_mismatch("wrong number of outputs", detail)
        get_expected_output = _index_expected_outputs(reference_run, get_low_precision)
        for index, (actual, expected) in enumerate(
            zip(outputs, reference_run.expected, strict=True)
        ):
            prefix = run_prefix + (f"output {index}: " if len(outputs) > 1 else "")
            if actual.shape != expected.shape:
                detail = (
                    f"shape is {format_shape(actual.shape)}, "
                    f"eager gives {format_shape(expected.shape)}"
                )
                return _make_mismatch("wrong shape", prefix + detail)
            output_rule = rule
            if is_converted and is_float(expected) and (dtype := get_low_precision(index)):
                output_rule = replace(rule, prec=default.LOW_PRECISIONS[dtype])
                actual = actual.astype(expected.dtype) if is_low_precision(actual.dtype) else actual
            # A budget is for deployments at a lower precision, whose outputs may be 16-bit.
            if rule.min_snr and expected.dtype == np.float32 and is_low_precision(actual.dtype):
                actual = actual.astype(np.float32)
            if actual.dtype != expected.dtype:
                detail = f"dtype is {actual.dtype}, eager gives {expected.dtype}"
                return _make_mismatch(detail, prefix + detail)
            with np.errstate(all="ignore"):
                output_metrics.append(metrics := compute_metrics(actual, expected))
                if is_float(expected):
                    is_equal = not (metrics.ulps or metrics.has_non_finite_mismatch)
                    accuracies.append(
                        Accuracy() if is_equal else compute_accuracy(actual, expected)
                    )
                    if not elementwise and is_logits_shape(expected.shape):
                        agreements.append(compute_top1_agreement(actual, expected))
                if worst_verdict.status is Status.MISMATCH or _passes_by_metrics(
                    metrics, expected, output_rule
                ):
                    continue
                comparison: ComparisonResult = rule.module.compare_output(
                    actual, get_expected_output(index), output_rule.prec, rule.prec16
                )
                if rule.min_snr and comparison.status == "mismatch" and is_float(expected):
                    comparison = _apply_budget(comparison, accuracies[-1].snr, rule.min_snr)
                # A tie or a budget takes precedence over rounding, although all are `tolerated`.
                has_precedence = comparison.cause == default.TIE_CAUSE or (
                    comparison.cause == WITHIN_BUDGET_CAUSE and worst_verdict.root_cause is None
                )
                if has_precedence or Status(comparison.status).is_more_severe_than(
                    worst_verdict.status
                ):
                    operands = (
                        _broadcast_operands(reference_run, actual.shape) if elementwise else []
                    )
                    worst_verdict = _make_verdict(comparison, actual, expected, operands, prefix)
    max_absolute, max_relative, max_ulps, _ = merge_metrics(output_metrics)
    accuracy = min(accuracies, default=None)
    return replace(
        worst_verdict,
        max_abs_error=max_absolute,
        max_rel_error=max_relative,
        max_ulp_error=max_ulps,
        snr=round(accuracy.snr, 2) if accuracy else None,
        cosine=round(accuracy.cosine, 7) if accuracy else None,
        top1_agreement=min(agreements, default=None),
    )


def _apply_budget(mismatch: ComparisonResult, snr: float, min_snr: float) -> ComparisonResult:
    """Return `mismatch` with its SNR as evidence, and as `tolerated` if that reaches `min_snr`."""
    if snr < min_snr:
        evidence = f"the SNR of {snr:.2f} dB is below the minimum of {min_snr:g} dB"
        return mismatch._replace(evidence=evidence)
    evidence = f"the SNR of {snr:.2f} dB meets the minimum of {min_snr:g} dB"
    return mismatch._replace(status="tolerated", cause=WITHIN_BUDGET_CAUSE, evidence=evidence)


def format_shape(shape: Sequence[int | str]) -> str:
    """Format `shape` as in a case id, such as `2x3`."""
    return "x".join(map(str, shape)) or "scalar"


def is_low_precision(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is float16 or bfloat16."""
    return dtype.name in default.LOW_PRECISIONS


def _make_mismatch(cause: str, detail: str) -> Verdict:
    return Verdict(status=Status.MISMATCH, stage=Stage.COMPARISON, cause=cause, detail=detail)


def _index_expected_outputs(
    run: ReferenceRun, get_low_precision: Callable[[int], str | None]
) -> Callable[[int], ExpectedOutput]:
    """Return a function from an output index to its `ExpectedOutput`. They share eager's reruns."""
    get_upcast_outputs, get_sort_keys = cache(run.get_upcast_outputs), cache(run.get_sort_keys)
    return lambda index: ExpectedOutput(
        run.expected[index],
        lambda: outputs[index] if (outputs := get_upcast_outputs("float32")) else None,
        lambda: outputs[index] if (outputs := get_upcast_outputs("float64")) else None,
        lambda: get_low_precision(index),
        lambda: get_sort_keys().get(index),
    )


def _passes_by_metrics(metrics: ErrorMetrics, expected: Array, rule: Rule) -> bool:
    """Return whether `metrics` prove that the default rule passes, which skips the slower rule."""
    if rule.name != "default" or metrics.has_non_finite_mismatch:
        return False
    precision = default.get_precision(expected, rule.prec, rule.prec16) if is_float(expected) else 0
    # The margin covers rounding in the metrics, which may have been computed in float32.
    return metrics.relative <= 0.999 * precision


def _make_verdict(
    comparison: ComparisonResult,
    actual: Array,
    eager_output: Array,
    operands: list[Array],
    prefix: str,
) -> Verdict:
    """Return the verdict, with its detail and plot data, for a `comparison` that did not pass."""
    mismatch_mask, detail, plot = comparison.mismatch_mask, comparison.cause, None
    expected = (
        eager_output if comparison.expected_override is None else comparison.expected_override
    )
    if mismatch_mask is not None and mismatch_mask.any():
        worst_index = _find_worst_index(actual, expected, mismatch_mask)
        index = np.unravel_index(worst_index, actual.shape)
        detail = (
            f"{np.count_nonzero(mismatch_mask)} of {actual.size} elements differ; worst at "
            f"[{', '.join(map(str, index))}]: expected {expected[index]!s}, got {actual[index]!s}"
        )
        if operands:
            detail += f" for input {', '.join(str(operand[index]) for operand in operands)}"
            plot = plots.build_error_plot(operands[0], actual, expected, mismatch_mask, worst_index)
        else:
            plot = plots.build_error_map(actual.shape, mismatch_mask, worst_index)
    detail += f"; {comparison.evidence}" if comparison.evidence else ""
    root_cause = RootCause.TIE if comparison.cause == default.TIE_CAUSE else None
    verdict = _make_mismatch(comparison.cause, prefix + detail)
    return replace(verdict, status=Status(comparison.status), root_cause=root_cause, plot=plot)


def _find_worst_index(actual: Array, expected: Array, mismatch_mask: Array) -> int:
    """Return the flat index of the first mismatched element with the maximum absolute error."""
    worst_index, worst_error = 0, -1.0
    for block_index, (actual_block, expected_block, mask_block) in enumerate(
        iterate_blocks(actual, expected, mismatch_mask)
    ):
        if mask_block.any():
            errors = np.where(
                mask_block, compute_absolute_errors(actual_block, expected_block), -1.0
            )
            if errors.max() > worst_error:
                worst_index, worst_error = (
                    block_index * BLOCK_SIZE + int(errors.argmax()),
                    float(errors.max()),
                )
    return worst_index


def _broadcast_operands(reference_run: ReferenceRun, shape: tuple[int, ...]) -> list[Array]:
    """Return the inputs broadcast to `shape`, or an empty list if they do not broadcast to it."""
    try:
        operands = np.broadcast_arrays(*reference_run.inputs.values())
    except ValueError:
        return []
    return [operand for operand in operands if operand.shape == shape]
