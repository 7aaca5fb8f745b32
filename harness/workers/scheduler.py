"""The scheduler, which assigns chunks to workers within CPU and memory limits and monitors them."""

import logging
import time
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.connection import wait

from loky import cpu_count

from opparity.core.errors import OpparityError
from opparity.core.items import WorkItem
from opparity.core.results import Result
from opparity.core.targets import Target
from opparity.workers.chunks import Backlog, Chunk
from opparity.workers.crash_recovery import ChunkProgress, attribute_failure
from opparity.workers.memory import count_oom_kills, get_available_bytes
from opparity.workers.pool import START_TIMEOUT, WorkerPool
from opparity.workers.protocol import (
    EventReporter,
    ResultReady,
    StageStarted,
    Task,
    WorkerFailed,
    WorkerIdle,
)
from opparity.workers.worker import TIMED_OUT, Worker, WorkerExit
from opparity.workers.worker_main import OUT_OF_MEMORY_EXIT_CODE

_logger = logging.getLogger(__name__)

_WORKER_BYTES = 800 * 2**20
"""The estimated memory of an idle worker. As much again is reserved for the cases that it runs."""
_MEMORY_MULTIPLIER = 6
"""A case's peak memory, with outputs and temporaries, as a multiple of its inputs and weights."""
_SHARED_STAGE_SECONDS_PER_CASE = 0.1
"""The time that each case adds to the timeout of a stage that a whole chunk shares."""
_MAX_STARTUP_FAILURES_PER_WORKER = 6


