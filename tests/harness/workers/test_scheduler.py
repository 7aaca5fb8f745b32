"""`Backlog` on synthetic items, and `Scheduler` on real worker processes with a scripted task."""

import importlib
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opparity.compare.status import Stage, Status
from opparity.core.errors import OpparityError
from opparity.core.items import IsolationGroup, WorkItem
from opparity.core.targets import Target
from opparity.workers import scheduler as scheduler_module
from opparity.workers.chunks import Backlog, Chunk
from opparity.workers.pool import WorkerPool
from opparity.workers.scheduler import Scheduler

MIB = 2**20
MAX_CHUNK_BYTES = 320 * MIB
TARGETS = (Target(), Target(opset=18))


def make_item(item_id, group="default", input_bytes=0, **fields):
    return WorkItem(item_id, "", input_bytes, str, isolation_group=IsolationGroup(group), **fields)


def make_backlog(items, export_seconds=0.0):
    task = SimpleNamespace(estimate_seconds=lambda target: export_seconds)
    return Backlog(task, items, TARGETS)


def take_all_chunks(backlog, worker_count):
    chunks = []
    while backlog:
        chunks.append(backlog.take_chunk(worker_count))
        assert chunks[-1].item_indices
    return chunks


work_items = st.builds(
    make_item,
    item_id=st.just("item"),
    group=st.sampled_from("abc"),
    input_bytes=st.sampled_from([0, MIB, 30 * MIB, 200 * MIB, 400 * MIB]),
    weight_bytes=st.sampled_from([0, 0, 150 * MIB]),
    export_key=st.sampled_from(["", "first", "second"]),
    build_shape_only=st.sampled_from([None, None, str]),
)


@given(st.lists(work_items, max_size=40), st.sampled_from([0.0, 0.01, 0.7]), st.integers(1, 8))
def test_chunks_partition_the_items_within_one_group_and_the_byte_limit(
    items, export_seconds, worker_count
):
    chunks = take_all_chunks(make_backlog(items, export_seconds), worker_count)
    indices = [index for chunk in chunks for index in chunk.item_indices]
    assert sorted(indices) == list(range(len(items)))
    for chunk in chunks:
        chunk_items = [items[index] for index in chunk.item_indices]
        resident_bytes = sum(item.nbytes for item in chunk_items if not item.build_shape_only)
        assert len({item.isolation_group for item in chunk_items}) == 1
        assert resident_bytes <= MAX_CHUNK_BYTES or len(chunk_items) == 1
        assert chunk.targets == TARGETS


def test_shape_only_items_do_not_count_toward_the_byte_limit():
    for build_shape_only, expected_chunk_count in ((None, 2), (str, 1)):
        items = [make_item("item", input_bytes=200 * MIB, build_shape_only=build_shape_only)] * 2
        assert len(take_all_chunks(make_backlog(items), 1)) == expected_chunk_count


def test_items_that_share_an_export_stay_in_one_chunk():
    items = [make_item("item", export_key=key) for key in "aaabbb"]
    chunks = take_all_chunks(make_backlog(items, export_seconds=60), 2)
    assert [chunk.item_indices for chunk in chunks] == [[0, 1, 2], [3, 4, 5]]


def test_the_largest_items_are_scheduled_first():
    items = [make_item("item", input_bytes=size * MIB) for size in (1, 50, 7)]
    chunks = take_all_chunks(make_backlog(items), 1)
    assert [index for chunk in chunks for index in chunk.item_indices] == [1, 2, 0]


def test_a_requeued_chunk_is_returned_unchanged_before_new_chunks():
    backlog = make_backlog([make_item("first", "a"), make_item("second", "b")])
    retry_chunk = Chunk(backlog.take_chunk(1).item_indices, TARGETS[:1], 1, is_exclusive=True)
    backlog.requeue([retry_chunk])
    assert take_all_chunks(backlog, 1) == [retry_chunk, Chunk([1], TARGETS)]


