"""Division of a selection into shards, to run on several machines."""

from collections.abc import Sequence

from opparity.core.items import WorkItem, compute_digest
from opparity.models.ids import strip_data_key

Shard = tuple[int, int]
"""I and N of `--shard I/N`. I is 1-based."""


def take_shard(items: Sequence[WorkItem], shard: Shard) -> list[WorkItem]:
    """Return the items in `shard`. The assignment depends only on the ids, not on their order.

    A case is assigned by hash, with linear probing when a shard is full. Shard sizes therefore
    differ by at most one, and adding a case moves few others. Cases that share an export have the
    same hash, so they stay together unless their shard fills up.
    """
    shard_number, shard_count = shard
    base_size, remainder = divmod(len(items), shard_count)
    capacities = [base_size + 1] * remainder + [base_size] * (shard_count - remainder)
    shard_ids = set()
    for digest, case_id in sorted(
        (compute_digest(strip_data_key(item.id)), item.id) for item in items
    ):
        shard_index = int(digest, 16) % shard_count
        while not capacities[shard_index]:
            shard_index = (shard_index + 1) % shard_count
        capacities[shard_index] -= 1
        if shard_index == shard_number - 1:
            shard_ids.add(case_id)
    return [item for item in items if item.id in shard_ids]


def compose_shards(outer: Shard, inner: Shard) -> Shard:
    """Return the shard of the whole selection that corresponds to shard `inner` of `outer`."""
    return (outer[0] - 1) * inner[1] + inner[0], outer[1] * inner[1]
