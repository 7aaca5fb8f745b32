"""Parity checks between PyTorch ops and their ONNX exports."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opparity import export
    from opparity.api import assert_parity, check, check_all, scan
    from opparity.compare.status import Status
    from opparity.core.errors import OpparityError
    from opparity.core.results import Result
    from opparity.models.case import Case
    from opparity.testing import parity_tests

__all__ = [
    "Case",
    "OpparityError",
    "Result",
    "Status",
    "assert_parity",
    "check",
    "check_all",
    "export",
    "parity_tests",
    "scan",
]

# onnxruntime and OpenVINO send telemetry unless it is disabled before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

_MODULE_BY_NAME = {
    "Case": "models.case",
    "OpparityError": "core.errors",
    "Result": "core.results",
    "Status": "compare.status",
    "parity_tests": "testing",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `import opparity` does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'opparity' has no attribute {name!r}")
    if name == "export":
        return import_module("opparity.export")
    return getattr(import_module(f"opparity.{_MODULE_BY_NAME.get(name, 'api')}"), name)
