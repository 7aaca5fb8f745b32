"""Conversion of recorded calls to cases.

The occurrences of one call across the input sets become one case. Whatever differs between them is
dynamic in the case, as it is in the whole model: a tensor's axes through the case's `more_inputs`,
and an integer argument by being read from the shape of an input.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from opparity.models.case import Case
from opparity.models.catalog.builder import evaluate_source
from opparity.models.tracing.call_ids import format_dtype
from opparity.models.tracing.call_recorder import SLOT, RecordedCall
from opparity.models.tracing.input_set import get_static_type
from opparity.models.tracing.locations import SourceLocation
from opparity.models.tracing.probe import CallKey

_MAX_DYNAMIC_INTEGER = 10**7
"""The largest integer argument that is made dynamic by encoding it as the size of an input."""


@dataclass(frozen=True)
class CallCase:
    """A recorded call as a standalone case, with its location in the model."""

    case: Case
    location: SourceLocation
    export_key: str
    """A key that is equal for calls that export to the same ONNX model."""
    source: str
    """The call's source on its first input set, with each tensor shown as its dtype and shape."""
    key: CallKey | None
    is_used: bool
    """Whether `RecordedCall.is_used` is true on any input set."""
    input_set_indices: tuple[int, ...]
    """The indices of the input sets on which the model makes this call."""


def build_call_cases(runs: Sequence[Sequence[RecordedCall]]) -> list[CallCase]:
    """Return a case for each call in `runs`, in order of first occurrence.

    `runs` has one list of calls for each input set. Calls in different runs are merged if they have
    the same id, location, template and static argument types, and the same occurrence number.
    """
    groups: dict[object, dict[int, RecordedCall]] = defaultdict(dict)
    for set_index, run in enumerate(runs):
        occurrences: Counter[object] = Counter()
        for call in run:
            key = (call.id, call.location, call.template, *map(get_static_type, call.values))
            occurrences[key] += 1
            groups[key, occurrences[key]][set_index] = call
    return [case for group in groups.values() for case in _merge_calls(group)]


def _merge_calls(calls_by_set: dict[int, RecordedCall]) -> Iterator[CallCase]:
    """Yield one case for all calls, or one for each if a varying integer is too large to encode."""
    calls = list(calls_by_set.values())
    input_sets = [list(call.tensors) for call in calls]
    tensor_names = (f"x{index}" for index in range(len(input_sets[0])))
    expressions = []
    for slot_values in zip(*(call.values for call in calls), strict=True):
        if isinstance(slot_values[0], torch.Tensor):
            expressions.append(next(tensor_names))
        elif len(set(slot_values)) == 1:
            expressions.append(str(slot_values[0]))
        elif max(map(abs, slot_values)) > _MAX_DYNAMIC_INTEGER:
            yield from (
                case for item in calls_by_set.items() for case in _merge_calls(dict([item]))
            )
            return
        else:
            expressions.append(_encode_as_size(list(map(int, slot_values)), input_sets))
    first_call = calls[0]
    body = _fill_template(first_call.template, expressions)
    if "__setitem__" in first_call.template:
        body = f"({body}, x0)[1]"
    source = f"lambda {', '.join(f'x{index}' for index in range(len(input_sets[0])))}: {body}"
    if first_call.autocast_dtype:
        source = f"torch.autocast('cpu', {first_call.autocast_dtype})({source})"
    case = Case(first_call.id, evaluate_source(source), input_sets[0], more_inputs=input_sets[1:])
    layouts = [(x.dtype, x.shape, x.stride()) for x in case.inputs]
    display_source = _fill_template(
        first_call.template, list(map(_format_value, first_call.values))
    )
    export_key = f"{source} {layouts} {case.dynamic_axes}"
    is_used = any(call.is_used for call in calls)
    yield CallCase(
        case,
        first_call.location,
        export_key,
        display_source,
        first_call.key,
        is_used,
        tuple(calls_by_set),
    )


def _encode_as_size(values: list[int], input_sets: list[list[torch.Tensor]]) -> str:
    """Return a shape expression that evaluates to `values[i]` on `input_sets[i]`.

    If no existing axis has those sizes, a tensor that does is appended to each input set.
    """
    for index, tensor in enumerate(input_sets[0]):
        for axis in range(tensor.ndim):
            if [inputs[index].shape[axis] for inputs in input_sets] == values:
                return f"x{index}.shape[{axis}]"
    # torch.export specializes on sizes 0 and 1, so keep every size at 2 or more.
    offset = max(0, 2 - min(values))
    for inputs, value in zip(input_sets, values, strict=True):
        inputs.append(torch.zeros(value + offset, dtype=torch.uint8))
    size = f"x{len(input_sets[0]) - 1}.shape[0]"
    return f"({size} - {offset})" if offset else size


def _fill_template(template: str, expressions: Sequence[str]) -> str:
    segments = template.split(SLOT)
    return "".join(
        segment + expression
        for segment, expression in zip(segments, [*expressions, ""], strict=True)
    )


def _format_value(value: torch.Tensor | int) -> str:
    if isinstance(value, int):
        return str(value)
    return f"{format_dtype(value.dtype)}[{'x'.join(map(str, value.shape))}]"
