"""Write the results file, which accept, diff and report read."""

from opparity.core.results_file import dump_run
from opparity.reporting.report import Report


def render(report: Report) -> str:
    """Return the run as JSON. The baseline diff is omitted, because it can be recomputed."""
    return dump_run(report.run)
