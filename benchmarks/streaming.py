"""Builds of very large layout files."""

import os
import shutil
from pathlib import Path

from benchmarks.building import RELEASED, fresh, released_cli
from benchmarks.corpus import write_layout
from benchmarks.measure import Cost, cli, markdown, measure, megabytes, typical

_LOAD = """
import pathlib, sys, numpy
for path in pathlib.Path(sys.argv[1]).rglob("*.npz"):
    dict(numpy.load(path))
"""


def compare(big: Path | None, labelled: Path | None, work: Path, repeats: int) -> str:
    def link(original: Path, name: str, collection: str, copies: int) -> None:
        (folder := work / name / "layout" / collection / "train").mkdir(parents=True)
        for copy in range(copies):
            os.link(original, folder / f"copy{copy}.npz")

    def build(name: str, *flags: str) -> Cost:
        return cli("build", "--source", work / name, "--out", fresh(work / "layouts"), *flags)

    large, small = work / "large.npz", work / "small.npz"
    shutil.copy(big, large) if big else write_layout(large, 42_500)
    shutil.copy(labelled, small) if labelled else write_layout(small, 47_700, 372, 26)
    link(large, "one", "nlp/default", 1)
    link(large, "whole", "nlp/default", 4)
    link(small, "whole", "xla/default", 60)
    turns = [(measure("-c", _LOAD, work / "whole"), build("whole")) for _ in range(repeats)]
    tables = megabytes((work / "layouts").glob("layout*/*/*/*.parquet"))
    load, whole = (typical(costs) for costs in zip(*turns, strict=True))
    costs = {
        "`np.load` of every array": load,
        f"`build`, on {RELEASED}": released_cli(work)(
            "build", "--source", work / "whole", "--out", fresh(work / "layouts")
        ),
        "`build`": whole,
        "`build --memory 600MB`": build("whole", "--memory", "600MB"),
        "`build --feature layout_costs`": build("whole", "--feature", "layout_costs"),
    }
    rows = [
        (name, f"{cost.seconds:.1f}", f"{cost.peak:,.0f} MB", f"{load.seconds / cost.seconds:.2f}")
        for name, cost in costs.items()
    ]
    one = build("one")
    rows.append(("`build` of one large file", f"{one.seconds:.1f}", f"{one.peak:,.0f} MB", ""))
    return (
        f"{megabytes((work / 'whole').rglob('*.npz')):.0f} MB of npz files gave {tables:.0f} MB of "
        "tables.\n\n" + markdown(("Case", "Seconds", "Peak memory", "Times as fast"), rows)
    )
