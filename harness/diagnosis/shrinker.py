"""Shrinking of a failing case: fewer steps, smaller inputs and simpler values."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from opparity.core.items import WorkItem
from opparity.core.results import Result
from opparity.models.case import Case, Tensors, count_bytes
from opparity.models.catalog.suites import SUITES
from opparity.models.families import FAMILIES, FAMILY_BY_OP
from opparity.models.ids import format_id, parse_id

InputSets = Sequence[Tensors]
InputSlice = tuple[tuple[tuple[int, int], ...], int, int]
"""The (input index, axis) pairs to slice together, and the start and stop of the slice."""

_SHRINK_TIMEOUT = 15
_MAX_BATCH_BYTES = 200 * 2**20


def copy_input_sets(item: WorkItem) -> InputSets:
    """Return copies of the input sets of `item`. This builds the case, so call it in a worker."""
    input_sets = _build_cached_case(item.build, item.id).input_sets
    return [tuple(x.detach().clone() for x in inputs) for inputs in input_sets]


def replace_input_sets(item: WorkItem, input_sets: InputSets) -> WorkItem:
    """Return a work item with the op of `item` and the inputs `input_sets`."""
    build = partial(_build_with_input_sets, item.build, input_sets)
    byte_count = sum(map(count_bytes, input_sets))
    return replace(item, input_bytes=byte_count, build=build, export_key="", build_shape_only=None)


def _build_with_input_sets(
    build: Callable[[str], Case], input_sets: InputSets, case_id: str
) -> Case:
    return replace(
        _build_cached_case(build, case_id), inputs=input_sets[0], more_inputs=input_sets[1:]
    )


_CASE_CACHE: dict[str, Case] = {}


def _build_cached_case(build: Callable[[str], Case], case_id: str) -> Case:
    """Build the case once per process. Regenerating large inputs would dominate shrinking time."""
    if case_id not in _CASE_CACHE:
        _CASE_CACHE[case_id] = build(case_id)
    return _CASE_CACHE[case_id]


def shrink_steps(
    item: WorkItem,
    input_sets: InputSets,
    failure: Result,
    check: Callable[[Sequence[WorkItem]], list[Result]],
) -> tuple[WorkItem, Result]:
    """Remove steps from a built-in case while it fails on `input_sets` with the same cause.

    Returns:
        The simplified item and its result.
    """
    while item.source in SUITES:
        op, params = parse_id(item.id)
        ids = [
            format_id(op, simpler_params)
            for simpler_params in FAMILIES[FAMILY_BY_OP[op]].simplify_params(params)
        ]
        candidates = [replace(item, id=case_id) for case_id in ids]
        results = check([replace_input_sets(candidate, input_sets) for candidate in candidates])
        if (failing_pair := _find_same_failure(candidates, results, failure)) is None:
            break
        item, failure = failing_pair
    return item, failure


def _find_same_failure[Candidate](
    candidates: Sequence[Candidate], results: Sequence[Result], failure: Result
) -> tuple[Candidate, Result] | None:
    """Return the first candidate that has the status and cause of `failure`, with its result."""
    for candidate, result in zip(candidates, results, strict=True):
        if (result.status, result.cause) == (failure.status, failure.cause):
            return candidate, result
    return None


def shrink_inputs(
    item: WorkItem,
    input_sets: InputSets,
    failure: Result,
    check: Callable[[Sequence[WorkItem]], list[Result]],
) -> tuple[InputSets, Result]:
    """Return the smallest input sets found on which `item` fails as before, and their result.

    The search has two invariants. `input_sets` always fails with the original status and cause, so
    the search cannot switch to another bug. Each iteration reduces the inputs, so the search
    terminates. Candidates run in batches, and the smallest one that still fails is kept. Finally,
    the values are simplified.
    """
    deadline = time.monotonic() + _SHRINK_TIMEOUT

    def find_first_failing(candidates: Sequence[InputSets]) -> tuple[InputSets, Result] | None:
        results = check([replace_input_sets(item, candidate) for candidate in candidates])
        return _find_same_failure(candidates, results, failure)

    while time.monotonic() < deadline:
        batches = _batch_candidates(_list_smaller_candidates(input_sets))
        failing_pair = next(filter(None, map(find_first_failing, batches)), None)
        if failing_pair is None:
            break
        input_sets, failure = failing_pair
    return find_first_failing(list(_iterate_simpler_values(input_sets))) or (input_sets, failure)


def _batch_candidates(candidates: list[InputSets]) -> Iterator[list[InputSets]]:
    """Yield copies of `candidates`, smallest first, in batches of limited count and byte size."""
    batch: list[InputSets] = []
    for candidate in sorted(candidates, key=_count_elements):
        if batch and (
            len(batch) >= 24
            or 8 * sum(map(_count_elements, [*batch, candidate])) > _MAX_BATCH_BYTES
        ):
            yield batch
            batch = []
        # Clone, because pickling a view serializes its whole storage.
        batch.append([tuple(x.clone() for x in inputs) for inputs in candidate])
    yield batch


def _count_elements(input_sets: InputSets) -> int:
    return sum(x.numel() for inputs in input_sets for x in inputs)


def _list_smaller_candidates(input_sets: InputSets) -> list[InputSets]:
    subsets: list[InputSets] = [input_sets[:1]] if len(input_sets) > 1 else []
    subsets += [[input_sets[0], other] for other in input_sets[1:]] if len(input_sets) > 2 else []
    return subsets + [
        [_apply_slice(inputs, input_slice) for inputs in input_sets]
        for input_slice in _list_slices(input_sets)
    ]


def _list_slices(input_sets: InputSets) -> list[InputSlice]:
    """Return the slices to try on each static axis.

    An axis is sliced alone, together with the axes that it broadcasts against, and together with
    the equally sized axes at the same index, such as the batch axes.
    """
    first_inputs = input_sets[0]
    sizes = {
        (index, axis): size
        for index, tensor in enumerate(first_inputs)
        for axis, size in enumerate(tensor.shape)
        if size > 1 and all(inputs[index].shape[axis] == size for inputs in input_sets)
    }
    slices: dict[InputSlice, None] = {}
    for (index, axis), size in sizes.items():
        same_size_axes = [key for key, other_size in sizes.items() if other_size == size]
        negative_axis = axis - first_inputs[index].ndim
        groups = (
            tuple(
                key for key in same_size_axes if key[1] - first_inputs[key[0]].ndim == negative_axis
            ),
            tuple(key for key in same_size_axes if key[1] == axis),
            ((index, axis),),
        )
        lengths = {1, 2, size // 16, size // 4, size // 2, size - 2, size - 1}
        ranges = [(0, length) for length in lengths if 0 < length < size]
        ranges += [(size // 2, size), (1, size)]
        slices |= {(group, start, stop): None for group in groups for start, stop in ranges}
    return list(slices)


def _apply_slice(inputs: Tensors, input_slice: InputSlice) -> Tensors:
    input_axes, start, stop = input_slice
    axes = dict(input_axes)
    return tuple(
        x.narrow(axes[index], start, stop - start) if index in axes else x
        for index, x in enumerate(inputs)
    )


def _iterate_simpler_values(input_sets: InputSets) -> Iterator[InputSets]:
    """Yield `input_sets` with simpler floats, simplest first.

    Integer tensors are unchanged, because they may be indices.
    """
    transforms: list[Callable[[torch.Tensor], torch.Tensor]] = [
        torch.ones_like,
        lambda x: torch.arange(1, x.numel() + 1).reshape(x.shape).to(x.dtype),
        lambda x: torch.where(x.isfinite(), 1, x),
        torch.round,
        lambda x: (x * 8).round() / 8,
    ]
    for transform in transforms:
        yield [
            tuple(transform(x) if x.is_floating_point() else x for x in inputs)
            for inputs in input_sets
        ]
