"""Records as Examples and back, and the description that holds for all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.tfrecord import example
from tile_assets._src.tfrecord.description import (
    NULLS,
    Feature,
    Shape,
    Type,
    common_shape,
    side_key,
)
from tile_assets._src.tfrecord.tensors import Tensor, Unstorable, to_tensor

Record = dict[str, Any]


@dataclass(frozen=True)
class _Seen:
    """What is known of a feature, and a record that shows it."""

    type: Type | None
    shape: Shape
    notes: frozenset[str]
    where: str

    def __str__(self) -> str:
        return f"{self.type or 'an empty list'} of rank {len(self.shape)}"

    def joined(self, other: "_Seen", name: str) -> "_Seen":
        if len(self.shape) != len(other.shape) or len({self.type, other.type} - {None}) > 1:
            nulls = " A null counts as a float." * (NULLS in self.notes | other.notes)
            raise TileAssetsError(
                f"In {other.where}, the feature {name!r} is {other}, but in {self.where} it is "
                f"{self}.{nulls} Give it one type and one rank in all records."
            )
        typed = self if self.type else other
        shape = common_shape([self.shape, other.shape])
        return _Seen(typed.type, shape, self.notes | other.notes, typed.where)


@dataclass
class Encoder:
    """Encodes records, and checks each against those before it."""

    keep_float64: bool
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    _seen: dict[str, _Seen] = field(default_factory=dict)

    def encode(self, record: Mapping[str, object], where: str) -> bytes:
        if not isinstance(record, Mapping) or not record:
            what = "empty" if isinstance(record, Mapping) else f"a {type(record).__name__}"
            raise TileAssetsError(
                f"Cannot write {where}: it is {what}. Give dicts from feature names to values."
            )
        tensors = {name: self._tensor(name, value, where) for name, value in record.items()}
        self._absorb(
            {name: _Seen(t.type, t.values.shape, t.notes, where) for name, t in tensors.items()}
        )
        try:
            return example.encode(_lists(tensors))
        except example.TooLarge:
            largest = max(tensors, key=lambda name: tensors[name].values.nbytes)
            raise TileAssetsError(
                f"Cannot write {where}: it exceeds the 2 GiB that an Example can hold. Its largest "
                f"array is {largest!r}. Split it into several records."
            ) from None

    def merge(self, other: "Encoder") -> None:
        """Take in what another encoder has seen, as if its records had followed ours."""
        if other._seen:
            self._absorb(other._seen)

    def note(self, name: str, note: str) -> None:
        self._seen[name] = replace(self._seen[name], notes=self._seen[name].notes | {note})

    def features(self) -> dict[str, Feature]:
        features = with_side_keys(
            {
                name: Feature(
                    seen.type or "float32", seen.shape, note=" ".join(sorted(seen.notes)) or None
                )
                for name, seen in self._seen.items()
            }
        )
        return features | {n: _named(n, features, self.names) for n in self.names if features}

    def _tensor(self, name: object, value: object, where: str) -> Tensor:
        try:
            if not isinstance(name, str):
                raise Unstorable("has a name that is not a string. Rename it")
            return to_tensor(value, self.keep_float64)
        except Unstorable as error:
            raise error.at(where, name) from None

    def _absorb(self, seen: dict[str, _Seen]) -> None:
        if not self._seen:
            self._seen = dict(seen)
            self.features()  # Refuses wrong `names` now, not after the last record.
            return
        if odd := seen.keys() ^ self._seen.keys():
            name = min(odd)
            having, lacking = (seen, self._seen) if name in seen else (self._seen, seen)
            raise TileAssetsError(
                f"The feature {name!r} is in {having[name].where}, but not in "
                f"{next(iter(lacking.values())).where}. Give all records the same features."
            )
        for name, new in seen.items():
            old = self._seen[name]
            if (old.type, old.shape, old.notes) != (new.type, new.shape, new.notes):
                self._seen[name] = old.joined(new, name)


def with_side_keys(features: dict[str, Feature]) -> dict[str, Feature]:
    """Return the features, with the keys that `Encoder` stores beside them."""
    return {
        name: replace(
            feature,
            shape_key=side_key(name, "shape", features) if feature.shape else None,
            exact_key=side_key(name, "float64", features) if feature.type == "float64" else None,
        )
        for name, feature in features.items()
    }


def _lists(tensors: dict[str, Tensor]) -> dict[str, example.Flat | None]:
    lists: dict[str, example.Flat | None] = {}
    for name, (type_, values, _) in tensors.items():
        if values.ndim:
            lists[side_key(name, "shape", tensors)] = np.array(values.shape, np.int64)
        if type_ == "float64":
            exact = values.astype("<f8", copy=False).tobytes()
            lists[side_key(name, "float64", tensors)] = np.array([exact], object)
            with np.errstate(over="ignore"):
                values = values.astype(np.float32)
        lists[name] = values.ravel() if type_ else None
    return lists


def _named(name: str, features: dict[str, Feature], names: Mapping[str, Sequence[str]]) -> Feature:
    given = tuple(map(str, names[name]))
    shape = features[name].shape if name in features else None
    if not shape or shape[-1] != len(given) or len(set(given)) < len(given):
        found = "the records have no such feature" if shape is None else f"its shape is {shape}"
        raise TileAssetsError(
            f"names[{name!r}] has {len(set(given))} distinct names, but {found}. "
            "Give one for each position along a feature's last dimension."
        )
    return replace(features[name], names=given)


def restore(lists: dict[str, example.Flat], features: dict[str, Feature]) -> Record:
    """Restore a record's shapes and types. Raises ValueError if it is not as described."""
    record = {}
    for name, feature in features.items():
        try:
            values = lists[name]
            if values.size and feature.exact_key:
                values = np.frombuffer(bytearray(lists[feature.exact_key][0]), "<f8")
            elif feature.type == "string":
                values = np.array([str(item, "utf-8") for item in values], object)
            values = values.astype(numpy_type(feature), copy=False)
            shape: Any = feature.shape if feature.is_fixed else lists[feature.shape_key or ""]
            record[name] = values.reshape(shape)[()]
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"its {name!r} is not as described") from None
    return record


def numpy_type(feature: Feature) -> Any:
    return object if feature.type in ("string", "bytes") else feature.type
