"""Options that several commands share."""

import inspect
import os
from collections.abc import Callable, Iterable
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from tile_assets._src.errors import Option, TileAssetsError
from tile_assets._src.options import (
    FIELDS,
    Options,
    choices_for,
    describe_option,
    read_variables,
    takes_list,
    value_type,
)
from tile_assets._src.schema.collections import SPLITS, TILE_XLA, Collection

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot

Command = Callable[..., None]


def _collection(name: str) -> str:
    try:
        return Collection(name).name
    except TileAssetsError as error:
        raise click.BadParameter(str(error)) from None


COLLECTION = click.types.convert_type(_collection)
COLLECTION.name = "name"


def option_flags(*names: str) -> Callable[[Command], Command]:
    """Add the flags of these project options to a command."""

    def decorate(command: Command) -> Command:
        for name in reversed(names):
            command = _option_flag(name)(command)
        return command

    return decorate


def _option_flag(name: str) -> Callable[[Command], Command]:
    flag, kind, declared = Option(name).as_flag(), value_type(name), FIELDS[name]
    text = describe_option(name) + (" May be repeated." if takes_list(name) else "")
    if kind is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", name, default=None, help=text)
    if choices_for(name):
        kind = click.Choice(choices_for(name))
    elif name == "collections":
        kind = COLLECTION
    return click.option(
        flag,
        name,
        type=kind,
        multiple=takes_list(name),
        default=declared.default or None,
        show_default=True,
        metavar=declared.metadata["metavar"],
        callback=_check_number if kind is int else None,
        help=text,
    )


def _check_number(_: click.Context, parameter: click.Parameter, value: int | None) -> int | None:
    """Report a number that is out of range as a wrong flag, with exit code 2."""
    try:
        given: dict[str, Any] = {str(parameter.name): value}
        Options(**given)
    except TileAssetsError as error:
        raise click.BadParameter(str(error)) from None
    return value


collection = click.option(
    "--collection",
    type=COLLECTION,
    default=TILE_XLA,
    show_default=True,
    help="The collection.",
)
collections = option_flags("collections")
splits = option_flags("splits")
_project = click.option(
    "--project",
    metavar="MODULE:NAME",
    help="A tile_assets.Project, which flags override. [default: $TILE_ASSETS_PROJECT]",
)
snapshot = click.option("--snapshot", metavar="ID", help="A number or a tag. [default: the latest]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
verbose = click.option("--verbose", is_flag=True, help="Show details and warnings.")


def scored_configs(command: Command) -> Command:
    """Add the flags that say what is scored."""
    listed = "A JSON file that lists the configs to score."
    for flag in (
        click.option("--configs", metavar="FILE.json", help=listed),
        click.option("--collection", type=COLLECTION, help="The collection. [default: detected]"),
        click.option(
            "--split",
            "splits",
            type=click.Choice(SPLITS),
            multiple=True,
            default=["valid"],
            show_default=True,
            help="The split. Repeat it to score several together, as after cross-validation.",
        ),
    ):
        command = flag(command)
    return command


def with_project(*names: str) -> Callable[[Command], Command]:
    """Give a command its `project`, and the flags of `out` and these options, which override it."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(project: str | None, **given: Any) -> None:
            from tile_assets._src.project import load_project

            context, overrides = click.get_current_context(), {}
            for name in ("out", *names):
                value = given.pop(name)
                if context.get_parameter_source(name) != click.core.ParameterSource.DEFAULT:
                    overrides[name] = value
            built_in, overrides["curation"] = given.pop("built_in", ()), given.pop("curation", None)
            command(project=load_project(project, built_in, **overrides), **given)

        return _project(option_flags("out", *names)(run))

    return decorate


def with_snapshot(command: Command) -> Command:
    """Give a command that only reads the `snapshot` that its flags choose.

    A command with the parameter `scope` also gets its `ProjectScope`.
    """

    @wraps(command)
    def run(out: Any, project: str | None, snapshot: str | None, **given: Any) -> None:
        from tile_assets._src.read.output import open_snapshot

        options, names_model = None, given.get("model") or given.get("models")
        if project or ((names_model or not out) and os.environ.get("TILE_ASSETS_PROJECT")):
            from tile_assets._src.project import load_project

            options = read_variables(load_project(project), ["out", "collections"])
        if "scope" in inspect.signature(command).parameters:
            checks_code = bool(options) and snapshot in (None, "latest")
            given["scope"] = ProjectScope(options or Options(), checks_code)
        command(snapshot=open_snapshot(out or (options or Options()).out, snapshot), **given)

    return option_flags("out")(_project(snapshot(run)))


class ProjectScope(NamedTuple):
    project: Options
    """Empty if the command has none."""
    checks_code: bool
    """Whether it has a project, and names no snapshot."""

    def collections(self, among: Iterable[str]) -> list[str]:
        """Keep the collections that the project names, if it names any."""
        named = self.project.collections
        return [name for name in among if not named or name in named]

    def require_current_tables(self, snapshot: "Snapshot", collection: str) -> None:
        """Refuse to train on tables that are behind the project, unless a snapshot was named."""
        from tile_assets._src.build.pipeline import Pipeline

        if self.checks_code:
            pipeline = Pipeline.open(Options(out=snapshot.root, features=self.project.own_tables))
            pipeline.require_built_with_this_code(snapshot, collection)
