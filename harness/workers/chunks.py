"""Division of work into chunks that amortize the fixed cost of an export and fit in memory."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opparity.core.items import WorkItem
from opparity.core.targets import Target
from opparity.workers.protocol import Task

_MIN_CHUNK_SECONDS, _MAX_CHUNK_SECONDS = 0.35, 5.0
_RESERVE_FRACTION = 0.2
"""The fraction of the work that is deferred to the next round, to absorb estimation errors."""
_MAX_CHUNK_BYTES = 320 * 2**20
_SECONDS_PER_BYTE = 3e-9
_SECONDS_PER_CASE = 1e-3


@dataclass(frozen=True)
class Chunk:
    """The items that are sent to one worker at once. All are in the same isolation group."""

    item_indices: Sequence[int]
    """Indices into the run's list of items."""
    targets: Sequence[Target]
    crash_count: int = 0
    """For an item that is retried in a chunk of its own, how many workers it has crashed."""
    is_exclusive: bool = False
    """Whether no other chunk may run concurrently, after a possible out-of-memory exit."""

    def count_bytes(self, items: Sequence[WorkItem]) -> int:
        """Return the peak size of the inputs and weights that a worker holds for this chunk."""
        sizes = [items[index].nbytes for index in self.item_indices]
        return max(*sizes, min(sum(sizes), _MAX_CHUNK_BYTES))


class Backlog:
    """The queue of work that is not assigned to a worker. It is falsy when empty."""

    def __init__(self, task: Task, items: Sequence[WorkItem], targets: Sequence[Target]) -> None:
        self._items, self._targets = items, targets
        self._requeued: deque[Chunk] = deque()
        self._round_budgets: list[float] = []
        """The budget in seconds of each chunk that remains in the current round."""
        # Sort by isolation group, then largest first, so that no large case delays the end.
        group_ranks = {
            group: rank
            for rank, group in enumerate(dict.fromkeys(item.isolation_group for item in items))
        }
        sort_keys = [(group_ranks[item.isolation_group], -(item.nbytes // 2**20)) for item in items]
        sorted_indices = sorted(range(len(items)), key=sort_keys.__getitem__)
        # Targets that differ only in their runtime share a model.
        seconds_by_export = {
            (target.exporter, target.opset): task.estimate_seconds(target) for target in targets
        }
        export_seconds = sum(seconds_by_export.values())
        self._pending: deque[tuple[int, float]] = deque()
        previous_key = ""
        for index in sorted_indices:
            item = items[index]
            shares_export = item.export_key and item.export_key == previous_key
            cost_seconds = (
                _SECONDS_PER_CASE
                + item.nbytes * _SECONDS_PER_BYTE
                + (0 if shares_export else export_seconds * item.export_cost)
            )
            self._pending.append((index, cost_seconds))
            previous_key = item.export_key
        self._pending_seconds = sum(cost_seconds for _, cost_seconds in self._pending)

    def __bool__(self) -> bool:
        return bool(self._requeued or self._pending)

    def requeue(self, chunks: Iterable[Chunk]) -> None:
        """Queue `chunks` to be returned, unchanged, before any new chunk."""
        self._requeued.extend(chunks)

    def take_chunk(self, worker_count: int) -> Chunk:
        """Remove and return the next chunk. The backlog must not be empty.

        New chunks are sized in rounds of `worker_count`, and shrink from round to round so that the
        workers finish at about the same time. A chunk ends when its time budget is spent, or
        before an item that is in another isolation group or would exceed `_MAX_CHUNK_BYTES`. The
        time budget never separates adjacent items that share an export.
        """
        if self._requeued:
            return self._requeued.popleft()
        if not self._round_budgets:
            seconds_per_worker = self._pending_seconds / worker_count
            self._round_budgets = [_compute_budget(seconds_per_worker)] * worker_count
        budget_seconds = self._round_budgets.pop()
        indices: list[int] = []
        nbytes = 0
        while self._pending:
            index, cost_seconds = self._pending[0]
            item = self._items[index]
            shares_export = (
                indices
                and item.export_key
                and item.export_key == self._items[indices[-1]].export_key
            )
            # A shape-only case allocates its data only while it runs, so it does not add up.
            nbytes += 0 if item.build_shape_only else item.nbytes
            is_full = nbytes > _MAX_CHUNK_BYTES or (budget_seconds <= 0 and not shares_export)
            if indices and (
                is_full or item.isolation_group != self._items[indices[0]].isolation_group
            ):
                break
            self._pending.popleft()
            indices.append(index)
            budget_seconds -= cost_seconds
            self._pending_seconds -= cost_seconds
        return Chunk(indices, self._targets)


def _compute_budget(remaining_seconds: float) -> float:
    """Return the seconds of work for the next chunk of a worker with `remaining_seconds` left."""
    reserve_seconds = _RESERVE_FRACTION * remaining_seconds
    keeps_reserve = reserve_seconds >= _MIN_CHUNK_SECONDS
    budget_seconds = remaining_seconds - reserve_seconds if keeps_reserve else remaining_seconds
    return min(max(budget_seconds, _MIN_CHUNK_SECONDS), _MAX_CHUNK_SECONDS)
