"""One split's files in a folder: whose they are, and how to swap them for new ones.

New shards are staged while the old export stays readable. Then the description is removed, the
shards are moved in, and the new description is written. A journal in the staging folder records
which files are ours while there is no description.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tile_assets._src.errors import Option, TileAssetsError, format_list
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.tfrecord.description import (
    SUFFIX,
    Description,
    Feature,
    NewerFormat,
    RecordFile,
    load_description,
    shard_name,
    shard_pattern,
)
from tile_assets._src.tfrecord.framing import is_sound
from tile_assets._src.tfrecord.staging import Staged


@dataclass(frozen=True)
class Written:
    """What a split holds after a write or an export."""

    records: int
    shards: int
    bytes: int
    shards_written: int
    """The rest were already right."""
    changed: bool
    """False when the output was current, and was left alone."""

    @classmethod
    def _of(cls, description: Description, shards_written: int, changed: bool) -> "Written":
        size = sum(shard.bytes for shard in description.shards)
        return cls(description.records, len(description.shards), size, shards_written, changed)


Step = Callable[[], object]
"""One change to a split's files."""


@dataclass(frozen=True)
class Claim:
    """One writer's turn at a split."""

    previous: Description | None
    """What the split held when the turn began."""
    is_held: Callable[[], bool]


@dataclass(frozen=True)
class Destination:
    folder: StoragePath
    split: str

    def __post_init__(self) -> None:
        if not (isinstance(self.split, str) and re.fullmatch(r"\w[\w.-]*", self.split)):
            raise TileAssetsError(
                f"The split {self.split!r} cannot start a file name. "
                "Use letters, digits, '_', '.' and '-'."
            )

    @property
    def description_path(self) -> StoragePath:
        return self.folder / f"{self.split}{SUFFIX}"

    @property
    def staging(self) -> StoragePath:
        return self.folder / f".{self.split}.staging"

    @property
    def _journal(self) -> StoragePath:
        return self.staging / "journal.json"

    @contextmanager
    def claimed(self, *, is_export: bool, replace: bool) -> Iterator[Claim]:
        """Wait for other writers, and refuse files that are not ours."""
        try:
            self.folder.make_folder()
        except (FileExistsError, NotADirectoryError):
            raise TileAssetsError(
                f"{self.folder} cannot be a folder, as a file is in the way. Choose another."
            ) from None
        with (self.folder / f".{self.split}.lock").lock_among_machines() as is_held:
            previous = self._previous(is_export, replace)
            self._clear_staging()
            self.staging.make_folder()
            try:
                yield Claim(previous, is_held)
            except FileNotFoundError:
                self._require(is_held)  # The next writer has cleared the staging folder.
                raise
            finally:
                if is_held():
                    self._clear_staging()

    def intact(
        self, description: Description | None, *, verify: bool
    ) -> dict[tuple[int, str], RecordFile]:
        """Return the complete shards, by position and digest. `verify` reads them."""
        sizes = self._shard_sizes()
        return {
            (index, shard.digest): shard
            for index, shard in enumerate(description.shards if description else ())
            if sizes.get(shard.file) == shard.bytes
            and (not verify or is_sound(self.folder / shard.file))
        }

    def publish(
        self,
        shards: Sequence[Staged | RecordFile],
        features: dict[str, Feature],
        compression: str | None,
        source: dict[str, Any] | None,
        claim: Claim,
        intact: dict[tuple[int, str], RecordFile],
    ) -> Written:
        """Make these the split's shards. A `RecordFile` is one that is already in place."""
        moves, listed = {}, []
        for index, shard in enumerate(shards):
            shard = intact.get((index, shard.digest), shard)
            if isinstance(shard, Staged):
                name = shard_name(self.split, index)
                moves[name] = shard.path
                shard = RecordFile(name, shard.records, shard.path.status().size, shard.digest)
            listed.append(shard)
        description = Description(features, tuple(listed), compression, source)
        names, present = {shard.file for shard in listed}, self._shard_sizes().keys()

        if present and not description.records:
            raise TileAssetsError(
                f"There are no records to write, so the {self.split} records in {self.folder} were "
                "kept. A generator can be used only once: make a new one. To empty the split, "
                "delete its files."
            )
        changed = description != claim.previous or bool(moves) or present != names
        steps: list[Step] = []
        if changed:
            steps += self._clearing_steps(present, names)
            steps += [partial(path.move_to, self.folder / name) for name, path in moves.items()]
            steps.append(partial(self._put, self.description_path, description.to_json()))
        self._swap(steps, claim)
        return Written._of(description, len(moves), changed)

    def remove(self, claim: Claim) -> None:
        """Delete the split."""
        self._swap(self._clearing_steps(self._shard_sizes().keys(), set()), claim)

    def _clearing_steps(self, present: Set[str], wanted: Set[str]) -> list[Step]:
        """Write the journal, and then remove the description and the shards that are not wanted."""
        return [
            partial(self._put, self._journal, json.dumps(sorted(wanted | present))),
            partial(self.description_path.unlink, missing_ok=True),
            *((self.folder / name).unlink for name in present - wanted),
        ]

    def _swap(self, steps: Sequence[Step], claim: Claim) -> None:
        """Take each step only while it is still our turn, and then remove the journal."""
        for step in steps:
            self._require(claim.is_held)
            step()
        self._require(claim.is_held)
        self._journal.unlink(missing_ok=True)

    def _require(self, is_held: Callable[[], bool]) -> None:
        if not is_held():
            raise TileAssetsError(
                f"Another writer has taken over the {self.split} records in {self.folder}, because "
                "this process was out of contact for too long. Write them again."
            )

    def _previous(self, is_export: bool, replace: bool) -> Description | None:
        previous = None
        foreign = set(self._shard_sizes())
        if self._journal.exists():
            foreign -= set(json.loads(self._journal.read_bytes()))
        if self.description_path.exists():
            try:
                previous = load_description(self.description_path)
            except TileAssetsError as error:
                if isinstance(error, NewerFormat) and not replace:
                    raise
            # An export must not replace records that only their owner can write again.
            if previous and (previous.source is not None) == is_export:
                foreign -= {shard.file for shard in previous.shards}
            else:
                foreign.add(self.description_path.name)
        if foreign and not replace:
            writer = "export" if is_export else "write"
            raise TileAssetsError(
                f"{self.folder} holds {format_list(sorted(foreign), 3)}, which no earlier {writer} "
                "made. Choose another folder, or use ",
                Option("replace", True),
                " to replace them.",
            )
        return previous

    def _shard_sizes(self) -> dict[str, int]:
        pattern, entries = shard_pattern(self.split), self.folder.listed().entries()
        return {each.name: each.status().size for each in entries if pattern.fullmatch(each.name)}

    def _put(self, path: StoragePath, text: str) -> None:
        with path.atomic_write(self.staging) as draft:
            draft.write_text(text)

    def _clear_staging(self) -> None:
        if self._journal.exists():
            for path in list[StoragePath](self.staging.iterdir()):
                if path != self._journal:
                    path.unlink()
        else:
            # A speculative task that lost its race may still be writing here.
            self.staging.remove_tree()
