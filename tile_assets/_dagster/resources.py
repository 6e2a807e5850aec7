"""The project as two resources, whose config is the Launchpad's form."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import dagster as dg

from tile_assets._build.console import Console
from tile_assets._build.options import Options, variable_of
from tile_assets._build.pipeline import Pipeline
from tile_assets._dagster.naming import Names
from tile_assets._engines.choice import open_engine
from tile_assets._engines.local import Engine

# The form hides a null. A number would be out of date as soon as another build changed it.
_REMEMBERED = "remembered"
_FOR_GOOD = (
    "The output remembers a new value, for every collection and split, unless the project has "
    f"its own. `{_REMEMBERED}` keeps the present one, at first"
)
_SETTINGS = {
    "source": f"The folder of npz files. {_FOR_GOOD} TILE_ASSETS_SOURCE or data/sample.",
    "seed": f"A number that seeds the draw of configs. {_FOR_GOOD} 0.",
    "max_configs": f"How many configs a file has in `training`, 0 for all. {_FOR_GOOD} 500.",
    "dedupe": f"Whether to merge identical configs before the draw. {_FOR_GOOD} false.",
    "on_bad_file": f"`fail` or `skip`. {_FOR_GOOD} fail.",
}
_OUT = {"out": "The folder of tables. Null means the project's, TILE_ASSETS_OUT or data/tables."}
_ENGINE = {
    "engine": "`local` or `spark`.",
    "workers": "How many shards at once, locally. Null means the cores.",
    "memory": "A budget for each step, such as 1GB.",
    "master": "The Spark master's URL.",
    "spark_conf": "A list of Spark settings, each as KEY=VALUE.",
}


@dataclass(frozen=True)
class ProjectResource:
    project: Options
    given: Mapping[str, Any]
    """The run config, which overrides the project."""
    force: bool
    console: Console | None
    """Set for a run in the caller's own process."""

    def open(self, *, is_automated: bool = False) -> Pipeline:
        if self.console:
            return replace(Pipeline.open(self.project), prunes=self.console.prunes)
        options = self.project.overridden(**self.given).checked(
            ["collections", "splits", *self.given]
        )
        is_automated &= self.project.source is None
        return replace(Pipeline.open(options.ready()), is_automated=is_automated)


@dataclass(frozen=True)
class EngineResource:
    options: Options

    def open(self) -> AbstractContextManager[Engine]:
        options = self.options.checked()
        return open_engine(
            options.engine,
            workers=options.workers,
            memory=options.memory,
            master=options.master,
            spark_conf=options.spark_conf,
        )


def resources_for(
    names: Names, options: Options, console: Console | None = None, *, force: bool = False
) -> dict[str, dg.ResourceDefinition]:
    def fields(descriptions: Mapping[str, str], unset: str | None = None) -> dict[str, dg.Field]:
        shown = {name: _as_config(getattr(options, name)) for name in descriptions}
        return {
            name: dg.Field(dg.Any, unset if shown[name] is None else shown[name], description=text)
            for name, text in descriptions.items()
        }

    rebuild = dg.Field(bool, force, description="Rebuild the selected assets even if current.")

    @dg.resource(fields(_SETTINGS, _REMEMBERED) | fields(_OUT) | {"force": rebuild})
    def warehouse(context: dg.InitResourceContext) -> ProjectResource:
        """Where the npz files and the tables are, and the settings that shape the tables."""
        config = context.resource_config
        given = {name: _from_config(config[name]) for name in _SETTINGS | _OUT}
        return ProjectResource(options, given, config["force"], console)

    @dg.resource(fields(_ENGINE))
    def engine(context: dg.InitResourceContext) -> EngineResource:
        """Where shards are worked on: this machine, or a Spark cluster."""
        given = {name: _from_config(context.resource_config[name]) for name in _ENGINE}
        return EngineResource(Options(**given))

    return {names.warehouse: warehouse, names.engine: engine}


def _as_config(value: object) -> object:
    if variable := variable_of(value):
        return {"env": variable}
    if isinstance(value, tuple):
        return [_as_config(each) for each in value]
    return value if isinstance(value, int | None) else str(value)


def _from_config(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"env"}:
        return dg.EnvVar(str(value["env"]))
    if isinstance(value, list):
        return tuple(map(_from_config, value))
    return None if value == _REMEMBERED else value
