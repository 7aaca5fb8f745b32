"""Write a self-contained HTML report, with a matrix of ops by target and dtype."""

from opparity.reporting.report import Report


def render(report: Report) -> str:
    """Return the HTML page, with its styles, scripts and data inlined."""
    from opparity.reporting.page_data import encode_page_data
    from opparity.reporting.templates import render_template

    return render_template("page.html.jinja", report=report, data=encode_page_data(report))
