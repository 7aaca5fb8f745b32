"""`export` and `run`: the export directory's layout, validation and replacement."""

import json
import re
import shutil
import sysconfig
import venv
from pathlib import Path

import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests

from opparity.cli import main

CASES = """
import torch
from opparity import Case
x = torch.linspace(-2, 2, 6)
CASES = [
    Case("../../escape/CON:*?", torch.floor, (x,)),
    Case("Half", torch.sin, (x.half(),)),
    Case("half", lambda a, unused: (a.cos(), a > 0), (x, x)),
    Case("dynamic", torch.nn.AvgPool1d(2), (x[None],), more_inputs=[(torch.ones(3, 8),)]),
    Case("bfloat16", lambda a: a.reshape(2, 3), (x.bfloat16(),)),
    Case("raises", torch.nn.AvgPool1d(9), (x[None],), raises="too small"),
    Case("unsupported", torch.digamma, (x,)),
    Case("mismatch", torch.nn.functional.logsigmoid, (x * 100,)),
]
"""


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    (directory / "cases.py").write_text(CASES)
    result = CliRunner().invoke(main, ["export", f"{directory}/cases.py", f"--out={directory}/out"])
    assert result.exit_code == 1 and "1 did not export" in result.output, result.output
    return directory


@pytest.fixture
def export_directory(shared_directory, tmp_path):
    shutil.copy(shared_directory / "cases.py", tmp_path)
    return shutil.copytree(shared_directory / "out", tmp_path / "out")


def test_the_export_is_portable_and_writes_only_inside_its_directory(shared_directory):
    assert sorted(path.name for path in shared_directory.iterdir()) == ["cases.py", "out"]
    names = [path.name for path in (shared_directory / "out").iterdir() if path.is_dir()]
    assert len(names) == 6 and all(re.fullmatch(r"test_[a-z0-9_=,+.-]+", name) for name in names)
    for model_file in shared_directory.glob("out/*/model.onnx"):
        assert b"site-packages" not in model_file.read_bytes()
    manifest = json.loads((shared_directory / "out/manifest.json").read_text())
    unsupported_entry = next(entry for entry in manifest["cases"] if entry["case"] == "unsupported")
    assert unsupported_entry["status"] == "export-unsupported"
    assert "torch" in manifest["environment"]


def load_tensors(directory, prefix):
    protos = map(onnx.load_tensor, sorted(directory.glob(f"{prefix}_*.pb")))
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}


def test_the_onnx_backend_test_loader_accepts_the_export(shared_directory):
    cases = load_model_tests(str(shared_directory), "out")
    failing_names = []
    for case in cases:
        if "bfloat16" in case.name:
            continue
        session = onnxruntime.InferenceSession(f"{case.model_dir}/model.onnx")
        for directory in Path(case.model_dir).glob("test_data_set_*"):
            inputs, expected = (load_tensors(directory, prefix) for prefix in ("input", "output"))
            actual = session.run(None, inputs)
            try:
                BackendTest.assert_similar_outputs(
                    list(expected.values()), actual, case.rtol, case.atol
                )
            except AssertionError:
                failing_names.append(case.name)
    assert len(cases) == 6 and failing_names == ["test_dynamo_mismatch"]


def test_tolerances_are_written_for_the_onnx_and_onnxruntime_runners(cli, case_file, tmp_path):
    cases = case_file(
        "[Case(rule, torch.sin, (torch.ones(2),), rule=rule) for rule in ('exact', 'npu')]"
    )
    cli("export", cases, "--out=out")
    tolerances = {
        case.name: (case.rtol, case.atol) for case in load_model_tests(str(tmp_path), "out")
    }
    assert tolerances == {"test_dynamo_exact": (0, 0), "test_dynamo_npu": (1e-4, 1e-4)}
    config = (tmp_path / "out/test_dynamo_npu/config.txt").read_text()
    assert config == "per_sample_tolerance: 0.0001\nrelative_per_sample_tolerance: 0.0001\n"


