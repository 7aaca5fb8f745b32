"""Statuses, stages, root causes and verdicts.

Baselines and reports import this module, so it imports only the standard library.
"""

import signal
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

WITHIN_BUDGET_CAUSE = "within --min-snr"
"""The cause of a result that is `tolerated` only because of its SNR."""


class Status(StrEnum):
    """The outcome of a case on one target. The first stage that fails determines it.

    Members are strings, so `result.status == "pass"` works.
    """

    PASS = "pass"
    """The outputs match eager's within the rule, or eager and ONNX both reject the inputs."""
    TOLERATED = "tolerated"
    """The outputs differ from eager's, but only by rounding or in the order of ties.

    In a scan, also a call that fails in isolation but not in its model.
    """
    EXPORT_UNSUPPORTED = "export-unsupported"
    """The exporter has no translation for an op, or did not produce the requested opset."""
    EXPORT_ERROR = "export-error"
    """The export failed for another reason."""
    INVALID_MODEL = "invalid-model"
    """The ONNX checker rejects the model, or a declared output shape differs from eager's."""
    RUNTIME_UNSUPPORTED = "runtime-unsupported"
    """The runtime has no kernel for an op in the model."""
    RUNTIME_ERROR = "runtime-error"
    """Loading or running the model failed for another reason."""
    MISMATCH = "mismatch"
    """The outputs differ in count, shape, dtype or values, or ONNX succeeds where eager raises.

    In a scan, also a model that keeps state between calls, or whose ONNX inputs are wrong.
    """
    CRASH = "crash"
    """The worker process or the runtime's process crashed on the case."""
    TIMEOUT = "timeout"
    """One stage exceeded the timeout."""
    BAD_CASE = "bad-case"
    """There is no usable reference, for example because eager raises or is nondeterministic."""

    def fails(self, strict: bool = False) -> bool:
        """Return whether this status is a failure. `tolerated` is one only if `strict` is true."""
        return self is not Status.PASS and (strict or self is not Status.TOLERATED)

    def is_more_severe_than(self, other: Status) -> bool:
        """Return whether this status precedes `other` in `BY_SEVERITY`."""
        return BY_SEVERITY.index(self) < BY_SEVERITY.index(other)


BY_SEVERITY = (
    Status.MISMATCH,
    Status.CRASH,
    Status.TIMEOUT,
    Status.BAD_CASE,
    Status.INVALID_MODEL,
    Status.RUNTIME_ERROR,
    Status.EXPORT_ERROR,
    Status.EXPORT_UNSUPPORTED,
    Status.RUNTIME_UNSUPPORTED,
    Status.TOLERATED,
    Status.PASS,
)
"""All statuses, most severe first. A silently wrong result is worse than an explicit error."""


class Stage(StrEnum):
    """One step in checking a case. The timeout applies to each stage separately."""

    BUILDING = "building the case"
    """Creating the op and its inputs."""
    EAGER = "eager torch"
    """Running the op in eager mode to compute the expected outputs."""
    EXPORT = "export"
    """Exporting the op to ONNX."""
    WRITING = "writing"
    """Writing the model and its data sets to a directory, in `opparity export`."""
    READING = "reading"
    """Reading an exported case from a directory, in `opparity run`."""
    CHECKER = "ONNX checker"
    """Validating the model with the ONNX checker, and its declared shapes against eager's."""
    RUNTIME = "runtime"
    """Loading and running the model on the runtime."""
    COMPARISON = "comparison"
    """Comparing the runtime's outputs with eager's under the rule."""