@pytest.fixture(scope="module")
def task_class():
    """`ScriptedTask`, imported from a `sys.path` entry that the fork server inherits."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(Path(__file__).parent)
        yield importlib.import_module("scripted_task").ScriptedTask


@pytest.fixture
def task(task_class, tmp_path):
    return task_class(tmp_path / "log")


@pytest.fixture(scope="module")
def shared_pool(task_class):
    with closing(WorkerPool()) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool, monkeypatch):
    """Yield a pool with no workers, with enough simulated memory not to limit their count."""
    monkeypatch.setattr(scheduler_module, "get_available_bytes", lambda: 64 * 2**30)
    yield shared_pool
    shared_pool.stop_workers()


def run_items(pool, task, items, jobs=2, timeout=60):
    """Return the results by item id, after checking that each item and target has exactly one."""
    scheduler = Scheduler(pool, task, items, TARGETS, jobs, timeout)
    results_by_id = {item.id: [] for item in items}
    for index, result in scheduler.iterate_results():
        assert result.case == items[index].id
        results_by_id[result.case].append(result)
    for results in results_by_id.values():
        assert len(results) == len(TARGETS)
        assert {result.target for result in results} == set(TARGETS)
    return results_by_id


def get_statuses(results_by_id):
    return {result.status for results in results_by_id.values() for result in results}


@pytest.mark.parametrize("jobs", [1, 3])
def test_each_item_runs_once_and_no_worker_serves_two_isolation_groups(pool, task, jobs):
    items = [make_item(f"pass/{i}", group=str(i % 4)) for i in range(40)]
    results_by_id = run_items(pool, task, items, jobs)
    assert get_statuses(results_by_id) == {Status.PASS}
    assert [task.count_attempts(item.id) for item in items] == [1] * len(items)
    # The detail of a passing result is the worker's pid.
    assignments = {(results_by_id[item.id][0].detail, item.isolation_group) for item in items}
    assert len(assignments) == len({pid for pid, _ in assignments})


@pytest.mark.parametrize(
    ("behavior", "status", "stage", "fragment", "attempt_count"),
    [
        ("segfault", Status.CRASH, Stage.RUNTIME, "SIGSEGV", 2),
        ("exit", Status.CRASH, Stage.RUNTIME, "exit status 0", 2),
        ("hang", Status.TIMEOUT, Stage.RUNTIME, " 1 s", 1),
        ("abort-shared-stage", Status.CRASH, Stage.EXPORT, "SIGABRT", 0),
    ],
)
def test_a_worker_failure_affects_only_the_item_that_caused_it(
    pool, task, behavior, status, stage, fragment, attempt_count
):
    failing_id = f"{behavior}/0"
    items = [make_item(f"pass/{i}") for i in range(8)]
    items.insert(3, make_item(failing_id))
    results_by_id = run_items(pool, task, items, timeout=1 if behavior == "hang" else 60)
    for result in results_by_id.pop(failing_id):
        assert (result.status, result.stage) == (status, stage)
        assert fragment in result.detail
    assert task.count_attempts(failing_id) == attempt_count
    assert get_statuses(results_by_id) == {Status.PASS}
    assert [task.count_attempts(item_id) for item_id in results_by_id] == [1] * 8


def test_a_crash_that_does_not_repeat_is_retried_and_passes(pool, task):
    items = [make_item(item_id) for item_id in ("pass/0", "segfault-once/0", "pass/1")]
    assert get_statuses(run_items(pool, task, items)) == {Status.PASS}
    assert [task.count_attempts(item.id) for item in items] == [1, 2, 1]


def test_the_retry_of_an_out_of_memory_item_runs_exclusively(pool, task):
    """The first attempt waits for `slow/0` to start, so ordinary chunks must run concurrently."""
    item_ids = ["oom-once/0", "slow/0", "pass/0", "pass/1"]
    items = [make_item(item_id, group=item_id) for item_id in item_ids]
    assert get_statuses(run_items(pool, task, items)) == {Status.PASS}
    log = task.read_log()
    log.remove("start oom-once/0")  # The first attempt, which has no `end` line.
    retry_index = log.index("start oom-once/0")
    assert log[retry_index + 1] == "end oom-once/0"
    for item_id in item_ids[1:]:
        has_started = log.index(f"start {item_id}") < retry_index
        has_ended = log.index(f"end {item_id}") < retry_index
        assert has_started == has_ended


def test_an_item_that_always_runs_out_of_memory_has_no_result(pool, task):
    items = [make_item("oom/0"), make_item("pass/0")]
    scheduler = Scheduler(pool, task, items, TARGETS, jobs=2, timeout=60)
    assert [result.case for _, result in scheduler.iterate_results()] == ["pass/0"] * len(TARGETS)
    assert set(scheduler.out_of_memory_ids) == {"oom/0"}


def test_a_few_startup_failures_affect_no_item(pool, task_class, tmp_path):
    task = task_class(tmp_path / "log", startup_crash_count=6)
    assert get_statuses(run_items(pool, task, [make_item("pass/0")], jobs=1)) == {Status.PASS}
    assert task.count_attempts("prepare") == 6


def test_repeated_startup_failures_raise_an_error(pool, task_class, tmp_path):
    task = task_class(tmp_path / "log", startup_crash_count=20)
    with pytest.raises(OpparityError, match="exit status 3"):
        run_items(pool, task, [make_item("pass/0")], jobs=1)
    assert task.read_log() == ["start prepare"] * 7


def test_an_exception_in_the_task_raises_an_error_with_its_traceback(pool, task):
    with pytest.raises(OpparityError, match="KeyError: 'raise/0'"):
        run_items(pool, task, [make_item("raise/0")])
