"""Tests of runtimes in a host process, and of onnxruntime's execution providers."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import onnxruntime
import pytest

from opparity.compare.runtimes import RuntimeUnavailableError, command, ort
from opparity.compare.runtimes.model_info import build_minimal_model

PLUGIN_SOURCE = """
import os, pathlib, sys
from opparity.compare.runtimes import Session, open_runtime as open_builtin

def log_event(event):
    with pathlib.Path("events").open("a") as file:
        print(event, file=file)

def load(model):
    assert "torch" not in sys.modules
    print("Output that must not corrupt the protocol.")
    if b"Floor" in model:
        os.abort()
    log_event("load")
    run = open_builtin("onnxruntime")(model).run
    return Session(run, "ran on the chip", lambda: log_event("close"))

def open_runtime(argument):
    return load
"""
MODEL_SOURCE = """
import torch

def build():
    return torch.nn.ReLU().eval(), torch.ones(2)

torch.onnx.export(build()[0], (torch.ones(2),), "model.onnx", dynamo=False)
"""


@pytest.fixture(autouse=True)
def chip_plugin(tmp_path):
    (tmp_path / "chip.py").write_text(PLUGIN_SOURCE)
    (dist_info := tmp_path / "chip-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: chip\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[opparity.runtimes]\nchip = chip:open_runtime\n")


@pytest.mark.slow
def test_an_abort_crashes_one_case_and_repeats_no_export(python, case_file, statuses, tmp_path):
    prelude = """
def make_op(name):
    def op(x):
        if torch.compiler.is_exporting():
            print(name, file=open("exports", "a"))
        return getattr(x, name)()
    return op
"""
    cases = "[Case(name, make_op(name), (torch.ones(2),)) for name in ('sin', 'floor', 'cos')]"
    arguments = ["check", case_file(cases, prelude=prelude), "--runtime=chip", "--json=r.json"]
    assert "SIGABRT" in python("-m", "opparity", *arguments, "--jobs=1", expect=1)
    assert statuses("r.json") == {"sin": "pass", "floor": "crash", "cos": "pass"}
    assert (tmp_path / "exports").read_text().split() == ["sin", "floor", "cos"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--onnx=model.onnx"]])
def test_a_scan_closes_each_session_and_keeps_its_note(python, tmp_path, options):
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    python("model.py")
    output = python("-m", "opparity", "scan", "model.py:build", "--runtime=chip", *options)
    events = (tmp_path / "events").read_text().split()
    assert "Note: ran on the chip" in output and events.count("close") == events.count("load") > 0


def test_cuda_libraries_are_preloaded_before_the_provider_starts(monkeypatch):
    calls = []
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    monkeypatch.setattr(ort, "_check_provider_starts", lambda *arguments: calls.append("start"))
    ort.open_optimized("cuda")
    assert calls == ["preload", "start"]


def test_a_plugin_provider_runs_on_the_requested_device(monkeypatch):
    plugin, selected_devices = ModuleType("onnxruntime_ep_chip"), []
    plugin.__spec__, plugin.get_library_path = ModuleSpec(plugin.__name__, None), str
    devices = [SimpleNamespace(ep_name="Chip", index=index) for index in range(2)]
    monkeypatch.setitem(sys.modules, plugin.__name__, plugin)
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: devices)
    monkeypatch.setattr(
        onnxruntime.SessionOptions,
        "add_provider_for_devices",
        lambda _, ep_devices, options: selected_devices.extend(ep_devices),
    )
    monkeypatch.setattr(ort, "_check_provider_starts", lambda *arguments: None)
    monkeypatch.setattr(ort, "_reject_cpu_fallback", lambda *arguments: None)
    session = ort.open_optimized("chip,device_id=1")(build_minimal_model())
    assert selected_devices == devices[1:] and session.note == "chip ran on device 1 of 2"
    with pytest.raises(RuntimeUnavailableError, match="device_id must be below 2 for chip, got 2"):
        ort.open_optimized("chip,device_id=2")


def test_a_windows_path_keeps_its_backslashes():
    with pytest.raises(RuntimeUnavailableError) as error:
        command.open_runtime(r"C:\tools\run.exe --fast")
    assert r"'C:\tools\run.exe'" in str(error.value)
