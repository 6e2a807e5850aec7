"""The project as two resources, whose config is the Launchpad's form."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import dagster as dg

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.dagster.liveness import heartbeat
from tile_assets._src.dagster.loaded_code import LoadedCode
from tile_assets._src.dagster.naming import Names
from tile_assets._src.errors import Option, TileAssetsError, render_message
from tile_assets._src.options import (
    FIELDS,
    Options,
    describe_option,
    read_variables,
    variable_of,
    with_overrides,
)
from tile_assets._src.schema.settings import Settings

# The Launchpad hides a null, and a number would be stale once another build changed it.
REMEMBERED = "remembered"
_REMEMBERED_NOTE = (
    " A new value applies to every collection and split, unless the project has its own. "
    f"`{REMEMBERED}` keeps the present one."
)


@dataclass(frozen=True)
class ProjectResource:
    project: Options
    given: Mapping[str, Any]
    """The run config, which overrides the project."""
    force: bool
    loaded: LoadedCode

    def open(self, *, is_automated: bool = False, runs_samples: bool = True) -> Pipeline:
        options = with_overrides(self.project, **self.given)
        options = read_variables(options, ["collections", "splits", *self.given])
        is_automated = is_automated and self.project.source is None
        pipeline = Pipeline.open(options, runs_samples=runs_samples)
        self.loaded.require_current(pipeline)
        return replace(pipeline, is_automated=is_automated)


def resources_for(names: Names, options: Options) -> dict[str, dg.ResourceDefinition]:
    loaded = LoadedCode(options)
    force = dg.Field(bool, False, description="Rebuild the selected assets even if current.")

    @dg.resource(_config_fields(options, "warehouse") | {"force": force})
    def warehouse(context: dg.InitResourceContext) -> Iterator[ProjectResource]:
        """Where the npz files and the tables are, and the settings that shape the tables."""
        given = {name: _from_config(value) for name, value in context.resource_config.items()}
        force = given.pop("force")
        # A resource lasts for all the steps of a process, and for the waits between them.
        instance, run = context.instance, context.run
        with ExitStack() as stack:
            if run and instance and not instance.is_ephemeral:  # No sensor sees one in memory.
                stack.enter_context(heartbeat(instance, run.run_id))
            yield ProjectResource(options, given, force, loaded)

    @dg.resource(_config_fields(options, "engine"))
    def engine(context: dg.InitResourceContext) -> dict[str, Any]:
        """Where shards are worked on: this machine, or a Spark cluster."""
        return {name: _from_config(value) for name, value in context.resource_config.items()}

    return {names.warehouse: warehouse, names.engine: engine}


def launchpad_message(error: TileAssetsError) -> str:
    """Return an error's message for people in the UI, who have run config and no flags."""
    return render_message(error, _as_config_key)


def _as_config_key(option: Option) -> str:
    is_project_option = option.name in FIELDS and not FIELDS[option.name].metadata["resource"]
    if is_project_option or option.name in ("prune", "collection"):  # No run config has these.
        return f"`tile-assets build {option.as_flag()}`"
    value = "" if option.value is None else f": {str(option.value).lower()}"
    return f"`{option.name}{value}` in the Launchpad"


def _config_fields(options: Options, resource: str) -> dict[str, dg.Field]:
    config = {}
    for name, declared in FIELDS.items():
        if declared.metadata["resource"] == resource:
            default, description = _as_config(getattr(options, name)), describe_option(name)
            if name == "source" or hasattr(Settings, name):
                default = REMEMBERED if default is None else default
                description += _REMEMBERED_NOTE
            config[name] = dg.Field(dg.Any, default, description=description)
    return config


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
    return None if value == REMEMBERED else value
