"""Builds of very large layout files."""

import os
import shutil
from pathlib import Path

from benchmarks.building import fresh
from benchmarks.corpus import write_layout
from benchmarks.measure import Cost, cli, markdown, measure, megabytes, typical

_LOAD = "import sys, numpy; numpy.load(sys.argv[1])['node_config_feat']"


def compare(big: Path | None, work: Path, repeats: int) -> str:
    def folder(name: str) -> Path:
        return work / name / "layout" / "nlp" / "default" / "train"

    def build(name: str, *flags: str) -> Cost:
        return cli("build", "--source", work / name, "--out", fresh(work / "layouts"), *flags)

    for name in ("one", "four", "tiny", "quarter"):
        fresh(work / name)
        folder(name).mkdir(parents=True)
    path = folder("one") / "big.npz"
    shutil.copy(big, path) if big else write_layout(path, 42_500)
    for copy in range(4):
        os.link(path, folder("four") / f"big{copy}.npz")
    write_layout(folder("tiny") / "tiny.npz", 2, 20, 2)
    write_layout(folder("quarter") / "quarter.npz", 10_600)

    turns = [(measure("-c", _LOAD, path), build("tiny"), build("one")) for _ in range(repeats)]
    tables = megabytes((work / "layouts").glob("layout*/*/*/*.parquet"))
    load, start_up, one = (typical(costs) for costs in zip(*turns, strict=True))
    costs = {
        "`np.load` of the array": load,
        "Start-up: `build` of a tiny file": start_up,
        "`build` of the file": one,
        "`build` of a file with a quarter of the configs": build("quarter"),
        "`build` of four copies": build("four"),
        "`build --memory 500MB` of four copies": build("four", "--memory", "500MB"),
    }
    rows = [(name, f"{cost.seconds:.1f}", f"{cost.peak:,.0f} MB") for name, cost in costs.items()]
    return (
        f"An npz file of {megabytes([path]):.1f} MB gave {tables:.1f} MB of tables.\n\n"
        + markdown(("Case", "Seconds", "Peak memory"), rows)
    )
