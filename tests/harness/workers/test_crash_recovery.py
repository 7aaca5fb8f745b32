"""`attribute_failure` on synthetic chunk progress, with no worker processes."""

import signal
from collections import Counter
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opparity.compare.status import Stage, Status, make_failure
from opparity.core.items import WorkItem
from opparity.core.targets import Target
from opparity.workers.chunks import Chunk
from opparity.workers.crash_recovery import ChunkProgress, attribute_failure
from opparity.workers.protocol import StageStarted
from opparity.workers.worker import TIMED_OUT, WorkerExit
from opparity.workers.worker_main import OUT_OF_MEMORY_EXIT_CODE

ITEMS = [WorkItem(f"op/{i}", "cases.py", 0, str) for i in range(20)]
TARGETS = (Target(), Target(opset=18), Target(runtime="reference"))
TIMEOUT = 7.5

SIGFPE = WorkerExit(-signal.SIGFPE)
SIGSEGV = WorkerExit(-signal.SIGSEGV)
SIGKILL = WorkerExit(-signal.SIGKILL)
SIGTERM = WorkerExit(-signal.SIGTERM)
OUT_OF_MEMORY = WorkerExit(OUT_OF_MEMORY_EXIT_CODE)


def make_stage_event(
    item_index, targets=TARGETS, stage=Stage.RUNTIME, prior_failure=None, **fields
):
    return StageStarted(stage, item_index, targets, prior_failure, fields)


def fail_chunk(chunk, stage_event, worker_exit, completed=()):
    """Return the results and the retry chunks for a worker that exits during `stage_event`."""
    progress = ChunkProgress(chunk, 0.0, current_stage=stage_event, completed=set(completed))
    return attribute_failure(progress, worker_exit, ITEMS, TIMEOUT)


def count_pairs(chunks):
    return Counter(pair for chunk in chunks for pair in product(chunk.item_indices, chunk.targets))


@pytest.mark.parametrize(
    ("worker_exit", "attempt_count", "is_exclusive", "status", "fragment"),
    [
        (TIMED_OUT, 1, False, Status.TIMEOUT, "7.5 s"),
        (SIGFPE, 1, False, Status.CRASH, "SIGFPE"),
        (SIGSEGV, 2, False, Status.CRASH, "SIGSEGV"),
        (WorkerExit(3), 2, False, Status.CRASH, "exit status 3"),
        (OUT_OF_MEMORY, 2, True, Status.CRASH, "memory"),
        (SIGTERM, 3, False, Status.CRASH, "SIGTERM"),
        (SIGKILL, 3, True, Status.CRASH, "SIGKILL"),
    ],
)
def test_the_attempt_count_depends_on_how_the_worker_exits(
    worker_exit, attempt_count, is_exclusive, status, fragment
):
    chunk, stage_event = Chunk([5], [Target()]), make_stage_event(0)
    for crash_count in range(1, attempt_count):
        results, (chunk,) = fail_chunk(chunk, stage_event, worker_exit)
        assert results == []
        assert chunk == Chunk([5], [Target()], crash_count, is_exclusive)
    [(index, result)], retry_chunks = fail_chunk(chunk, stage_event, worker_exit)
    assert (index, result.case, result.target) == (5, "op/5", Target())
    assert (result.status, result.stage) == (status, Stage.RUNTIME)
    assert fragment in result.detail
    assert retry_chunks == []


def test_only_the_item_in_progress_is_retried_with_a_higher_crash_count():
    results, retry_chunks = fail_chunk(Chunk([9, 4, 7], TARGETS), make_stage_event(1), SIGKILL)
    assert results == []
    assert retry_chunks[0] == Chunk([4], list(TARGETS), crash_count=1, is_exclusive=True)
    assert count_pairs(retry_chunks[1:]) == Counter(product([9, 7], TARGETS))
    assert not any(chunk.crash_count or chunk.is_exclusive for chunk in retry_chunks[1:])


@pytest.mark.parametrize("worker_exit", [OUT_OF_MEMORY, SIGKILL, SIGTERM])
def test_every_target_of_an_exclusive_retry_is_requeued_as_exclusive(worker_exit):
    chunk = Chunk([5], TARGETS, crash_count=1, is_exclusive=True)
    _, retry_chunks = fail_chunk(chunk, make_stage_event(0, TARGETS[:1]), worker_exit)
    assert retry_chunks[-1] == Chunk((5,), TARGETS[1:], crash_count=1, is_exclusive=True)
    assert all(chunk.is_exclusive for chunk in retry_chunks)


