"""What features add to the time of graph batches, and ranking a program without a build."""

import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl

import tile_assets as ta
from benchmarks.building import fresh
from benchmarks.corpus import write_layout
from benchmarks.measure import markdown
from tile_assets.hlo import Module

_CONFIGS = 1000


def _three(rows: pl.DataFrame, name: str, *keys: str) -> pl.DataFrame:
    columns = {f"{name}_{n}": pl.col(keys[-1]) % n for n in (3, 5, 7)}
    return rows.select("file_id", *keys, **columns)


@ta.feature(per="node")
def of_nodes(node: pl.DataFrame) -> pl.DataFrame:
    return _three(node, "node", "node_id")


@ta.feature(per="edge")
def of_edges(edge: pl.DataFrame) -> pl.DataFrame:
    return _three(edge, "edge", "from", "to").unique()


@ta.feature(per="choice")
def of_choices(choice: pl.DataFrame) -> pl.DataFrame:
    return _three(choice, "choice", "node_id", "choice_id")


def _in_turns(cases: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Return each case's median milliseconds. A first turn warms up, and does not count."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(turns + 1):
        for name, run in cases.items():
            started = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[1:]) * 1e3 for name, each in times.items()}


def _epochs(source: Path, collection: str, work: Path, graphs: int, turns: int) -> list[str]:
    cases = {}
    for name, features in (("plain", []), ("featured", [of_nodes, of_edges, of_choices])):
        out = fresh(work / f"{name}_{collection}")
        ta.Project(source, out, features=features, splits=["train"]).build()
        batches = ta.GraphBatches("train", collection, out, graphs=graphs)
        cases[name] = lambda batches=batches: sum(1 for _ in batches)
    plain, featured = _in_turns(cases, turns).values()
    return [collection, f"{plain:.1f} ms", f"{featured:.1f} ms", f"{featured / plain:.2f}"]


def _ranking(tables: Path, work: Path) -> str:
    files = ta.scan("graph_features", "train", out=tables).collect()
    name = files.filter(pl.col("config_count") >= _CONFIGS).sort("node_count")["file_id"]
    arrays = ta.load_arrays(name[len(name) // 2], "train", out=tables, configs=slice(_CONFIGS))
    model = ta.baseline.train(out=tables, files=files["file_id"][::10])
    numbers = count()

    def through_files() -> pl.DataFrame:
        source, out = (work / f"{folder}_{next(numbers)}" for folder in ("npz", "tables"))
        Module("kernel", arrays).save(source, "tile_xla", "test")
        ta.Project(source, out).build()
        return model.predict("test", out=out)

    assert np.array_equal(model.predict_module(arrays), through_files()["prediction"])
    rows = np.zeros((_CONFIGS, model.booster.num_feature()), np.float32)
    cases = {
        "Save, build and `predict`": through_files,
        "`predict_module`": lambda: model.predict_module(arrays),
        "`to_batch`": lambda: ta.to_batch([arrays]),
        "LightGBM alone": lambda: model.booster.predict(rows),
    }
    times = _in_turns(cases, 20)
    slowest = max(times.values())
    found = [(name, f"{took:.1f} ms", f"{slowest / took:.0f}") for name, took in times.items()]
    return markdown(("Way", "Time", "Times as fast"), found)


def compare(corpus: Path, tables: Path, big: Path | None, work: Path) -> str:
    (folder := fresh(work / "big") / "layout/nlp/default/train").mkdir(parents=True)
    shutil.copy(big, folder) if big else write_layout(folder / "big.npz", 42_500)
    rows = [
        _epochs(corpus, "tile_xla", work, 32, 15),
        _epochs(work / "big", "layout_nlp_default", work, 1, 200),
    ]
    epochs = markdown(("An epoch of", "Without features", "With them", "Ratio"), rows)
    return f"{epochs}\n\n{_ranking(tables, work)}"