@pytest.mark.slow
def test_run_needs_no_torch_and_agrees_with_check(
    export_directory, cli, python, statuses, tmp_path
):
    venv.create(tmp_path / "device", symlinks=True)
    (site_packages,) = tmp_path.glob("device/lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.match("torch|functorch|onnxscript|onnx_ir|openvino|pytest", path.name):
            (site_packages / path.name).symlink_to(path)
    without_torch = {"executable": tmp_path / "device/bin/python"}
    assert "No module named 'torch'" in python("-c", "import torch", expect=1, **without_torch)
    python("-m", "opparity", "run", "out", "--json=run.json", expect=1, **without_torch)
    cli("check", "cases.py", "--json=check.json", expect=1)
    assert statuses("run.json") == statuses("check.json")
    assert list(statuses("run.json").values()) == ["pass"] * 6 + ["export-unsupported", "mismatch"]
    cli("accept", "check.json", "--baseline=b")
    cli("run", "out", "--baseline=b", "--strict")
    output = python("-m", "opparity", "run", "out", "--runtime=openvino", expect=2, **without_torch)
    assert "pip install openvino" in output


def edit_manifest(directory, old, new):
    path = directory / "manifest.json"
    path.write_text(path.read_text().replace(old, new, 1))


def run_export(cli, statuses):
    """Run the export in `out`, and return the statuses by case."""
    cli("run", "out", "--json=run.json")
    return statuses("run.json")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("corrupt_files", "message_fragment"),
    [
        (
            lambda root: truncate_file(root / "test_dynamo_mismatch/model.onnx"),
            "model.onnx is truncated",
        ),
        (
            lambda root: truncate_file(next(root.glob("*mismatch/*/input_0.pb"))),
            "input_0.pb is truncated",
        ),
        (
            lambda root: next(root.glob("*mismatch/*/output_0.pb")).unlink(),
            "output_0.pb: No such file",
        ),
        (lambda root: edit_manifest(root, '"format": 2', '"format": 3'), "upgrade opparity"),
        (lambda root: edit_manifest(root, '"complete": true', '"complete": false'), "interrupted"),
        (
            lambda root: edit_manifest(root, '"test_dynamo_mismatch"', '"../x"'),
            "'../x' is not a relative path",
        ),
        (lambda root: (root / "manifest.json").unlink(), "not a finished export"),
    ],
)
def test_a_damaged_export_is_rejected(export_directory, cli, corrupt_files, message_fragment):
    corrupt_files(export_directory)
    assert message_fragment in cli("run", "out", expect=2)


@pytest.mark.slow
def test_a_new_export_replaces_only_files_from_the_previous_export(export_directory, cli, statuses):
    user_files = [
        export_directory / "notes.txt",
        export_directory / "test_dynamo_mismatch/notes.txt",
    ]
    for path in user_files:
        path.write_text("user data")
    cli("export", "cases.py", "dynamic", "--out=out")
    assert [path.read_text() for path in user_files] == ["user data"] * 2
    assert [path.parent.name for path in export_directory.glob("*/model.onnx")] == [
        "test_dynamo_dynamic"
    ]
    assert run_export(cli, statuses) == {"dynamic": "pass"}
    (export_directory / "test_dynamo_mismatch/model.onnx").write_text("user data")
    output = cli("export", "cases.py", "mismatch", "--out=out", expect=2)
    assert "model.onnx was not written by opparity" in output
    assert run_export(cli, statuses) == {"dynamic": "pass"}
    truncate_file(export_directory / "test_dynamo_dynamic/model.onnx")
    assert "has changed since" in cli("export", "cases.py", "--out=out", expect=2)


@pytest.mark.slow
def test_a_manifest_from_another_tool_is_not_overwritten(export_directory, cli):
    (export_directory / "manifest.json").write_text('{"format": 1, "name": "user data"}')
    output = cli("export", "cases.py", "--out=out", expect=2)
    assert "manifest.json is damaged or was not written by opparity" in output
    assert "user data" in (export_directory / "manifest.json").read_text()


@pytest.mark.slow
def test_removed_cases_are_detected_only_after_export_shards_are_merged(
    export_directory, cli, tmp_path
):
    cli("run", "out", "--json=all.json", expect=1)
    cli("accept", "all.json", "--baseline=b")
    for index in (1, 2):
        CliRunner().invoke(main, ["export", "cases.py", f"--shard={index}/2", f"--out={index}"])
        cli("run", index, "--baseline=b", "--strict", f"--json={index}.json")
    cli("run", 2, "--shard=1/2", "--json=2a.json", "--baseline=b")
    assert "Shard 2/2 is missing" in cli("report", "1.json", expect=2)
    assert "is missing" in cli("report", "1.json", "2a.json", expect=2)
    (tmp_path / "b/dynamo-default-onnxruntime/removed.txt").write_text("removed pass")
    assert "1 gone" in cli("report", "1.json", "2.json", "--baseline=b", expect=1)


@pytest.mark.slow
def test_weights_that_are_graph_inputs_are_not_fed(cli, case_file, statuses):
    cases = case_file("[Case('prelu', torch.nn.PReLU(), (torch.linspace(-1, 1, 4)[None],))]")
    cli("export", cases, "--exporter=torchscript", "--opset=8", "--out=out")
    assert run_export(cli, statuses) == {"prelu": "pass"}
