"""The steps of `explain`, and the Markdown report of its findings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from opparity.compare.outputs import format_shape
from opparity.compare.status import Stage, Status
from opparity.core.errors import OpparityError
from opparity.core.grouping import group_by
from opparity.core.items import WorkItem
from opparity.core.results import Result
from opparity.core.settings import Settings
from opparity.core.targets import Target
from opparity.diagnosis.evidence import (
    AblationResult,
    AblationVariable,
    Diagnosis,
    find_root_cause,
    run_ablations,
)
from opparity.diagnosis.reproducer import generate_script
from opparity.diagnosis.shrinker import (
    InputSets,
    copy_input_sets,
    replace_input_sets,
    shrink_inputs,
    shrink_steps,
)
from opparity.execution.runner import Runner
from opparity.execution.tasks import CheckTask
from opparity.models.call_source import SourceGenerationError
from opparity.models.catalog.suites import SUITES
from opparity.models.ids import split_id
from opparity.reporting.markup import format_code_block, format_code_span, format_table_cell
from opparity.reporting.report import format_command, pluralize
from opparity.workers.protocol import StepStarted


@dataclass(frozen=True)
class Explanation:
    """The findings of `explain` for one failure."""

    failure: Result
    input_sets: InputSets
    """The inputs after shrinking."""
    shrunk_result: Result
    ablations: Sequence[AblationResult]
    """The ablation results for the shrunk case."""
    diagnosis: Diagnosis
    workarounds: Sequence[str]
    """The option changes that were verified to pass on the original case."""
    script: str | SourceGenerationError
    """The source of the reproducer, or the reason that there is none."""

    @property
    def shrink_summary(self) -> str:
        """A description of the shrunk case: its steps, input shapes and element count."""
        shapes = "; ".join(
            ", ".join(format_shape(x.shape) for x in inputs) for inputs in self.input_sets
        )
        element_count = sum(x.numel() for inputs in self.input_sets for x in inputs)
        prefix = "Unchanged at" if self.shrunk_result is self.failure else "Shrunk to"
        steps = (
            split_id(self.shrunk_result.case)[1].get("steps")
            if self.shrunk_result.source in SUITES
            else None
        )
        chain = f"the steps {steps} on " if steps else ""
        return f"{prefix} {chain}{shapes} ({pluralize(element_count, 'element')})"

    def render_markdown(self, versions: str) -> str:
        """Return a bug report for an upstream issue tracker."""
        failure = self.failure
        rows = [
            f"| {ablation.variable} | {format_table_cell(ablation.value)} | "
            f"{ablation.result.status} | "
            f"{'' if ablation.passed else format_table_cell(ablation.result.detail)} |"
            for ablation in self.ablations
        ]
        parts = [
            f"# {format_code_span(failure.op)} exported to ONNX: {failure.status}",
            f"{format_code_span(failure.case)} on {format_code_span(str(failure.target))}:",
            format_code_block(failure.detail),
            format_code_block(str(self.diagnosis)),
            "## Reproducer",
            f"{self.shrink_summary}, the case gives {format_code_span(self.shrunk_result.detail)}.",
            format_code_block(self.script, "python")
            if isinstance(self.script, str)
            else "There is no script.",
            "## Ablations, one change at a time",
            "\n".join(["| Changed | To | Status | Detail |", "|---|---|---|---|", *rows]),
            "## Workarounds",
            "\n".join(f"- {format_code_span(workaround)}" for workaround in self.workarounds)
            or "None found.",
            "## Versions",
            format_code_span(versions),
        ]
        return "\n\n".join(parts) + "\n"


def explain(runner: Runner, settings: Settings, item: WorkItem, failure: Result) -> Explanation:
    """Shrink `failure`, run its ablations, verify the workarounds and generate a reproducer."""

    def run_task(work_item: WorkItem, task: CheckTask, targets: list[Target]) -> list[Result]:
        return replace(runner, targets=targets).run(task, [work_item])

    def call_in_worker[T](function: Callable[[], T]) -> T:
        return runner.pool.call_in_worker(
            item.isolation_group, function, StepStarted(f"building {item.id}", runner.timeout)
        )

    if failure.stage is Stage.BUILDING:
        script_error = SourceGenerationError("the case cannot be built")
        return Explanation(failure, [], failure, [], find_root_cause(failure, []), [], script_error)
    input_sets = call_in_worker(partial(copy_input_sets, item))
    simplified_item, shrunk_result = item, failure
    # Do not shrink a crash or a timeout, because each failing candidate would need a new process.
    if failure.status not in (Status.CRASH, Status.TIMEOUT, Status.BAD_CASE):
        check = partial(runner.run, CheckTask(settings))
        simplified_item, shrunk_result = shrink_steps(item, input_sets, failure, check)
        input_sets, shrunk_result = shrink_inputs(simplified_item, input_sets, shrunk_result, check)
    shrunk_item = replace_input_sets(simplified_item, input_sets)
    ablations = run_ablations(shrunk_result, settings, partial(run_task, shrunk_item))
    # The reference evaluator is not deployable, and float64 changes only the expected outputs.
    candidates = [
        ablation
        for ablation in ablations
        if ablation.passed
        and ablation.value != "reference"
        and ablation.variable is not AblationVariable.EAGER
    ]
    workarounds = []
    for changed_settings, group in group_by(candidates, lambda x: x.settings).items():
        results = run_task(
            item, CheckTask(changed_settings), [ablation.result.target for ablation in group]
        )
        workarounds += [
            _format_workaround(ablation, failure.target)
            for ablation, result in zip(group, results, strict=True)
            if result.status is Status.PASS
        ]
    script: str | SourceGenerationError
    try:
        script = call_in_worker(partial(generate_script, shrunk_item, shrunk_result))
    except OpparityError as error:  # Tracing a user's op runs it, which may crash or time out.
        script = SourceGenerationError(str(error))
    return Explanation(
        failure,
        input_sets,
        shrunk_result,
        ablations,
        find_root_cause(shrunk_result, ablations),
        workarounds,
        script,
    )


def _format_workaround(ablation: AblationResult, failing_target: Target) -> str:
    arguments = ablation.result.target.format_arguments(failing_target)
    steps = [format_command(*arguments)] if arguments else []
    if not ablation.settings.optimize:
        exporter, _ = failing_target.export_config
        steps.append(f"{exporter.function_name}(..., {exporter.optimizer_option}=False)")
    return " with ".join(steps)
