"""An output folder: what it remembers, its chain of snapshots, and their tags."""

import json
import numbers
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tile_assets._src.errors import Option, TileAssetsError, suggest
from tile_assets._src.schema.collections import TILE_XLA
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.manifest import to_json_bytes
from tile_assets._src.snapshots.snapshot import Snapshot, snapshot_name
from tile_assets._src.snapshots.stored_file import collected_error
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.storage.uri import StoragePath

FORMAT_VERSION = 3
STATE = "_state"
_DEFAULTS = "output.json"
_TAG = re.compile(r"(?!latest$)[A-Za-z][\w.-]{0,99}", re.ASCII)


@dataclass(frozen=True)
class Defaults:
    """What a build takes when it is not told otherwise."""

    source: str | None = None
    source_collection: str = TILE_XLA
    settings: Settings = field(default_factory=Settings)
    format_version: int = FORMAT_VERSION
    plain_folders: bool = True


@dataclass(frozen=True)
class Store:
    storage: Storage
    snapshot_type: type[Snapshot] = Snapshot

    @property
    def root(self) -> StoragePath:
        return self.storage.root.parent

    def defaults(self) -> Defaults:
        if (content := self.storage.get(_DEFAULTS)) is None:
            return Defaults()
        try:
            fields = json.loads(content)
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise TileAssetsError(
                    f"The tables in {self.root} have format version {version}, but this "
                    f"tile-assets knows versions up to {FORMAT_VERSION}. Upgrade it, or give "
                    "another ",
                    Option("out"),
                    ".",
                )
            known = {name: fields[name] for name in vars(Defaults()) if name in fields}
            known["settings"] = Settings(**fields["settings"])
            return Defaults(**known)
        except (ValueError, KeyError, TypeError):
            raise TileAssetsError(
                f"{self.storage.path(_DEFAULTS)} is damaged, so the source and settings are "
                "unknown. Delete that file, and build again with ",
                Option("source"),
                " and your settings.",
            ) from None

    def save_settings(self, settings: dict[str, Any], **changes: Any) -> None:
        old = self.defaults()
        new = replace(
            old,
            settings=replace(old.settings, **settings),
            format_version=FORMAT_VERSION,
            **changes,
        )
        if new != old or self.storage.get(_DEFAULTS) is None:
            self.storage.put(_DEFAULTS, to_json_bytes(asdict(new)))

    def numbers(self) -> list[int]:
        """Return the numbers of the existing snapshots, oldest first."""
        stems = (Path(name).stem for name in self.storage.list("snapshots"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def get(self, number: int) -> Snapshot | None:
        if (content := self.storage.get(snapshot_name(number))) is None:
            return None
        try:
            return self.snapshot_type.from_json(self.storage, content)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise TileAssetsError(
                f"{self.storage.path(snapshot_name(number))} is damaged. Delete that file and any "
                "tag of it, which loses that one snapshot, and run `tile-assets build`."
            ) from None

    def latest(self) -> Snapshot:
        while numbers := self.numbers():
            if snapshot := self.get(numbers[-1]):
                return snapshot
        return self.snapshot_type(self.storage)

    def snapshot(self, name: object = None) -> Snapshot:
        """Open a snapshot by number or by tag. None means the latest."""
        if name is None or name == "latest":
            return self.latest()
        if isinstance(name, bool) or not isinstance(name, str | numbers.Integral):
            raise TileAssetsError(f"snapshot is {name!r}. Pass a snapshot's number or its tag.")
        is_tag = _TAG.fullmatch(str(name))
        reference = self._tagged(str(name)) if is_tag else str(name)
        digits, _, expected_id = (reference or "").partition("@")
        number = int(digits) if digits.isdecimal() else 0
        if snapshot := self.get(number):
            if expected_id in ("", snapshot.id):
                return snapshot
        elif 0 < number < max(self.numbers(), default=0):
            raise collected_error(number)
        if expected_id or (is_tag and number):
            raise self._removed_error(number, str(name) if is_tag else None)
        raise TileAssetsError(
            f"{self.root} has no snapshot {name}.{suggest(str(name), self.tag_names())} "
            "`tile-assets history` lists them."
        )

    def _removed_error(self, number: int, tag: str | None) -> TileAssetsError:
        owner = f"The tag {tag} names" if tag else "This model or loader state is for"
        ways_out = [f"Restore {STATE} from a backup"]
        if tag:
            ways_out.append(f"run `tile-assets tag --delete {tag}`")
        else:
            ways_out.append("give the model a snapshot, or start the loader afresh with set_epoch")
        return TileAssetsError(
            f"{owner} a snapshot {number} that {self.root} no longer has, so it was removed by "
            f"hand or belongs to another output. {', or '.join(ways_out)}."
        )

    def commit(self, parent: Snapshot, **changes: Any) -> Snapshot | None:
        """Commit the snapshot after `parent`. Returns None if another commit was first."""
        child = replace(parent, number=parent.number + 1, time=time.time(), **changes)
        created = self.storage.put_if_absent(snapshot_name(child.number), child.to_json())
        return child if created else None

    def tag_names(self) -> list[str]:
        names = (name.split("/")[1] for name in self.storage.list("tags"))
        return sorted(set(filter(_TAG.fullmatch, names)))

    def tags(self) -> dict[str, int]:
        """Return the number that each tag names.

        Raises if any cannot be read or has lost its snapshot.
        """
        return {tag: self.snapshot(tag).number for tag in self.tag_names()}

    def _tagged(self, tag: str) -> str | None:
        """Return the reference that a tag stands for, or its number alone if no id is recorded."""
        if (content := self.storage.get(f"tags/{tag}")) is None:
            return None
        number = content.decode(errors="replace").strip()
        reference = (self.storage.get(f"tag_ids/{tag}") or content).decode(errors="replace").strip()
        recorded = reference.partition("@")[0]
        if not number.isdecimal() or recorded != number:
            known = recorded if recorded.isdecimal() else "NUMBER"
            raise TileAssetsError(
                f"The tag {tag} is damaged, in {self.storage.path(f'tags/{tag}')}. To make it "
                f"again, run `tile-assets tag --delete {tag}` and `tile-assets tag {tag} {known}`."
            )
        return reference

    def tag(self, tag: str, name: object) -> int:
        if not (isinstance(tag, str) and _TAG.fullmatch(tag)):
            raise TileAssetsError(
                f"{tag!r} cannot be a tag. Start with a letter, continue with letters, digits, "
                "'_', '.' and '-', and do not use 'latest'."
            )
        snapshot = self.snapshot(name)
        if not (number := snapshot.number):
            raise TileAssetsError(f"{self.root} has no snapshot to tag. Run `tile-assets build`.")
        if not self.storage.put_if_absent(f"tags/{tag}", str(number).encode()):
            if (taken := self.snapshot(tag).number) != number:
                raise TileAssetsError(
                    f"{tag} already names snapshot {taken}. Choose another name, or first run "
                    f"`tile-assets tag --delete {tag}`."
                )
        elif not self.get(number):  # A gc removed it before the tag existed.
            self.storage.delete(f"tags/{tag}")
            raise collected_error(number)
        self.storage.put(f"tag_ids/{tag}", snapshot.reference.encode())
        return number

    def untag(self, tag: str) -> int:
        """Remove a tag. Returns the number that it named, or 0 if it was damaged."""
        if tag not in self.tag_names():
            raise TileAssetsError(
                f"{self.root} has no tag {tag!r}. `tile-assets history` lists them."
            )
        number = 0
        with suppress(TileAssetsError, OSError):
            number = int((self._tagged(tag) or "0").partition("@")[0])
        self.storage.delete(f"tag_ids/{tag}")
        self.storage.delete(f"tags/{tag}")
        return number
