"""The Dagster component, whose attributes follow from the project's options."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import dagster as dg
from pydantic import Field, create_model

from tile_assets._src.dagster.automation import Automation
from tile_assets._src.options import CODE_OPTIONS, FIELDS, describe_option, takes_list, value_type


def _option_attribute(name: str) -> tuple[Any, Any]:
    description = describe_option(name)
    if takes_list(name):
        return list[str], Field([], description=description)
    return value_type(name) | None, Field(None, description=description)


def _attributes() -> dict[str, Any]:
    attributes = {name: _option_attribute(name) for name in FIELDS if name not in CODE_OPTIONS}
    attributes["features"] = list[str], Field([], description="Built-in features, by name.")
    for name, description in (
        ("curation", "A built-in curation, by name."),
        ("project", "A Project, as module:name. The other attributes override it."),
        ("key_prefix", "Goes before every key and name."),
    ):
        attributes[name] = str | None, Field(None, description=description)
    for each in fields(Automation):
        attributes[each.name] = each.type, Field(each.default, description=each.metadata["help"])
    return attributes


if TYPE_CHECKING:
    ComponentAttributes = dg.Model
else:
    ComponentAttributes = create_model("ComponentAttributes", __base__=dg.Model, **_attributes())
