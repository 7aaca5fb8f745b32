"""Loading of a model and its inputs from a `FILE.py:FUNCTION` argument."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from opparity.core.errors import OpparityError, make_onnx_argument_error
from opparity.execution.case_files import guard_user_code, load_module
from opparity.model_scan.request import UserModel
from opparity.models.selectors import suggest_closest
from opparity.models.tracing.signatures import get_signature


def parse_function_spec(spec: str) -> tuple[Path, str]:
    """Split `FILE.py:FUNCTION` into the path and the function name.

    Raises:
        OpparityError: `spec` does not have that form.
    """
    if spec.endswith(".onnx"):
        raise make_onnx_argument_error(spec)
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise OpparityError(f"expected FILE.py:FUNCTION, got {spec!r}")
    return Path(file), name


def load_user_model(file: Path, name: str) -> UserModel:
    """Import `file`, call its function `name`, and return the model and inputs that it builds.

    Raises:
        OpparityError: The function is missing, raises, or returns an unsupported value.
    """
    functions = {key: value for key, value in vars(load_module(file)).items() if callable(value)}
    if name not in functions:
        raise OpparityError(f"{file} has no function {name!r}{suggest_closest(name, functions)}")
    code = getattr(functions[name], "__code__", None)
    definition_line = f"{file}:{code.co_firstlineno if code else 1}"
    with guard_user_code(file):
        return_value = functions[name]()
    match return_value:
        case (model, list() as input_sets, *rest) if _is_input_set_list(model, input_sets, rest):
            return UserModel(model, input_sets, rest[0] if rest else None, definition_line)
        case (model, tuple() | list() as args, Mapping() as kwargs) if callable(model):
            return UserModel(model, [(tuple(args), kwargs)], None, definition_line)
        case (model, inputs) if callable(model):
            return UserModel(model, [inputs], None, definition_line)
    raise OpparityError(f"{file}:{name} must return (model, inputs) or (model, [inputs, ...])")


def _is_input_set_list(model: Any, items: list[Any], rest: list[Any]) -> bool:
    """Return whether `items` is a list of input sets, rather than the arguments of one call.

    A list of tensors is ambiguous. It counts as input sets if it has several tensors, all of one
    dtype and rank, and `model` can be called with a single argument.
    """
    if not callable(model) or not items or len(rest) > 1:
        return False
    if all(isinstance(item, tuple | list | Mapping) for item in items):
        return True
    if len({(getattr(x, "dtype", None), getattr(x, "ndim", None)) for x in items}) > 1:
        return False
    with suppress(ValueError):  # The model has no Python signature.
        try:
            get_signature(getattr(model, "forward", model)).bind(items[0])
        except TypeError:
            return False
    return len(items) > 1
