"""A cache of which candidate cases eager torch accepts, so that listing cases does not run them.

`validity.txt` has one line per op: its name, a checksum of its candidate ids, and a hexadecimal
bitmask with one bit per candidate. `make catalog` writes the file, and a test checks it against
eager torch.
"""

import re
import zlib
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from importlib.resources import files

_MIN_TORCH_VERSIONS = {"grid_sample": (2, 16), "grid_sampler_3d": (2, 16), "hardtanh": (2, 16)}
"""The torch version that an op's recorded bitmask requires. Older ones may reject some cases."""


def get_validity(op: str, candidates: Sequence[str]) -> list[bool]:
    """Return whether each of `candidates` is a valid call, running them on a cache miss."""
    bitmask = _load_bitmasks().get((op, _compute_checksum(candidates)))
    if bitmask is None or (
        op in _MIN_TORCH_VERSIONS and _is_torch_older_than(_MIN_TORCH_VERSIONS[op])
    ):
        bitmask = _compute_bitmask(candidates)
    return [bool(bitmask >> index & 1) for index in range(len(candidates))]


def format_line(op: str, candidates: Sequence[str]) -> str:
    """Run `candidates` with eager torch, and return the line of `validity.txt` for `op`."""
    return f"{op} {_compute_checksum(candidates)} {_compute_bitmask(candidates):x}\n"


def read_recorded_text() -> str:
    """Return the content of `validity.txt`."""
    return files("opparity.models.catalog").joinpath("validity.txt").read_text()


@cache
def _load_bitmasks() -> dict[tuple[str, str], int]:
    """Return the recorded bitmasks, keyed by op name and checksum."""
    lines = map(str.split, read_recorded_text().splitlines())
    return {(op, checksum): int(bitmask, 16) for op, checksum, bitmask in lines}


def _is_torch_older_than(release: tuple[int, int]) -> bool:
    versions = (distribution.version for distribution in metadata.distributions(name="torch"))
    return any(tuple(map(int, re.findall(r"\d+", version))) < release for version in versions)


def _compute_checksum(candidates: Sequence[str]) -> str:
    return f"{zlib.crc32(' '.join(candidates).encode()):08x}"


def _compute_bitmask(candidates: Sequence[str]) -> int:
    from opparity.models.catalog.builder import is_valid_call

    return sum(is_valid_call(case_id) << index for index, case_id in enumerate(candidates))
