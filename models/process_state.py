"""Context managers for process-wide state: accelerator visibility and random number generators."""

import random
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

_NO_ACCELERATOR: dict[tuple[Any, str], Any] = {
    (torch.cuda, "is_available"): lambda: False,
    (torch.cuda, "is_initialized"): lambda: False,
    (torch.cuda, "device_count"): lambda: 0,
    (torch.accelerator, "is_available"): lambda: False,
    (torch.accelerator, "current_accelerator"): lambda check_available=False: None,
}
_REAL_ACCELERATOR = {key: getattr(*key) for key in _NO_ACCELERATOR}


def set_accelerator_visible(is_visible: bool) -> AbstractContextManager[None]:
    """Return a context manager in which torch reports a GPU only if `is_visible` is true.

    The exporter saves CUDA's random state whenever a GPU is available. That raises in a process
    whose parent queried CUDA before forking. In any other process it costs seconds and GPU memory.
    """
    return _replace_attributes(_REAL_ACCELERATOR if is_visible else _NO_ACCELERATOR)


@contextmanager
def _replace_attributes(values: Mapping[tuple[Any, str], Any]) -> Iterator[None]:
    originals = {key: getattr(*key) for key in values}
    try:
        for (owner, name), value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for (owner, name), value in originals.items():
            setattr(owner, name, value)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch (CPU only) on exit."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
