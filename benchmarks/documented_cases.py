"""The documented suite for plain_loop.py, built lazily to keep one case in memory at a time."""

from opparity.models.catalog.builder import build_case
from opparity.models.catalog.documented import DOCUMENTED

CASES = map(build_case, DOCUMENTED)
