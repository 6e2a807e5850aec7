"""The run settings, as the typed config that the Launchpad shows."""

from contextlib import AbstractContextManager
from typing import Any

import dagster as dg
from pydantic import Field

from tile_assets._build.pipeline import Options, Pipeline
from tile_assets._engines.choice import open_engine
from tile_assets._engines.local import Engine
from tile_assets._schema.settings import Settings

_REMEMBERED = "Null means the project's, what the output remembers"


class ProjectResource(dg.ConfigurableResource[Any]):
    """Where the npz files and the tables are, and the settings that shape the tables."""

    source: str | None = Field(
        default=None,
        description="The npz files. Null means the project's, TILE_ASSETS_SOURCE, the last one, "
        "or data/sample.",
    )
    out: str | None = Field(
        default=None,
        description="The tables. Null means the project's, TILE_ASSETS_OUT or data/tables.",
    )
    seed: int | None = Field(
        default=None, description=f"Seeds the draw of configs. {_REMEMBERED}, or 0."
    )
    max_configs: int | None = Field(
        default=None, description=f"Configs a file in `training`, 0 for all. {_REMEMBERED}, or 500."
    )
    dedupe: bool | None = Field(
        default=None,
        description=f"Merge identical configs before the draw. {_REMEMBERED}, or false.",
    )
    on_bad_file: str | None = Field(
        default=None, description=f"`fail` or `skip`. {_REMEMBERED}, or fail."
    )
    force: bool = Field(
        default=False, description="Rebuild the selected assets even if they are current."
    )

    def open(self, options: Options) -> Pipeline:
        """What is set here overrides the project."""
        given = {name: getattr(self, name) for name in ("source", "out", *vars(Settings()))}
        return Pipeline.open(options.overridden(**given))


class EngineResource(dg.ConfigurableResource[Any]):
    """Where shards are worked on: this machine, or a Spark cluster."""

    engine: str = Field(default="local", description="`local` or `spark`.")
    workers: int | None = Field(
        default=None, description="Shards at once, locally. Null means the cores."
    )
    memory: str | None = Field(default=None, description="A budget for each step, such as 1GB.")
    master: str | None = Field(default=None, description="The Spark master's URL.")
    spark_conf: list[str] = Field(default=[], description="Spark settings, each as KEY=VALUE.")

    def open(self) -> AbstractContextManager[Engine]:
        return open_engine(
            self.engine,
            workers=self.workers,
            memory=self.memory,
            master=self.master,
            spark_conf=self.spark_conf,
        )


def resources_for(options: Options, *, force: bool = False) -> dict[str, Any]:
    """Under the names that run config has for them."""
    engine = EngineResource(
        engine=options.engine,
        workers=options.workers,
        memory=None if options.memory is None else str(options.memory),
        master=options.master,
        spark_conf=list(options.spark_conf),
    )
    return {"warehouse": ProjectResource(force=force), "engine": engine}
