"""The current version of each of a project's features, and why it is not the stored one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count

from tile_assets._src.build.feature_sample import Sample, choose_files, sample_frames
from tile_assets._src.build.fingerprint import (
    FILE,
    OWN_CODE,
    Fingerprint,
    changed_names,
    fingerprint_of,
    with_unused_columns,
)
from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.snapshots.lease import Writer
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.costs import BY_NAME
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import Table
from tile_assets._src.tables.user_models import UserModel
from tile_assets._src.utils.hashing import digest

_BEFORE_RUNS: dict[tuple[str, str], str | None] = {}
"""For each value that a feature has changed in this process, such as a cache, its first digest."""
_NO_SAMPLE = "it has no stored sample to be checked against"
_OTHER_RESULTS = "it gives other values for its stored sample"


@dataclass(frozen=True)
class FeatureVersions:
    """A stored version stays current while its fingerprint holds and its samples are reproduced."""

    declared: Sequence[Table]
    latest: Snapshot
    runs_samples: bool = True
    """If not, only fingerprints are compared, and no feature runs."""

    @cached_property
    def current(self) -> tuple[Table, ...]:
        """The features with their versions. A built-in one keeps the version that it declares."""
        features = tuple(f if f.name in BY_NAME else self._with_version(f) for f in self.declared)
        for name in self._fingerprints if self.runs_samples else ():
            self._note_side_effects(name)
        return features

    @cached_property
    def _fingerprints(self) -> dict[str, Fingerprint]:
        own = [feature for feature in self.declared if feature.name not in BY_NAME]
        return {feature.name: fingerprint_before_runs(feature) for feature in own}

    def _note_side_effects(self, name: str) -> list[str]:
        feature = next(each for each in self.declared if each.name == name)
        return note_side_effects(feature, self._fingerprints[name])

    def stored_versions(self, name: str) -> list[str]:
        records = (record for each in self.latest.features.values() for record in each)
        return sorted({each["version"] for each in records if each["name"] == name}, reverse=True)

    def is_built_with_other_code(self, feature: Table, version: str) -> bool:
        """Whether a stored version has other code or values than this process has loaded."""
        samples = self._samples(feature, version)
        own = self._fingerprints.get(feature.name, {})
        changed = (name for each in samples for name in changed_names(each.fingerprint, own))
        return any(not name.startswith(FILE) for name in changed)

    def record_sample(self, shard: Shard, name: str) -> None:
        """Check a feature on a shard that has just been built, unless it has as large a sample."""
        feature, storage, kind = shard.tables[name], self.latest.storage, shard.kind.name
        file_ids = choose_files(feature, shard)
        stored = Sample.load(storage, name, feature.version, kind)
        if stored and len(stored.file_ids) >= len(file_ids):
            self._note_side_effects(name)
            return
        frames = sample_frames(shard, feature)
        # A file that the feature writes is a log, and no reason to rebuild it.
        before = stored.fingerprint if stored else self._fingerprints[name]
        fingerprint = {**before, **dict.fromkeys(self._note_side_effects(name))}
        Sample(fingerprint, file_ids, frames).save(storage, feature, kind)

    def retire(self, feature: Table) -> "FeatureVersions":
        """Give a feature a new version, since a forced build has found that its values changed."""
        for kind in feature.kinds:
            Sample({"something that it reads": "unknown"}).save(self.latest.storage, feature, kind)
        return replace(self)

    def _with_version(self, feature: Table) -> Table:
        feature = with_unused_columns(feature, self._fingerprints[feature.name])
        changes = {}
        for version in self.stored_versions(feature.name):
            samples = self._samples(feature, version)
            changes[version] = self._change(feature, samples) if samples else _NO_SAMPLE
        unchanged = (version for version, change in changes.items() if not change)
        # An earlier version comes back when an edit is undone.
        others = (
            version
            for version in self._possible_versions(feature)
            if version not in changes and not self._change(feature, self._samples(feature, version))
        )
        return replace(feature, version=next(chain(unchanged, others)), changes=changes)

    def _possible_versions(self, feature: Table) -> Iterator[str]:
        """Yield the fingerprint, and then numbered versions for changes that it does not show."""
        first = first_version(feature, self._fingerprints[feature.name])
        yield first
        yield from (f"{first}.{number}" for number in count(1))

    def _samples(self, feature: Table, version: str) -> list[Sample]:
        storage = self.latest.storage
        found = (Sample.load(storage, feature.name, version, kind) for kind in feature.kinds)
        return [sample for sample in found if sample]

    def _change(self, feature: Table, samples: Sequence[Sample]) -> str:
        """Say how a feature differs from the version that made these samples, if it does."""
        for sample in samples:
            names = changed_names(sample.fingerprint, self._fingerprints[feature.name])
            if names:
                return f"{OWN_CODE if OWN_CODE in names else format_list(names, 3)} changed"
        if self.runs_samples and not all(each.is_reproduced_by(feature) for each in samples):
            return _OTHER_RESULTS
        return ""


def note_side_effects(feature: Table | UserModel, before: Fingerprint) -> list[str]:
    """Remember the values that a feature has changed by running. Returns the files it wrote."""
    after = fingerprint_of(feature)
    changed = changed_names(before, after)
    for each in changed:
        if each in after and not each.startswith(FILE):
            _BEFORE_RUNS[each, after[each]] = before.get(each)
    return [each for each in changed if each.startswith(FILE)]


def first_version(feature: Table, fingerprint: Fingerprint) -> str:
    return f"{feature.version}+{digest(fingerprint)[:12]}".lstrip("+")


def fingerprint_before_runs(feature: Table | UserModel) -> Fingerprint:
    """Return a feature's fingerprint, without the changes that it has made by running."""
    fingerprint = fingerprint_of(feature)
    first = {name: _BEFORE_RUNS.get((name, now), now) for name, now in fingerprint.items()}
    return {name: each for name, each in first.items() if each}


_CHECKED_IN_THIS_WORKER: set[tuple[str, str]] = set()


def require_same_code(writer: Writer, feature: Table, kind: str) -> None:
    """In a worker process, check once in each build that a feature reproduces its sample.

    A worker imports modules anew, so it may see an edit that the build's own process does not.
    """
    if (writer.lease, feature.name) in _CHECKED_IN_THIS_WORKER:
        return
    sample = Sample.load(writer.storage, feature.name, feature.version, kind)
    if not sample:
        return
    if not sample.is_reproduced_by(feature):
        raise TileAssetsError(
            f"{feature.title} gives other values in a worker than in the process that started the "
            "build. If you have edited a module or a data file since Python loaded it, restart "
            "Python. If it uses hash() of a text, or the order of a set, replace that. No table of "
            "this collection was changed."
        )
    _CHECKED_IN_THIS_WORKER.add((writer.lease, feature.name))
