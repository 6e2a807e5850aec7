"""What flushing and verifying cost, each in turns with the same work done without it."""

from collections import defaultdict
from itertools import product
from pathlib import Path

from benchmarks.building import fresh
from benchmarks.measure import Cost, cli, markdown, measure, typical

_READ = """
import sys, tile_assets as ta
from tile_assets._src.snapshots.stored_file import StoredFile
out, reader, mode = sys.argv[1:]
if mode == "unverified":
    StoredFile.verified = lambda file: file.path
if reader == "epoch":
    sum(1 for _ in ta.Batches.from_table(out=out))
else:
    ta.scan("config", "train", out=out).head(5).collect()
"""


def compare(corpus: Path, work: Path, repeats: int) -> str:
    (patch := fresh(work / "patch")).mkdir()
    (patch / "sitecustomize.py").write_text("import os\nos.fsync = lambda descriptor: None\n")
    out, runs = work / "safety", defaultdict[str, list[Cost]](list)
    build = ("-m", "tile_assets", "build", "--source", corpus, "--out")
    for _ in range(repeats):
        runs["unflushed"].append(measure(*build, fresh(out), PYTHONPATH=patch))
        runs["flushed"].append(measure(*build, fresh(out)))
        for reader, mode in product(("epoch", "scan"), ("unverified", "verified")):
            runs[f"{mode} {reader}"].append(measure("-c", _READ, out, reader, mode))
        runs["status"].append(cli("status", "--out", out))
        runs["verify"].append(cli("status", "--out", out, "--verify"))
    fresh(out)
    pairs = {
        "Flushing, in a cold `build`": ("unflushed", "flushed"),
        "Verifying, in a process that reads one epoch": ("unverified epoch", "verified epoch"),
        "Verifying, in a process that scans five rows": ("unverified scan", "verified scan"),
        "`--verify`, in `status`": ("status", "verify"),
    }
    rows = []
    for title, names in pairs.items():
        without, with_it = (typical(runs[name]).seconds for name in names)
        rows.append((title, f"{without:.1f} s", f"{with_it:.1f} s", f"{with_it / without:.2f}"))
    return markdown(("The cost of", "Without", "With", "Ratio"), rows)
