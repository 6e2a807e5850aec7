"""`Project`: builds an output, and manages its snapshots."""

from __future__ import annotations  # So that `help` shows them as they are written.

import os
import re
import sys
from collections.abc import Sequence
from datetime import timedelta
from importlib import import_module
from typing import Any

import pydantic

from tile_assets._src.build import builder
from tile_assets._src.build.builder import BuildResult
from tile_assets._src.build.formatting import status_lines
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.status import damaged_files, split_statuses, status_of
from tile_assets._src.errors import TileAssetsError, printable
from tile_assets._src.kinds import KINDS
from tile_assets._src.migrations.stores import migrate, needs_migration
from tile_assets._src.options import (
    FIELDS,
    Options,
    describe_option,
    read_variables,
    variable_of,
    with_overrides,
)
from tile_assets._src.read.history import difference, history_of
from tile_assets._src.read.output import open_store
from tile_assets._src.snapshots.garbage import collect
from tile_assets._src.snapshots.store import Store
from tile_assets._src.tables.costs import ALL_COSTS, BY_NAME, with_built_in
from tile_assets._src.tables.registry import check_names, in_build_order, require_features
from tile_assets._src.tables.user_models import require_models
from tile_assets._src.utils.arguments import check_choice
from tile_assets._src.utils.display import as_html

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class Status(dict[str, Any]):
    _lines: Sequence[str] = ()

    def __repr__(self) -> str:
        return printable("\n".join(self._lines))

    def _repr_html_(self) -> str:
        return as_html(self._lines)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(repr(self))  # IPython would otherwise print it as any dict.


@pydantic.dataclasses.dataclass(frozen=True, repr=False)
class Project(Options):
    """A source of npz files, an output of tables, and your own features.

    The arguments are the options of `tile-assets build`. One that is left out comes from the
    environment, from what the output remembers, or from the default. Any but `features`, `curation`
    and `models` may be a `dagster.EnvVar`, which is read whenever it is needed.
    """

    def __post_init__(self) -> None:
        require_features(self.features)
        if self.curation is not None and not getattr(self.curation, "is_curation", False):
            raise TileAssetsError(
                f"curation is {self.curation!r}. Pass one function, with @tile_assets.curation "
                "above it."
            )
        require_models(self.models)
        check_names([*self.own_tables, *self.models])
        for kind in KINDS.values():
            in_build_order(kind, self.own_tables)  # Refuses an unknown input, and a cycle.
        with_built_in(self.own_tables, ())  # Refuses a built-in one's name.

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in FIELDS}
        values |= {n: tuple(each.name for each in values[n]) for n in ("features", "models")}
        values["curation"] = self.curation and self.curation.name
        given = [f"{n}={_repr(value)}" for n, value in values.items() if value != FIELDS[n].default]
        return f"Project({', '.join(given)})"

    def _open_store(self) -> Store:
        return open_store(read_variables(self, ["out"]).out)

    def build(
        self,
        *,
        force: bool = False,
        prune: bool = False,
        dry_run: bool = False,
        verbose: bool = False,
    ) -> BuildResult:
        """Build the tables, redoing only what is stale. The result has the `snapshot`.

        Args:
            force: Rebuild everything.
            prune: Remove splits that the source lacks, and any feature or curation that the
                project lacks.
            dry_run: Change nothing. The result says what is stale, and why.
            verbose: Make the result say why each table was rebuilt.
        """
        pipeline = Pipeline.open(read_variables(self), prunes=prune)
        return builder.build(pipeline, force=force, dry_run=dry_run, verbose=verbose)

    def status(self, *, verify: bool = False) -> dict[str, Any]:
        """What `tile-assets status --json` prints. Printed, it reads as `tile-assets status` does.

        With `verify`, every file is checked against its hash, and `damaged` lists those that fail.
        """
        pipeline = Pipeline.open(read_variables(self))
        damaged = {"damaged": damaged_files(pipeline.store)} if verify else {}
        latest = pipeline.store.latest()
        found = list(split_statuses(pipeline, latest))
        status = Status(status_of(pipeline, latest, found) | damaged)
        status["current"] &= not status.get("damaged")
        status._lines = list(status_lines(pipeline, status, found))
        return status

    def history(self) -> list[dict[str, Any]]:
        """Newest first, each `snapshot` with `time`, `tags`, `source`, `settings` and `changes`."""
        return history_of(self._open_store())

    def tag(self, name: str, snapshot: int | str | None = None, *, delete: bool = False) -> int:
        """Name a snapshot, by default the latest, which keeps it for good. Returns its number."""
        store = self._open_store()
        return store.untag(name) if delete else migrate(store).tag(name, snapshot)

    def diff(self, first: int | str, second: int | str | None = None) -> dict[str, Any]:
        """The `settings`, source `files` and `tables` that differ between two snapshots."""
        store = self._open_store()
        return difference(store.snapshot(first), store.snapshot(second))

    def gc(self, older_than: str | timedelta = "7d", *, dry_run: bool = False) -> dict[str, Any]:
        """Remove what no tag, the latest snapshot or a recent one needs.

        A snapshot is recent if it was the latest within `older_than`, such as "12h" or "0s".
        Returns the `snapshots` that go, and how many `files` and `bytes`.
        """
        store, age = self._open_store(), _seconds(older_than)
        return collect(store, age, dry_run=dry_run or needs_migration(store))


Project.__doc__ = f"{Project.__doc__}\n    Args:\n" + "".join(
    f"        {name}: {describe_option(name)}\n" for name in FIELDS
)


def _repr(value: object) -> str:
    return f"EnvVar({variable!r})" if (variable := variable_of(value)) else repr(value)


def load_project(
    name: str | None, built_in: Sequence[str] = (), by_variable: bool = True, **overrides: Any
) -> Project:
    """The project at `module:name` or TILE_ASSETS_PROJECT, or else an empty one."""
    project = Project()
    if name := name or (os.environ.get("TILE_ASSETS_PROJECT") if by_variable else None):
        project = _imported(name)
    known = [feature.name for feature, _ in ALL_COSTS]
    features = with_built_in(
        project.features, [check_choice("feature", n, known) for n in built_in]
    )
    if curation := overrides.get("curation"):
        overrides["curation"] = BY_NAME[check_choice("curation", curation, BY_NAME.keys() - known)]
    return with_overrides(project, features=features, **overrides)


def _imported(name: str) -> Project:
    module, _, attribute = name.partition(":")
    if module.endswith(".py") or not (
        attribute.isidentifier() and all(map(str.isidentifier, module.split(".")))
    ):
        raise TileAssetsError(
            f"{name!r} does not name a project. Write module:name, such as my_project:project "
            "for `project` in my_project.py."
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        project = getattr(import_module(module), attribute)
    except TileAssetsError:
        raise
    except Exception as error:
        raise TileAssetsError(
            f"The project {name} cannot be loaded in {os.getcwd()}: {type(error).__name__}: "
            f"{error}. Check that `python -c 'from {module} import {attribute}'` works there."
        ) from error
    if not isinstance(project, Project):
        raise TileAssetsError(f"{name} is {project!r}. Name a tile_assets.Project.")
    return project


def _seconds(age: object) -> float:
    if isinstance(age, timedelta) and age >= timedelta():
        return age.total_seconds()
    if match := re.fullmatch(r"0|(\d+(?:\.\d+)?) ?([smhdw])", str(age).strip().lower()):
        return float(match[1]) * _SECONDS[match[2]] if match[1] else 0
    raise TileAssetsError(f"{age!r} is not an age. Write one such as 7d, 12h, 30m or 0s.")
