"""Fill a template. Whatever it is given stays text."""

from functools import cache
from typing import Any

import jinja2

from policyserve.jobs.report import wording

_FILTERS = (
    "number",
    "signed",
    "interval",
    "percent",
    "verdict",
    "conditions",
    "settling",
    "limit",
    "listed",
)


def render(template: str, **values: Any) -> str:
    """`template` is a path in the package. The `label` filter reads the value `labels`."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("policyserve", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {name: getattr(wording, name) for name in _FILTERS}
    environment.filters["label"] = jinja2.pass_context(lambda page, name: page["labels"][name])
    environment.globals["kept"] = wording.KEPT
    return environment
