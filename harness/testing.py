"""`parity_tests`, which exposes suites and cases as pytest items and runs them in one batch."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import chdir
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pytest
from filelock import FileLock

from opparity.baseline.changes import classify_change
from opparity.baseline.coverage import find_removed_cases
from opparity.baseline.store import Baseline, read_baseline
from opparity.compare.rules import Rule
from opparity.compare.status import Status
from opparity.core.environment import collect_environment
from opparity.core.errors import OpparityError
from opparity.core.files import to_safe_file_name, write_atomically
from opparity.core.items import WorkItem, compute_digest
from opparity.core.results import Result, Run, Scope
from opparity.core.results_file import dump_run, read_run
from opparity.core.settings import DEFAULT_TIMEOUT, CaseQuery, Settings
from opparity.core.targets import Target, combine_targets
from opparity.execution.caller import make_caller_item, use_shared_pool
from opparity.execution.case_files import list_file_items
from opparity.execution.runner import Runner
from opparity.execution.selection import select_cases
from opparity.execution.tasks import CheckTask
from opparity.models.catalog.suites import SUITES
from opparity.workers.pool import WorkerPool

if TYPE_CHECKING:
    from opparity.models.case import Case

ResultKey = tuple[str, Target]
"""A case id and a target, which together identify one pytest item."""


def parity_tests(
    *cases: str | Path | Case | Iterable[Case],
    exporter: str | Sequence[str] = (),
    opset: int | Sequence[int] | None = None,
    runtime: str | Sequence[str] = (),
    rule: str | None = None,
    baseline: str | Path | None = None,
    strict: bool = False,
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Callable[..., None]:
    """Create a pytest test function with one item per case and target.

    Assign the function to a module-level name that starts with `test_`. The items that pytest
    selects run as one batch. An unknown selector, a broken case file or a missing baseline is a
    collection error.

    Args:
        *cases: Suite names, selectors, paths of case files, `Case` objects, or iterables of `Case`
            objects. Relative paths start at pytest's root directory. With no arguments, the suite
            `documented` runs.
        exporter: One exporter or a list of them: `"dynamo"` (the default), `"torchscript"` or
            `"repaired"`. Each combination of exporter, opset and runtime is a target.
        opset: One ONNX opset or a list of them. None uses the exporter's default.
        runtime: One runtime or a list of them, as `--runtime` takes them. The default is
            `"onnxruntime"`.
        rule: The precision rule for cases that do not set one: `"default"`, `"npu"`, `"torch"` or
            `"exact"`. None means `"default"`.
        baseline: The directory of a baseline, relative to pytest's root directory. If set, only a
            change from the baseline can fail an item, and recorded failures are reported as xfail.
        strict: Without `baseline`, whether the status `tolerated` fails. With `baseline`, whether
            a fixed case or a new passing case fails too, until it is recorded.
        jobs: The maximum number of worker processes. None uses one per CPU core. Fewer are started
            if memory is low.
        timeout: The timeout in seconds for each stage of each case, and for loading a case file.

    Returns:
        The test function.

    Raises:
        OpparityError: An exporter or a runtime is unknown, or an opset is not a positive integer.
        ValueError: `rule` is unknown, `jobs` is less than 1, or `timeout` is not positive.
    """
    Rule(rule or "default")
    targets = combine_targets(_to_list(exporter), _to_list(opset), _to_list(runtime))
    runner = Runner(WorkerPool(), targets, jobs, timeout)
    plan = ParityPlan(cases, runner, Settings(rule), baseline, strict)

    def test(opparity_case: ResultKey, request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        plan.run_item(opparity_case, request)

    test.opparity_plan = plan  # type: ignore[attr-defined]
    return test


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


# No generated repr: pytest prints each frame's arguments on failure, and this holds every case.
@dataclass(repr=False)
class ParityPlan:
    """The arguments, collected cases and cached results of one `parity_tests` call."""

    arguments: Sequence[Any]
    runner: Runner
    """The targets, worker limit and timeout. Each run replaces its pool with the shared one."""
    settings: Settings
    baseline_path: str | Path | None
    strict: bool
    name: str = ""
    scoped_items: list[tuple[Scope, Sequence[WorkItem]]] = field(default_factory=list)
    """Named cases and `Case` objects, in separate scopes: selectors filter only the former."""
    baseline: Baseline | None = None
    removed_keys: list[ResultKey] = field(default_factory=list)
    """The cases that the baseline records but that no longer exist."""
    outcome: dict[ResultKey, Result] | OpparityError | None = None
    """The results of the batch, or the error that it raised. None until the batch has run."""

    def collect_keys(self, name: str, root: Path) -> list[ResultKey]:
        """Select the cases, and return a key per case and target, followed by `removed_keys`.

        Args:
            name: The pytest node id of the test function.
            root: pytest's root directory, against which relative paths are resolved.
        """
        self.name = name
        with chdir(root):
            self.scoped_items = self._select_items()
            items = [item for _, scope_items in self.scoped_items for item in scope_items]
            source_by_id = {item.id: item.source for item in items}
            if not items:
                raise OpparityError(f"{name} needs at least one case, got none")
            if len(source_by_id) < len(items):
                duplicate_id, _ = Counter(item.id for item in items).most_common(1)[0]
                raise OpparityError(f"{name}: two cases are named {duplicate_id}; rename one")
            if self.baseline_path is not None:
                self.baseline = read_baseline(root / self.baseline_path, self.runner.targets)
                scopes = [scope for scope, _ in self.scoped_items]
                self.removed_keys = [
                    (case, target)
                    for target, target_baseline in self.baseline.items()
                    for case in find_removed_cases(target_baseline, target, scopes, source_by_id)
                ]
        keys = [(case, target) for case in source_by_id for target in self.runner.targets]
        return keys + self.removed_keys

    def _select_items(self) -> list[tuple[Scope, Sequence[WorkItem]]]:
        terms = [argument for argument in self.arguments if isinstance(argument, str | Path)]
        case_groups = [
            argument for argument in self.arguments if not isinstance(argument, str | Path)
        ]
        scoped_items: list[tuple[Scope, Sequence[WorkItem]]] = []
        if terms or not case_groups:
            suites = [str(term) for term in terms if term in SUITES]
            query = CaseQuery([term for term in terms if term not in suites], suites)
            with use_shared_pool() as pool:
                selection = select_cases(
                    query, partial(list_file_items, pool=pool, timeout=self.runner.timeout)
                )
            scoped_items.append((selection.scope, selection.items))
        if case_groups:
            from opparity.models.reachable import copy_to_cpu

            cases = [
                case
                for argument in case_groups
                for case in (argument if isinstance(argument, Iterable) else [argument])
            ]
            items = [make_caller_item(case, self.name) for case in copy_to_cpu(cases)]
            scoped_items.append((Scope((self.name,)), items))
        return scoped_items

    def run_item(self, key: ResultKey, request: pytest.FixtureRequest) -> None:
        """Pass, fail or xfail the item for `key`. The first call runs the whole batch."""
        __tracebackhide__ = True
        if self.outcome is None:
            try:
                results = self._run_once(request).results
                self.outcome = {(result.case, result.target): result for result in results}
            except OpparityError as error:
                self.outcome = error
        if isinstance(self.outcome, OpparityError):
            pytest.fail(f"opparity could not run: {self.outcome}", pytrace=False)
        result = self.outcome.get(key)
        if result is None:
            pytest.fail("the baseline records this case, but it was removed", pytrace=False)
        message = f"{result.status}: {result.detail}"
        if self.baseline is None:
            if result.status.fails(self.strict):
                pytest.fail(message, pytrace=False)
        elif change := classify_change(result, self.baseline[key[1]].statuses.get(key[0])):
            if change.kind.fails(self.strict):
                pytest.fail(f"{change.kind} ({change.summary}): {result.detail}", pytrace=False)
        elif result.status.fails():
            pytest.xfail(message)
        if result.status is Status.TOLERATED:
            request.node.user_properties.append(("opparity_tolerated", result.detail))

    def _run_once(self, request: pytest.FixtureRequest) -> Run:
        """Run the batch, or read its results if another xdist worker has already run it.

        An xdist worker does not know in advance which items it will get, so the first worker runs
        all of them and writes the results to a shared file.
        """
        worker_input = getattr(request.config, "workerinput", None)
        if worker_input is None:
            return self._run_selected(request, self.name)
        if worker_input.get("opparity_dist_each", True):
            # With --dist=each, every worker is a separate environment and needs its own results.
            return self._run_selected(request, f"{self.name}-{worker_input['workerid']}")
        shared_directory = request.getfixturevalue("tmp_path_factory").getbasetemp().parent
        digest = compute_digest(
            self.name, worker_input["testrunuid"], repr(collect_environment(self.runner.targets))
        )
        path = shared_directory / f"opparity-{digest}.json"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                write_atomically(path, dump_run(self._run_selected(request, self.name)))
        return read_run(path)

    def _run_selected(self, request: pytest.FixtureRequest, file_name: str) -> Run:
        """Run the cases that are still selected after pytest's filters, such as `-k`."""
        selected_ids = {
            cast(ResultKey, test_item.callspec.params["opparity_case"])[0]
            for test_item in request.session.items
            if isinstance(test_item, pytest.Function) and test_item.function is request.function
        }
        removed_ids = selected_ids & {case for case, _ in self.removed_keys}
        items, scopes = [], []
        for scope, scope_items in self.scoped_items:
            selected_items = [item for item in scope_items if item.id in selected_ids]
            items += selected_items
            if len(selected_items) == len(scope_items):
                scopes.append(scope)
            elif ids := sorted(removed_ids.union(item.id for item in selected_items)):
                scopes.append(replace(scope, selectors=tuple(ids)))
        with use_shared_pool() as pool:
            results = replace(self.runner, pool=pool).run(CheckTask(self.settings), items)
        run = Run(
            results, collect_environment(self.runner.targets), True, scopes
        ).with_runtime_versions()
        if output_directory := request.config.getoption("opparity_results"):
            path = Path(output_directory, f"{to_safe_file_name(file_name)}.json")
            write_atomically(path, dump_run(run))
        return run
