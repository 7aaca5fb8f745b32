"""Rendering of the Jinja templates in `assets/`."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape


def render_template(name: str, **values: Any) -> str:
    """Render the template `name` with `values`, which are escaped if the template is HTML."""
    environment = Environment(
        loader=PackageLoader("opparity.reporting", "assets"),
        autoescape=select_autoescape(["html.jinja"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(**values)
