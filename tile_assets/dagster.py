"""A project inside a Dagster project of your own, from Python or from `defs.yaml`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from tile_assets._src.dagster.automation import Automation as _Automation
from tile_assets._src.dagster.code_location import automation_from as _automation_from
from tile_assets._src.dagster.code_location import definitions_for as _definitions_for
from tile_assets._src.dagster.component import ComponentAttributes as _ComponentAttributes
from tile_assets._src.dagster.naming import Names as _Names
from tile_assets._src.errors import TileAssetsError as _TileAssetsError
from tile_assets._src.project import Project as _Project
from tile_assets._src.project import load_project as _load_project

__all__ = ["TileAssetsComponent", "build_definitions"]


def build_definitions(
    project: _Project,
    key_prefix: str | Sequence[str] | None = None,
    *,
    sensors: bool = True,
    schedules: bool = True,
    cron: str = _Automation.cron,
    timezone: str = _Automation.timezone,
    settle_seconds: float = _Automation.settle_seconds,
) -> dg.Definitions:
    """The project's assets, checks, jobs and automation, to merge with your own definitions.

    They bring no executor, and their resources are `<key_prefix>_warehouse` and
    `<key_prefix>_engine`, where `tile_assets` stands in for a prefix that is None.

    Args:
        project: If it names collections, only those get assets.
        key_prefix: Goes before every asset key, and before the name of every group, job, sensor
            and schedule. Each project in a code location needs its own.
        sensors: Whether to follow the source, and keep the UI's view of the output true.
        schedules: Whether to backfill on a schedule.
        cron: When the schedules run.
        timezone: Their time zone.
        settle_seconds: How long a file must have been still before automation reads it.
    """
    if not isinstance(project, _Project):
        raise _TileAssetsError(f"project is {project!r}. Pass a tile_assets.Project.")
    automation = _automation_from(
        sensors=sensors,
        schedules=schedules,
        cron=cron,
        timezone=timezone,
        settle_seconds=settle_seconds,
    )
    return _definitions_for(_Names.embedded(key_prefix), project, automation)


class TileAssetsComponent(dg.Component, _ComponentAttributes, dg.Resolvable):
    """TpuGraphs npz files as Parquet tables, with their checks, models and automation.

    The attributes are the arguments of `tile_assets.Project` and of `build_definitions`.
    A relative `source` or `out` starts at the root of the Dagster project.
    """

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        """Dagster calls it."""
        given: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in self
        }
        for name in ("source", "out"):
            if name in self.model_fields_set and not given[name]:
                raise _TileAssetsError(
                    f"{name} is empty in {context.path}, as a variable that is not set leaves it. "
                    "Give it a folder, or leave the attribute out."
                )
            if given[name] and "://" not in given[name]:
                given[name] = context.project_root / Path(given[name]).expanduser()
        switches = {name: given.pop(name) for name in ("key_prefix", *vars(_Automation()))}
        project = _load_project(
            given.pop("project"), given.pop("features"), by_variable=False, **given
        )
        return build_definitions(project, **switches)
