"""Available memory, including cgroup limits, and the kernel's count of OOM kills."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
VMSTAT_FILE = Path("/proc/vmstat")


class _CgroupLayout(NamedTuple):
    """The file names of the memory controller in one version of Linux cgroups."""

    subdirectory: str
    limit_file: str
    usage_file: str
    reclaimable_key: str
    """The `memory.stat` key of the page cache, which counts as used but can be reclaimed."""


_LAYOUT_BY_CONTROLLER = {
    "": _CgroupLayout("", "memory.max", "memory.current", "inactive_file"),
    "memory": _CgroupLayout(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
    ),
}


def get_available_bytes() -> int:
    """Return the available memory, capped by any cgroup limit, which psutil does not consider."""
    return max(0, min([psutil.virtual_memory().available, *_iterate_cgroup_available_bytes()]))


def count_oom_kills() -> int:
    """Return how many processes the Linux OOM killer has killed, or 0 on other systems."""
    lines = VMSTAT_FILE.read_text().splitlines() if VMSTAT_FILE.exists() else ()
    return int(dict(map(str.split, lines)).get("oom_kill", 0))


def _iterate_cgroup_available_bytes() -> Iterator[int]:
    membership = CGROUP_MEMBERSHIP_FILE.read_text() if CGROUP_MEMBERSHIP_FILE.exists() else ""
    for line in membership.splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        for layout in filter(None, map(_LAYOUT_BY_CONTROLLER.get, controllers.split(","))):
            # The limits of all ancestors apply too. In a container, its own cgroup is the root.
            cgroup = PurePosixPath(cgroup_path.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                # If a cgroup has no limit, the file is missing or contains `max`.
                with suppress(OSError, ValueError):
                    yield _read_available_bytes(
                        CGROUP_ROOT / layout.subdirectory / ancestor, layout
                    )


def _read_available_bytes(directory: Path, layout: _CgroupLayout) -> int:
    available_bytes = int((directory / layout.limit_file).read_text())
    with suppress(OSError):
        available_bytes -= int((directory / layout.usage_file).read_text())
        statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
        available_bytes += int(statistics.get(layout.reclaimable_key, 0))
    return available_bytes
