"""The driver's own cost for a very large source: python -m benchmarks.planning FOLDER CASE

Listing, planning and publishing are the real code on real directory entries. The executors are
stood in for, since they are not what is measured: each task is answered at once with empty files.
"""

import os
import sys
import uuid
from dataclasses import replace
from pathlib import Path

from benchmarks.building import fresh
from benchmarks.measure import markdown, measure
from tile_assets._pipeline.base_plan import Scope
from tile_assets._pipeline.convert import Converted, ConvertTask, base_key
from tile_assets._pipeline.refresh import refresh
from tile_assets._pipeline.stages import STAGES
from tile_assets._pipeline.survey import survey
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import TILE
from tile_assets._schema.tables import BASE
from tile_assets._sources.fingerprint import digest
from tile_assets._store.manifest import FileRecord, PartRecord, ShardRecord

_CASES = {
    "plan": "Plan a first build",
    "build": "Plan and publish a first build, every stage",
    "replan": "Plan again, with nothing changed",
}


class InstantExecutors:
    def prepare(self, readable, writable):
        """They see everything."""

    def map(self, function, tasks, memory=None):
        for task in tasks:
            if isinstance(task, ConvertTask):
                files = {
                    file.file_id: FileRecord(
                        f"sha256:{digest(file.file_id):0>64}",
                        file.signature,
                        file.size,
                        None,
                        36,
                        37,
                        1900,
                        1800,
                        True,
                        digest(file.name)[:20],
                        1 << 100,
                    )
                    for file in task.read
                }
                parts = {table: self._part(task.scratch) for table in BASE}
                yield (
                    task,
                    Converted(ShardRecord(base_key(task.code, files), task.code, {}, parts, files)),
                )
            else:
                moments = "0" * 14_000 if task.table == "training" else "{}"  # The usual size.
                yield (
                    task,
                    replace(
                        task.record, parts={task.table: self._part(task.scratch)}, moments=moments
                    ),
                )

    def _part(self, scratch):
        (scratch / (name := uuid.uuid4().hex)).touch()
        return PartRecord(name, "sha256:" + "0" * 64, 0, 0)


def compare(work: Path, files: int) -> str:
    folder = fresh(work / "planning") / "source" / "tile" / "xla" / "train"
    folder.mkdir(parents=True)
    for index in range(files):
        if index % 50_000 == 0:  # File systems limit the links to one file.
            (original := work / "planning" / f"original{index}").write_bytes(bytes(30_000))
        os.link(original, folder / f"program{index % 997}.2x2.fp32_{digest(index)[:16]}.npz")
    costs = {
        title: measure("-m", "benchmarks.planning", work / "planning", case)
        for case, title in _CASES.items()
    }
    fresh(work / "planning")
    rows = [(title, f"{cost.seconds:.1f}", f"{cost.peak:,.0f} MB") for title, cost in costs.items()]
    return markdown((f"The driver, for {files:,} files", "Seconds", "Peak memory"), rows)


def main(folder: Path, case: str) -> None:
    warehouse = replace(
        Warehouse.open(folder / "source", folder / "out"), engine=InstantExecutors()
    )
    if case == "build":
        for stage in STAGES.values():
            refresh(warehouse, TILE, stage, ["train"])
    elif survey(warehouse, scope=Scope())[0].stale != (case == "plan"):
        raise SystemExit("The plan is not the expected one.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
