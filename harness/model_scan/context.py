"""The shared state of a scan, and the means to run its exports and calls in worker processes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path

from loky import cpu_count

from opparity.compare.rules import Rule
from opparity.core.errors import OpparityError
from opparity.core.items import IsolationGroup, WorkItem
from opparity.core.results import Result
from opparity.core.settings import can_fork
from opparity.core.targets import Target
from opparity.execution.caller import CALLER_GROUP, ForkReference, prepare_forks
from opparity.execution.pipeline import run_eager_stage
from opparity.execution.runner import Runner
from opparity.execution.tasks import CheckTask
from opparity.export.exporters import IncompatibleLibraryError, import_repairs
from opparity.model_scan.behavior import JobContext
from opparity.model_scan.eager_runs import EagerRuns
from opparity.model_scan.export_job import ExportJob
from opparity.model_scan.model_file import ModelFile
from opparity.model_scan.request import FILE_EXPORTER, MODEL_ID
from opparity.models.case import count_bytes
from opparity.models.eager_runner import format_error
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.model_under_test import ModelUnderTest
from opparity.models.tracing.module_recorder import ModuleCall, record_modules
from opparity.models.tracing.tensor_copies import ActivationLimitError, TensorCopies
from opparity.workers.memory import get_available_bytes
from opparity.workers.protocol import EventReporter, StepStarted

_isolation_group_ids = count()


@dataclass(frozen=True, kw_only=True)
class ScanTask(CheckTask):
    """A `CheckTask` whose items may also be an `ExportJob` or a `ModelFile`."""

    temp_directory: Path

    def estimate_seconds(self, target: Target) -> float:
        """Return the estimated duration of one item on `target`."""
        return 1.0 if target.exporter == FILE_EXPORTER else super().estimate_seconds(target)

    def run(
        self, items: Sequence[WorkItem], targets: Sequence[Target], reporter: EventReporter
    ) -> None:
        """Report a result for each item and target. A job or a file is its chunk's only item."""
        payload = items[0].build(items[0].id)
        if not isinstance(payload, ExportJob | ModelFile):
            return super().run(items, targets, reporter)
        run_eager = partial(EagerRuns.from_model, payload.model)
        if eager_runs := run_eager_stage(run_eager, 0, items[0], targets, reporter):
            rule = Rule(self.settings.rule or "default", min_snr=self.settings.min_snr)
            payload.run(
                JobContext(items[0], targets, reporter, rule, self.temp_directory), eager_runs
            )


@dataclass(frozen=True)
class ScanContext:
    """The model under test, with the runner and the reporter that the steps of a scan share."""

    model: ModelUnderTest
    runner: Runner
    task: ScanTask
    reporter: EventReporter
    source: str
    _job_cache: dict[tuple[Hashable, Target], tuple[ExportJob, Result]] = field(
        default_factory=dict
    )
    """Each entry keeps its job alive, because `ExportJob.key` contains object ids."""

    @property
    def parallelism(self) -> int:
        """The number of export jobs that can run concurrently."""
        return (self.runner.jobs or int(cpu_count())) if can_fork() else 1

    def make_item(self, payload: ExportJob | ModelFile) -> WorkItem:
        """Return a work item in a new isolation group, because an export may modify the model."""
        group = IsolationGroup(f"export job {next(_isolation_group_ids)}", runs_in_caller=True)
        weight_bytes = count_bytes(payload.model.module.parameters())
        return WorkItem(
            MODEL_ID,
            self.source,
            0,
            ForkReference(payload),
            weight_bytes=weight_bytes,
            isolation_group=group,
        )

    def run_items(self, items: Sequence[WorkItem], targets: Sequence[Target]) -> list[Result]:
        """Run `items` on `targets`, and return the results ordered by item, then by target."""
        self.reporter.report_progress(StepStarted("checking", None))
        return replace(self.runner, targets=targets).run(self.task, items)

    def run_export_jobs(self, jobs: Sequence[ExportJob], target: Target) -> list[Result]:
        """Return the result of each job. Results are cached, so a job can be run speculatively."""
        new_jobs = [job for job in jobs if (job.key, target) not in self._job_cache]
        results = self.run_items(list(map(self.make_item, new_jobs)), [target])
        for job, result in zip(new_jobs, results, strict=True):
            self._job_cache[job.key, target] = job, result
        return [self._job_cache[job.key, target][1] for job in jobs]

    def call_in_fork[T](self, function: Callable[[], T], description: str) -> T:
        """Call `function` in a forked worker, or in this process if `fork` is unavailable.

        Raises:
            OpparityError: The worker crashed or timed out. The message starts with `description`.
        """
        self.reporter.report_progress(StepStarted(description, None))
        if not can_fork():
            return function()
        reference = ForkReference(function)
        prepare_forks(self.runner.pool, self.task, self.runner.targets)
        return self.runner.pool.call_in_worker(
            CALLER_GROUP,
            partial(_call_reference, reference),
            StepStarted(description, self.runner.timeout),
        )

    def record_input_sets[T](
        self, record: Callable[[ModelUnderTest, InputSet, TensorCopies], T]
    ) -> list[T]:
        """Call `record` on each input set in this process, and return the recordings.

        Raises:
            OpparityError: The model raised, or its activations exceed a third of available memory.
        """
        max_bytes = get_available_bytes() // 3
        copies, recordings = TensorCopies(self.model.module, max_bytes), []
        for index, inputs in enumerate(self.model.input_sets):
            label = f"more_inputs[{index - 1}]" if index else "its inputs"
            self.reporter.report_progress(
                StepStarted(f"running the model on {label}", self.runner.timeout)
            )
            try:
                recordings.append(record(self.model, inputs, copies))
            except ActivationLimitError:
                raise OpparityError(
                    f"the model's activations exceed {max_bytes / 2**30:.1f} GiB, a third of the "
                    "available memory: scan it with smaller inputs"
                ) from None
            except (Exception, SystemExit) as error:
                message = f"the model does not run on {label}: {format_error(error)}"
                raise OpparityError(message) from error
        return recordings

    @cached_property
    def repairs_error(self) -> str:
        """A message that says why the repairs cannot be imported, or an empty string."""
        try:
            import_repairs()
        except IncompatibleLibraryError as error:
            return f"The search for a fix was skipped: {error}."
        return ""

    @cached_property
    def module_call_trees(self) -> list[ModuleCall]:
        """The root of the model's module call tree for each input set."""
        return self.record_input_sets(record_modules)


def _call_reference[T](reference: ForkReference[Callable[[], T]]) -> T:
    return reference.value()
