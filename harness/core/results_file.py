"""Serialization of a run as a JSON results file. Format 2 adds only multiple scopes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from opparity.core.errors import OpparityError
from opparity.core.files import read_document, validate_document
from opparity.core.results import Result, Run, Scope
from opparity.core.targets import Target

FORMAT = 2

_LEADING_FIELDS = ("case", "op", *Target._fields, "status", "detail")


@dataclass(frozen=True)
class _ResultsDocument:
    environment: dict[str, str]
    complete: bool
    results: list[Result]
    scope: Scope = field(default_factory=Scope)
    scopes: list[Scope] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def dump_run(run: Run) -> str:
    """Serialize `run` as JSON with one result per line, in the lowest format that can store it."""
    scopes = [asdict(scope) for scope in run.scopes]
    header: dict[str, Any] = {"format": 1, "environment": run.environment, "complete": run.complete}
    if len(scopes) == 1 and not run.scopes[0].targets:
        del scopes[0]["targets"]
        header["scope"] = scopes[0]
    else:
        header |= {"format": 2, "scopes": scopes}
    header_json = json.dumps(header | {"notes": run.notes}).removesuffix("}")
    return header_json + ', "results": [\n' + ",\n".join(map(_dump_result, run.results)) + "\n]}\n"


def _dump_result(result: Result) -> str:
    leading_fields = {name: getattr(result, name) for name in _LEADING_FIELDS}
    non_empty_fields = {
        name: value for name, value in vars(result).items() if value not in ("", None, ())
    }
    # `read_run` restores `is_model` from `sizes`, which only a whole model's result has.
    non_empty_fields.pop("is_model", None)
    return json.dumps(leading_fields | non_empty_fields)


def read_run(path: Path) -> Run:
    """Read a results file.

    Raises:
        OpparityError: The file is unreadable, invalid, or in a newer format than `FORMAT`.
    """
    error_prefix = f"{path} is not a valid results file"
    document = validate_document(
        read_document(path, "results file", FORMAT), _ResultsDocument, error_prefix
    )
    for result in document.results:
        if not result.case.isprintable() or not result.case.strip():
            raise OpparityError(f"{error_prefix}: {result.case!r} is not a valid case id")
    reject_duplicate_results(document.results, str(path))
    scopes = document.scopes or [document.scope]
    results = [
        replace(result, is_model=True) if result.sizes else result for result in document.results
    ]
    return Run(results, document.environment, document.complete, scopes, document.notes)


def reject_duplicate_results(results: Sequence[Result], origin: str) -> None:
    """Raise `OpparityError`, prefixed with `origin`, if a case has two results for one target."""
    result_by_key: dict[tuple[Any, ...], Result] = {}
    for result in results:
        key = (result.case, result.exporter, result.opset, result.runtime)
        if result_by_key.setdefault(key, result) is not result:
            raise OpparityError(f"{origin}: two results for {result.case} on {result.target}")
