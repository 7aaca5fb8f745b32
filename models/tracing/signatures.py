"""Signature inspection for user functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, allowing names imported only under `TYPE_CHECKING`."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
