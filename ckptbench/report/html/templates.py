"""Fill in a page's template, in which every user's text stays text."""

import jinja2

from ckptbench.report.document import Heading, ShellLine, Table, printable
from ckptbench.version import __version__


def render(template: str, **values: object) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name, kind in (("grid", Table), ("heading", Heading), ("command", ShellLine)):
        pages.tests[name] = lambda block, kind=kind: isinstance(block, kind)
    return pages.get_template(template).render(version=__version__, **values)
