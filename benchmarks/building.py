"""Builds of the tile collection, in turns with the usual method."""

import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Cost, cli, markdown, measure, megabytes, typical

SAMPLE = Path(__file__).parent.parent / "data" / "sample"
RELEASED = "d63c20b"
_HISTORY = """
import sys
from tile_assets._src.read.output import open_store
store = open_store(sys.argv[1])
while (latest := store.latest()).number < int(sys.argv[2]):
    store.commit(latest, changes=["Nothing."])
"""
_SAME = """
import sys, pathlib, polars as pl
ours, theirs = (sorted(pathlib.Path(out).glob("tile_xla/*/*/*.parquet")) for out in sys.argv[1:])
assert ours and all(
    pl.read_parquet(a).equals(pl.read_parquet(b)) for a, b in zip(ours, theirs, strict=True)
), "The engines wrote different tables."
"""


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()  # So that no run pays for writing out the last one's files.
    return folder


def _change_one(source: Path) -> None:
    path = min(source.glob("tile/xla/train/*.npz"))
    with np.load(path) as npz:
        arrays = dict(npz)
    np.savez_compressed(path, **arrays | {"config_runtime": arrays["config_runtime"] + 1})


def released_cli(work: Path) -> Callable[..., Cost]:
    """Like `cli`, with the code of the last release, from this clone's history."""
    (folder := fresh(work / "released")).mkdir()
    archive = subprocess.check_output(["git", "-C", SAMPLE.parents[1], "archive", RELEASED])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    measure("-m", "compileall", folder / "tile_assets")
    return partial(measure, "-P", "-m", "tile_assets", PYTHONPATH=folder)


def compare(corpus: Path, baseline: Path | None, work: Path, repeats: int) -> str:
    """Leaves the tables in `work/tables`."""
    source, out = shutil.copytree(corpus, fresh(work / "source")), work / "tables"
    usual = [baseline] if baseline else ["-m", "benchmarks.usual"]
    materialize = (
        "-m dagster asset materialize -m tile_assets.definitions "
        "--select group:tile_xla --partition-range train...test"
    )
    runs: dict[str, list[Cost]] = defaultdict(list)
    released = released_cli(work)
    runs["usual"].append(measure(*usual, source, fresh(work / "usual")))
    fresh(work / "usual")
    for _ in range(repeats):
        (home := fresh(work / "home")).mkdir()
        (home / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
        runs["dagster"].append(
            measure(
                *materialize.split(),
                TILE_ASSETS_SOURCE=source,
                TILE_ASSETS_OUT=fresh(out),
                DAGSTER_HOME=home,
            )
        )
        for prefix, version in (("released ", released), ("", cli)):
            runs[f"{prefix}cold"].append(version("build", "--source", source, "--out", fresh(out)))
            for _ in range(3):  # The difference is small beside the noise.
                runs[f"{prefix}same"].append(version("build", "--source", source, "--out", out))
                _change_one(source)
                runs[f"{prefix}one"].append(version("build", "--source", source, "--out", out))
            sample = ("build", "--source", SAMPLE, "--out", fresh(work / "small"))
            runs[f"{prefix}sample"].append(version(*sample))
        runs["help"].append(cli("--help"))
        runs["import"].append(measure("-c", "import tile_assets"))
    cost = {name: typical(costs) for name, costs in runs.items()}

    def describe(name: str) -> str:
        return f"{cost[name].seconds:.2f} s in {cost[name].peak:,.0f} MB"

    def beside_released(title: str, name: str) -> tuple[str, ...]:
        ratio = cost[name].seconds / cost[f"released {name}"].seconds
        return title, describe(name), describe(f"released {name}"), f"{ratio:.2f}"

    rows = [
        beside_released("Cold `build`", "cold"),
        beside_released("Nothing changed", "same"),
        beside_released("One file changed", "one"),
        beside_released("Cold `build` of `data/sample`", "sample"),
        ("The usual method", describe("usual")),
        ("Cold `dagster asset materialize`", describe("dagster")),
        ("`tile-assets --help`", describe("help")),
        ("`import tile_assets`", describe("import")),
    ]
    files = list(source.rglob("*.npz"))
    return (
        f"{len(files):,} npz files of {megabytes(files):.0f} MB gave "
        f"{megabytes(out.glob('tile_xla/*/*/*.parquet')):.0f} MB of tables.\n\n"
        + markdown(("Case", "This version", f"On {RELEASED}", "Ratio of times"), rows)
    )


def growth(corpus: Path, tenfold: Path, work: Path) -> str:
    out, costs = work / "grown", defaultdict[str, dict[Path, Cost]](dict)
    for source, snapshots in ((corpus, 100), (tenfold, 1000)):
        costs["Cold `build`"][source] = cli("build", "--source", source, "--out", fresh(out))
        costs["Idle `build`"][source] = cli("build", "--out", out)
        measure("-c", _HISTORY, out, snapshots)
        costs["Idle `build`, with the history"][source] = cli("build", "--out", out)
        costs["`history`"][source] = cli("history", "--out", out)
        costs["`gc`"][source] = cli("gc", "--out", out)
    fresh(out)
    rows = [
        (
            name,
            *(f"{cost.seconds:.1f} s in {cost.peak:,.0f} MB" for cost in (small, large)),
            f"{large.seconds / small.seconds:.1f} and {large.peak / small.peak:.2f}",
        )
        for name, (small, large) in ((name, each.values()) for name, each in costs.items())
    ]
    return markdown(("Case", "The corpus, 100 snapshots", "Ten times both", "Ratios"), rows)


def engines(corpus: Path, master: str, work: Path) -> str:
    """The fixed cost comes from the sample, and the cost of each file from the corpus."""
    rows = []
    spark = ("--engine", "spark", "--master", master, "--spark-conf", "spark.ui.enabled=false")
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    for name, flags in (("local", ()), ("Spark", spark)):
        out = work / name
        small, large = (
            cli(
                "build", "--source", source, "--collection", "tile_xla", "--out", fresh(out), *flags
            )
            for source in (SAMPLE, corpus)
        )
        export = cli("export", "--out", out, "--to", fresh(work / "records"), *flags)
        rows.append(
            (
                name,
                f"{small.seconds:.1f} s",
                f"{large.seconds:.1f} s",
                f"{large.peak:,.0f} MB",
                f"{export.seconds:.1f} s",
            )
        )
    fresh(work / "records")
    measure("-c", _SAME, work / "local", work / "Spark")
    return markdown(
        ("Engine", "Build the sample", "Build the corpus", "Its peak memory", "Export it"), rows
    )
