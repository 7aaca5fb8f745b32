import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from hypothesis import settings

from opparity.cli import execution, main
from opparity.core.settings import EAGER_ENVIRONMENT
from opparity.workers.pool import WorkerPool

settings.register_profile(
    "seeded", derandomize=True, max_examples=150, deadline=None, database=None
)
settings.load_profile("seeded")

pytest_plugins = ["pytester"]

# OpenVINO's bugs depend on the instruction set, so use the same one on every machine.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")

# The Python API's eager runs use the kernels that this process selects at its first torch calls.
# Make those calls with the environment that selects the portable kernels.
with patch.dict(os.environ, EAGER_ENVIRONMENT):
    import torch

    torch.eye(16).matmul(torch.eye(16)).sin()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test that uses the `installed` or `browser` fixture, so no mark is omitted."""
    for item in items:
        for fixture_name, mark in (("installed", "installs"), ("browser", "browser")):
            if fixture_name in item.fixturenames:
                item.add_marker(mark)


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def warm_pool_context():
    """Return a context manager that replaces a command's worker pool with a session-wide one.

    Each command gets new workers, but from a fork server that has already imported torch.
    """

    @contextmanager
    def use_warm_pool(command_pool):
        try:
            yield pool
        finally:
            pool.stop_workers()

    with closing(WorkerPool()) as pool:
        yield use_warm_pool


@pytest.fixture
def cli(tmp_path, monkeypatch, warm_pool_context):
    """Return a function that runs a command in-process in `tmp_path` and returns its output.

    `expect` is the expected exit status.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(execution, "closing", warm_pool_context)

    def run_command(*args, expect=0):
        result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == expect, result.output
        assert "Traceback" not in result.output
        return result.output

    return run_command


@pytest.fixture
def python(tmp_path):
    """Return a function that runs a new interpreter in `tmp_path` and returns its output.

    `expect` is the expected exit status. Unknown keywords become environment variables.
    """

    def run_interpreter(*args, expect=0, executable=sys.executable, **environment):
        process = subprocess.run(
            [executable, *map(str, args)],
            cwd=tmp_path,
            env=os.environ | {name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert process.returncode == expect, process.stdout
        return process.stdout

    return run_interpreter


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Return a function that installs a requirement into a separate directory, for `PYTHONPATH`."""
    directories = {}

    def install_package(requirement):
        if requirement not in directories:
            directory = directories[requirement] = tmp_path_factory.mktemp("package")
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
            subprocess.run([*command, directory, requirement], check=True)
        return directories[requirement]

    return install_package


@pytest.fixture
def case_file(tmp_path):
    """Return a function that writes a case file with `CASES = <cases>`, and returns its name."""

    def write_case_file(cases, name="cases.py", prelude=""):
        imports = (
            "import os, time, torch\nimport torch.nn.functional as F\nfrom opparity import Case"
        )
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{imports}\n{prelude}\nCASES = {cases}\n")
        return name

    return write_case_file


@pytest.fixture
def statuses(tmp_path):
    """Return a function that reads a results file as `{case: status}`."""

    def read_statuses(name):
        rows = json.loads((tmp_path / name).read_text())["results"]
        return {row["case"]: row["status"] for row in rows}

    return read_statuses


@pytest.fixture
def results_file(tmp_path):
    """Return a function that writes a results file from `{case: status}`, and returns its name."""

    def write_results_file(name, cases, *, fields=None, **header):
        target = {"exporter": "dynamo", "opset": None, "runtime": "onnxruntime"}
        rows = [
            {
                "case": case,
                "op": case.partition("/")[0],
                **target,
                "status": status,
                "detail": "why",
            }
            | (fields or {})
            for case, status in cases.items()
        ]
        document = {"format": 1, "environment": {"torch": "1"}, "complete": True, "results": rows}
        (tmp_path / name).write_text(json.dumps(document | header))
        return name

    return write_results_file
