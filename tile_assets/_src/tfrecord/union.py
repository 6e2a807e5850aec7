"""The features that a record has when several collections are mixed or chained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.tfrecord.description import Feature, common_shape
from tile_assets._src.tfrecord.folders import RecordSource


@dataclass(frozen=True)
class Fit:
    """How one collection's record becomes a record of the mix."""

    dummies: dict[str, Feature]
    columns: dict[str, list[int]]
    """For each position of a named vector, its index in this source. Past the end means 0."""
    multipliers: dict[str, float]


def multiplier(source: RecordSource) -> str:
    return f"{source.name}_loss_multiplier"


def dummy_shape(feature: Feature) -> tuple[int, ...]:
    return tuple(size or 0 for size in feature.shape)


def mixed_features(sources: Sequence[RecordSource]) -> dict[str, Feature]:
    features = {name: _common(name, owners) for name, owners in _owners(sources).items()}
    return _with_multipliers(features, sources)


def fit(source: RecordSource, sources: Sequence[RecordSource], features: dict[str, Feature]) -> Fit:
    own = source.description.features
    multipliers = {multiplier(other): float(other is source) for other in sources}
    dummies = {name: f for name, f in features.items() if name not in own.keys() | multipliers}
    columns = {}
    for name, feature in own.items():
        wanted = features[name].names
        if feature.names and wanted and feature.names != wanted:
            position = {column: index for index, column in enumerate(feature.names)}
            columns[name] = [position.get(column, len(position)) for column in wanted]
    return Fit(dummies, columns, multipliers)


def chained_features(
    sources: Sequence[RecordSource], keys: Sequence[str] | None
) -> tuple[dict[str, Feature], list[dict[str, str]]]:
    """Return the features, and each source's names in the chained record.

    A name that several sources map to must have equal values. None makes every shared name a key.
    """
    if len({source.description.records for source in sources}) > 1:
        counts = ", ".join(f"{s.name} has {s.description.records:,}" for s in sources)
        raise TileAssetsError(
            f"Chained collections must share their examples, but {counts} records. "
            "Leave out `chain` to mix them."
        )
    owners = _owners(sources)
    for key in keys or ():
        if len(owners.get(key, ())) < len(sources):
            raise TileAssetsError(f"Cannot chain on {key!r}. Name features that all of them have.")

    features: dict[str, Feature] = {}
    renames: dict[str, dict[str, str]] = {source.name: {} for source in sources}
    for name, having in owners.items():
        if len(having) == 1 or keys is None or name in keys:
            groups = {name: having}
        else:
            groups = {f"{source.name}_{name}": [source] for source in having}
        for new_name, group in groups.items():
            _add(features, new_name, _common(name, group, align=False))
            for source in group:
                renames[source.name][name] = new_name
    return _with_multipliers(features, sources), list(renames.values())


def _owners(sources: Sequence[RecordSource]) -> dict[str, list[RecordSource]]:
    owners: dict[str, list[RecordSource]] = {}
    for source in sources:
        for name in source.description.features:
            owners.setdefault(name, []).append(source)
    return owners


def _common(name: str, owners: Sequence[RecordSource], align: bool = True) -> Feature:
    first, *_ = versions = [owner.description.features[name] for owner in owners]
    for owner, other in zip(owners, versions, strict=True):
        if (other.type, len(other.shape)) != (first.type, len(first.shape)):
            raise TileAssetsError(
                f"The feature {name!r} is {first.type} of rank {len(first.shape)} in "
                f"{owners[0].name}, but {other.type} of rank {len(other.shape)} in {owner.name}. "
                "Write them with one type and rank, or under different names."
            )
    shape = common_shape(version.shape for version in versions)
    names = first.names if all(version.names == first.names for version in versions) else None
    if align and all(version.names for version in versions):
        names = tuple(dict.fromkeys(n for version in versions for n in version.names or ()))
        shape = (*shape[:-1], len(names))
    return replace(first, shape=shape, names=names, shape_key=None, exact_key=None)


def _with_multipliers(
    features: dict[str, Feature], sources: Sequence[RecordSource]
) -> dict[str, Feature]:
    for source in sources:
        _add(features, multiplier(source), Feature("float32", ()))
    return features


def _add(features: dict[str, Feature], name: str, feature: Feature) -> None:
    if name in features:
        raise TileAssetsError(
            f"Two features would be named {name!r}. "
            "Name the collections differently, with a dict from names to folders."
        )
    features[name] = feature


def mismatch(source: RecordSource, name: str) -> str:
    return (
        f"{name!r} differs between {source.name} and a collection before it. Chain collections "
        "with the same examples in the same order, and if only some features should agree, "
        "list those: chain=['file_id']."
    )
