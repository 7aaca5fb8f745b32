"""Check cases under `repaired`, and fail if it is worse than `dynamo` on OpenVINO or tract.

python tests/export/repair/never_worse.py --suite all --json results.json

A result is worse if it passed under `dynamo` and no longer does, or if an error became a mismatch.
The `--json` file has the onnxruntime results, which `opparity report` compares with the baseline.
"""

import os
from dataclasses import replace

import click
import onnx
from runtime_bugs import BUGS

from opparity.cli import options
from opparity.cli.execution import open_runner, select_items
from opparity.cli.options import ExecutionOptions
from opparity.compare.status import Status, Verdict
from opparity.core.environment import collect_environment
from opparity.core.files import write_atomically
from opparity.core.results import Run
from opparity.core.results_file import dump_run
from opparity.core.targets import Target
from opparity.execution.tasks import CheckTask

ONNXRUNTIME_TARGET = Target("repaired")
TARGETS = [
    ONNXRUNTIME_TARGET,
    *(ONNXRUNTIME_TARGET._replace(runtime=runtime) for runtime in ("openvino", "tract")),
]


class RepairedModelCheckTask(CheckTask):
    """A check that skips OpenVINO and tract for a model that no repair has changed."""

    def handle_model(self, exported, reference, reporter):
        metadata = {
            entry.key: entry.value for entry in onnx.load_from_string(exported.model).metadata_props
        }
        if metadata["opparity.repairs"] == "none":
            for target in set(exported.targets) - {ONNXRUNTIME_TARGET}:
                exported.report_verdict(target, Verdict(status=Status.PASS), reporter)
            exported = replace(
                exported,
                targets=[target for target in exported.targets if target == ONNXRUNTIME_TARGET],
            )
        super().handle_model(exported, reference, reporter)


def is_worse(repaired, default):
    if not default.status.fails():
        return repaired.status.fails() or (default.status, repaired.status) == ("pass", "tolerated")
    return repaired.status is Status.MISMATCH and default.status is not Status.MISMATCH


def is_exempt(result):
    """Return whether a known bug explains `result`. Those cause wrong outputs, never an error."""
    return result.status in (Status.MISMATCH, Status.TOLERATED) and any(
        bug.runtime == result.runtime and bug.matches_case(result.case) for bug in BUGS
    )


@click.command()
@options.case_query
@click.option("--json", "results_file", type=options.FILE)
def main(query, results_file):
    import never_worse  # Workers cannot unpickle the task from `__main__`.

    # OpenVINO's bugs depend on the instruction set, so pin one that every machine has.
    os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
    task = never_worse.RepairedModelCheckTask()
    with open_runner(task, TARGETS, ExecutionOptions(None, None, 120)) as runner:
        selection = select_items(query, runner.pool, runner.timeout)
        results = runner.run(task, selection.items)
        onnxruntime_results = [result for result in results if result.target == ONNXRUNTIME_TARGET]
        # The baseline already covers cases that fail to export or mismatch on onnxruntime.
        ignored_cases = {
            result.case
            for result in onnxruntime_results
            if result.status == "mismatch" or not result.model_opset
        }
        non_passing_results = [
            result
            for result in results
            if result.target != ONNXRUNTIME_TARGET
            and result.status != "pass"
            and result.case not in ignored_cases
        ]
        non_passing_cases = {result.case for result in non_passing_results}
        default_targets = [target._replace(exporter="dynamo") for target in TARGETS[1:]]
        items = [item for item in selection.items if item.id in non_passing_cases]
        default_results = {
            (result.case, result.runtime): result
            for result in replace(runner, targets=default_targets).run(CheckTask(), items)
        }
    if results_file:
        environment = collect_environment([ONNXRUNTIME_TARGET])
        run = Run(onnxruntime_results, environment, True, [selection.scope])
        write_atomically(results_file, dump_run(run))
    worse_results = [
        result
        for result in non_passing_results
        if is_worse(result, default_results[result.case, result.runtime])
    ]
    regressions = [result for result in worse_results if not is_exempt(result)]
    for result in regressions:
        print(f"was {default_results[result.case, result.runtime].status}: {result}")
    print(
        f"{len(worse_results)} results are worse under `repaired`, "
        f"of which {len(regressions)} are not exempt by runtime_bugs.py."
    )
    raise SystemExit(bool(regressions))


if __name__ == "__main__":
    main()
