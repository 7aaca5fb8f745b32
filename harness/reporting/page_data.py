"""The data embedded in the HTML report, which `assets/results.js` decodes."""

import base64
import gzip
import json
import re
from collections.abc import Hashable
from typing import Any

from opparity.compare.status import BY_SEVERITY, Status
from opparity.core.results import Result
from opparity.models.case_spec import DTYPES
from opparity.models.ids import get_op_name
from opparity.reporting.report import (
    Report,
    format_command,
    get_evidence_lines,
    get_rerun_arguments,
)

_MAX_PLOTS = 10_000
"""Plots make up most of a page's size. Plots of changed results take priority."""


def encode_page_data(report: Report) -> str:
    """Return the page's data as gzipped JSON in base64, which cannot close its `<script>` tag."""
    text = json.dumps(_build_page_data(report), separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _build_page_data(report: Report) -> dict[str, Any]:
    """Return the page's data as a JSON-serializable dict.

    Each item of `rows` holds five indices: into `cases`, `targets` and `statuses`, and into `texts`
    for the detail and the rerun command. Strings are interned because most repeat thousands of
    times. `changes`, `plots`, `groups`, `locations` and `models` refer to results by row index.
    """
    case_indices: dict[str, int] = {}
    string_indices: dict[str, int] = {"": 0}
    command_indices: dict[Hashable, int] = {}
    target_indices = {target: index for index, target in enumerate(report.target_labels)}
    statuses: list[str] = list(BY_SEVERITY)
    statuses.insert(statuses.index(Status.INVALID_MODEL), "gone")
    rows: list[list[int]] = []
    for result in report.run.results:
        command_key = (
            result.target,
            result.source,
            result.rule,
            result.min_snr,
            result.onnx,
            result.rerun,
        )
        if command_key not in command_indices:
            command_indices[command_key] = _intern_string(
                string_indices, format_command(*get_rerun_arguments(result))
            )
        case_index = _intern_string(case_indices, result.case)
        target_index = target_indices[result.target]
        status_index = statuses.index(result.status)
        detail_index = _intern_string(string_indices, _format_detail(result))
        command_index = command_indices[command_key]
        rows.append([case_index, target_index, status_index, detail_index, command_index])
    rows += [
        [
            _intern_string(case_indices, change.case),
            target_indices[change.target],
            statuses.index("gone"),
            0,
            0,
        ]
        for change in report.reported_changes
        if change.result is None
    ]
    row_indices = {(row[1], row[0]): index for index, row in enumerate(rows)}

    def get_row_index(result_or_change: Any) -> int:
        return row_indices[
            target_indices[result_or_change.target], case_indices[result_or_change.case]
        ]

    changes = (
        {get_row_index(change): [change.kind, change.summary] for change in report.reported_changes}
        if report.baseline_diff
        else {}
    )
    plots = [(index, result.plot) for index, result in enumerate(report.run.results) if result.plot]
    dtypes = [
        match[1] if (match := re.search(r"[/,]dtype=([^,]+)", case)) else ""
        for case in case_indices
    ]
    dtype_columns = sorted(set(dtypes), key=lambda dtype: ([*DTYPES, dtype].index(dtype), dtype))
    return {
        "statuses": statuses,
        "targets": [
            {
                "label": label,
                "searchTerms": [
                    target.exporter,
                    target.runtime,
                    target.runtime.partition(":")[0],
                    str(target),
                ],
            }
            for target, label in report.target_labels.items()
        ],
        "dtypes": [dtype or "any" for dtype in dtype_columns],
        "dtypeNames": {short_name: name for short_name, (name, _) in DTYPES.items()},
        "cases": [
            [case, get_op_name(case), dtype_columns.index(dtype)]
            for case, dtype in zip(case_indices, dtypes, strict=True)
        ],
        "texts": list(string_indices),
        "rows": rows,
        "changes": changes,
        "plots": dict(sorted(plots, key=lambda pair: pair[0] not in changes)[:_MAX_PLOTS]),
        "groups": [
            {
                "title": group.title,
                "cause": group.cause,
                "rows": list(map(get_row_index, group.changes)),
            }
            for group in report.groups
        ],
        "locations": {
            get_row_index(result): result.where for result in report.run.results if result.where
        },
        "models": [
            {
                "row": get_row_index(model),
                "detail": model.detail,
                "fix": model.fix,
                "layers": model.layers,
                "layerErrors": model.layer_errors,
                "float32Nodes": model.float32_nodes,
                "hasNoFix": model.repaired is not None and not model.fix,
            }
            for model in report.model_results
        ],
    }


def _format_detail(result: Result) -> str:
    return "\n".join(filter(None, (*(get_evidence_lines(result) or [result.detail]), result.note)))


def _intern_string(table: dict[str, int], text: str) -> int:
    """Return the index of `text` in `table`, adding it if it is new."""
    return table.setdefault(text, len(table))