class Scheduler:
    """One run of `task` over all `items` and `targets`.

    `jobs` is the maximum number of workers, or None for one per core. Fewer are used if memory is
    low. `timeout` is in seconds, and applies to each stage of each case.
    """

    def __init__(
        self,
        pool: WorkerPool,
        task: Task,
        items: Sequence[WorkItem],
        targets: Sequence[Target],
        jobs: int | None,
        timeout: float,
    ) -> None:
        self._pool, self._task, self._items, self._timeout = pool, task, items, timeout
        self._backlog = Backlog(task, items, targets)
        self._busy_workers: dict[Worker, ChunkProgress] = {}
        self._startup_failure_count = 0
        """The number of consecutive workers that died outside any stage."""
        self.out_of_memory_ids: list[str] = []
        """The ids of cases with no result, which ran out of memory even when run exclusively."""
        available_bytes = get_available_bytes()
        group_bytes = max((item.isolation_group.nbytes for item in items), default=0)
        idle_worker_bytes = _WORKER_BYTES + group_bytes
        memory_worker_limit = available_bytes // (idle_worker_bytes + _WORKER_BYTES)
        self._max_workers = max(1, min(jobs or cpu_count(), memory_worker_limit))
        self._memory_budget = available_bytes - self._max_workers * idle_worker_bytes
        pool.warm_up(task, targets, starts_now=False)

    def iterate_results(self) -> Iterator[tuple[int, Result]]:
        """Yield each result as it arrives, with its item's index. Any exception closes the pool.

        Raises:
            OpparityError: A worker reports an error, times out outside any stage, or workers
                repeatedly die outside any stage.
        """
        try:
            while self._backlog or self._busy_workers:
                self._dispatch_chunks()
                self._wait_for_events()
                for worker in list(self._busy_workers):
                    yield from self._handle_events(worker)
        except BaseException:
            self._pool.close()
            raise

    def _wait_for_events(self) -> None:
        """Wait for an event from any worker or the earliest deadline, but at most one second."""
        deadline = min(progress.deadline for progress in self._busy_workers.values())
        wait_seconds = deadline - time.monotonic()
        wait([worker.connection for worker in self._busy_workers], min(max(wait_seconds, 0), 1))

    def _dispatch_chunks(self) -> None:
        while self._backlog and len(self._busy_workers) < self._max_workers:
            chunk = self._backlog.take_chunk(self._max_workers)
            if self._busy_workers and not self._can_start(chunk):
                self._backlog.requeue([chunk])
                return
            isolation_group = self._items[chunk.item_indices[0]].isolation_group
            idle_worker = self._pool.take_idle_worker(isolation_group)
            worker = idle_worker or self._pool.start_worker(isolation_group)
            self._busy_workers[worker] = ChunkProgress(chunk, self._compute_setup_deadline())
            if idle_worker:
                self._send_chunk(worker)

    def _can_start(self, chunk: Chunk) -> bool:
        """Return whether `chunk` may run concurrently with the chunks of the busy workers."""
        active_chunks = [chunk, *(progress.chunk for progress in self._busy_workers.values())]
        nbytes = sum(active_chunk.count_bytes(self._items) for active_chunk in active_chunks)
        has_exclusive_chunk = any(active_chunk.is_exclusive for active_chunk in active_chunks)
        return _MEMORY_MULTIPLIER * nbytes <= self._memory_budget and not has_exclusive_chunk

    def _send_chunk(self, worker: Worker) -> None:
        progress = self._busy_workers[worker]
        progress.has_started = True
        items = [self._items[index] for index in progress.chunk.item_indices]
        worker.send(partial(run_task, self._task, items, progress.chunk.targets))

    def _compute_setup_deadline(self) -> float:
        """Return the deadline for a worker that is starting up or is between stages."""
        return time.monotonic() + max(self._timeout, START_TIMEOUT)

    def _handle_events(self, worker: Worker) -> Iterator[tuple[int, Result]]:
        """Process the pending events of `worker`, and recover if it has died or timed out."""
        progress = self._busy_workers[worker]
        while worker in self._busy_workers:
            try:
                event = worker.receive() if worker.connection.poll() else None
            except EOFError, OSError:
                yield from self._recover_chunk(worker, worker.reap())
                return
            match event:
                case None:
                    if time.monotonic() > progress.deadline:
                        worker.stop()
                        yield from self._recover_chunk(worker, TIMED_OUT)
                    return
                case StageStarted(item_index=item_index):
                    shared_case_count = (
                        len(progress.chunk.item_indices) if item_index is None else 0
                    )
                    timeout = self._timeout + _SHARED_STAGE_SECONDS_PER_CASE * shared_case_count
                    progress.current_stage, progress.deadline = event, time.monotonic() + timeout
                case ResultReady(item_index, result):
                    progress.completed.add((progress.chunk.item_indices[item_index], result.target))
                    progress.current_stage, progress.deadline = None, self._compute_setup_deadline()
                    self._startup_failure_count = 0
                    yield progress.chunk.item_indices[item_index], result
                case WorkerIdle() if not progress.has_started:
                    self._send_chunk(worker)
                case WorkerIdle():
                    del self._busy_workers[worker]
                    self._pool.release_worker(worker)
                case WorkerFailed(message):
                    raise OpparityError(message)

    def _recover_chunk(
        self, worker: Worker, worker_exit: WorkerExit
    ) -> Iterator[tuple[int, Result]]:
        """Requeue a failed worker's unfinished items, and yield any crash or timeout results."""
        progress = self._busy_workers.pop(worker)
        self._startup_failure_count = (
            0 if progress.current_stage else self._startup_failure_count + 1
        )
        if worker_exit == TIMED_OUT and progress.current_stage is None:
            timeout = max(self._timeout, START_TIMEOUT)
            raise OpparityError(f"a worker timed out after {timeout:g} s before starting a case")
        if self._startup_failure_count > _MAX_STARTUP_FAILURES_PER_WORKER * self._max_workers:
            raise OpparityError(
                f"{self._startup_failure_count} consecutive workers died before starting a case "
                f"({worker_exit.cause}): use --log FILE or OPPARITY_LOG to see their output"
            )
        results, retry_chunks = attribute_failure(progress, worker_exit, self._items, self._timeout)
        _logger.info(
            "A worker exited (%s) during %s",
            "timeout" if worker_exit == TIMED_OUT else worker_exit.cause,
            progress.current_stage,
        )
        self._backlog.requeue(retry_chunks)
        was_oom_killed = (
            worker_exit.may_be_out_of_memory and count_oom_kills() > progress.oom_kill_count
        )
        if worker_exit.exit_code == OUT_OF_MEMORY_EXIT_CODE or was_oom_killed:
            self.out_of_memory_ids += [result.case for _, result in results]
        else:
            yield from results


def run_task(
    task: Task, items: Sequence[WorkItem], targets: Sequence[Target], reporter: EventReporter
) -> None:
    """Run `task` on the items of one chunk, reporting one result per item and target."""
    _logger.info("Starting a chunk: %s", dict(enumerate(item.id for item in items)))
    task.preload(targets)
    task.prepare(targets)
    task.run(items, targets, reporter)