class RootCause(StrEnum):
    """The reason that a scanned model fails. Each value is a noun phrase, for use in messages."""

    CALL = "a call"
    """A torch call in the model, which also fails in isolation."""
    LAYER = "a layer of the file"
    """A layer whose output in the user's ONNX file differs from eager's."""
    PRECISION = "16-bit storage"
    """An overflow, an underflow or amplified rounding when tensors are stored in 16 bits."""
    TIE = "the order of ties"
    """The order of equal elements in `sort`, `topk` or a similar op, which is unspecified."""
    STATE = "the model's state"
    """State that the model changes between calls, which ONNX does not keep."""
    INTERFACE = "the inputs"
    """An input that the ONNX model ignores, or declares with a different dtype."""
    ALIASING = "aliasing"
    """Inputs that are the same tensor as another input, a parameter or a buffer."""
    CAPTURE = "the capture"
    """torch's graph capture, before any translation to ONNX."""
    EXPORT_OPTIMIZER = "the exporter's optimizer"
    """The exporter's graph optimizer. The model passes with it disabled."""
    RUNTIME_OPTIMIZER = "the runtime's optimizer"
    """onnxruntime's graph optimizer. The model passes with it disabled."""
    BOTH_OPTIMIZERS = "each of the two optimizers"
    """Both optimizers. The model passes only with both disabled."""
    TRANSLATION = "a translation or the runtime"
    """An op's ONNX translation or the runtime's kernel. No other root cause applies."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A status and the evidence for it."""

    status: Status
    """The outcome of the case."""
    stage: Stage | None = None
    """The stage at which the case failed or was tolerated. None for a `pass`."""
    detail: str = ""
    """A human-readable one-line description, such as the index and values of the worst error."""
    cause: str = ""
    """The failure without case-specific values. Reports group results that have the same cause."""
    root_cause: RootCause | None = None
    """The reason that a scanned model fails, if it was found.

    Any result that differs only in the order of ties has `RootCause.TIE`.
    """
    log: str = ""
    """The full text of the error, if one was raised."""
    note: str = ""
    """A caveat, such as "float16 ran in float32", or what a scan's verdict does not cover."""
    runtime_version: str = ""
    """The version that the runtime reports through `Runtime.version`, or an empty string."""
    max_abs_error: float | None = None
    """The maximum absolute error over the elements that are finite in both eager and ONNX.

    This and the next two fields are None if no values were compared.
    """
    max_rel_error: float | None = None
    """The maximum of the absolute error divided by the larger of the two magnitudes."""
    max_ulp_error: int | None = None
    """The maximum error in units in the last place (ULPs) of the output's dtype."""
    snr: float | None = None
    """The signal-to-noise ratio in dB of the worst float output, from -300 to 300."""
    cosine: float | None = None
    """The cosine similarity of the same output."""
    top1_agreement: float | None = None
    """The lowest fraction of rows with eager's argmax, among the outputs shaped like logits."""
    plot: dict[str, Any] | None = None
    """The data from which the HTML report plots the mismatched elements, if there are any."""

    def with_notes(self, *notes: str) -> Self:
        """Return this verdict with the non-empty `notes` appended to `note`."""
        note = "; ".join(filter(None, (self.note, *notes)))
        return self if note == self.note else replace(self, note=note)


def make_failure(status: Status, stage: Stage, cause: str, log: str = "", **fields: Any) -> Verdict:
    """Return a verdict with any further `fields`. Its `detail` defaults to its `cause`."""
    fields.setdefault("detail", cause)
    return Verdict(status=status, stage=stage, cause=cause, log=log, **fields)


def describe_exit_status(exit_status: int) -> str:
    """Return a signal name or "exit status N". `exit_status` is negative for a signal."""
    with suppress(ValueError):
        return signal.Signals(-exit_status).name
    return f"exit status {exit_status}"


def add_run_outcome(checker_failure: Verdict, run_verdict: Verdict) -> Verdict:
    """Return `checker_failure` combined with the outcome of running the invalid model anyway."""
    outcome = (
        "the outputs match"
        if run_verdict.status is Status.PASS
        else f"{run_verdict.status}, {run_verdict.detail}"
    )
    return replace(
        run_verdict,
        status=checker_failure.status,
        stage=checker_failure.stage,
        cause=checker_failure.cause,
        detail=f"{checker_failure.detail}; run anyway: {outcome}",
        log="\n\n".join(filter(None, (checker_failure.log, run_verdict.log))),
    )
