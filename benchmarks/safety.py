"""What flushing and verifying cost, each in turns with the same work done without it."""

from collections import defaultdict
from pathlib import Path

from benchmarks.building import fresh
from benchmarks.measure import Cost, cli, markdown, measure, typical

_EPOCH = """
import sys, tile_assets as ta
names = ta.scan("training", "train", out=sys.argv[1]).collect_schema().names()
options = {"columns": {"x": names[3:], "y": "label"}}
if sys.argv[2] == "verified":
    batches = ta.Batches.from_table(out=sys.argv[1], **options)
else:
    batches = ta.Batches(sys.argv[1] + "/tile_xla/training/split=train", **options)
sum(1 for _ in batches)
"""


def compare(corpus: Path, work: Path, repeats: int) -> str:
    (patch := fresh(work / "patch")).mkdir()
    (patch / "sitecustomize.py").write_text("import os\nos.fsync = lambda descriptor: None\n")
    out, runs = work / "safety", defaultdict[str, list[Cost]](list)
    build = ("-m", "tile_assets", "build", "--source", corpus, "--out")
    for _ in range(repeats):
        runs["unflushed"].append(measure(*build, fresh(out), PYTHONPATH=patch))
        runs["flushed"].append(measure(*build, fresh(out)))
        for name in ("plain", "verified"):
            runs[name].append(measure("-c", _EPOCH, out, name))
        runs["status"].append(cli("status", "--out", out))
        runs["verify"].append(cli("status", "--out", out, "--verify"))
    fresh(out)
    pairs = {
        "Flushing, in a cold `build`": ("unflushed", "flushed"),
        "Verifying, in a process that reads one epoch": ("plain", "verified"),
        "`--verify`, in `status`": ("status", "verify"),
    }
    rows = []
    for title, names in pairs.items():
        without, with_it = (typical(runs[name]).seconds for name in names)
        rows.append((title, f"{without:.1f} s", f"{with_it:.1f} s", f"{with_it / without:.2f}"))
    return markdown(("The cost of", "Without", "With", "Ratio"), rows)
