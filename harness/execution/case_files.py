"""Loading of case files and other user-supplied Python files.

A case file runs only in the workers of its own isolation group. Its objects therefore need not be
picklable, the ops that it registers with torch exist where its cases run, and it cannot affect the
cases of other files.
"""

import io
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import click

from opparity.core.errors import OpparityError
from opparity.core.files import read_bytes
from opparity.core.items import IsolationGroup, WorkItem, compute_digest
from opparity.workers.pool import WorkerPool
from opparity.workers.protocol import StepStarted

if TYPE_CHECKING:
    from opparity.models.case import Case

_cases_by_path: dict[Path, dict[str, Case]] = {}


class _CaseListing(NamedTuple):
    sizes: dict[str, tuple[int, int]]
    """The input bytes and weight bytes of each case, by name."""
    resident_bytes: int
    captured_output: str


def list_file_items(path: Path, pool: WorkerPool, timeout: float) -> list[WorkItem]:
    """Load the case file at `path` in a worker, and return a work item per case.

    Anything that the file prints is forwarded to stderr.

    Raises:
        OpparityError: The file is unreadable, raises, crashes, exceeds `timeout` seconds, or does
            not define a valid `CASES`.
    """
    read_bytes(path)  # Fail on a wrong path before starting a worker.
    resolved_path = path.resolve()
    listing = pool.call_in_worker(
        IsolationGroup(str(resolved_path)),
        partial(_list_cases, path),
        StepStarted(f"running {path}", timeout),
    )
    click.echo(listing.captured_output, nl=False, err=True)
    isolation_group, build = (
        IsolationGroup(str(resolved_path), nbytes=listing.resident_bytes),
        partial(_get_file_case, resolved_path),
    )
    return [
        WorkItem(
            name,
            path.as_posix(),
            input_bytes,
            build,
            weight_bytes=weight_bytes,
            isolation_group=isolation_group,
        )
        for name, (input_bytes, weight_bytes) in listing.sizes.items()
    ]


def _list_cases(path: Path) -> _CaseListing:
    from opparity.models.case import count_bytes

    with redirect_stderr(io.StringIO()) as captured_output:
        cases = _cases_by_path[path.resolve()] = load_cases(path)
    sizes = {name: (case.input_bytes, count_bytes(case.weights)) for name, case in cases.items()}
    tensor_groups = (group for case in cases.values() for group in (*case.input_sets, case.weights))
    tensors_by_id = {id(tensor): tensor for group in tensor_groups for tensor in group}
    return _CaseListing(sizes, count_bytes(tensors_by_id.values()), captured_output.getvalue())


def _get_file_case(resolved_path: Path, name: str) -> Case:
    if resolved_path not in _cases_by_path:
        _cases_by_path[resolved_path] = load_cases(resolved_path)
    if name not in _cases_by_path[resolved_path]:
        raise OpparityError(
            f"{resolved_path} did not define the case {name} when it was loaded again: "
            "make the names in CASES deterministic"
        )
    return _cases_by_path[resolved_path][name]


def load_module(path: Path) -> ModuleType:
    """Execute `path` as a module that is not `__main__`, with its directory on `sys.path`."""
    source = read_bytes(path)
    module = ModuleType(f"opparity_file_{compute_digest(str(path.resolve()))}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, directory)
    with guard_user_code(path):
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def guard_user_code(path: Path) -> Iterator[None]:
    """Run user code from `path` with seeded random generators and stdout redirected to stderr.

    The fixed seeds give every process and every run the same data.

    Raises:
        OpparityError: The code raises or exits. The message has the line number in `path`.
    """
    import numpy as np
    import torch

    from opparity.models.process_state import preserve_random_state, set_accelerator_visible

    try:
        with preserve_random_state(), set_accelerator_visible(True), redirect_stdout(sys.stderr):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    except OpparityError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        location = f"{path}, line {line_numbers[-1]}" if line_numbers else str(path)
        raise OpparityError(f"{location}: {type(error).__name__}: {error}") from error


def load_cases(path: Path) -> dict[str, Case]:
    """Execute the case file at `path`, and return its `CASES` by name, copied to the CPU."""
    from opparity.models.case import Case
    from opparity.models.reachable import copy_to_cpu

    declared_cases = copy_to_cpu(getattr(load_module(path), "CASES", None))
    if not isinstance(declared_cases, list | tuple):
        raise OpparityError(f"{path} must define CASES, a list of opparity.Case")
    if not declared_cases:
        raise OpparityError(f"{path}: CASES is empty, so there is nothing to check")
    cases: dict[str, Case] = {}
    for index, case in enumerate(declared_cases):
        if not isinstance(case, Case):
            raise OpparityError(f"{path}: CASES[{index}] must be a Case, got {type(case).__name__}")
        if case.name in cases:
            raise OpparityError(f"{path}: two cases are named {case.name}; rename one")
        cases[case.name] = case
    return cases
