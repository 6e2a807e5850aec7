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
RELEASED = "00fd46b"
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


def first_release(work: Path) -> Callable[..., Cost]:
    """Like `cli`, with the code of the first release, from this clone's history."""
    (folder := fresh(work / "released")).mkdir()
    archive = subprocess.check_output(["git", "-C", SAMPLE.parents[1], "archive", RELEASED])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    measure("-m", "compileall", folder / "tile_assets")
    return partial(measure, "-P", "-m", "tile_assets", PYTHONPATH=folder)


def compare(corpus: Path, baseline: Path | None, work: Path, repeats: int) -> str:
    """Leaves the tables in `work/tables`."""
    source, out = shutil.copytree(corpus, fresh(work / "source")), work / "tables"
    usual = [baseline] if baseline else ["-m", "benchmarks.usual"]
    selection = ("--select", "group:tile_xla", "--partition-range", "train...test")
    runs: dict[str, list[Cost]] = defaultdict(list)
    released = first_release(work)
    for _ in range(repeats):
        runs["usual"].append(measure(*usual, source, fresh(work / "usual")))
        fresh(work / "usual")
        (home := fresh(work / "home")).mkdir()
        (home / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
        runs["dagster"].append(
            measure(
                *(
                    "-m",
                    "dagster",
                    "asset",
                    "materialize",
                    "-m",
                    "tile_assets.definitions",
                    *selection,
                ),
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
        runs["released sample"].append(released(*sample))
        for name, only in (("sample", ()), ("tile", ("--collection", "tile_xla"))):
            runs[name].append(
                cli("build", "--source", SAMPLE, "--out", fresh(work / "small"), *only)
            )
        runs["help"].append(cli("--help"))
        runs["import"].append(measure("-c", "import tile_assets"))
    cost = {name: typical(costs) for name, costs in runs.items()}

    def row(title: str, name: str, remark: str = "") -> tuple[str, ...]:
        return title, f"{cost[name].seconds:.2f}", f"{cost[name].peak:,.0f} MB", remark

    def ratio(first: str, second: str) -> str:
        return f"{cost[first].seconds / cost[second].seconds:.2f} times"

    def more(first: str, second: str) -> str:
        return f"{cost[first].seconds - cost[second].seconds:+.2f} s"

    rows = [
        row("The usual method", "usual"),
        row(
            f"Cold `build`, on {RELEASED}",
            "released cold",
            f"{ratio('usual', 'released cold')} as fast",
        ),
        row("Cold `build`", "cold", f"{ratio('usual', 'cold')} as fast"),
        row("Cold `dagster asset materialize`", "dagster", f"{ratio('usual', 'dagster')} as fast"),
        row(f"Cold `build` of `data/sample`, on {RELEASED}", "released sample"),
        row(
            "Cold `build` of `data/sample`",
            "sample",
            f"{ratio('sample', 'released sample')} as long",
        ),
        row("The same, tile alone", "tile"),
        row(f"Nothing changed, on {RELEASED}", "released same"),
        row(
            f"One file changed, on {RELEASED}",
            "released one",
            more("released one", "released same"),
        ),
        row("Nothing changed", "same"),
        row("One file changed", "one", more("one", "same")),
        row("`tile-assets --help`", "help"),
        row("`import tile_assets`", "import"),
    ]
    files = list(source.rglob("*.npz"))
    return (
        f"{len(files):,} npz files of {megabytes(files):.0f} MB gave "
        f"{megabytes(out.glob('tile_xla/*/*/*.parquet')):.0f} MB of tables.\n\n"
        + markdown(("Case", "Seconds", "Peak memory", "Compared"), rows)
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
