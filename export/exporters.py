"""The exporters that a target can select. This module does not import torch."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

UNBATCHED_NOTE = "the models were exported unbatched, which is up to 50 times slower"


class IncompatibleLibraryError(RuntimeError):
    """The installed torch or onnxscript lacks an API that the repairs require."""

    def __str__(self) -> str:
        return (
            "the exporter `repaired` does not support the installed torch and onnxscript: "
            f"{self.args[0]}. Upgrade opparity, or install the versions in its constraints.txt"
        )


def import_repairs() -> ModuleType:
    """Import and return the module that defines `to_onnx` and `repairs`.

    It depends on private names of torch and onnxscript. The lazy import keeps the other exporters
    working if an upgrade moves one of them.

    Raises:
        IncompatibleLibraryError: The import failed.
    """
    try:
        return import_module("opparity.export.repair.api")
    except (AttributeError, ImportError) as error:
        raise IncompatibleLibraryError(f"importing the repairs failed: {error}") from error


@dataclass(frozen=True)
class Exporter:
    """A named configuration of `torch.onnx.export`."""

    name: str
    dynamo: bool = True
    """The `dynamo` argument of `torch.onnx.export`. Batching requires it to be true."""
    applies_repairs: bool = False
    """Whether the call goes through `opparity.export.to_onnx`."""
    optimizer_option: str = "optimize"
    """The keyword argument that disables the exporter's optimizer when set to False."""

    @property
    def function_name(self) -> str:
        """The qualified name of the function that a user calls for this exporter."""
        return "opparity.export.to_onnx" if self.applies_repairs else "torch.onnx.export"


DYNAMO = Exporter("dynamo")
TORCHSCRIPT = Exporter("torchscript", dynamo=False, optimizer_option="do_constant_folding")
REPAIRED = Exporter("repaired", applies_repairs=True)

EXPORTERS = {exporter.name: exporter for exporter in (DYNAMO, TORCHSCRIPT, REPAIRED)}
