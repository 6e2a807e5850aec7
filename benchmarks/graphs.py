"""`GraphBatches` beside NumPy arrays held in RAM. Each runs in a process of its own.

The peers do the least that a training loop needs: they draw, gather and concatenate. They make no
masks or ids, and so fewer arrays than `GraphBatches` does.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.building import fresh
from benchmarks.corpus import write_layout
from benchmarks.measure import cli, markdown, megabytes, peak_bytes

_LAYOUT, _CONFIGS, _TILE_GRAPHS = "layout_nlp_default", 64, 32
_LAYOUT_EPOCHS = 200
Epoch = Callable[[int], Iterator[Any]]


def _from_ram(folder: str, graphs: int) -> Epoch:
    files = [dict(np.load(path)) for path in sorted(Path(folder).glob("*.npz"))]

    def epoch(number: int) -> Iterator[Any]:
        rng = np.random.default_rng(number)
        order = rng.permutation(len(files))
        for start in range(0, len(files), graphs):
            chosen, parts, first = [files[at] for at in order[start : start + graphs]], [], 0
            for file in chosen:
                count = len(file["config_runtime"])
                ids = rng.choice(count, _CONFIGS, replace=count < _CONFIGS)
                runtimes = file["config_runtime"][ids]
                part = {name: file[name] for name in ("node_feat", "node_opcode")}
                part |= {"edge_index": file["edge_index"] + first, "config_runtime": runtimes}
                if "config_feat" in file:
                    part["config_feat"] = file["config_feat"][ids]
                    part["label"] = runtimes / file["config_runtime_normalizers"][ids]
                else:
                    part["node_config_feat"] = file["node_config_feat"][ids].transpose(1, 0, 2)
                    part["node_config_ids"] = file["node_config_ids"] + first
                parts.append(part)
                first += len(file["node_opcode"])
            yield {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    return epoch


def _ours(out: str, graphs: int) -> Epoch:
    from tile_assets import GraphBatches

    collection = "tile_xla" if graphs > 1 else _LAYOUT
    batches = GraphBatches("train", collection, out, graphs=graphs, configs=_CONFIGS)

    def epoch(number: int) -> Iterator[Any]:
        batches.set_epoch(number)
        return iter(batches)

    return epoch


def _median_seconds(work: Callable[[int], object], times: int) -> float:
    moments = [time.perf_counter()]
    for number in range(times):
        work(number + 1)
        moments.append(time.perf_counter())
    return statistics.median(np.diff(moments))


def _epochs(loader: str, where: str, graphs: int) -> dict[str, float]:
    started = time.perf_counter()
    epoch = {"ram": _from_ram, "ours": _ours}[loader](where, graphs)
    next(batches := epoch(0))
    first = time.perf_counter() - started
    sum(1 for _ in batches)
    whole = time.perf_counter() - started
    times = 5 if graphs > 1 else _LAYOUT_EPOCHS
    later = _median_seconds(lambda number: sum(1 for _ in epoch(number)), times)
    return {"first": first, "whole": whole, "later": later * 1e3, "peak": peak_bytes() / 1e6}


def _single(out: str, collection: str) -> dict[str, float]:
    import tile_assets as ta

    where = {"split": "train", "collection": collection, "out": out}
    files = ta.scan("graph_features", **where).collect().sort("config_count")
    name, count = files["file_id", "config_count"].row(len(files) // 2)
    ids = np.random.default_rng(0).integers(count, size=_CONFIGS)
    hops = 1 if collection == _LAYOUT else None
    calls = {
        "load_arrays": lambda _: ta.load_arrays(name, **where, configs=ids),
        "load_graph": lambda _: ta.load_graph(name, **where, hops=hops),
    }
    return {title: _median_seconds(call, 21) * 1e3 for title, call in calls.items()}


def _apart(cache: Path, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, json.dumps(arguments, default=str)]
    environment = os.environ | {"TILE_ASSETS_CACHE": str(cache)}
    return json.loads(subprocess.check_output(command, env=environment))


def compare(corpus: Path, tables: Path, big: Path | None, work: Path, repeats: int) -> str:
    (folder := fresh(work / "big") / "layout/nlp/default/train").mkdir(parents=True)
    shutil.copy(big, folder) if big else write_layout(folder / "big.npz", 42_500)
    cli("build", "--source", work / "big", "--out", layouts := fresh(work / "layouts"))
    cases = {
        "Tile": ("tile_xla", corpus / "tile/xla/train", tables, _TILE_GRAPHS),
        "Layout": (_LAYOUT, folder, layouts, 1),
    }
    rows, notes = [], []
    for kind, (collection, npz, out, graphs) in cases.items():
        runs: dict[str, list[dict[str, float]]] = {}
        for _ in range(repeats):
            cache = fresh(work / "cache")
            for title, case in (
                ("arrays in RAM", ("ram", npz)),
                ("`GraphBatches`, empty cache", ("ours", out)),
                ("`GraphBatches`", ("ours", out)),
            ):
                runs.setdefault(title, []).append(_apart(cache, "_epochs", *case, graphs))
        middles = {
            title: [statistics.median(run[name] for run in found) for name in found[0]]
            for title, found in runs.items()
        }
        *_, peer_later, peer_peak = middles["arrays in RAM"]
        rows += [
            (
                *(f"{kind}, {title}", f"{first:.1f} s", f"{whole:.1f} s"),
                f"{later:,.1f} ms ({later / peer_later:.2f})",
                f"{peak:,.0f} MB ({peak / peer_peak:.2f})",
            )
            for title, (first, whole, later, peak) in middles.items()
        ]
        size, calls = megabytes(cache.iterdir()), _apart(cache, "_single", out, collection)
        timings = ", ".join(f"`{name}` {took:.1f} ms" for name, took in calls.items())
        notes.append(f"{kind}: a cache of {size:,.0f} MB. One graph: {timings}.")
    headers = ("Loader", "First batch", "First epoch", "A later epoch", "Peak memory")
    return "\n".join([markdown(headers, rows), "", *notes])


if __name__ == "__main__":
    function, *given = json.loads(sys.argv[1])
    print(json.dumps(globals()[function](*given)))
