"""The store's operations in a bucket."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from tile_assets._src.errors import Option, TileAssetsError
from tile_assets._src.snapshots.disk import DRAFTS, Disk
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.client import RefusedError, prefetch
from tile_assets._src.storage.files import Stat, StoragePath, create


@dataclass(frozen=True)
class Bucket(Disk):
    root: BucketPath
    _listed: dict[BucketPath, BucketPath] = field(default_factory=dict, compare=False, repr=False)

    def __reduce__(self) -> tuple[type[Self], tuple[BucketPath]]:
        return type(self), (self.root,)

    def is_writable(self) -> bool:
        """Only trying tells."""
        with suppress(RefusedError):
            self.put(f"{DRAFTS}/probe", b"")
            return True
        return False

    def list(self, folder: str) -> dict[str, Stat]:
        files = (self.root / folder).files()
        return {str(path.relative_to(self.root)): stat for path, stat in files.items()}

    def listed(self, path: StoragePath) -> StoragePath:
        assert isinstance(path, BucketPath)
        base = self.root if path.is_relative_to(self.root) else self.root.parent
        top, *rest = path.relative_to(base).parts
        if base / top not in self._listed:
            self._listed[base / top] = (base / top).listed()
        return self._listed[base / top] / "/".join(rest)

    def forget(self) -> None:
        self._listed.clear()

    def put(self, name: str, content: bytes) -> None:
        (self.root / name).write_bytes(content)

    def copy(self, source: Any, name: str) -> None:
        source.copy_to(self.root / name)

    def put_if_absent(self, name: str, content: bytes) -> bool:
        return create(self.root / name, content, self.root)

    def require_conditional_puts(self, existing: str) -> None:
        cause = "it replaced an object that it was told to create only if absent"
        try:
            (self.root / existing).write_bytes(self.get(existing) or b"", if_absent=True)
        except FileExistsError:
            return
        except TileAssetsError as error:
            cause = str(error).partition(". Check")[0]
        raise TileAssetsError(
            f"The server of {self.root.bucket} lacks conditional puts: {cause}. Two builds could "
            "then undo each other's commits, so nothing was built. Upgrade it, or give another ",
            Option("out"),
            ".",
        )

    def delete(self, *names: str) -> None:
        for _ in prefetch(BucketPath.unlink, (self.root / name for name in names)):
            pass
