import pytest

TEST_MODULE = """
import torch, opparity
def logged_floor(x):
    with open("calls", "a") as file:
        file.write("." * (not torch.compiler.is_exporting()))
    return x.floor()
x = torch.ones(3)
CASES = [
    opparity.Case("floor/logged", logged_floor, (x,)),
    opparity.Case("digamma", torch.digamma, (x,)),
]
test_ops = opparity.parity_tests(CASES, "sin/dtype=f32,data=ties"{options})
"""


@pytest.fixture
def pytest_runner(pytester):
    def run_pytest(*args, options=""):
        pytester.chdir()
        pytester.makepyfile(test_it=TEST_MODULE.format(options=options))
        (pytester.path / "calls").write_text("")
        return pytester.runpytest_subprocess(*args)

    return run_pytest


@pytest.mark.slow
def test_accepted_failures_are_xfails_and_changes_from_the_baseline_fail(
    pytest_runner, pytester, cli
):
    pytest_runner("--opparity-results=out").assert_outcomes(passed=2, failed=1)
    baseline = pytester.path / "b"
    cli("accept", *pytester.path.glob("out/*.json"), f"--baseline={baseline}")
    pytest_runner("-n2", options=", baseline='b'").assert_outcomes(passed=2, xfailed=1)
    assert (pytester.path / "calls").read_text() == "."
    next(baseline.glob("*/digamma.txt")).write_text("digamma pass\nsin/dtype=f32,data=ties,x pass")
    result = pytest_runner("-k", "not logged", options=", baseline='b'")
    result.assert_outcomes(passed=1, failed=2, deselected=1)
    result.stdout.fnmatch_lines(["*regressed (pass -> export-unsupported)*", "*was removed*"])
    assert (pytester.path / "calls").read_text() == ""


DIST_EACH_MODULE = """
import os, torch, opparity
op = torch.digamma if os.environ["PYTEST_XDIST_WORKER"] == "gw1" else torch.floor
test = opparity.parity_tests(opparity.Case("op", op, (torch.ones(2),)))
"""


@pytest.mark.slow
def test_dist_each_runs_the_cases_in_every_xdist_worker(pytester):
    pytester.makepyfile(DIST_EACH_MODULE)
    result = pytester.runpytest_subprocess("--dist=each", "--tx=2*popen", "--opparity-results=out")
    result.assert_outcomes(passed=1, failed=1)
    assert len(list(pytester.path.glob("out/*.json"))) == 2


def test_a_missing_baseline_is_an_error(pytest_runner):
    result = pytest_runner(options=", baseline='nowhere'")
    assert result.ret == 2
    result.stdout.fnmatch_lines(["*there is no baseline at*"])


@pytest.mark.parametrize(
    ("option", "message"),
    [("jobs=0", "jobs must be at least 1, got 0"), ("timeout=0", "timeout must be greater than 0")],
)
def test_an_invalid_limit_is_one_collection_error(pytester, option, message):
    pytester.makepyfile(f"import opparity\ntest = opparity.parity_tests({option})")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"*ValueError: {message}*"])


def test_a_duplicate_case_id_is_a_collection_error(pytester):
    case = "opparity.Case('repeated', abs, ())"
    pytester.makepyfile(f"import opparity\ntest = opparity.parity_tests({case}, {case})")
    result = pytester.runpytest_subprocess()
    assert result.ret == 2
    result.stdout.fnmatch_lines(["*named repeated*"])


def test_the_plugin_does_not_import_torch(pytester):
    pytester.makepyfile("import sys\ndef test(): assert 'torch' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
