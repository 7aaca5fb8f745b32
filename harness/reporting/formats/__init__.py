"""Report file formats.

Each module here defines `render(report) -> str` and becomes a command-line option of the same name,
with the module's docstring as its help text. All modules are imported at startup, so slow imports
belong inside `render`.
"""

import pkgutil
from importlib import import_module
from types import ModuleType


def load_formats() -> dict[str, ModuleType]:
    """Import the format modules and return them by name."""
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {name: import_module(f"{__name__}.{name}") for name in names}
