"""Attribution of a worker's crash or timeout to the case that caused it, and retry of the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from math import ceil

from opparity.compare.status import Status, Verdict, add_run_outcome, make_failure
from opparity.core.grouping import group_by
from opparity.core.items import WorkItem
from opparity.core.results import Result
from opparity.core.targets import Target
from opparity.workers.chunks import Chunk
from opparity.workers.memory import count_oom_kills
from opparity.workers.protocol import StageStarted
from opparity.workers.worker import TIMED_OUT, WorkerExit

_SPLIT_COUNT = 4
"""The unfinished items that have the same pending targets are split into this many chunks."""


@dataclass
class ChunkProgress:
    """The scheduler's record of a worker's progress through its chunk."""

    chunk: Chunk
    deadline: float
    """The `time.monotonic()` value at which the worker times out."""
    has_started: bool = False
    """Whether the worker has started up and has been sent the chunk."""
    current_stage: StageStarted | None = None
    """The stage in progress. None before the first stage, and between a result and the next."""
    completed: set[tuple[int, Target]] = field(default_factory=set)
    """The (index in the run, target) pairs that have a result."""
    oom_kill_count: int = field(default_factory=count_oom_kills)
    """The system's count of OOM kills when the chunk was assigned."""


def attribute_failure(
    progress: ChunkProgress, worker_exit: WorkerExit, items: Sequence[WorkItem], timeout: float
) -> tuple[list[tuple[int, Result]], list[Chunk]]:
    """Decide the results and the retries for a chunk whose worker crashed or timed out.

    The failure is attributed to the item and targets of the current stage. They get a `crash` or
    `timeout` result after `get_max_attempts` attempts, and until then are retried in a chunk of
    their own. A failure outside any stage, or in a stage that several items share, is attributed
    to no item. Every pair of item and target that is not completed appears exactly once in the
    return value.

    Args:
        progress: The state of the chunk when the worker exited.
        worker_exit: How the worker exited.
        items: All items of the run.
        timeout: The stage timeout in seconds, for the result's detail.

    Returns:
        The results, each with its index in `items`, and the chunks to requeue.
    """
    chunk, stage_event = progress.chunk, progress.current_stage
    pending_by_index = {
        index: [target for target in chunk.targets if (index, target) not in progress.completed]
        for index in chunk.item_indices
    }
    results, retry_chunks = [], []
    if stage_event is not None and (
        stage_event.item_index is not None or len(chunk.item_indices) == 1
    ):
        index = chunk.item_indices[stage_event.item_index or 0]
        failed_targets = [
            target for target in stage_event.targets if target in pending_by_index[index]
        ]
        pending_by_index[index] = [
            target for target in pending_by_index[index] if target not in failed_targets
        ]
        if chunk.crash_count + 1 >= get_max_attempts(worker_exit):
            verdict = _make_exit_verdict(stage_event, worker_exit, timeout)
            results = [
                (index, items[index].make_result(target, verdict, **stage_event.result_fields))
                for target in failed_targets
            ]
        elif failed_targets:
            is_exclusive = chunk.is_exclusive or worker_exit.may_be_out_of_memory
            retry_chunks.append(Chunk([index], failed_targets, chunk.crash_count + 1, is_exclusive))
    pending_indices = filter(pending_by_index.get, pending_by_index)
    for targets, indices in group_by(pending_indices, lambda i: tuple(pending_by_index[i])).items():
        # Splitting isolates the item that crashes a shared stage. It also limits the exports lost
        # to the next crash, which is likely because adjacent items are similar.
        batches = batched(indices, ceil(len(indices) / _SPLIT_COUNT), strict=False)
        retry_chunks += [replace(chunk, item_indices=batch, targets=targets) for batch in batches]
    return results, retry_chunks


def get_max_attempts(worker_exit: WorkerExit) -> int:
    """Return how many workers must exit like this on a case to make it `crash` or `timeout`."""
    if worker_exit == TIMED_OUT or worker_exit.cause == "SIGFPE":
        return 1
    # SIGKILL and SIGTERM are often external and hit every worker. A segfault may result from
    # memory that an earlier case corrupted.
    return 3 if worker_exit.cause in ("SIGKILL", "SIGTERM") else 2


def _make_exit_verdict(
    stage_event: StageStarted, worker_exit: WorkerExit, timeout: float
) -> Verdict:
    if worker_exit == TIMED_OUT:
        status, message = Status.TIMEOUT, f"timed out after {timeout:g} s"
    else:
        status, message = Status.CRASH, f"the process terminated with {worker_exit.cause}"
    verdict = make_failure(status, stage_event.stage, f"{message}, in stage: {stage_event.stage}")
    return (
        verdict
        if stage_event.prior_failure is None
        else add_run_outcome(stage_event.prior_failure, verdict)
    )
