"""The file that the Kaggle competition asks for."""

from __future__ import annotations  # So that `help` shows them as they are written.

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from tile_assets._src.errors import TileAssetsError, plural
from tile_assets._src.evaluation.matching import by_collection, matched, measured_files
from tile_assets._src.evaluation.predictions import Predictions, read_predictions
from tile_assets._src.kinds import kind_of
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.read.selection import select
from tile_assets._src.schema.collections import OFFICIAL, Collection, in_order
from tile_assets._src.storage.uri import Location, StoragePath, resolve_uri, writing_result
from tile_assets._src.utils.numbers import Floats


@dataclass(frozen=True, repr=False)
class Submission:
    path: StoragePath
    graphs: dict[str, int]
    """How many it has of each collection."""
    lacking: list[str]
    """The official collections that it has none of."""
    _is_synthetic: bool
    _partly_ranked: int

    def __repr__(self) -> str:
        noun = "synthetic graph" if self._is_synthetic else "graph"
        graphs = plural(sum(self.graphs.values()), noun)
        wrote = f"Wrote {self.path}: {graphs} of {', '.join(self.graphs)}."
        lacks = f"\nIt lacks {', '.join(self.lacking)}, which Kaggle asks for too."
        partly = (
            f"\nNote: {plural(self._partly_ranked, 'graph')} had predictions for only some "
            "configs, so the best may be among the others."
        )
        return wrote + partly * bool(self._partly_ranked) + lacks * bool(self.lacking)


def write_submission(
    predictions: Predictions | Sequence[Predictions],
    path: Location,
    collection: str | None = None,
    out: Location | None = None,
    *,
    snapshot: int | str | None = None,
) -> Submission:
    """Write any model's predictions as a submission, if they cover their collections' test split.

    `predictions` is what `score` takes, or a list of those. `collection` is needed only where
    they have no such column, and their ids are in several.
    """
    opened, target = open_snapshot(out, snapshot), resolve_uri(path)
    if target.is_dir():
        raise TileAssetsError(f"{target} is a folder. Name a file, such as submission.csv.")
    parts: dict[str, list[pl.DataFrame]] = {}
    for each in (predictions or [None]) if isinstance(predictions, list | tuple) else [predictions]:
        if isinstance(each, str | Path) and resolve_uri(each).resolve() == target.resolve():
            raise TileAssetsError(f"{target} holds the predictions. Write to another file.")
        rows = read_predictions(each, opened.collections)
        for name, own in by_collection(opened, rows, "test", collection):
            parts.setdefault(name, []).append(own)
    rankings = {}
    for name in in_order(*parts):
        files = measured_files(select(opened, [name], "test", None, "config"))
        rankings[name] = matched(pl.concat(parts[name]), name, "test", files, dict.fromkeys(files))
    with writing_result(target) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("ID", "TopConfigs"))
        for name, graphs in rankings.items():
            prefix, most = Collection(name).submission_prefix, kind_of(name).configs_submitted
            writer.writerows((prefix + n, _best(each, most)) for n, each in graphs.items())
    counts = {name: len(graphs) for name, graphs in rankings.items()}
    lacking = [name for name in OFFICIAL if name not in counts]
    partly = sum(np.isnan(each).any() for graphs in rankings.values() for each in graphs.values())
    return Submission(target, counts, lacking, opened.is_synthetic, int(partly))


def _best(predictions: Floats, most: int | None) -> str:
    """Return the best configs.

    Ties are broken at random with a fixed seed, as the scores assume.
    """
    order = np.lexsort((np.random.PCG64(0).random_raw(len(predictions)), predictions))
    return ";".join(map(str, order[~np.isnan(predictions[order])][:most]))
