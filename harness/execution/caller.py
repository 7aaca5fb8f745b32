"""Execution of the caller's own objects, in forks of the caller or, without `fork`, in-process.

Ops are never pickled, so results reflect the current state of the caller's op, torch and exporter.
"""

import atexit
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from opparity.compare.runtimes import close_runtimes, isolate_runtimes
from opparity.core.items import IsolationGroup, WorkItem
from opparity.core.logs import configure_logging
from opparity.core.targets import Target
from opparity.workers.pool import WorkerPool
from opparity.workers.protocol import Task
from opparity.workers.worker_main import translate_errors

if TYPE_CHECKING:
    from opparity.models.case import Case

CALLER_GROUP = IsolationGroup("the calling process", runs_in_caller=True)

_pool, _lock = WorkerPool(), threading.RLock()
_references_by_id: WeakValueDictionary[int, ForkReference[Any]] = WeakValueDictionary()


class ForkReference[Value]:
    """A reference to `value` that pickles as an id, and is valid in processes forked later."""

    def __init__(self, value: Value) -> None:
        self.value = value
        _references_by_id[id(self)] = self

    def __call__(self, *ignored: object) -> Value:
        """Return `value`, so that the reference can be used as `WorkItem.build`."""
        return self.value

    def __reduce__(self) -> tuple[Callable[[int], Any], tuple[int]]:
        return _resolve_reference, (id(self),)


def _resolve_reference(reference_id: int) -> ForkReference[Any]:
    return _references_by_id[reference_id]


def make_caller_item(case: Case, source: str = "", export_key: str = "") -> WorkItem:
    """Return a work item for a `case` that exists in this process."""
    from opparity.models.case import count_bytes

    weight_bytes = count_bytes(case.weights)
    return WorkItem(
        case.name,
        source,
        case.input_bytes,
        ForkReference(case),
        export_key,
        weight_bytes,
        CALLER_GROUP,
    )


@contextmanager
def use_shared_pool() -> Iterator[WorkerPool]:
    """Lock and yield the process-wide pool. Only its clean fork server persists between uses."""
    with _lock:
        try:
            yield _pool
        finally:
            _pool.stop_workers()


def _reset_shared_pool() -> None:
    global _pool, _lock
    _pool, _lock = WorkerPool(), threading.RLock()


atexit.register(close_runtimes)
atexit.register(lambda: _pool.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_shared_pool)


def prepare_forks(pool: WorkerPool, task: Task, targets: Sequence[Target]) -> None:
    """Make the next workers of `runs_in_caller` groups fork from this process's current state."""
    pool.stop_caller_forks()
    pool.warm_up(task, targets, starts_now=False)
    with _preserve_caller_state():  # Import the exporter once, instead of in every fork.
        task.preload(targets)


@contextmanager
def work_in_process(timeout: float) -> Iterator[None]:
    """Set up this process to run a task itself, as a worker would.

    Only runtimes run in a subprocess, so `timeout` applies only to them.
    """
    with _preserve_caller_state(), redirect_stdout(None), isolate_runtimes(timeout):
        yield


@contextmanager
def _preserve_caller_state() -> Iterator[None]:
    """Silence logs and warnings, hide the GPU, and restore the random state and thread count."""
    import torch

    from opparity.models.process_state import preserve_random_state, set_accelerator_visible

    thread_count, disabled_level = torch.get_num_threads(), logging.root.manager.disable
    try:
        logging.disable(disabled_level if configure_logging() else logging.CRITICAL)
        with (
            translate_errors(),
            warnings.catch_warnings(action="ignore"),
            preserve_random_state(),
            set_accelerator_visible(False),
        ):
            yield
    finally:
        logging.disable(disabled_level)
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
