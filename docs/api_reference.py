"""Print docs/api.md, generated from the docstrings of the public API. `make docs` runs this."""

import ast
import dataclasses
import inspect
import re
import textwrap
from annotationlib import Format, get_annotations
from enum import Enum
from itertools import pairwise

import opparity
from opparity.compare.runtimes import Runtime, Session, Unsupported
from opparity.compare.status import RootCause, Stage
from opparity.model_scan.request import Scan

INTRODUCTION = """\
# API reference

<!-- `make docs` generates this page from the docstrings. Edit those instead. -->

For examples, see [Checking ops](checking.md#from-python), [Scanning a model](scanning.md),
[Repairs](repairs.md) and [Runtime plugins](plugins.md)."""

SECTIONS = {
    "Checking": [
        opparity.check,
        opparity.assert_parity,
        opparity.check_all,
        opparity.scan,
        opparity.parity_tests,
        opparity.Case,
        opparity.OpparityError,
    ],
    "Exporting": [opparity.export.to_onnx, opparity.export.repairs],
    "Results": [opparity.Result, Scan, opparity.Status, Stage, RootCause],
    "Plugin interface": [Session, Runtime, Unsupported],
}

PUBLIC_METHODS = {opparity.Status: ["fails"]}
"""The methods to document. All other methods are internal."""


def get_public_name(item):
    """Return the shortest qualified name of `item`, or its bare name if no package exports it."""
    for package in (opparity, opparity.export):
        if item.__name__ in package.__all__:
            return f"{package.__name__}.{item.__name__}"
    return item.__name__


def parse_docstring(item):
    """Return the description in a Google-style docstring, and its sections by title."""
    description, *parts = re.split(
        r"^(Args|Attributes|Returns|Raises):\n", inspect.getdoc(item), flags=re.MULTILINE
    )
    bodies = (textwrap.dedent(body).strip() for body in parts[1::2])
    return description.strip(), dict(zip(parts[::2], bodies, strict=True))


def parse_entries(section):
    """Return the `name: description` entries of a docstring section as a dict."""
    entries = re.split(r"\n(?=\S)", section) if section else []
    return dict(entry.split(": ", 1) for entry in entries)


def read_attribute_docstrings(cls):
    """Return the docstrings that follow the assignments in the body of `cls`, by attribute name."""
    docstrings = {}
    for statements in pairwise(ast.parse(inspect.getsource(cls)).body[0].body):
        match statements:
            case (
                ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]),
                ast.Expr(ast.Constant(str(docstring))),
            ):
                docstrings[name] = docstring
    return docstrings


def get_attribute_types(cls):
    """Return the annotations of the fields of `cls` and its bases, as source text."""
    types = {}
    for base in reversed(cls.__mro__):
        types |= get_annotations(base, format=Format.STRING)
    return types


def format_table(header, rows):
    """Return a Markdown table in which every column but the last is formatted as code."""
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for *code_cells, description in rows:
        cells = [*(f"`{cell}`" for cell in code_cells), " ".join(description.split())]
        lines.append(f"| {' | '.join(cell.replace('|', r'\|') for cell in cells)} |")
    return "\n".join(lines)


def format_code_block(source):
    """Return `source` as a code block, with double quotes as `ruff format` requires."""
    # tests/test_docs.py executes blocks that are labeled `python`, but not `py`.
    return "\n".join(["```py", source.replace("'", '"'), "```"])


def format_function(function, name):
    """Yield the Markdown blocks that document `function`."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    yield format_code_block(name + signature.format(max_width=72, quote_annotation_strings=False))
    description, sections = parse_docstring(function)
    yield description
    if "Args" in sections:
        yield format_table(["Parameter", "Description"], parse_entries(sections["Args"]).items())
    if "Returns" in sections:
        yield f"**Returns:** {sections['Returns']}"
    if "Raises" in sections:
        yield format_table(["Raises", "Condition"], parse_entries(sections["Raises"]).items())


def format_constructor(cls):
    """Return the constructor call of the dataclass `cls`, with `...` for callable defaults."""
    parameters = []
    for field in dataclasses.fields(cls):
        if field.kw_only and "*" not in parameters:
            parameters.append("*")
        default = "..." if callable(field.default) else repr(field.default)
        has_default = field.default is not dataclasses.MISSING
        parameters.append(f"{field.name}={default}" if has_default else field.name)
    return f"{get_public_name(cls)}({', '.join(parameters)})"


def format_class(cls):
    """Yield the Markdown blocks that document `cls`. Raise if a field or member is undocumented."""
    description, sections = parse_docstring(cls)
    descriptions = parse_entries(sections.get("Args", sections.get("Attributes")))
    descriptions |= read_attribute_docstrings(cls)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    if undocumented := {field.name for field in fields} - descriptions.keys():
        raise ValueError(f"{cls.__name__} has undocumented fields: {sorted(undocumented)}")

    # Users receive instances of the keyword-only dataclasses, and never construct them.
    if any(not field.kw_only for field in fields):
        yield format_code_block(format_constructor(cls))
    if get_public_name(cls) == cls.__name__:
        yield f"Defined in `{cls.__module__}`."
    yield description
    if issubclass(cls, Enum):
        rows = [(member.name, f'"{member}"', descriptions[member.name]) for member in cls]
        yield format_table(["Member", "Value", "Description"], rows)
    elif descriptions:
        types = get_attribute_types(cls)
        if descriptions.keys() <= types.keys():
            rows = [(name, types[name], text) for name, text in descriptions.items()]
            yield format_table(["Attribute", "Type", "Description"], rows)
        else:
            yield format_table(["Attribute", "Description"], descriptions.items())
    if "Raises" in sections:
        yield format_table(["Raises", "Condition"], parse_entries(sections["Raises"]).items())
    for name in PUBLIC_METHODS.get(cls, ()):
        yield from format_function(getattr(cls, name), f"{cls.__name__}.{name}")


def format_page():
    """Yield the Markdown blocks of the whole page."""
    yield INTRODUCTION
    index_lines = []
    for title, items in SECTIONS.items():
        names = map(get_public_name, items)
        links = (f"[`{name}`](#{name.replace('.', '').lower()})" for name in names)
        index_lines.append(f"- {title}: {', '.join(links)}")
    yield "\n".join(index_lines)
    for title, items in SECTIONS.items():
        yield f"## {title}"
        for item in items:
            name = get_public_name(item)
            yield f"### {name}"
            yield from format_class(item) if inspect.isclass(item) else format_function(item, name)


if __name__ == "__main__":
    print("\n\n".join(format_page()))
