"""The terminal output and the files of `explain`."""

import io
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

import torch

from opparity.core.errors import OpparityError
from opparity.core.files import lock_directory, to_safe_file_name, write_atomically
from opparity.diagnosis.explanation import Explanation
from opparity.diagnosis.reproducer import INPUTS_FILE, is_inline
from opparity.reporting.terminal import print_line

_SCRIPT_FILE, _REPORT_FILE = "reproduce.py", "report.md"


def reject_existing_files(directory: Path) -> None:
    """Raise OpparityError if an output file exists in `directory`, as a user may have edited it."""
    for name in (_SCRIPT_FILE, _REPORT_FILE, INPUTS_FILE):
        if (directory / name).exists():
            raise OpparityError(
                f"{directory / name} exists, and is not overwritten: choose another --out"
            )


def _create_directory(op: str) -> Path:
    """Create a new directory named after `op`. Concurrent processes never get the same one."""
    base_name = f"explain-{to_safe_file_name(op)}"
    names = chain([base_name], (f"{base_name}-{number}" for number in count(2)))
    while True:
        with suppress(FileExistsError):
            (directory := Path(next(names))).mkdir()
            return directory


def print_explanation(explanation: Explanation) -> None:
    """Print the shrunk case, the ablation results, the root cause and the workarounds."""
    print_line(explanation.shrink_summary, "bold")
    print_line(f"  {explanation.shrunk_result.detail}\n")
    print_line("Ablations, one change at a time", "bold")
    for ablation in explanation.ablations:
        detail = "" if ablation.passed else f": {ablation.result.detail[:110]}"
        print_line(
            f"  {f'{ablation.variable} {ablation.value}':32}{ablation.result.status}{detail}"
        )
    print_line(f"\n{explanation.diagnosis}\n", "bold")
    print_line("Workarounds, verified on the original case", "bold")
    print_line("".join(f"  {workaround}\n" for workaround in explanation.workarounds or ["none"]))


def write_explanation(
    explanation: Explanation, output_directory: Path | None, versions: str
) -> None:
    """Write the report, and the reproducer with its inputs if there is one.

    If `output_directory` is None, a new directory is created in the working directory.
    """
    files: dict[str, str | bytes] = {_REPORT_FILE: explanation.render_markdown(versions)}
    if not isinstance(explanation.script, str):
        print_line(f"There is no script: {explanation.script}.")
    else:
        files[_SCRIPT_FILE] = explanation.script
        if not is_inline(explanation.input_sets):
            torch.save(explanation.input_sets, buffer := io.BytesIO())
            files[INPUTS_FILE] = buffer.getvalue()
    directory = output_directory or _create_directory(explanation.failure.op)
    with lock_directory(directory):
        reject_existing_files(directory)
        for name, content in files.items():
            write_atomically(directory / name, content)
    print_line(f"Wrote {', '.join(str(directory / name) for name in files)}")
