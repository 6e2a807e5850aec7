"""Run benchmarks, and print their results as Markdown."""

import argparse
import os
import platform
import tempfile
from functools import cache
from pathlib import Path

from benchmarks import building, corpus, ranking, safety, streaming
from benchmarks.measure import cli

USUAL = ("build", "layout", "loading", "graphs", "features", "export")
ON_REQUEST = ("safety", "growth", "spark", "planning", "ranking", "buckets", "libraries")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"default: {' '.join(USUAL)}; on request: {' '.join(ON_REQUEST)}")
    add("--corpus", type=Path, help="a folder with tile/xla (default: a synthetic one)")
    add("--baseline", type=Path, help="a script that takes NPZ_ROOT OUT (default: usual.py)")
    add("--big-layout", type=Path, help="a large layout npz file (default: a synthetic one)")
    add("--labelled", type=Path, nargs="+", default=[], help="for ranking; layout takes the first")
    add("--tenfold", type=Path, help="a corpus ten times the size (default: a synthetic one)")
    add("--scale", type=float, default=1, help="the synthetic corpus's size (default: 1)")
    add("--repeats", type=int, default=3, help="runs of each case (default: 3)")
    add("--master", default="local-cluster[2,1,1024]", help="for spark (default: %(default)s)")
    add("--files", type=int, default=10**6, help="for planning (default: %(default)s)")
    add("--work", type=Path, help="where to make the temporary folder, which needs 10 GB")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*USUAL, *ON_REQUEST}:
        parser.error(f"there is no part called {', '.join(unknown)}")
    if "ranking" in arguments.parts and not arguments.labelled:
        parser.error("ranking needs real runtimes: name some layout files with --labelled")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def run(options: argparse.Namespace, work: Path) -> None:
    @cache
    def tile() -> Path:
        return options.corpus or corpus.write_tile(work / "corpus", options.scale)

    parts = options.parts or USUAL
    # Both corpora are written before Polars runs here, since the generator forks.
    if "growth" in parts:
        options.tenfold = options.tenfold or corpus.write_tile(work / "tenfold", 10 * options.scale)
    if set(parts) - {"layout", "planning", "ranking"}:
        tile()
    from benchmarks import buckets, export, features, graphs, libraries, loading, planning

    def tables() -> Path:
        if not (work / "tables").exists():
            cli("build", "--source", tile(), "--out", work / "tables")
        return work / "tables"

    benchmarks = {
        "build": lambda: building.compare(tile(), options.baseline, work, options.repeats),
        "layout": lambda: streaming.compare(
            options.big_layout, next(iter(options.labelled), None), work, options.repeats
        ),
        "loading": lambda: loading.compare(str(tables()), options.repeats),
        "graphs": lambda: graphs.compare(
            tile(), tables(), options.big_layout, work, options.repeats
        ),
        "features": lambda: features.compare(tile(), tables(), options.big_layout, work),
        "export": lambda: export.compare(tables(), options.repeats),
        "safety": lambda: safety.compare(tile(), work, options.repeats),
        "growth": lambda: building.growth(tile(), options.tenfold, work),
        "spark": lambda: building.engines(tile(), options.master, work),
        "planning": lambda: planning.compare(work, options.files),
        "buckets": lambda: buckets.compare(tile(), tables(), work, options.repeats),
        "libraries": lambda: libraries.compare(tile(), tables(), options.repeats),
        "ranking": lambda: ranking.compare(options.labelled, work),
    }
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for part in parts:
        print(f"\n## {part}\n\n{benchmarks[part]()}", flush=True)


if __name__ == "__main__":
    arguments = parse()
    with tempfile.TemporaryDirectory(prefix="tile-assets-bench-", dir=arguments.work) as folder:
        run(arguments, Path(folder))
