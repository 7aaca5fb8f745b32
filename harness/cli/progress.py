"""Progress display on stderr: a bar on a terminal, and otherwise a periodic line."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

LINE_INTERVAL_SECONDS = 30.0


@contextmanager
def show_progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the completed and the total number of results."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _make_line_printer(console)
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task_id = progress.add_task("Checking", total=None)
        yield lambda completed, total: progress.update(task_id, completed=completed, total=total)


def _make_line_printer(console: Console) -> Callable[[int, int], None]:
    """Return a progress callback that prints at most once per `LINE_INTERVAL_SECONDS`."""
    start_time = last_print_time = time.monotonic()

    def print_progress(completed: int, total: int) -> None:
        nonlocal last_print_time
        if time.monotonic() - last_print_time >= LINE_INTERVAL_SECONDS:
            last_print_time = time.monotonic()
            console.out(
                f"{completed:,} of {total:,} results after {last_print_time - start_time:.0f} s"
            )

    return print_progress
