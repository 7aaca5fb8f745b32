"""ONNX model files, whose weights may be external data of any size."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import ExternalDataInfo

if TYPE_CHECKING:
    import onnx_ir as ir


class StoredModel(bytes):
    """The bytes of a model file. A runtime that supports external data opens `path` instead."""

    path: Path

    @classmethod
    def from_path(cls, path: Path) -> StoredModel:
        """Read the model file at `path`, without its external data."""
        model = cls(path.read_bytes())
        model.path = path
        return model


def get_path_or_bytes(model: bytes) -> str | bytes:
    """Return the path of a `StoredModel`, or else the bytes, for an API that accepts either."""
    return str(model.path) if isinstance(model, StoredModel) else model


def parse_model(model: bytes) -> onnx.ModelProto:
    """Parse `model`, or raise ValueError if it is not a complete ONNX model."""
    try:
        proto = onnx.load_from_string(model)
    except DecodeError as error:
        raise ValueError("it is not an ONNX model") from error
    # `opset_import` is serialized after the graph, so truncation between fields removes it.
    if not (proto.graph.output and proto.opset_import):
        raise ValueError("it is not an ONNX model, or it is truncated")
    return proto


def parse_untrusted_model(model: StoredModel) -> onnx.ModelProto:
    """Parse a model that opparity did not write, and validate its external data locations.

    Raises:
        ValueError: The file is not an ONNX model, or its external data is missing or outside its
            directory.
    """
    proto = parse_model(model)
    for tensor in _iterate_external_tensors(proto):
        _resolve_location(model.path, ExternalDataInfo(tensor).location)
    return proto


def load_with_weights(model: bytes) -> onnx.ModelProto:
    """Return the model with its external data inlined. Unlike `onnx.load`, follow symlinks."""
    proto = onnx.load_from_string(model)
    if not isinstance(model, StoredModel):
        return proto
    for tensor in _iterate_external_tensors(proto):
        info = ExternalDataInfo(tensor)
        with _resolve_location(model.path, info.location).open("rb") as file:
            file.seek(info.offset or 0)
            tensor.raw_data = file.read(info.length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return proto


@contextmanager
def save_temporarily(
    model: ir.Model | onnx.ModelProto, temp_directory: Path | None = None
) -> Iterator[StoredModel]:
    """Write `model` to a temporary file, with weights as external data to avoid the 2 GiB limit."""
    import onnx_ir as ir

    with tempfile.TemporaryDirectory(dir=temp_directory, ignore_cleanup_errors=True) as directory:
        path = Path(directory, "model.onnx")
        if isinstance(model, ir.Model):
            ir.save(model, path, external_data="weights")
        else:
            onnx.save(model, path, save_as_external_data=True, location="weights")
        yield StoredModel.from_path(path)


def iterate_messages(message: Message) -> Iterator[Message]:
    """Yield `message` and its nested messages, including attributes, subgraphs and functions."""
    yield message
    if isinstance(message, onnx.TensorProto | onnx.TensorShapeProto):
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from iterate_messages(child)


def _iterate_external_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for message in iterate_messages(proto):
        if isinstance(message, onnx.TensorProto) and message.external_data:
            yield message


def _resolve_location(model_path: Path, location: str) -> Path:
    """Return the file that an external tensor's `location` names, or raise ValueError.

    As in onnxruntime, it must be in the directory of the model, or of the file that the model's
    path links to. The Hugging Face cache links a model and its data into one directory of blobs.
    """
    directory = model_path.absolute().parent.resolve()
    path = (directory / location).resolve()
    is_relative = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (
        is_relative and any(map(path.is_relative_to, (directory, model_path.resolve().parent)))
    ):
        raise ValueError(
            f"its external data {location!r} is outside its directory, and is not read"
        )
    if not path.is_file():
        raise ValueError(f"its external data {location!r} is missing from its directory")
    return path
