"""One source and one output, with the settings in force, and the rules for pairing them."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tile_assets._engines.local import Engine, LocalEngine
from tile_assets._errors import TileAssetsError, name_some
from tile_assets._pipeline.outcome import Observer, Silent
from tile_assets._pipeline.stages import STAGES
from tile_assets._schema.collections import COLLECTIONS, SPLITS, TILE
from tile_assets._schema.settings import Settings
from tile_assets._schema.tables import tables_of
from tile_assets._sources.discovery import Source, absolute
from tile_assets._store.ledger import remove_split
from tile_assets._store.output import Output

Location = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Warehouse:
    output: Output
    source: Source
    settings: Settings
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """The settings that were given now, rather than remembered."""
    engine: Engine = field(default_factory=LocalEngine)
    observer: Observer = field(default_factory=Silent)

    @classmethod
    def open(
        cls,
        source: Location = None,
        out: Location = None,
        *,
        source_collection: str | None = None,
        **settings: Any,
    ) -> Self:
        """What is None comes from the environment, then the output's memory, then the default."""
        output = Output.at(out)
        memory = output.recall()
        root = absolute(
            source or os.environ.get("TILE_ASSETS_SOURCE") or memory.source or "data/sample"
        )
        remembered = memory.source_collection if str(root) == memory.source else None
        if source_collection and not (remembered and output.known_splits(remembered)):
            remembered = source_collection
        found = Source(root, remembered or TILE.name)
        chosen = {name: value for name, value in settings.items() if value is not None}
        return cls(output, found, replace(memory.settings, **chosen), chosen)

    @property
    def replaces_everything(self) -> bool:
        """Whether the tables and the source hold rows that must never mix."""
        changed = self.output.recall().synthetic_id != self.source.synthetic_id
        return changed and bool(self.output.built_collections())

    def gone(self, collections: Sequence[str], splits: Sequence[str]) -> list[tuple[str, str]]:
        """The built splits that the source no longer has."""
        return [
            (collection, split)
            for collection in collections
            for split in set(self.output.known_splits(collection))
            - set(self.source.splits(collection))
            if split in splits and not self.replaces_everything
        ]

    def require_source(self, collections: Sequence[str], splits: Sequence[str]) -> None:
        self.source.require_files()
        if self.replaces_everything and not self.output.is_synthetic:
            raise TileAssetsError(
                f"{self.source.root} is a synthetic sample, but {self.output.root} holds tables "
                "of other data, and the two never mix. Use another --out, or pass --prune to "
                "remove those tables."
            )
        if gone := sorted(self.gone(collections, splits)):
            raise TileAssetsError(
                f"{', '.join(map(' '.join, gone))} was built, but {self.source.root} now has no "
                "files for it, so nothing was changed. Restore the folder, choose the rest with "
                "--collection and --split, or pass --prune to remove those tables."
            )

    def prune(self, collections: Sequence[str], splits: Sequence[str]) -> None:
        self.source.require_files()
        self._replace_everything()
        for collection, split in sorted(self.gone(collections, splits)):
            everything = {(stage, split): False for stage in STAGES}
            with (
                self.output.in_use(),
                self.output.locking(collection, everything, self.observer.note),
            ):
                self._remove(collection, split)
            self.observer.note(f"Removed {collection} {split}, which the source no longer has.")

    def remember(self) -> None:
        self.output.remember(
            self.chosen, source=str(self.source.root), source_collection=self.source.unnamed
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the output as one that belongs with this source."""
        while True:
            with self.output.in_use(note=self.observer.note):
                if self.output.recall().synthetic_id == self.source.synthetic_id:
                    self.remember()
                    self._warn_of_strangers()
                    yield
                    return
            self.require_source([], [])
            self._replace_everything()

    def _warn_of_strangers(self) -> None:
        if strangers := self.source.strangers():
            self.observer.note(
                f"Warning: the synthetic sample in {self.source.root} has gained "
                f"{name_some(strangers, 3)}. Move any real files to a source of their own, "
                "or their rows will be mixed with synthetic ones and called synthetic."
            )

    def _replace_everything(self) -> None:
        if self.output.recall().synthetic_id == self.source.synthetic_id:
            return
        with self.output.in_use(alone=True, note=self.observer.note):
            if self.output.recall().synthetic_id == self.source.synthetic_id:
                return  # Another build got here first.
            if self.output.built_collections():
                what = "a synthetic sample" if self.output.is_synthetic else "other data"
                self.observer.note(f"Replacing the tables that were built from {what}.")
            for collection in COLLECTIONS:
                for split in SPLITS:
                    self._remove(collection, split)
            shutil.rmtree(self.output.models, ignore_errors=True)
            self.output.remember(synthetic_id=self.source.synthetic_id)

    def _remove(self, collection: str, split: str) -> None:
        remove_split(self.output, collection, split, list(tables_of(COLLECTIONS[collection].kind)))
