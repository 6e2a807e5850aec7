"""The file that the Kaggle competition asks for."""

import csv
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tile_assets._errors import TileAssetsError, plural
from tile_assets._model.workbench import Workbench, trainable
from tile_assets._schema.collections import COLLECTIONS
from tile_assets._store import disk
from tile_assets._store.output import Output

_TILE_CONFIGS = 5


@dataclass(frozen=True)
class Submission:
    path: Path
    graphs: dict[str, int]
    """By collection."""
    lacking: list[str]

    def summary(self, synthetic: bool) -> str:
        graphs = plural(sum(self.graphs.values()), "synthetic graph" if synthetic else "graph")
        wrote = f"Wrote {self.path}: {graphs} of {', '.join(self.graphs)}."
        lacks = f"\nIt lacks {', '.join(self.lacking)}: build their train and test to add them."
        return wrote + lacks * bool(self.lacking)


def submittable(output: Output) -> list[str]:
    names = [name for name in trainable(output) if "test" in output.built_splits(name, "config")]
    if not names:
        raise TileAssetsError(
            f"No collection in {output.root} has both train and test built, so there is nothing "
            "to submit. Run `tile-assets build` on a source that has them."
        )
    return names


def write_submission(output: Output, path: Path) -> Submission:
    graphs = dict.fromkeys(submittable(output), 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(("ID", "TopConfigs"))
            for name in graphs:
                collection = COLLECTIONS[name]
                for file_id, predictions in Workbench(output, collection).predicted("test"):
                    # Ties fall by lot, as they do in the scores that we report.
                    lots = np.random.PCG64(0).random_raw(len(predictions))
                    order = np.lexsort((lots, predictions.to_numpy()))
                    best = order[:_TILE_CONFIGS] if collection.kind == "tile" else order
                    writer.writerow(
                        (collection.submission_prefix + file_id, ";".join(map(str, best)))
                    )
                    graphs[name] += 1
        disk.move(draft, path)
    finally:
        disk.remove(draft)
    return Submission(path, graphs, [name for name in COLLECTIONS if name not in graphs])
