"""A small input for a user's feature, stored with the rows that the feature gave for it.

No fingerprint sees everything that a feature reads, so each build runs it on its sample again.
"""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import polars as pl

from tile_assets._src.build.fingerprint import Fingerprint
from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.snapshots.manifest import to_json_bytes
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.tables.feature_calls import FeatureFault, inputs_of, run_feature
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import Table
from tile_assets._src.utils.hashing import digest

MOST_FILES, MOST_CONFIGS = 8, 128
_MOST_CHOICES = 257
"""One more than a byte can number, so that the sample shows if `choices` has wider ids."""

_SINGLE_PRECISION = {"rtol": 1e-4, "atol": 1e-6}
_DOUBLE_PRECISION = {"rtol": 1e-5, "atol": 1e-12}
"""The differences that count as rounding. The tables are float32, whatever a feature returns."""


@dataclass(frozen=True)
class Sample:
    fingerprint: Fingerprint
    file_ids: Sequence[str] = ()
    frames: Mapping[str, str] = field(default_factory=dict)
    """The feature's inputs, and its own rows, by table. Empty if it cannot run on a sample."""

    @classmethod
    def load(cls, storage: Storage, feature: str, version: str, kind: str) -> Self | None:
        """Return the sample of one version of a feature, unless it is absent or damaged."""
        try:
            content, checksum = json.loads(storage.get(_key(feature, version, kind)) or "")
            return cls(**content) if digest(content) == checksum else None
        except (ValueError, TypeError):
            return None

    def save(self, storage: Storage, feature: Table, kind: str) -> None:
        content = to_json_bytes([vars(self), digest(vars(self))])
        storage.put(_key(feature.name, feature.version, kind), content)

    def is_reproduced_by(self, feature: Table) -> bool:
        if not self.frames:
            return True
        frames = {name: _decode(text) for name, text in self.frames.items()}
        expected = frames.pop(feature.name)
        return not differing_columns(feature, expected, _try(feature, frames))


def choose_files(feature: Table, shard: Shard) -> list[str]:
    """Choose the files that have the most configs without being cut, and then the smallest."""
    if feature.is_curation and shard.split == "test":
        return []
    files, having_rows = shard.files, shard.scan(feature.name).select("file_id").unique().collect()
    usable = sorted(having_rows["file_id"])

    def preference(name: str) -> tuple[bool, int]:
        return files[name].configs > MOST_CONFIGS, abs(files[name].configs - MOST_CONFIGS)

    return sorted(sorted(usable, key=preference)[:MOST_FILES])


def sample_frames(shard: Shard, feature: Table) -> dict[str, str]:
    """Take a sample from a shard that has the feature's rows. Raises if they are not dependable."""
    file_ids, frames = choose_files(feature, shard), {}
    for name, table in inputs_of(shard, feature, file_ids).items():
        if shard.tables[name].per == "config":
            table = table.filter(pl.col("config_id") < MOST_CONFIGS)
        elif shard.tables[name].per == "choice":
            table = table.filter(pl.col("choice_id") < _MOST_CHOICES)
        frames[name] = table.collect()
    rows = _try(feature, frames) if file_ids else None
    if rows is None:  # It may need all of a file's configs.
        return {}
    _require_repeatable(feature, frames, rows)
    if len(file_ids) > 1:
        _require_independent(feature, frames, rows, file_ids)
    takes_configs = any(
        shard.tables[n].per in ("config", "choice") for n in (feature.name, *frames)
    )
    whole = [n for n in file_ids if not takes_configs or shard.files[n].configs <= MOST_CONFIGS]
    built = _of_files(shard.scan(feature.name), whole)
    if columns := differing_columns(feature, built, _of_files(rows, whole)):
        raise _refusal(
            feature,
            f"gives other values of {columns} for a few files than for their whole shard",
            'A file\'s values must not depend on other files, so aggregate with .over("file_id"). '
            "Nor may they depend on the process, as Python's hash() of a text does",
        )
    return {name: _encode(each) for name, each in (frames | {feature.name: rows}).items()}


def _require_repeatable(
    feature: Table, frames: Mapping[str, pl.DataFrame], rows: pl.DataFrame
) -> None:
    if columns := differing_columns(feature, rows, _try(feature, frames)):
        raise _refusal(
            feature,
            f"gave different values of {columns} in two runs on the same rows",
            "If it is random, seed it inside the function, anew for each file. If it takes rows by "
            "their order, sort them first",
        )


def _require_independent(
    feature: Table, frames: Mapping[str, pl.DataFrame], rows: pl.DataFrame, file_ids: Sequence[str]
) -> None:
    for file_id in file_ids:
        alone = _try(feature, {name: _of_files(each, [file_id]) for name, each in frames.items()})
        if columns := differing_columns(feature, _of_files(rows, [file_id]), alone):
            raise _refusal(
                feature,
                f"gives other values of {columns} for {file_id} alone than beside other files",
                "They would change whenever shards are redrawn. Aggregate within each file, as in "
                'pl.col("x").sum().over("file_id"), and seed any random numbers for each file',
            )


def _refusal(feature: Table, what: str, way_out: str) -> TileAssetsError:
    return TileAssetsError(
        f"{feature.title} {what}. {way_out}. No table of this collection was changed."
    )


def _try(feature: Table, frames: Mapping[str, pl.DataFrame]) -> pl.DataFrame | None:
    """Return the feature's rows, or None if it fails."""
    try:
        rows = run_feature(feature, {name: each.lazy() for name, each in frames.items()})
    except FeatureFault:
        return None
    has_keys = set(feature.key) <= set(rows.columns)
    return rows if has_keys else None


def differing_columns(feature: Table, expected: pl.DataFrame, rows: pl.DataFrame | None) -> str:
    """Name the columns that differ by more than rounding. The text is empty if none does."""
    values = [name for name in expected.columns if name not in feature.key]
    if rows is None or len(rows) != len(expected):
        return format_list(values, 3)
    if unshared := set(rows.columns) ^ set(expected.columns):
        return format_list(sorted(unshared), 3)
    expected, rows = expected.sort(feature.key), rows.sort(feature.key)
    return format_list((name for name in values if not _is_close(expected[name], rows[name])), 3)


def _is_close(first: pl.Series, second: pl.Series) -> bool:
    if not (first.dtype.is_float() or second.dtype.is_float()):
        return first.to_list() == second.to_list()
    numbers = (each.cast(pl.Float64, strict=False).to_numpy() for each in (first, second))
    ours, theirs = numbers
    limits = _SINGLE_PRECISION if pl.Float32 in (first.dtype, second.dtype) else _DOUBLE_PRECISION
    # A sum that cancels out keeps the rounding error of its terms, which are of the usual size.
    usual = np.median(np.abs(np.append(ours[np.isfinite(ours)], 0)))
    tolerance = limits["atol"] + limits["rtol"] * usual
    return bool(np.allclose(ours, theirs, limits["rtol"], tolerance, equal_nan=True))


def _of_files(rows: pl.DataFrame | pl.LazyFrame, file_ids: Sequence[str]) -> pl.DataFrame:
    return rows.lazy().filter(pl.col("file_id").is_in(file_ids)).collect()


def _key(feature: str, version: str, kind: str) -> str:
    return f"features/{feature}/{digest(version)}.{kind}.json"


def _encode(rows: pl.DataFrame) -> str:
    buffer = io.BytesIO()
    rows.write_parquet(buffer)
    return base64.b64encode(buffer.getvalue()).decode()


def _decode(text: str) -> pl.DataFrame:
    return pl.read_parquet(io.BytesIO(base64.b64decode(text)))
