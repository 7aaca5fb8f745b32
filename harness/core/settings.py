"""The options of a run other than its targets: case selection, export and comparison."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opparity.core.errors import OpparityError

DEFAULT_TIMEOUT = 120.0
"""The timeout in seconds for one stage of one case."""
SCAN_TIMEOUT = 900.0
"""The timeout in seconds for one stage of a scan, which may export a large model."""

EAGER_ENVIRONMENT = {
    # A single thread fixes the summation order, and there is already one worker per core.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # By default torch and MKL select kernels by CPU model, which changes the results.
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
}
"""Variables that make eager results independent of the CPU, if set before torch is imported."""


def can_fork() -> bool:
    """Return whether workers are forks: on Linux, unless `OPPARITY_START_METHOD` is `spawn`."""
    methods = ("fork", "spawn") if sys.platform == "linux" else ("spawn",)
    method = os.environ.get("OPPARITY_START_METHOD") or methods[0]
    if method not in methods:
        raise OpparityError(f"OPPARITY_START_METHOD must be {' or '.join(methods)}, got {method!r}")
    return method == "fork"


@dataclass(frozen=True)
class Settings:
    """The options of a run that a worker needs."""

    rule: str | None = None
    """The precision rule for cases that do not set one."""
    batch: bool = True
    optimize: bool = True
    """Whether the exporter's optimizer runs. Only `explain` disables it."""
    uses_float64_reference: bool = False
    """Whether eager torch computes in float64. Only `explain` enables it."""
    min_snr: float | None = None
    """The accuracy budget. See `Rule.min_snr`."""


@dataclass(frozen=True)
class CaseQuery:
    """The user's specification of which cases to run."""

    terms: Sequence[str | Path] = ()
    """Selectors and paths of case files."""
    suites: Sequence[str] = ()
    seed: int = 0
    """The seed of the suite `random`."""
    count: int = 1000
    """The number of cases in the suite `random`."""
