"""The snapshots of an output, and what differs between two, as plain data."""

from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.read.output import file_metadata
from tile_assets._src.schema.collections import SPLITS, in_order
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.store import Store


def history_of(store: Store) -> list[dict[str, Any]]:
    tags = {}
    for tag in store.tag_names():
        with suppress(TileAssetsError):  # The history is needed to make such a tag again.
            tags[tag] = store.snapshot(tag).number
    return [
        {
            "snapshot": snapshot.number,
            "time": datetime.fromtimestamp(snapshot.time, UTC).isoformat(timespec="seconds"),
            "tags": [tag for tag, number in tags.items() if number == snapshot.number],
            "source": snapshot.source,
            "settings": asdict(snapshot.settings),
            "changes": list(snapshot.changes),
        }
        for snapshot in filter(None, map(store.get, reversed(store.numbers())))
    ]


def difference(first: Snapshot, second: Snapshot) -> dict[str, Any]:
    def settings(snapshot: Snapshot) -> dict[str, Any]:
        return {"source": snapshot.source, **asdict(snapshot.settings)}

    files, tables = {}, {}
    for collection in in_order(*first.collections, *second.collections):
        for split in SPLITS:
            old, new = (each.manifest(collection, split).tables for each in (first, second))
            for name in old | new:
                pair = old.get(name), new.get(name)
                if len({each and each.content for each in pair}) > 1:
                    tables[f"{collection}/{name}/{split}"] = [each and each.rows for each in pair]
            if f"{collection}/file/{split}" in tables:
                then, now = (file_metadata(each, collection, split) for each in (first, second))
                for file_id in sorted(then | now):
                    key = f"{collection}/{split}/{file_id}"
                    if file_id not in then or file_id not in now:
                        files[key] = "added" if file_id in now else "removed"
                    elif then[file_id].identity != now[file_id].identity:
                        files[key] = "changed"
    before, after = settings(first), settings(second)
    return {
        "snapshots": [first.number, second.number],
        "settings": {
            name: [before[name], after[name]] for name in after if before[name] != after[name]
        },
        "files": files,
        "tables": tables,
    }
