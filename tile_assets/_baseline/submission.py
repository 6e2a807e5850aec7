"""The file that the Kaggle competition asks for."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tile_assets._baseline.model import Baseline, trainable
from tile_assets._errors import TileAssetsError, plural
from tile_assets._files import replacing
from tile_assets._kinds import kind_of
from tile_assets._schema.collections import OFFICIAL, Collection
from tile_assets._store.snapshot import Snapshot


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


def submittable(snapshot: Snapshot) -> list[str]:
    names = [name for name in trainable(snapshot) if "test" in snapshot.splits(name, "config")]
    if not names:
        raise TileAssetsError(
            f"No collection in {snapshot.root} has both train and test built, so there is nothing "
            "to submit. Run `tile-assets build` on a source that has them."
        )
    return [name for name in names if name in OFFICIAL] or names  # Kaggle knows no others.


def write_submission(snapshot: Snapshot, path: Path) -> Submission:
    graphs = dict.fromkeys(submittable(snapshot), 0)
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("ID", "TopConfigs"))
        for name in graphs:
            for file_id, predictions in Baseline(snapshot, name).predicted("test"):
                # Ties fall by lot, as they do in the scores that we report.
                lots = np.random.PCG64(0).random_raw(len(predictions))
                best = np.lexsort((lots, predictions.to_numpy()))[: kind_of(name).configs_submitted]
                writer.writerow(
                    (Collection(name).submission_prefix + file_id, ";".join(map(str, best)))
                )
                graphs[name] += 1
    return Submission(path, graphs, [name for name in OFFICIAL if name not in graphs])
