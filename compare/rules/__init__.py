"""The precision rules, by name. This module does not import NumPy, so that commands start quickly.

Each rule is a module in this package that defines `compare_output`. Rules import nothing from
opparity except `base`, because `explain` copies their source into reproducer scripts, which then
compare outputs exactly as `check` does.
"""

import math
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

RULES = ("default", "npu", "torch", "exact")


@dataclass(frozen=True)
class Rule:
    """A rule name, with a case's optional precision overrides for `default` and `npu`."""

    name: str = "default"
    prec: float | None = None
    prec16: float | None = None
    min_snr: float | None = None
    """The SNR in dB at or above which a float output that fails the rule is `tolerated`."""

    def __post_init__(self) -> None:
        if self.name not in RULES:
            raise ValueError(f"unknown rule {self.name!r}: choose from {', '.join(RULES)}")
        if self.min_snr is not None and not 0 < self.min_snr < math.inf:
            raise ValueError(f"min_snr must be a positive number of dB, got {self.min_snr}")

    @property
    def module(self) -> ModuleType:
        """The module that defines `compare_output(actual, expected_output, prec, prec16)`."""
        return import_module(f"{__name__}.{self.name}")
