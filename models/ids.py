"""Formatting and parsing of case ids, which have the form `op/key=value,...`."""

import re
from collections.abc import Mapping
from typing import Any

Params = Mapping[str, Any]
"""A case's parameters: numbers, names, None, bools, tuples (`3x4`) or lists of these (`3x4+5x6`).

A one-item tuple is written `3x`, and a one-item list `3+`. The empty tuple is written `scalar`,
and the empty list `empty`.
"""

_KEYWORD_VALUES = {"none": None, "true": True, "false": False, "scalar": ()}
_NUMBER = r"(?:-?(?:\d+(?:\.\d+)?(?:e-?\d+)?|inf)|nan)"
_ITEM = rf"(?:{_NUMBER}|none|true|false)"
_TUPLE = re.compile(rf"(?:{_ITEM}x)+{_ITEM}?")


def format_id(op: str, params: Params) -> str:
    """Return the case id for `op` and `params`. This is the inverse of `parse_id`."""
    return f"{op}/" + ",".join(f"{key}={_format_value(value)}" for key, value in params.items())


def unwrap_singletons(params: Params) -> Params:
    """Replace each one-item tuple or list in `params` with its item, as in `shape=16`."""

    def unwrap_value(value: Any) -> Any:
        return (
            unwrap_value(value[0]) if isinstance(value, tuple | list) and len(value) == 1 else value
        )

    return {key: unwrap_value(value) for key, value in params.items()}


def get_op_name(case_id: str) -> str:
    """Return the op name of a built-in or user-defined case: the text before the first `/`."""
    return case_id.partition("/")[0] or case_id


def split_id(text: str) -> tuple[str, dict[str, str]]:
    """Split an id or a selector into its op name and its unparsed parameters."""
    op, _, params_text = text.partition("/")
    pairs = (pair.partition("=") for pair in params_text.split(",") if pair)
    return op, {key: value for key, _, value in pairs}


def parse_id(case_id: str) -> tuple[str, dict[str, Any]]:
    """Return the op name and the parsed parameters of `case_id`."""
    op, raw_params = split_id(case_id)
    return op, {key: _parse_value(value) for key, value in raw_params.items()}


def strip_data_key(case_id: str) -> str:
    """Return `case_id` without `data`, so that cases which differ only in data compare equal."""
    return re.sub(r",data=[^,]*", "", case_id)


def _format_value(value: Any) -> str:
    if not isinstance(value, list | tuple):
        return str(value).lower().replace("e+", "e")
    separator, empty_keyword = ("+", "empty") if isinstance(value, list) else ("x", "scalar")
    if len(value) == 1:
        return _format_value(value[0]) + separator
    return separator.join(map(_format_value, value)) or empty_keyword


def _parse_value(text: str) -> Any:
    if text in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text]
    if text == "empty":
        return []
    if "+" in text:
        return [_parse_value(part) for part in text.removesuffix("+").split("+")]
    if _TUPLE.fullmatch(text):
        return tuple(_parse_value(part) for part in text.removesuffix("x").split("x"))
    if re.fullmatch(_NUMBER, text):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    return text
