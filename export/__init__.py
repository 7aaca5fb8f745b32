"""Export of PyTorch modules to ONNX: the exporters, batched export and the repairs."""

from typing import TYPE_CHECKING, Any

from opparity.export.exporters import import_repairs

if TYPE_CHECKING:
    from opparity.export.repair.api import repairs, to_onnx

__all__ = ["repairs", "to_onnx"]


def __getattr__(name: str) -> Any:
    """Import `repairs` and `to_onnx` lazily, so that importing this package skips torch."""
    if name not in __all__:
        raise AttributeError(f"module 'opparity.export' has no attribute {name!r}")
    return getattr(import_repairs(), name)
