"""`<split>_feature_desc.json`: what the shards beside it hold. It is written last."""

import json
import re
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.uri import StoragePath

SUFFIX = "_feature_desc.json"
_FORMAT, _VERSION = "tile-assets-tfrecord", 1

Type = Literal["float32", "float64", "int64", "bool", "string", "bytes"]
Shape = tuple[int | None, ...]

STORED_AS: dict[Type, str] = {
    "float32": "float_list",
    "float64": "float_list",
    "int64": "int64_list",
    "bool": "int64_list",
    "string": "bytes_list",
    "bytes": "bytes_list",
}
ROUNDED = "float64 values are rounded to the nearest float32."
KEPT = (
    "The float_list holds the nearest float32. The exact float64 values are under exact_key, "
    "as one little-endian byte string."
)
NULLS = "A null is stored as NaN."


class NewerFormat(TileAssetsError):
    """The description cannot be understood, so its files must not be replaced."""


@dataclass(frozen=True)
class Feature:
    """One feature, over all the records."""

    type: Type
    shape: Shape
    """None for each dimension that varies."""
    names: tuple[str, ...] | None = None
    """The name of each position along the last dimension."""
    note: str | None = None
    """How values that an Example cannot hold were stored."""
    shape_key: str | None = None
    """The Example's key for each record's shape."""
    exact_key: str | None = None
    """The Example's key for the exact values of a float64."""

    @property
    def is_fixed(self) -> bool:
        """Whether every record has it in the same shape."""
        return None not in self.shape


@dataclass(frozen=True)
class RecordFile:
    file: str
    records: int
    bytes: int
    digest: str
    """Equal digests mean equal files."""


@dataclass(frozen=True)
class Description:
    features: dict[str, Feature]
    shards: tuple[RecordFile, ...]
    compression: str | None
    source: dict[str, Any] | None
    """The tables and settings of an export. None for records that were passed to `write`."""

    @property
    def records(self) -> int:
        return sum(shard.records for shard in self.shards)

    @property
    def feature_versions(self) -> dict[str, str]:
        """For an export, the version of each feature that its records have columns of."""
        return dict((self.source or {}).get("feature_versions", {}))

    def to_json(self) -> str:
        features = {
            name: {
                "type": feature.type,
                "stored_as": STORED_AS[feature.type],
                "fixed": feature.is_fixed,
                **{key: value for key, value in asdict(feature).items() if value is not None},
            }
            for name, feature in self.features.items()
        }
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "records": self.records,
            "compression": self.compression,
            "source": self.source,
            "features": features,
            "shards": [asdict(shard) for shard in self.shards],
        }
        return json.dumps(content, indent=2) + "\n"


def load_description(path: StoragePath) -> Description:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != _FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] > _VERSION:
            raise NewerFormat(
                f"{path} has format version {content['version']}, and this tile-assets reads up "
                f"to {_VERSION}. Upgrade tile-assets."
            )
        features = {name: _feature(entry) for name, entry in content["features"].items()}
        shards = tuple(RecordFile(**entry) for entry in content["shards"])
        pattern = shard_pattern(path.name.removesuffix(SUFFIX))
        if odd := [shard.file for shard in shards if not pattern.fullmatch(shard.file)]:
            raise ValueError(f"{odd[0]!r} is not a shard of this split")
        return Description(features, shards, content["compression"], content["source"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TileAssetsError(
            f"{path} is damaged, or tile-assets did not write it ({type(error).__name__}: "
            f"{error}). Write the records again, or read the shards by a pattern such as "
            "'*.tfrecord'."
        ) from None


def _feature(entry: dict[str, Any]) -> Feature:
    if entry["type"] not in STORED_AS:
        raise ValueError(f"there is no type {entry['type']!r}")
    names = tuple(entry["names"]) if "names" in entry else None
    optional = {key: entry.get(key) for key in ("note", "shape_key", "exact_key")}
    return Feature(entry["type"], tuple(entry["shape"]), names, **optional)


def shard_name(split: str, index: int) -> str:
    return f"{split}_{index:05}.tfrecord"


def shard_pattern(split: str) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(split)}_\d+\.tfrecord")


def side_key(name: str, purpose: Literal["shape", "float64"], taken: Container[str]) -> str:
    """Return a key for data about a feature, which is never the name of another feature."""
    key = f"{name}/{purpose}"
    while key in taken:
        key += "_"
    return key


def common_shape(shapes: Iterable[Shape]) -> Shape:
    """Return the shape that covers all of these, which have one rank."""
    return tuple(s[0] if len(set(s)) == 1 else None for s in zip(*shapes, strict=True))
