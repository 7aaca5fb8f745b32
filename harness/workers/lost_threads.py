"""Detection of a fork that deadlocks on a thread which exists only in its parent.

A typical cause is a thread pool that was started before the fork.
"""

import os
import signal
import threading
from types import FrameType

_has_lost_threads = False


class LostThreadError(BaseException):
    """The only thread of a fork is waiting for another thread.

    It derives from `BaseException` so that `except Exception` in a model does not catch it.
    """


def watch_for_lost_threads() -> None:
    """Check for the deadlock once per second, if an ancestor had other threads when it forked."""
    if _has_lost_threads:
        signal.signal(signal.SIGALRM, _raise_on_deadlock)
        signal.setitimer(signal.ITIMER_REAL, 1, 1)


def _raise_on_deadlock(signal_number: int, frame: FrameType | None) -> None:
    # `Future`, `Event` and `Queue` all block in `Condition.wait`.
    is_waiting = frame and frame.f_code is threading.Condition.wait.__code__
    if frame and is_waiting and frame.f_locals["timeout"] is None and threading.active_count() == 1:
        raise LostThreadError(
            "the model waits for a thread that was started before opparity forked this process, "
            "and a fork does not inherit threads: set OPPARITY_START_METHOD=spawn"
        )


def _record_other_threads() -> None:
    global _has_lost_threads
    _has_lost_threads |= threading.active_count() > 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_other_threads)
