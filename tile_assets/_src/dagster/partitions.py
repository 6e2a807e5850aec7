"""Which file partitions an instance should gain and lose."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.snapshots.manifest import to_json_bytes


def can_be_partition(key: str) -> bool:
    """Whether Dagster accepts the key.

    It reserves `...` for ranges, and refuses control characters.
    """
    return "..." not in key and key.isprintable()


def partition_changes(
    pipeline: Pipeline, collection: str, name: str, files: Collection[str], known: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Return the keys to add to the `known` partitions of this `name`, and those to remove.

    Another output may share the instance, so each notes its own keys, and removes no others.
    """
    storage, note, known = pipeline.store.storage, f"cache/partitions.{name}.json", set(known)
    noted: set[str] = set()
    with suppress(ValueError, TypeError):
        noted = set(json.loads(storage.get(note) or "[]"))
    wanted = list(filter(can_be_partition, files))
    if (ours := (noted & known).union(wanted)) != noted:
        storage.put(note, to_json_bytes(sorted(ours)))
    # A split that is missing entirely may only be unmounted, so its partitions stay.
    spared = tuple(
        f"{split}/" for split in pipeline.lost_splits(pipeline.store.latest(), collection)
    )
    gone = sorted(key for key in ours if key not in files and not key.startswith(spared))
    return [key for key in wanted if key not in known], gone
