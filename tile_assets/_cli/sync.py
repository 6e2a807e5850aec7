import click

from tile_assets._cli import options


@click.command()
@options.source
@options.out
def sync(source: str | None, out: str | None) -> None:
    """Register a Dagster partition for each source file.

    They go into the instance at DAGSTER_HOME, or else into the one that `ui` uses.
    """
    import os
    import shlex

    from tile_assets._cli.terminal import hush, say
    from tile_assets._errors import plural
    from tile_assets._pipeline.files import source_files
    from tile_assets._pipeline.warehouse import Warehouse
    from tile_assets._schema.collections import COLLECTIONS, SPLITS

    hush(verbose=False)
    from tile_assets._orchestration.instance import instance_home, open_instance
    from tile_assets._orchestration.partitions import can_be_partition, sync_partitions

    warehouse = Warehouse.open(source, out)
    warehouse.require_source([], [])
    if warehouse.output.recall().source is None:
        warehouse.remember()
    with open_instance(warehouse.output) as instance:
        for name, collection in COLLECTIONS.items():
            files = source_files(warehouse, collection)
            spared = [f"{split}/" for _, split in warehouse.gone([name], SPLITS)]
            done = sync_partitions(instance, collection, files, spared)
            if files or done.removed:
                say(
                    f"{name}: {plural(done.total, 'partition')}, "
                    f"{done.added:,} added, {done.removed:,} removed"
                )
            for key in files:
                if not can_be_partition(key):
                    say(f"  Dagster cannot name a partition {key!r}. It is built with its split.")
    if not os.environ.get("DAGSTER_HOME"):
        home = shlex.quote(str(instance_home(warehouse.output)))
        say(f"For `dagster` commands to see them: export DAGSTER_HOME={home}")
