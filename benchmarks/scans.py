"""Benchmark of `scan` against plain_scan.py on examples/pretrained.py. Requires transformers."""

import json
import sys
import tempfile
from pathlib import Path

import click
from measure import OPPARITY, measure_command

BENCHMARK_DIRECTORY = Path(__file__).parent.resolve()
MODELS_FILE = BENCHMARK_DIRECTORY.parent / "examples/pretrained.py"
FIRST_INPUT_SET_SOURCE = """
import runpy
def build():
    model, input_sets = runpy.run_path({file!r})[{name!r}]()
    return model, input_sets[0]
"""


@click.command()
@click.argument("mode", type=click.Choice(["export", "verify"]))
@click.argument("names", nargs=-1, required=True)
def main(mode, names):
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            function_spec, results_file = f"{MODELS_FILE}:{name}", Path(directory, "r.json")
            if mode == "verify":
                source = FIRST_INPUT_SET_SOURCE.format(file=str(MODELS_FILE), name=name)
                Path(directory, "first.py").write_text(source)
                function_spec = f"{directory}/first.py:build"
            scan_cost = measure_command(
                *OPPARITY,
                "scan",
                function_spec,
                "--json",
                results_file,
                with_total=mode == "export",
            )
            with Path(directory, "plain.txt").open("w+") as file:
                plain_cost = measure_command(
                    sys.executable, BENCHMARK_DIRECTORY / "plain_scan.py", name, mode, stdout=file
                )
                file.seek(0)
                plain_outcome = file.read().strip()
            model_result, *call_results = json.loads(results_file.read_text())["results"]
        non_passing_calls = [
            f"{call['op']} {call['status']}" for call in call_results if call["status"] != "pass"
        ]
        print(f"{name}: scan {scan_cost}: {model_result['status']} {model_result.get('where', '')}")
        print(
            f"    {model_result['detail']}\n    fix: {model_result.get('fix')}; "
            f"of {len(call_results)} calls: {non_passing_calls}"
        )
        print(
            f"    plain {plain_cost}: {plain_outcome}; "
            f"{plain_cost.seconds / scan_cost.seconds:.1f} times",
            flush=True,
        )


main()
