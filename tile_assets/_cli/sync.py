from typing import TYPE_CHECKING

import click

from tile_assets._cli import flags

if TYPE_CHECKING:
    from tile_assets._project import Project


@click.command()
@flags.source
@flags.with_project("source")
def sync(project: "Project") -> None:
    """Register a Dagster partition for each source file.

    They go into the instance at DAGSTER_HOME, or else into the one that `ui` uses.
    """
    import os
    import shlex

    from tile_assets._build.pipeline import Pipeline
    from tile_assets._build.single_files import source_files
    from tile_assets._cli.terminal import hush, say
    from tile_assets._errors import plural
    from tile_assets._schema.collections import OFFICIAL, in_order

    hush(verbose=False)
    from tile_assets._dagster.instance import instance_home, open_instance
    from tile_assets._dagster.naming import Names
    from tile_assets._dagster.partitions import can_be_partition, partition_changes

    pipeline = Pipeline.open(project._options)
    pipeline.require_fit()
    if pipeline.store.defaults().source is None:
        pipeline.remember()
    latest = pipeline.store.latest()
    with open_instance(pipeline.store, say) as instance:
        for name in in_order(*OFFICIAL, *pipeline.collections(latest)):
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
                say(f"{name}: {total}, {len(added):,} added, {len(gone):,} removed")
            for key in files:
                if not can_be_partition(key):
                    say(f"  Dagster cannot name a partition {key!r}. It is built with its split.")
    if not os.environ.get("DAGSTER_HOME"):
        home = shlex.quote(str(instance_home(pipeline.store)))
        say(f"For `dagster` commands to see them: export DAGSTER_HOME={home}")
