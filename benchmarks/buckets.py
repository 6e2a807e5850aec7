"""Requests to a bucket, and an epoch from one that answers late, in turns with one from disk."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.building import fresh
from benchmarks.measure import Cost, markdown, measure, typical
from tests.bucket_server import serving
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.utils.prefetch import prefetch

_DELAY = 0.02
_KINDS = ("LIST", "HEAD", "GET", "PUT", "POST", "COPY", "DELETE")
_EPOCH = """
import sys, tile_assets as ta
names = ta.scan("training", "train", out=sys.argv[1]).collect_schema().names()
options = {"columns": {"x": names[3:], "y": "label"}}
if sys.argv[2] == "from_table":
    batches = ta.Batches.from_table(out=sys.argv[1], **options)
else:
    batches = ta.Batches(sys.argv[1] + "/tile_xla/training/split=train", **options)
sum(1 for _ in batches)
"""


def compare(corpus: Path, tables: Path, work: Path, repeats: int) -> str:
    runs, requests = defaultdict[str, list[Cost]](list), dict[str, Counter[str]]()
    with serving() as server:  # type: ignore[no-untyped-call]
        os.environ.update(server.environment)
        cache = work / "cache"
        source = resolve_uri(server.new_bucket()) / "npz"
        out = f"{source.parent}/tables"

        def upload(file: Path) -> None:
            (source / str(file.relative_to(corpus))).write_bytes(file.read_bytes())

        list(prefetch(upload, corpus.rglob("*.npz")))
        server.behave()
        for name in ("A cold build", "An idle build"):
            runs[name].append(
                measure(
                    "-m",
                    "tile_assets",
                    "build",
                    "--source",
                    source,
                    "--out",
                    out,
                    TILE_ASSETS_CACHE=cache,
                )
            )
            requests[name] = server.behave()
        for _ in range(repeats):
            for how in ("from_table", "a folder"):
                runs[f"An epoch of {how}, from disk"].append(measure("-c", _EPOCH, tables, how))
                fresh(cache)
                server.behave(delay=_DELAY)
                runs[name := f"An epoch of {how}"].append(
                    measure("-c", _EPOCH, out, how, TILE_ASSETS_CACHE=cache)
                )
                requests[name] = server.behave()
    rows = [
        (name, f"{typical(costs).seconds:.1f}", *(requests.get(name, {}).get(k, 0) for k in _KINDS))
        for name, costs in runs.items()
    ]
    return markdown(("Case", "Seconds", *_KINDS), rows)
