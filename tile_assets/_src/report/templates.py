"""The HTML templates of this folder. All that is put into them is escaped."""

from importlib import resources
from typing import Any

import jinja2

from tile_assets._src.utils.sizes import format_size


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"size": format_size, "number": "{:,}".format, "cell": cell_text}
    text = (resources.files(__package__) / template).read_text("utf-8")
    return environment.from_string(text).render(values)


def cell_text(value: object) -> str:
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    return "null" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
