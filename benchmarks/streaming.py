"""Builds of very large layout files."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.building import RELEASED, fresh, released_cli
from benchmarks.corpus import write_layout
from benchmarks.measure import Cost, cli, markdown, measure, megabytes, typical

_HAS_PSS = sys.platform == "linux"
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

    def build(name: str, *flags: str, command: Callable[..., Cost] = cli, **options: bool) -> Cost:
        out = fresh(work / "layouts")
        cost = command("build", "--source", work / name, "--out", out, *flags, **options)
        sizes[name, command is cli, flags] = megabytes(out.glob("layout*/*/*/*.parquet"))
        return cost

    large, small, sizes = work / "large.npz", work / "small.npz", {}
    shutil.copy(big, large) if big else write_layout(large, 42_500)
    shutil.copy(labelled, small) if labelled else write_layout(small, 47_700, 372, 26)
    link(large, "large", "nlp/default", 8)
    link(large, "mixed", "nlp/default", 4)
    link(small, "mixed", "xla/default", 60)
    released, rows = released_cli(work), []
    for name, extra in (("large", ("--feature", "layout_costs")), ("mixed", ("--memory", "600MB"))):
        cases = {
            "`np.load` of every array": (partial(measure, "-c", _LOAD, work / name), None),
            f"`build`, on {RELEASED}": (partial(build, name, command=released), (name, False, ())),
            "`build`": (partial(build, name), (name, True, ())),
            f"`build {' '.join(extra)}`": (partial(build, name, *extra), (name, True, extra)),
        }
        turns = [[run() for run, _ in cases.values()] for _ in range(repeats)]
        costs = [typical(each) for each in zip(*turns, strict=True)]
        for (case, (run, key)), cost in zip(cases.items(), costs, strict=True):
            # In a run of its own, since asking for PSS slows a process down.
            memory = run(is_pss_wanted=True).shared_peak if key and _HAS_PSS else cost.peak
            speed = costs[0].seconds / cost.seconds
            size = f"{sizes[key]:,.0f} MB" if key else ""
            rows.append(
                (name, case, f"{cost.seconds:.1f}", f"{speed:.2f}", f"{memory:,.0f} MB", size)
            )
    return markdown(("Source", "Case", "Seconds", "Times as fast", "Peak memory", "Tables"), rows)
