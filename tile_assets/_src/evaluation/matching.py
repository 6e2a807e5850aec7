"""Match predictions to the tables: find their collection, and validate their ids."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from tile_assets._src.errors import Option, TileAssetsError, format_list, plural
from tile_assets._src.kinds import kind_of
from tile_assets._src.kinds.kind import ratios
from tile_assets._src.parquet.arrow_io import file_rows, read_arrow, vector
from tile_assets._src.read.output import curation_of
from tile_assets._src.read.selection import Splits, StoredShard, named_splits, shards_of
from tile_assets._src.schema.collections import SPLITS, TILE_XLA, Collection
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.config import is_implausible
from tile_assets._src.utils.numbers import Flags, Floats, Ints


class Measured(NamedTuple):
    labels: Floats
    runtimes: Ints
    keep: Flags
    """False for the configs that a curation drops."""
    metadata: FileMetadata
    program: str | None

    @property
    def is_scored(self) -> bool:
        return bool(self.keep.any() and self.runtimes[0])

    @property
    def is_implausible(self) -> bool:
        """Whether `plausible_runtimes` has flagged the file, and the kept configs still show it."""
        return self.metadata.implausible and is_implausible(self.runtimes[self.keep])


def measured_files(shards: Sequence[StoredShard]) -> dict[str, Measured]:
    """Return the chosen files that have configs."""
    found: dict[str, Measured] = {}
    for shard in shards:
        kind, metadata, listed = kind_of(shard.collection), shard.metadata(), shard.listed()
        rows = read_arrow(shard.file("config").verified(), ["file_id", *kind.measurements])
        columns = {name: vector(rows[name], np.int64) for name in kind.measurements}
        runtimes, keep = columns["config_runtime"], np.ones(len(rows), bool)
        if curation := curation_of(shard.snapshot, *shard.place):
            keep = vector(read_arrow(shard.file(curation).verified(), ["keep"])["keep"], bool)
        labels = ratios(runtimes, kind.divisors(columns, keep))
        for file_id, at in file_rows(rows).items():
            if file_id in found and shard.has(file_id):
                raise TileAssetsError(
                    f"{file_id} is in several splits, and a prediction does not say which it is "
                    "for. Name one split."
                )
            if shard.has(file_id):
                about = metadata[file_id], listed[file_id]["program"]
                found[file_id] = Measured(labels[at], runtimes[at], keep[at], *about)
    return found


def _spelling(file_id: str) -> str:
    return unicodedata.normalize("NFC", file_id).strip().casefold().removesuffix(".npz")


def proper_ids(given: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Respell each id as the tables spell it, where they have it."""
    exact = dict.fromkeys(known)
    uses = Counter(map(_spelling, exact))
    spellings = {_spelling(name): name for name in exact if uses[_spelling(name)] == 1}
    return {n: n if n in exact else spellings.get(_spelling(n), n) for n in given}


def by_collection(
    snapshot: Snapshot, rows: pl.DataFrame, split: Splits | None, chosen: str | None
) -> Iterator[tuple[str, pl.DataFrame]]:
    """Divide predictions by collection. With no `split`, the ids may be from any split."""
    if rows["collection"].has_nulls():
        name = chosen or _likeliest(snapshot, rows, SPLITS if split is None else split)
        rows = rows.with_columns(pl.col("collection").fill_null(name))
    if chosen and (rows := rows.filter(collection=Collection(chosen).name)).is_empty():
        raise TileAssetsError(
            f"None of the predictions is for {chosen}. Leave out ", Option("collection"), "."
        )
    for (name,), own in rows.partition_by("collection", as_dict=True).items():
        yield Collection(str(name)).name, own


def _likeliest(snapshot: Snapshot, rows: pl.DataFrame, split: Splits) -> str:
    """Return the collection that has the most of these ids."""
    given, matches = set(map(_spelling, rows["file_id"].unique())), {}
    for name in snapshot.collections:
        if splits := [s for s in snapshot.splits(name, "file") if s in named_splits(split)]:
            shards = (shard for s in splits for shard in shards_of(snapshot, name, s))
            matches[name] = len(given & {_spelling(n) for shard in shards for n in shard.listed()})
    most = max(matches.values(), default=0)
    best = [name for name, count in matches.items() if count == most]
    if most and len(best) > 1:
        raise TileAssetsError(
            f"These file ids occur in {' and '.join(best)}. Choose one with ",
            Option("collection"),
            ", or add a collection column.",
        )
    return best[0] if best else TILE_XLA


def matched(
    rows: pl.DataFrame,
    collection: str,
    place: str,
    files: Mapping[str, Measured],
    needed: Mapping[str, Ints | None],
    *,
    others_allowed: bool = False,
) -> dict[str, Floats]:
    """Return each needed file's predictions in config order, with NaN where there is none.

    `needed` has the configs that must be predicted, or None to leave that to the kind. One error
    names everything that is wrong.
    """
    proper, unknown, repeated, short = proper_ids(rows["file_id"].unique(), files), [], [], []
    rows = rows.select(pl.col("file_id").replace(proper), "config_id", "prediction", "padding")
    graphs = {str(n): group for (n,), group in rows.partition_by("file_id", as_dict=True).items()}
    needs_all, found = kind_of(collection).configs_submitted is None, {}
    for name in graphs.keys() & (needed if others_allowed else files).keys():
        count = len(files[name].runtimes)
        if (~graphs[name]["padding"]).sum() == count:  # Only a whole ranking is ever padded.
            graphs[name] = graphs[name].filter(padding=False)
        ids = graphs[name]["config_id"].to_numpy()
        is_known = (ids >= 0) & (ids < count)
        unknown += [f"{name} config {config}" for config in np.unique(ids[~is_known])]
        repeated += [f"{name} config {c}" for c in np.flatnonzero(np.bincount(ids[is_known]) > 1)]
        if name in needed:
            found[name] = predictions = np.full(count, np.nan)
            predictions[ids[is_known]] = graphs[name]["prediction"].to_numpy()[is_known]
            listed, keep = needed[name], files[name].keep
            is_missing = np.isnan(predictions[keep if listed is None else listed])
            if is_missing.any() if needs_all or listed is not None else is_missing.all():
                short.append(name)
    strays = [] if others_allowed else [name for name in graphs if name not in files]
    faults = (
        ("graph", f" not in {place}" + " (is that the right split?)" * (place != "test"), strays),
        ("graph", " missing", [name for name in needed if name not in graphs]),
        ("unknown config id", "", sorted(unknown)),
        ("repeated config id", "", sorted(repeated)),
        ("graph", " ranked only in part", sorted(short)),
    )
    if lines := [
        f"\n  {plural(len(names), noun)}{fault}: {format_list(names)}"
        for noun, fault, names in faults
        if names
    ]:
        raise TileAssetsError(
            f"The predictions do not fit {collection} {place}:{''.join(lines)}\nPredict each "
            'graph\'s configs once. scan("examples") has them all, and so has '
            "GraphBatches(every_config=True), without dedupe and over all its ranks."
        )
    return {name: found[name] for name in needed}
