"""The driver's own cost for a very large source: python -m benchmarks.planning FOLDER CASE

Listing, planning and committing are the real code on real directory entries. The executors are
stood in for, since they are not what is measured: each task is answered at once with tiny files.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.building import fresh
from benchmarks.measure import markdown, measure
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.run import build_collection
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.status import split_statuses
from tile_assets._src.build.task import ShardResult
from tile_assets._src.options import Options
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.manifest import Part, identities, to_json_bytes
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import files_identity
from tile_assets._src.utils.hashing import digest

_CASES = {
    "plan": "Plan a first build",
    "build": "Plan and commit a first build",
    "replan": "Plan again, with nothing changed",
}


class InstantExecutors:
    def prepare(self, readable, writable, code=()):
        """They see everything."""

    def map(self, function, tasks, memory=None):
        for task in tasks:
            yield task, self._answer(function.args[0], task)

    def _answer(self, writer, task):
        usual = (None, 36, 37, 1900, 1800, True)
        files = {
            f.file_id: FileMetadata(
                f"sha256:{digest(f.name):0>64}", f.size, *usual, digest(f.name)[:20], 1 << 100
            )
            for f in task.read
        }
        data = writer.add(lambda path: path.write_text(task.shard), ".parquet")
        facts = writer.add(lambda path: path.write_bytes(to_json_bytes(files)), ".json")
        parts, tables = dict(task.parts), tables_of(task.kind)
        for table in map(tables.get, task.make):
            inputs = identities(part for name in table.inputs for part in parts[name])
            key = table.key_for(task.settings, inputs or files_identity(files))
            parts[table.name] = [Part(key, 0, data, facts if table.name == "file" else None)]
        return ShardResult({name: parts[name][0] for name in task.make}, files)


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
    options = Options(folder / "source", folder / "out")
    pipeline = replace(Pipeline.open(options), engine=InstantExecutors())
    if case == "build":
        build_collection(pipeline, "tile_xla", ["train"], Scope())
    elif next(split_statuses(pipeline, pipeline.store.latest())).plan.is_stale != (case == "plan"):
        raise SystemExit("The plan is not the expected one.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
