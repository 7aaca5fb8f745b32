"""Normalization of the `torch.onnx.export` arguments that `to_onnx` forwards."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_map_only

from opparity.export.repair.torch_compat import convert_dynamic_axes

_EXPORTABLE_MODULE_ARGUMENTS = ("input_names", "output_names", "dynamic_shapes")


def bind_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of `torch.onnx.export` by name, as that function interprets it.

    In the result, `dynamo` indicates which exporter runs. For the dynamo exporter, the defaults of
    an `ExportableModule` are filled in and `dynamic_axes` is converted to `dynamic_shapes`. No
    input shares memory with another input or with a tensor of the model.
    """
    bound = inspect.signature(torch.onnx.export).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments, model = bound.arguments, bound.arguments["model"]
    if isinstance(model, ExportedProgram):  # torch ignores the inputs and `dynamic_axes`.
        return arguments | {"dynamo": True}
    is_exportable = isinstance(model, torch.onnx.ExportableModule)
    arguments["dynamo"] = arguments["dynamo"] is True or is_exportable
    if isinstance(arguments["args"], Tensor):
        arguments["args"] = (arguments["args"],)
    if is_exportable and not (arguments["args"] or arguments["kwargs"]):
        arguments["args"], arguments["kwargs"] = model.example_arguments()
        arguments |= {
            name: getattr(model, name)()
            for name in _EXPORTABLE_MODULE_ARGUMENTS
            if arguments[name] is None
        }
    if arguments["dynamo"]:
        arguments |= _split_trailing_kwargs(arguments["args"], arguments["kwargs"])
        if arguments["dynamic_shapes"] is None and arguments["dynamic_axes"] is not None:
            arguments |= convert_dynamic_axes(arguments)
        arguments["dynamic_axes"] = None
    arguments |= _separate_inputs(arguments)
    if arguments["dynamo"] and not arguments["kwargs"] and _has_trailing_dict(arguments["args"]):
        # torch treats a trailing dict as `kwargs`, so a dict input needs an empty dict after it.
        arguments["args"] = (*arguments["args"], {})
    return arguments


def _has_trailing_dict(args: Sequence[Any]) -> bool:
    return bool(args) and isinstance(args[-1], dict)


def _split_trailing_kwargs(args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    return (
        {"args": args[:-1], "kwargs": args[-1]} if not kwargs and _has_trailing_dict(args) else {}
    )


def _separate_inputs(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Copy each input that shares memory, and return the arguments that change as a result.

    torch identifies tensors by object identity, so it exports a tensor that occurs twice as one
    value. Overlapping views stay distinct, but fail the export if the model writes to one.
    """
    model, inputs = arguments["model"], (arguments["args"], arguments["kwargs"])
    # The values keep the storages alive, so that no id is reused.
    storages = {
        id(storage): storage for storage in map(_get_storage, _iterate_model_tensors(model))
    }
    copy_count = 0

    def copy_if_shared(tensor: Tensor) -> Tensor:
        nonlocal copy_count
        storage = _get_storage(tensor)
        if id(storage) not in storages:
            storages[id(storage)] = storage
            return tensor
        copy_count += 1
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(Tensor, copy_if_shared, inputs)
    if not copy_count:
        return {}
    shapes = arguments["dynamic_shapes"]
    if isinstance(shapes, ShapesCollection):  # Its keys are the original tensors.
        shapes = shapes.dynamic_shapes(model, *inputs)
    return {"args": args, "kwargs": kwargs, "dynamic_shapes": shapes}


def _get_storage(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


def _iterate_model_tensors(model: Any) -> Iterator[Tensor]:
    """Yield the parameters, buffers and tensor attributes, except uninitialized lazy ones."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        for value in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
            if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
                yield value
