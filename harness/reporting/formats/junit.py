"""Write JUnit XML. Failures recorded in the baseline are marked as skipped."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, tostring

from opparity.models.ids import get_op_name
from opparity.reporting.report import Report, get_evidence_lines, replace_unprintable


def render(report: Report) -> str:
    """Return JUnit XML with one `testsuite` per target and one `testcase` per case."""
    root = Element("testsuites", name="opparity")
    suites = {
        target: SubElement(root, "testsuite", name=str(target)) for target in report.target_labels
    }
    failing_changes = {
        (change.target, change.case): change
        for change in report.reported_changes
        if change.kind.fails(report.strict)
    }
    rows = [(result.target, result.case, result) for result in report.run.results]
    removed_rows = [
        (change.target, change.case, None)
        for change in failing_changes.values()
        if not change.result
    ]
    for target, case, result in (*rows, *removed_rows):
        testcase = SubElement(
            suites[target], "testcase", classname=f"{target}.{get_op_name(case)}", name=case
        )
        status = result.status.value if result else "gone"
        if change := failing_changes.get((target, case)):
            message = ": ".join(
                [change.summary if report.baseline_diff else status, *get_evidence_lines(result)]
            )
            # Some viewers, such as GitLab, show the element's text but not its `message`.
            text = "\n\n".join(filter(None, (message, result.log if result else "")))
            SubElement(testcase, "failure", type=status, message=message).text = text
        elif result and result.status.fails():
            SubElement(testcase, "skipped", message=f"known {status}: {result.detail}")
    if not report.run.complete:
        testcase = SubElement(
            SubElement(root, "testsuite", name="run"), "testcase", name="complete"
        )
        SubElement(testcase, "error", message=" ".join([report.summary, *report.run.notes]))
    for element in (root, *root):
        tag_counts = Counter(descendant.tag for descendant in element.iter())
        tag_by_attribute = {
            "tests": "testcase",
            "failures": "failure",
            "errors": "error",
            "skipped": "skipped",
        }
        element.attrib |= {
            attribute: str(tag_counts[tag]) for attribute, tag in tag_by_attribute.items()
        }
    del root.attrib["skipped"]  # junit-10.xsd allows it on `testsuite` only.
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n'
        + replace_unprintable(tostring(root, "unicode"))
        + "\n"
    )
