"""Formatting of source locations and input sizes for scan results."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from opparity.compare.outputs import format_shape
from opparity.models.tracing.locations import SourceLocation
from opparity.models.tracing.model_under_test import ModelUnderTest

ROOT_MODULE_LABEL = "(the model)"
"""The label of the root module, whose path is empty."""

_MAX_LISTED_ITEMS = 6


def format_locations(locations: Iterable[SourceLocation], fallback_line: str) -> str:
    """Format `locations` grouped by source line, such as `head.pool, tail.pool (net.py:12)`.

    `fallback_line` is used for a location that has no line in the user's code.
    """
    paths_by_line: dict[str, dict[str, None]] = defaultdict(dict)
    for module_path, line in locations:
        paths_by_line[_shorten_path(line or fallback_line)][module_path or ROOT_MODULE_LABEL] = None
    groups = [
        f"{join_truncated(list(paths), ', ')} ({line})" for line, paths in paths_by_line.items()
    ]
    return join_truncated(groups, "; ")


def join_truncated(items: list[str], separator: str) -> str:
    """Join the first `_MAX_LISTED_ITEMS` items, and append the number of omitted ones."""
    suffix = f" and {len(items) - _MAX_LISTED_ITEMS} more" if len(items) > _MAX_LISTED_ITEMS else ""
    return separator.join(items[:_MAX_LISTED_ITEMS]) + suffix


def format_checked_sizes(model: ModelUnderTest) -> str:
    """Return a sentence that lists the input shapes at which `model` was checked."""
    shapes_by_set = (
        ", ".join(format_shape(x.shape) for x in inputs.tensors[:_MAX_LISTED_ITEMS])
        for inputs in model.input_sets
    )
    sizes = join_truncated(list(dict.fromkeys(shapes_by_set)), "; ")
    if any(model.dynamic_axes):
        return f"Checked at these input sizes: {sizes}."
    return f"Only these input sizes were checked: {sizes or 'none'}."


def _shorten_path(line: str) -> str:
    """Make a `file:line` relative to site-packages or to the working directory, if possible."""
    if "site-packages" in line:
        return line.rpartition("site-packages")[2][1:]
    path = Path(line)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else line
