"""Termination of a process with its descendants, for workers and for runtime hosts."""

import os
import signal
from contextlib import suppress

import psutil

KILL_SIGNAL = getattr(signal, "SIGKILL", signal.SIGTERM)


def kill_process_tree(pid: int) -> None:
    """Kill process `pid`, its process group, and any descendants that have left that group."""
    descendant_pids: list[int] = []
    with suppress(psutil.Error):
        descendant_pids = [child.pid for child in psutil.Process(pid).children(recursive=True)]
    for target_pid in (pid, *descendant_pids):
        with suppress(OSError):
            os.kill(target_pid, KILL_SIGNAL)
    if os.name == "posix":
        with suppress(OSError):
            os.killpg(pid, KILL_SIGNAL)