def test_only_the_targets_of_the_stage_get_a_result():
    stage_event = make_stage_event(0, TARGETS[1:2], model_opset=18, rule="npu")
    [(_, result)], retry_chunks = fail_chunk(Chunk([5], TARGETS), stage_event, TIMED_OUT)
    assert (result.target, result.model_opset, result.rule) == (TARGETS[1], 18, "npu")
    assert count_pairs(retry_chunks) == Counter(product([5], TARGETS[::2]))


@pytest.mark.parametrize("worker_exit", [TIMED_OUT, SIGFPE, SIGSEGV])
@pytest.mark.parametrize("stage_event", [make_stage_event(None, stage=Stage.EXPORT), None])
def test_a_failure_in_a_shared_stage_or_outside_any_stage_splits_the_chunk(
    stage_event, worker_exit
):
    results, retry_chunks = fail_chunk(Chunk(range(8), TARGETS), stage_event, worker_exit)
    assert results == []
    assert retry_chunks == [Chunk((i, i + 1), TARGETS) for i in (0, 2, 4, 6)]


def test_a_shared_stage_of_a_single_item_chunk_is_attributed_to_that_item():
    stage_event = make_stage_event(None, stage=Stage.EXPORT)
    [(index, result)], retry_chunks = fail_chunk(Chunk([5], [Target()]), stage_event, SIGFPE)
    assert (index, result.status, result.stage) == (5, Status.CRASH, Stage.EXPORT)
    assert retry_chunks == []


def test_completed_pairs_are_neither_reported_nor_requeued():
    completed = [*product([9], TARGETS), (4, TARGETS[0]), (7, TARGETS[2])]
    chunk = Chunk([9, 4, 7], TARGETS)
    results, retry_chunks = fail_chunk(chunk, make_stage_event(1), SIGFPE, completed)
    assert [(index, result.target) for index, result in results] == list(product([4], TARGETS[1:]))
    assert retry_chunks == [Chunk((7,), TARGETS[:2])]


@pytest.mark.parametrize(("worker_exit", "fragment"), [(SIGFPE, "SIGFPE"), (TIMED_OUT, "timeout")])
def test_a_prior_failure_takes_precedence_over_the_exit(worker_exit, fragment):
    prior_failure = make_failure(Status.INVALID_MODEL, Stage.CHECKER, "bad graph", "checker log")
    stage_event = make_stage_event(0, prior_failure=prior_failure)
    [(_, result)], _ = fail_chunk(Chunk([5], [Target()]), stage_event, worker_exit)
    assert (result.status, result.stage) == (Status.INVALID_MODEL, Stage.CHECKER)
    assert (result.cause, result.log) == ("bad graph", "checker log")
    assert fragment in result.detail


@given(st.data(), st.sampled_from([TIMED_OUT, SIGFPE, SIGSEGV, SIGKILL, OUT_OF_MEMORY]))
def test_every_unfinished_pair_is_reported_or_requeued_exactly_once(data, worker_exit):
    def draw_subset(values, min_size=1):
        return data.draw(st.lists(st.sampled_from(values), min_size=min_size, unique=True))

    indices, targets = draw_subset(range(len(ITEMS))), draw_subset(TARGETS)
    pairs = list(product(indices, targets))
    completed = draw_subset(pairs, min_size=0)
    item_index = data.draw(st.none() | st.integers(0, len(indices) - 1))
    stage_event = data.draw(
        st.sampled_from([make_stage_event(item_index, draw_subset(targets)), None])
    )
    chunk = Chunk(indices, targets, crash_count=data.draw(st.integers(0, 2)))

    results, retry_chunks = fail_chunk(chunk, stage_event, worker_exit, completed)

    reported = Counter((index, result.target) for index, result in results)
    assert reported + count_pairs(retry_chunks) + Counter(completed) == Counter(pairs)
    assert all(result.case == ITEMS[index].id for index, result in results)
    assert len({index for index, _ in results}) <= 1
    assert all(chunk.item_indices and chunk.targets for chunk in retry_chunks)
