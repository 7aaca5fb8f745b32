"""The request and outcome types of an export, and the check of its opset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
import torch


@dataclass(frozen=True)
class ExportRequest:
    """One module to export."""

    make_module: Callable[[], torch.nn.Module]
    """Factory of a module whose `forward(*inputs)` returns a flat tuple of tensors.

    Each export attempt calls it again, because even a failed attempt may change a module's state.
    """
    inputs: tuple[torch.Tensor, ...]
    input_names: tuple[str, ...]
    dynamic_axes: tuple[tuple[int, ...], ...]
    """For each input, the axes whose size may vary."""
    expects_error: bool = False
    """Whether the op is known to raise. Such a request is exported unbatched."""
    example_args: tuple[Any, ...] = ()
    """Arguments that an unbatched export passes as they are, instead of copies of `inputs`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Additional keyword arguments for the exporter in an unbatched export."""

    def make_example_inputs(self) -> tuple[torch.Tensor, ...]:
        """Return uninitialized tensors like `inputs`, for a capture, which reads no values.

        The real inputs may share memory with each other or with those of another request, and the
        exporter would then merge them into one graph input.
        """
        return tuple(torch.empty_like(tensor, requires_grad=False) for tensor in self.inputs)

    @property
    def is_dynamic(self) -> bool:
        """Whether any input has a dynamic axis."""
        return any(self.dynamic_axes)

    @property
    def dynamic_shapes(self) -> tuple[dict[int, Any], ...]:
        """The dynamic axes of each input, in the format of `torch.export`."""
        return tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in self.dynamic_axes)


@dataclass(frozen=True)
class ExportedModel:
    """The outcome of a successful export: the serialized model and its opset."""

    model: bytes
    opset: int


@dataclass(frozen=True)
class ExportFailure:
    """The outcome of an export that produced no usable model."""

    is_unsupported: bool
    """Whether the exporter lacks a translation or the opset, as opposed to failing unexpectedly."""
    cause: str
    log: str = ""
    is_data_dependent: bool = False
    """Whether the capture failed because the op reads tensor values, as it would for any input."""
    in_capture: bool = False
    """Whether `torch.export` or torch's decompositions failed, before any translation."""


ExportOutcome = ExportedModel | ExportFailure

RequestCallback = Callable[[int | None], None]
"""Callback that receives the current request's index, or None for a step of the whole batch."""


def to_export_outcome(model: onnx.ModelProto, opset: int | None) -> ExportOutcome:
    """Serialize `model`, or return an `ExportFailure` if its opset is not `opset`."""
    return check_opset(model, opset) or ExportedModel(
        model.SerializeToString(), get_model_opset(model, opset)
    )


def check_opset(model: onnx.ModelProto, opset: int | None) -> ExportFailure | None:
    """Return an `ExportFailure` if `opset` is set and `model` has another opset, otherwise None.

    The exporter falls back to another opset without raising, so only the model reveals this.
    """
    actual_opset = get_model_opset(model, opset)
    if opset in (None, actual_opset):
        return None
    return ExportFailure(
        True, f"asked for opset {opset}, but the exporter produced opset {actual_opset}"
    )


def get_model_opset(model: onnx.ModelProto, requested_opset: int | None = None) -> int:
    """Return the opset of the standard domain in `model`.

    A model without standard ops imports none. The result is then `requested_opset`, or 0.
    """
    return next(
        (entry.version for entry in model.opset_import if not entry.domain), requested_opset or 0
    )
