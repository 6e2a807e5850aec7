from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.options import read_variables

if TYPE_CHECKING:
    from tile_assets._src.project import Project


@click.command()
@flags.with_project("source")
def sync(project: "Project") -> None:
    """Register a Dagster partition for each source file.

    They go into the instance at DAGSTER_HOME, or else into the one that `ui` uses.
    """
    import os
    import shlex

    from tile_assets._src.build.file_states import source_files
    from tile_assets._src.build.pipeline import Pipeline
    from tile_assets._src.cli.terminal import echo, quiet
    from tile_assets._src.errors import plural
    from tile_assets._src.schema.collections import OFFICIAL, in_order

    quiet(verbose=False)
    from tile_assets._src.dagster.instance import instance_home, open_instance
    from tile_assets._src.dagster.naming import Names
    from tile_assets._src.dagster.partitions import can_be_partition, partition_changes

    pipeline = Pipeline.open(read_variables(project))
    pipeline.require_safe_build()
    if pipeline.store.defaults().source is None:
        pipeline.save_settings()
    latest = pipeline.store.latest()
    with open_instance(pipeline.store, echo) as instance:
        for name in pipeline.options.collections or in_order(
            *OFFICIAL, *pipeline.collections(latest)
        ):
            files = source_files(pipeline, name)
            partitions = Names().files(name)
            known = instance.get_dynamic_partitions(partitions)
            added, gone = partition_changes(pipeline, name, partitions, files, known)
            for start in range(0, len(added), 10_000):  # SQLite limits the values in one statement.
                instance.add_dynamic_partitions(partitions, added[start : start + 10_000])
            for key in gone:
                instance.delete_dynamic_partition(partitions, key)
            if files or gone:
                total = plural(sum(map(can_be_partition, files)), "partition")
                echo(f"{name}: {total}, {len(added):,} added, {len(gone):,} removed")
            for key in files:
                if not can_be_partition(key):
                    echo(f"  Dagster cannot name a partition {key!r}. It is built with its split.")
    if not os.environ.get("DAGSTER_HOME"):
        home = shlex.quote(str(instance_home(pipeline.store)))
        echo(f"For `dagster` commands to see them: export DAGSTER_HOME={home}")
