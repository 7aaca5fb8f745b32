"""Benchmark of every command, the Python API and the pytest plugin, at several case counts.

Node.js must be able to resolve onnxruntime-web, for example through NODE_PATH.
"""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
from measure import OPPARITY, measure_command

CASE_FILE = Path(__file__).with_name("small_cases.py").resolve()
LOAD_CASES_SOURCE = f"import opparity, runpy; CASES = runpy.run_path({str(CASE_FILE)!r})['CASES']"
MODEL_SOURCE = """
import torch
def build():
    layers = [torch.nn.LeakyReLU(index / 1000) for index in range({count})]
    return torch.nn.Sequential(*layers), torch.randn(8, 8)
"""


def copy_device_outputs(directory):
    """Copy the expected outputs to simulate the outputs of a correct device."""
    ignore_inputs = shutil.ignore_patterns("model.onnx", "input_*")
    return shutil.copytree(directory / "models", directory / "returned", ignore=ignore_inputs)


def benchmark_case_commands(case_count, directory):
    run = partial(measure_command, cwd=directory, env=os.environ | {"CASES": str(case_count)})
    (directory / "test_it.py").write_text(
        f"{LOAD_CASES_SOURCE}\ntest = opparity.parity_tests(CASES, baseline='b')"
    )
    (directory / "model.py").write_text(MODEL_SOURCE.format(count=case_count // 4))
    yield "list", run(*OPPARITY, "list", CASE_FILE)
    yield "check", run(*OPPARITY, "check", CASE_FILE, "--json", "r.json")
    run(*OPPARITY, "accept", "r.json", "--baseline", "b")
    yield "check_all", run(sys.executable, "-c", f"{LOAD_CASES_SOURCE}; opparity.check_all(CASES)")
    yield "pytest", run(sys.executable, "-m", "pytest", "-q", "test_it.py")
    yield "export", run(*OPPARITY, "export", CASE_FILE, "--out", "models")
    yield "run", run(*OPPARITY, "run", "models")
    yield (
        "run --outputs",
        run(*OPPARITY, "run", "models", "--outputs", copy_device_outputs(directory)),
    )
    yield "run on onnxruntime-web", run(*OPPARITY, "run", "models", "--runtime", "onnxruntime-web")
    yield "scan (a quarter as many)", run(*OPPARITY, "scan", "model.py:build")


def benchmark_result_commands(case_count, directory):
    run = partial(measure_command, *OPPARITY, cwd=directory)
    target = {"exporter": "dynamo", "opset": None, "runtime": "onnxruntime", "detail": ""}
    for name, mismatch_count in (("old", 0), ("new", 25)):
        rows = [
            {"case": f"op{index % 200}/shape={index}", "op": f"op{index % 200}", **target}
            | {"status": "mismatch" if index < mismatch_count else "pass"}
            for index in range(case_count)
        ]
        document = {"format": 1, "environment": {}, "complete": True, "results": rows}
        (directory / f"{name}.json").write_text(json.dumps(document))
    yield "accept", run("accept", "old.json", "--baseline", "old")
    run("accept", "new.json", "--baseline", "new")
    yield "diff of results", run("diff", "old.json", "new.json")
    yield "diff of baselines", run("diff", "old", "new")
    yield "report, all formats", run("report", "new.json", "--html=h", "--junit=j", "--markdown=m")


@click.command()
@click.option("--cases", default=120, show_default=True, help="The smaller number of cases to run.")
def main(cases):
    print(f"--help: {measure_command(*OPPARITY, '--help')}")
    for benchmark, case_counts in (
        (benchmark_result_commands, (100, 6_000, 60_000)),
        (benchmark_case_commands, (cases, 10 * cases)),
    ):
        for case_count in case_counts:
            with tempfile.TemporaryDirectory() as directory:
                for name, measurement in benchmark(case_count, Path(directory)):
                    print(f"{name}, {case_count} cases: {measurement}", flush=True)


main()
