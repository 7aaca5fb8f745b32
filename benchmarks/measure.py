"""Measurement of the wall time and memory of a process tree."""

import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

OPPARITY = (sys.executable, "-m", "opparity")


class Measurement(NamedTuple):
    seconds: float
    peak_mb: float
    """Peak resident set size of the largest single process."""
    total_mb: float
    """Peak proportional set size, summed over all processes. 0 unless `with_total` is set."""

    def __str__(self):
        total = f" ({self.total_mb:.0f} MB total)" if self.total_mb else ""
        return f"{self.seconds:.2f} s, {self.peak_mb:.0f} MB{total}"


def measure_command(*command, with_total=False, **options):
    """Run `command`, and poll its memory. `with_total` slows the measured processes down."""
    start_time, peak_bytes, total_bytes, poll_count = time.perf_counter(), 0, 0, 0
    process = psutil.Popen(list(map(str, command)), **{"stdout": subprocess.DEVNULL, **options})
    while True:
        with suppress(psutil.Error):
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, *(member.memory_info().rss for member in process_tree))
            poll_count += 1
            if with_total and poll_count % 25 == 0:
                total_bytes = max(
                    total_bytes, sum(member.memory_full_info().pss for member in process_tree)
                )
        with suppress(psutil.TimeoutExpired):
            if (exit_status := process.wait(0.1)) not in (0, 1):
                raise SystemExit(f"{command} failed with exit status {exit_status}")
            return Measurement(
                time.perf_counter() - start_time, peak_bytes / 1e6, total_bytes / 1e6
            )


def time_command(*command):
    """Return the wall time of `command`, without the memory polling that would compete for CPU."""
    start_time = time.perf_counter()
    process = subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL)
    if process.returncode not in (0, 1):
        raise SystemExit(f"{command} failed with exit status {process.returncode}")
    return time.perf_counter() - start_time
