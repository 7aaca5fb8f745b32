"""Escaping of user-supplied text for Markdown."""

import re

from opparity.reporting.report import replace_unprintable


def format_code_span(text: str, max_length: int = 400) -> str:
    """Return `text` as a one-line code span, in which Markdown and HTML are not interpreted.

    Text longer than `max_length` characters is truncated.
    """
    text = " ".join(replace_unprintable(text).split())
    text = text if len(text) <= max_length else text[:max_length] + "..."
    fence = _make_fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def format_table_cell(text: str) -> str:
    """Return `text` as a code span with `|` escaped, which would otherwise end the table cell."""
    return format_code_span(text).replace("|", "\\|")


def format_code_block(text: str, language: str = "") -> str:
    """Return `text` as a fenced code block whose fence cannot occur in `text`."""
    fence = _make_fence(text, 3)
    return f"{fence}{language}\n{replace_unprintable(text).rstrip()}\n{fence}"


def _make_fence(text: str, min_length: int) -> str:
    """Return at least `min_length` backticks, and more than any run of backticks in `text`."""
    return "`" * max([min_length, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
