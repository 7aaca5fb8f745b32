"""The case ids of the built-in suites. An id fully determines its case."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import compress, cycle
from random import Random

from opparity.models.catalog import validity
from opparity.models.catalog.documented import DOCUMENTED
from opparity.models.families import FAMILIES, FAMILY_BY_OP
from opparity.models.ids import format_id, strip_data_key

SUITES = ("documented", *FAMILIES, "all", "random")

# These families share one random stream. `_SHARED_STREAM_WEIGHT` is that stream's weight in the
# `random` suite, on the scale of `Family.random_weight`.
_SHARED_FAMILY_WEIGHTS = {"elementwise": 5, "pooling": 4, "sampling": 1}
_SHARED_STREAM_WEIGHT = 9


def get_suite_ids(suite: str, op_filter: Callable[[str], bool] = lambda op: True) -> dict[str, str]:
    """Return the case ids of a fixed suite, each mapped to the name of the suite that defines it.

    Args:
        suite: `documented`, `all` or the name of a family.
        op_filter: Returns whether to include an op's cases. It does not filter `documented`.
    """
    ids = dict.fromkeys(DOCUMENTED if suite in ("documented", "all") else (), "documented")
    for op, family in FAMILY_BY_OP.items():
        if suite in (family, "all") and op_filter(op):
            ids |= dict.fromkeys(_list_valid_ids(op), family)
    return ids


@cache
def _list_valid_ids(op: str) -> list[str]:
    groups = _group_candidates(op)
    is_valid = validity.get_validity(op, list(groups))
    return [case_id for group in compress(groups.values(), is_valid) for case_id in group]


def _group_candidates(op: str) -> dict[str, list[str]]:
    """Group the candidate ids of `op` that share an export, keyed by each group's first id."""
    groups: dict[str, dict[str, None]] = {}
    for params in FAMILIES[FAMILY_BY_OP[op]].list_candidates(op):
        case_id = format_id(op, params)
        groups.setdefault(strip_data_key(case_id), {})[case_id] = None
    return {next(iter(group)): list(group) for group in groups.values()}


def generate_validity_text() -> str:
    """Generate the content of `validity.txt` by running the first case of every group."""
    return "".join(validity.format_line(op, list(_group_candidates(op))) for op in FAMILY_BY_OP)


def generate_random_ids(seed: int) -> Iterator[str]:
    """Return an infinite iterator over the ids of valid random cases.

    Each id has a `seed` key, which distinguishes it from the fixed cases and other random cases.
    Each family outside `_SHARED_FAMILY_WEIGHTS` has a separate random stream, and the streams are
    interleaved round-robin. A new family therefore only inserts cases into the sequence for `seed`.
    """
    shared_stream = _generate_stream(Random(seed), _SHARED_FAMILY_WEIGHTS)
    streams = [shared_stream] * _SHARED_STREAM_WEIGHT
    for name, family in FAMILIES.items():
        if name not in _SHARED_FAMILY_WEIGHTS:
            streams += [
                _generate_stream(Random(f"{seed} {name}"), {name: 1})
            ] * family.random_weight
    return map(next, cycle(streams))


def _generate_stream(rng: Random, weights: dict[str, int]) -> Iterator[str]:
    """Yield valid random ids indefinitely. `weights` maps family names to relative frequencies."""
    from opparity.models.catalog.builder import is_valid_call

    while True:
        (name,) = rng.choices(list(weights), list(weights.values()))
        op = rng.choice(list(FAMILIES[name].ops))
        case_id = format_id(
            op, {**FAMILIES[name].draw_params(op, rng), "seed": rng.randrange(10**9)}
        )
        if is_valid_call(case_id):
            yield case_id
