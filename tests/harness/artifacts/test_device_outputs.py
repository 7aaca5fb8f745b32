"""`run --outputs`: verification of output files that an offline device wrote."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

from opparity.cli import main

CASES = """
import torch
from opparity import Case
x = torch.linspace(-2, 2, 6)
CASES = [
    Case("floor", torch.floor, (x,), more_inputs=[(x[:4],)]),
    Case("pair", lambda a, b: (a - b, a > b), (x.half(), x.flip(0).half())),
    Case("index", lambda a, i: a[i], (x, torch.tensor([7])), raises="out of bounds"),
]
"""
FLOOR_DATA_SET = "device/test_dynamo_floor/test_data_set_1"
INDEX_DATA_SET = "device/test_dynamo_index/must_raise_0"
EXPECTED_FLOOR = np.floor(np.linspace(-2, 2, 6, dtype=np.float32))[:4]


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    (directory / "cases.py").write_text(CASES)
    options = [f"--out={directory}/out", "--inputs=bin", "--inputs=npy"]
    assert CliRunner().invoke(main, ["export", f"{directory}/cases.py", *options]).exit_code == 0
    return directory / "out"


@pytest.fixture
def device_directory(export_directory, tmp_path):
    """Simulate a device that runs every case from the raw `.bin` inputs."""
    for tensors_file in export_directory.glob("*/*/tensors.json"):
        input_directory = tensors_file.parent
        output_directory = tmp_path / "device" / input_directory.relative_to(export_directory)
        output_directory.mkdir(parents=True)
        feeds = {}
        for index, tensor in enumerate(json.loads(tensors_file.read_text())["inputs"]):
            values = np.fromfile(input_directory / f"input_{index}.bin", tensor["dtype"])
            feeds[tensor["name"]] = values.reshape(tensor["shape"])
        assert np.array_equal(np.load(input_directory / "input_0.npy"), feeds["input0"])
        try:
            session = onnxruntime.InferenceSession(input_directory.parent / "model.onnx")
            outputs = session.run(None, feeds)
        except Exception as error:
            (output_directory / "error.txt").write_text(str(error))
        else:
            for index, output in enumerate(outputs):
                output.tofile(output_directory / f"output_{index}.bin")
    return tmp_path / "device"


@pytest.fixture
def get_failures(export_directory, device_directory, tmp_path, cli):
    """Return a function that calls `run --outputs` and returns the non-passing results by case."""

    def run_cli(*options, outputs="device", expect=1):
        arguments = [export_directory, f"--outputs={outputs}", "--json=r.json", *options]
        cli("run", *arguments, expect=expect)
        rows = json.loads((tmp_path / "r.json").read_text())["results"]
        return {row["case"]: row for row in rows if row["status"] != "pass"}

    return run_cli


def test_correct_outputs_pass_and_incorrect_outputs_regress(get_failures, cli, tmp_path):
    assert get_failures("--runtime=my npu", expect=0) == {}
    cli("accept", "r.json", "--baseline=b")
    np.zeros(4, np.float32).tofile(tmp_path / FLOOR_DATA_SET / "output_0.bin")
    (failure,) = get_failures("--runtime=my npu", "--baseline=b").values()
    assert failure["status"] == "mismatch"
    assert failure["detail"].startswith("more_inputs[0]: 3 of 4 elements")


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_float16_device_is_tolerated_only_within_the_budget(cli, tmp_path, dtype):
    source = "import torch, opparity\nx = torch.linspace(-9, 9, 99)\n"
    (tmp_path / "exp.py").write_text(f"{source}CASES = [opparity.Case('exp', torch.exp, (x,))]")
    cli("export", "exp.py", "--out=exp")
    (directory := tmp_path / "device/test_dynamo_exp/test_data_set_0").mkdir(parents=True)
    outputs = np.exp(np.linspace(-9, 9, 99, dtype=np.float16))
    np.save(directory / "output_0.npy", outputs.astype(dtype))
    arguments = ["run", "exp", "--outputs=device", "--json=r.json"]
    cli(*arguments, expect=1)
    cli(*arguments, "--min-snr=90", expect=1)
    cli(*arguments, "--min-snr=40")
    (row,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert row["status"] == "tolerated" and 40 < row["snr"] < 90 and row["cosine"] > 0.9999


def replace_output_with_npy(directory, array, truncated_bytes=0):
    (directory / "output_0.bin").unlink()
    path = directory / "output_0.npy"
    np.save(path, array)
    path.write_bytes(path.read_bytes()[: -truncated_bytes or None])


@pytest.mark.parametrize(
    ("corrupt_files", "expected_status", "detail_fragment"),
    [
        (
            lambda directory: (directory / "output_0.bin").unlink(),
            "runtime-error",
            f"{FLOOR_DATA_SET}/output_0.npy",
        ),
        (
            lambda directory: (directory / "output_0.bin").write_bytes(b"1"),
            "runtime-error",
            f"{FLOOR_DATA_SET}/output_0.bin has 1 bytes",
        ),
        (
            lambda directory: replace_output_with_npy(directory, EXPECTED_FLOOR, truncated_bytes=1),
            "runtime-error",
            "output_0.npy is truncated",
        ),
        (
            lambda directory: replace_output_with_npy(directory, np.array([print])),
            "runtime-error",
            "output_0.npy is truncated or",
        ),
        (
            lambda directory: replace_output_with_npy(directory, EXPECTED_FLOOR.astype("f8")),
            "mismatch",
            "more_inputs[0]: dtype",
        ),
        (
            lambda directory: np.save(directory / "output_0.npy", EXPECTED_FLOOR),
            "runtime-error",
            ".npy and as .bin",
        ),
        (
            lambda directory: np.save(directory / "output_1.npy", EXPECTED_FLOOR),
            "mismatch",
            "2 outputs",
        ),
        (
            lambda directory: (directory / "error.txt").write_text("\ufeffunsupported: x\r\n"),
            "runtime-unsupported",
            "unsupported: x",
        ),
        (
            lambda directory: (directory.parent / "error.txt").write_text("\ntimeout after 9 s"),
            "timeout",
            "timeout after 9 s",
        ),
        (
            lambda directory: (directory.parent / "error.txt").write_text(
                "\x1b[31mCrash in driver"
            ),
            "crash",
            "Crash in driver",
        ),
    ],
)
def test_invalid_outputs_and_reported_errors_fail(
    get_failures, tmp_path, corrupt_files, expected_status, detail_fragment
):
    corrupt_files(tmp_path / FLOOR_DATA_SET)
    failures = get_failures()
    assert list(failures) == ["floor"]
    assert failures["floor"]["status"] == expected_status
    assert detail_fragment in failures["floor"]["detail"]
    assert "\x1b" not in failures["floor"]["detail"]


def test_missing_files_do_not_count_as_an_expected_error(get_failures, tmp_path):
    shutil.rmtree((tmp_path / INDEX_DATA_SET).parent)
    assert "must_raise_0/error.txt" in get_failures()["index"]["detail"]


def test_a_blank_error_file_is_ignored(get_failures, tmp_path):
    (tmp_path / FLOOR_DATA_SET / "error.txt").write_text("\ufeff\r\n")
    assert get_failures(expect=0) == {}
    (tmp_path / INDEX_DATA_SET / "error.txt").write_text("")
    assert get_failures()["index"]["status"] == "runtime-error"


def test_an_error_file_with_an_output_does_not_count_as_an_expected_error(get_failures, tmp_path):
    (tmp_path / INDEX_DATA_SET / "output_0.bin").write_bytes(bytes(4))
    assert get_failures()["index"]["status"] == "mismatch"


def test_expected_outputs_in_a_copy_of_the_export_are_ignored(
    get_failures, export_directory, device_directory
):
    assert len(get_failures(outputs=export_directory)) == 3
    shutil.copytree(export_directory, device_directory, dirs_exist_ok=True)
    assert get_failures(expect=0) == {}


@pytest.mark.usefixtures("device_directory")
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
def test_an_error_file_in_utf_16_or_32_is_rejected(cli, export_directory, tmp_path, encoding):
    (tmp_path / INDEX_DATA_SET / "error.txt").write_text("crash: SIGSEGV", encoding)
    output = cli("run", export_directory, "--outputs=device", expect=2)
    assert "must_raise_0/error.txt" in output and "UTF-16" in output


def test_a_manifest_change_during_a_run_is_an_error(cli, export_directory, tmp_path):
    shutil.copytree(export_directory, tmp_path / "copy")
    runtime = "--runtime=command:sh -c 'sed -i s/floor/ceil/ copy/manifest.json'"
    assert "exported again" in cli("run", "copy", "index", runtime, expect=2)
