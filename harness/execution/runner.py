"""The runner, which executes work items on a pool and returns their results in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from opparity.core.errors import OpparityError
from opparity.core.items import WorkItem
from opparity.core.results import Result
from opparity.core.settings import DEFAULT_TIMEOUT, can_fork
from opparity.core.targets import Target
from opparity.execution.caller import prepare_forks, work_in_process
from opparity.workers.chunks import Backlog
from opparity.workers.pool import WorkerPool
from opparity.workers.protocol import EventReporter, ResultReady, Task
from opparity.workers.scheduler import Scheduler, run_task


class RunInterruptedError(KeyboardInterrupt):
    """A Ctrl-C during a run. `results` holds the results received before it."""

    def __init__(self, results: list[Result]) -> None:
        super().__init__()
        self.results = results


class IncompleteRunError(OpparityError):
    """A run in which some cases have no result. `results` holds those of the other cases."""

    def __init__(self, message: str, results: list[Result]) -> None:
        super().__init__(message)
        self.results = results


@dataclass(frozen=True)
class Runner:
    """A worker pool, with the targets, worker limit and stage timeout to run tasks with.

    Raises:
        ValueError: `jobs` is less than 1, or `timeout` is not positive.
    """

    pool: WorkerPool
    targets: Sequence[Target]
    jobs: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    on_progress: Callable[[int, int], None] = lambda done_count, total_count: None
    """Called after each result with the completed and total result counts."""

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise ValueError(f"jobs must be at least 1, got {self.jobs}")
        if not self.timeout > 0:  # Also rejects NaN.
            raise ValueError(f"timeout must be greater than 0 seconds, got {self.timeout}")

    def run(self, task: Task, items: Sequence[WorkItem]) -> list[Result]:
        """Run `task`, and return one result per item and target, ordered by item and then target.

        Raises:
            IncompleteRunError: A case ran out of memory even with no other case running.
            OpparityError: A worker reported an error, or workers could not start.
            RunInterruptedError: The user pressed Ctrl-C.
        """
        target_count = len(self.targets)
        target_indices = {target: index for index, target in enumerate(self.targets)}
        slots: list[Result | None] = [None] * (len(items) * target_count)
        done_counter = count(1)

        def store_result(indices: Sequence[int], index: int, result: Result) -> None:
            slots[indices[index] * target_count + target_indices[result.target]] = result
            self.on_progress(next(done_counter), len(slots))

        caller_indices = [
            index for index, item in enumerate(items) if item.isolation_group.runs_in_caller
        ]
        local_indices = [] if can_fork() else caller_indices
        worker_indices = sorted(set(range(len(items))) - set(local_indices))
        try:
            if local_indices:
                self._run_in_process(
                    task, [items[i] for i in local_indices], partial(store_result, local_indices)
                )
            elif caller_indices:
                prepare_forks(self.pool, task, self.targets)
            run_options = self.targets, self.jobs, self.timeout
            scheduler = Scheduler(self.pool, task, [items[i] for i in worker_indices], *run_options)
            for index, result in scheduler.iterate_results():
                store_result(worker_indices, index, result)
        except KeyboardInterrupt:
            self.pool.close()
            raise RunInterruptedError([result for result in slots if result]) from None
        results = [result for result in slots if result]
        if case_ids := ", ".join(dict.fromkeys(scheduler.out_of_memory_ids)):
            message = f"Out of memory in {case_ids}, even with no other case running"
            raise IncompleteRunError(f"{message}: use smaller inputs or more memory.", results)
        assert len(results) == len(slots), "a worker did not report a result for every case"
        return results

    def _run_in_process(
        self, task: Task, items: Sequence[WorkItem], store_result: Callable[[int, Result], None]
    ) -> None:
        from opparity.models.tracing.state import snapshot_reachable

        def handle_event(indices: Sequence[int], event: object) -> None:
            if isinstance(event, ResultReady):
                store_result(indices[event.item_index], event.result)

        backlog = Backlog(task, items, self.targets)
        ops = [getattr(item.build(item.id), "op", None) for item in items]
        with work_in_process(self.timeout), snapshot_reachable(ops):
            while backlog:
                indices = backlog.take_chunk(1).item_indices
                reporter = EventReporter(partial(handle_event, indices))
                run_task(task, [items[index] for index in indices], self.targets, reporter)
