"""The terminal, JUnit and Markdown reports."""

import os
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

ID_WITH_MARKUP = "x/</script><img src=x onerror=\"document.title='run'\">`|[a](b)[red]&'"


@pytest.fixture
def run_report(cli, results_file):
    old_statuses = {
        "a/1": "pass",
        "a/known": "mismatch",
        "a/removed": "pass",
        ID_WITH_MARKUP: "pass",
    }
    cli("accept", results_file("old.json", old_statuses), "--baseline=b")
    new_statuses = {"a/1": "pass", "a/known": "mismatch", ID_WITH_MARKUP: "crash"}
    fields = {"detail": f"\x1b[2J\x00{ID_WITH_MARKUP}\n# heading"}
    results_file("new.json", new_statuses, fields=fields, environment={"torch": "2"})
    return lambda *options: cli("report", "new.json", "--baseline=b", *options, expect=1)


def test_the_terminal_report_starts_with_versions_and_escapes_user_text(run_report):
    output = run_report()
    assert output.startswith("Changed since the baseline: torch 1 -> 2\n")
    assert ID_WITH_MARKUP in output and "\x1b" not in output and "a/known" not in output


def test_non_ascii_ids_are_escaped_on_an_ascii_terminal(python, results_file):
    results = results_file("r.json", {"é/1": "crash"})
    assert "\\xe9/1" in python(
        "-m", "opparity", "report", results, expect=1, PYTHONIOENCODING="ascii"
    )


def test_junit_marks_regressions_as_failures_and_known_failures_as_skipped(run_report, tmp_path):
    run_report("--junit=j.xml")
    root = ElementTree.parse(tmp_path / "j.xml").getroot()
    outcomes = {
        element.get("name"): [child.tag for child in element] for element in root.iter("testcase")
    }
    assert outcomes == {
        "a/1": [],
        "a/known": ["skipped"],
        ID_WITH_MARKUP: ["failure"],
        "a/removed": ["failure"],
    }
    assert root.attrib == {"name": "opparity", "tests": "4", "failures": "2", "errors": "0"}
    assert root.find("testsuite").get("skipped") == "1"
    assert all(element.text.startswith("pass -> ") for element in root.iter("failure"))


def test_markdown_escapes_user_text(run_report, tmp_path):
    run_report("--markdown=m.md")
    html = MarkdownIt("commonmark").enable("table").render((tmp_path / "m.md").read_text())
    assert "&lt;img" in html and "<img" not in html and "<a " not in html and "<h1" not in html
    assert html.index("torch 1 -&gt; 2") < html.index("regressed: crash")


def test_markdown_fits_in_a_pull_request_comment(cli, results_file, tmp_path):
    cases = {f"op{i}/{'x' * 300}": "mismatch" for i in range(2_000)}
    cli("report", results_file("r.json", cases), "--markdown=m.md", expect=1)
    text = (tmp_path / "m.md").read_text()
    assert len(text) < 65_536 and "more causes" in text


@pytest.mark.skipif(
    not os.access("/dev/full", os.W_OK), reason="needs a device that is always full"
)
def test_a_full_disk_exits_with_status_2_and_other_reports_are_written(cli, results_file, tmp_path):
    results = results_file("r.json", {"a": "pass"})
    output = cli("report", results, "--html=/dev/full", "--junit=j.xml", expect=2)
    assert "No space left" in output and "All 1 passed" in output and (tmp_path / "j.xml").exists()
