"""The pytest plugin that parametrizes the test functions created by `parity_tests`.

pytest loads it in every session, so it must not import torch or other slow modules.
"""

from typing import Any

import pytest

from opparity.core.errors import OpparityError

_MAX_SUMMARY_LINES = 20


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the `--opparity-results` option."""
    parser.getgroup("opparity").addoption(
        "--opparity-results",
        metavar="DIR",
        help="write one results file per parity_tests() call to DIR, for `opparity accept`",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize a `parity_tests` function with one item per case and target."""
    plan = getattr(metafunc.function, "opparity_plan", None)
    if plan is None:
        return
    try:
        keys = plan.collect_keys(metafunc.definition.nodeid, metafunc.config.rootpath)
    except OpparityError as error:
        raise pytest.Collector.CollectError(f"opparity: {error}") from None
    ids = [f"{case}-{target}" if len(plan.runner.targets) > 1 else case for case, target in keys]
    metafunc.parametrize("opparity_case", keys, ids=ids)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """Tell each xdist worker whether `--dist=each` is set, which its own options do not show."""
    node.workerinput["opparity_dist_each"] = node.config.getoption("dist") == "each"


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """List the `tolerated` results, which pytest otherwise reports as ordinary passes."""
    lines = [
        f"{report.nodeid}: {detail}"
        for report in terminalreporter.stats.get("passed", ())
        for name, detail in report.user_properties
        if name == "opparity_tolerated"
    ]
    if lines:
        terminalreporter.section(f"opparity: {len(lines)} of the passed were only tolerated")
        terminalreporter.write_line("\n".join(lines[:_MAX_SUMMARY_LINES]))
