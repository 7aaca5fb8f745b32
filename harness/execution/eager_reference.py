"""The eager torch reference of a case, and its conversion to inputs of `compare` and `export`."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from opparity.compare.outputs import ReferenceRun, SortKeys
from opparity.compare.rules import Rule
from opparity.compare.rules.base import Array
from opparity.compare.status import Stage, Status, Verdict, make_failure
from opparity.compare.verification import Expectation
from opparity.core.errors import wrap_errors
from opparity.core.settings import Settings
from opparity.export.request import ExportRequest
from opparity.models import eager_runner
from opparity.models.case import Case, Tensors, count_bytes
from opparity.models.op_module import wrap_op
from opparity.models.ties import find_sort_keys
from opparity.models.upcast_reference import UpcastReference


def make_reference_run(
    make_module: Callable[[], torch.nn.Module],
    inputs: Tensors,
    outputs: Tensors,
    feeds: Mapping[str, Array],
) -> ReferenceRun:
    """Return the reference for one eager call of a case or a scanned model.

    Args:
        make_module: Returns the module that maps `inputs` to `outputs`, in its initial state.
        inputs: The tensors that the module was called with.
        outputs: The tensors that it returned.
        feeds: The ONNX model's inputs that correspond to `inputs`.
    """
    upcast = UpcastReference(make_module, inputs, outputs)

    def run_upcast(dtype_name: str) -> eager_runner.Arrays | None:
        upcast_outputs = upcast.run(getattr(torch, dtype_name))
        return None if upcast_outputs is None else eager_runner.to_arrays(upcast_outputs)

    def get_sort_keys() -> SortKeys:
        if all(output.dtype is not torch.int64 for output in outputs):
            return {}
        sort_keys = find_sort_keys(make_module(), inputs)
        return {i: (eager_runner.to_arrays([x])[0], axis) for i, (x, axis) in sort_keys.items()}

    return ReferenceRun(feeds, eager_runner.to_arrays(outputs), run_upcast, get_sort_keys)


@dataclass(frozen=True)
class EagerReference:
    """A case together with its outputs on eager torch."""

    case: Case
    outputs: list[Tensors]
    """The outputs for each input set."""
    expectation: Expectation

    @classmethod
    def from_case(cls, case: Case, settings: Settings) -> EagerReference:
        """Run `case` on eager torch. `case.rule` takes precedence over `settings.rule`.

        Raises:
            BadCaseError: Eager torch rejects the case.
            OpparityError: The rule is unknown.
        """
        with wrap_errors(ValueError, f"case {case.name}"):
            rule = Rule(
                case.rule or settings.rule or "default", case.prec, case.prec16, settings.min_snr
            )
        outputs = [eager_runner.run_eager(case, inputs) for inputs in case.input_sets]
        reference_runs = [
            _make_reference_run(case, *pair) for pair in zip(case.input_sets, outputs, strict=True)
        ]
        if settings.uses_float64_reference:
            reference_runs = list(map(_use_float64_outputs, reference_runs))
        expects_error = case.raises is not None
        depends_on_values = expects_error and eager_runner.error_depends_on_values(case)
        return cls(
            case, outputs, Expectation(reference_runs, rule, expects_error, depends_on_values)
        )

    @property
    def nbytes(self) -> int:
        """The total size of the inputs, weights and outputs."""
        return self.case.input_bytes + sum(map(count_bytes, (self.case.weights, *self.outputs)))

    @cached_property
    def nondeterminism_verdict(self) -> Verdict | None:
        """A `bad-case` verdict if a second run raises or gives different outputs, else None."""
        try:
            repeated_outputs = [
                eager_runner.run_eager(self.case, inputs) for inputs in self.case.input_sets
            ]
        except eager_runner.BadCaseError as error:
            return make_bad_case_verdict(error)
        return check_determinism(self.outputs, repeated_outputs)


def check_determinism(
    first_outputs: Sequence[Tensors], second_outputs: Sequence[Tensors]
) -> Verdict | None:
    """Return a `bad-case` verdict if two series of calls from the same state differ, else None."""
    arrays = [
        eager_runner.to_arrays([x for outputs in runs for x in outputs])
        for runs in (first_outputs, second_outputs)
    ]
    if len(arrays[0]) == len(arrays[1]) and all(
        np.array_equal(first, second, equal_nan=True) for first, second in zip(*arrays, strict=True)
    ):
        return None
    message = "the op is nondeterministic: two eager runs on the same inputs gave different outputs"
    return make_bad_case_verdict(eager_runner.BadCaseError(message))


def make_bad_case_verdict(error: eager_runner.BadCaseError) -> Verdict:
    """Return the `bad-case` verdict for `error`, with the traceback of its cause as the log."""
    log = "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else ""
    return make_failure(Status.BAD_CASE, Stage.EAGER, str(error), log)


def make_export_request(case: Case) -> ExportRequest:
    """Return the export request for `case`."""
    expects_error = case.raises is not None
    make_module = partial(wrap_op, case.op)
    return ExportRequest(
        make_module, tuple(case.inputs), _make_input_names(case), case.dynamic_axes, expects_error
    )


def _make_input_names(case: Case) -> tuple[str, ...]:
    return tuple(f"input{index}" for index in range(len(case.inputs)))


def _make_reference_run(case: Case, inputs: Tensors, outputs: Tensors) -> ReferenceRun:
    feeds = dict(zip(_make_input_names(case), eager_runner.to_arrays(inputs), strict=True))
    return make_reference_run(partial(wrap_op, case.op), inputs, outputs, feeds)


def _use_float64_outputs(reference_run: ReferenceRun) -> ReferenceRun:
    """Replace the expected outputs with the float64 results, rounded to the original dtypes."""
    float64_outputs = reference_run.get_upcast_outputs("float64")
    if float64_outputs is None:
        raise eager_runner.BadCaseError("the op does not run in float64")
    rounded_outputs = [
        upcast.astype(expected.dtype)
        for upcast, expected in zip(float64_outputs, reference_run.expected, strict=True)
    ]
    return ReferenceRun(reference_run.inputs, rounded_outputs)
