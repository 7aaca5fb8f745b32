"""Source locations within a model: a submodule's path and a line of the user's code."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as hooks

from opparity.models.tracing.model_under_test import get_module_paths

_TORCH_DIRECTORY = str(Path(torch.__file__).parent)


class SourceLocation(NamedTuple):
    """The location of a call or of a submodule."""

    module_path: str
    """The path of the innermost submodule. Empty for the root module."""
    line: str
    """`file:line` in the user's code. Empty if only torch's code is involved."""


class ModuleStack:
    """The stack of a model's running modules, maintained while `track_modules` is active."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._paths = get_module_paths(root)
        self._thread_id = threading.get_ident()
        self.entries: list[tuple[str, torch.nn.Module]] = [("", root)]

    @property
    def path(self) -> str:
        """The path of the innermost running module."""
        return self.entries[-1][0]

    @contextmanager
    def track_modules(self) -> Iterator[None]:
        """Install global forward hooks that track the modules that this thread calls."""
        with (
            hooks.register_module_forward_pre_hook(self._push_module),
            hooks.register_module_forward_hook(self._pop_module, always_call=True),
        ):
            yield

    def _push_module(self, module: torch.nn.Module, inputs: Any) -> None:
        if id(module) not in self._paths and module.training:
            module.eval()  # It is not a registered submodule, so the root's `eval()` missed it.
        if threading.get_ident() == self._thread_id:
            self.entries.append((self._paths.get(id(module), self.path), module))

    def _pop_module(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == self._thread_id:
            self.entries.pop()


def get_caller_line() -> tuple[str, bool]:
    """Return `file:line` of the innermost frame of user code, and whether it called a layer.

    The line is empty if the model has no such frame. The flag is true if the `forward` of a
    `torch.nn` layer is running below that frame.
    """
    frame: FrameType | None = sys._getframe(1)
    is_in_nn_layer = False
    while frame is not None:
        module_name = frame.f_globals.get("__name__", "")
        if module_name == "opparity.models.tracing.model_under_test":
            break  # This is `call_model`, so the remaining frames are outside the model.
        if frame.f_code.co_filename.startswith(_TORCH_DIRECTORY):
            is_in_nn_layer |= (
                module_name.startswith("torch.nn.modules.") and frame.f_code.co_name == "forward"
            )
        elif not module_name.startswith("opparity."):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}", is_in_nn_layer
        frame = frame.f_back
    return "", is_in_nn_layer


def get_definition_line(module: torch.nn.Module) -> str:
    """Return `file:line` of `module.forward`, or an empty string if that is not user code."""
    with suppress(AttributeError, ValueError):
        code = inspect.unwrap(module.forward).__code__
        if (
            not code.co_filename.startswith(_TORCH_DIRECTORY)
            and "_wrap_as_module" not in code.co_qualname
        ):
            return f"{code.co_filename}:{code.co_firstlineno}"
    return ""
