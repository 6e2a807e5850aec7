"""Take the npz files out of an archive, and nothing else."""

import filecmp
import os
import shutil
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

from tile_assets._src.sources.download.archives import Archive
from tile_assets._src.storage.local_path import LocalPath

_END = bytes(2 * tarfile.BLOCKSIZE)


class BadArchive(Exception):
    """The file is not the archive that we asked for."""


@dataclass(frozen=True)
class Unpacked:
    sizes: dict[str, int]
    skipped: list[str]


def ends_like_a_tar(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_END), 0))
        return file.read() == _END


def unpack(
    path: LocalPath, archive: Archive, folder: LocalPath, report: Callable[[str], None]
) -> Unpacked:
    """Unpack an archive. No file appears in `folder` until the whole archive is validated.

    A file that is there with other content is moved aside, and `report` is told where.
    """
    draft = path.with_name(f"{path.name}.member")
    sizes = {}
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            members = [member for member in tar if not member.isdir()]
            # tarfile takes a damaged or missing header for the end of the archive.
            file.seek(tar.offset)
            if file.read(len(_END)) != _END:
                raise BadArchive(f"it is cut or damaged at byte {tar.offset:,}")
            wanted = {PurePosixPath(m.name).name: m for m in members if _belongs(m, archive)}
            if not wanted:
                raise BadArchive(f"it holds no npz file in {'/'.join(archive.folders)}")
            folder.mkdir(parents=True, exist_ok=True)
            for name, member in wanted.items():
                _copy(tar, member, draft)
                # An unchanged file keeps its time stamp, so that the next build skips it.
                if not _is_same(draft, folder / name):
                    if os.path.lexists(folder / name):
                        aside = _move_aside(folder / name)
                        report(f"{name} differed from the archive's. Your copy is now {aside}.")
                    draft.replace(folder / name)
                sizes[name] = member.size
    except tarfile.TarError as error:
        raise BadArchive(f"it is not a valid tar file ({error})") from None
    finally:
        draft.unlink(missing_ok=True)
    return Unpacked(sizes, [member.name for member in members if not _belongs(member, archive)])


def _move_aside(path: LocalPath) -> LocalPath:
    """Rename an edited file. The new name does not end in `.npz`, so no build reads it."""
    names = (path.with_name(f"{path.name}.edited-{number}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def _belongs(member: tarfile.TarInfo, archive: Archive) -> bool:
    path = PurePosixPath(member.name)
    return (
        member.isreg()
        and not member.issparse()
        and not path.is_absolute()
        and ".." not in path.parts
        and path.parent.parts[-len(archive.folders) :] == archive.folders
        and path.suffix == ".npz"
        and not path.name.startswith(".")
        and path.name.isprintable()
    )


def _copy(tar: tarfile.TarFile, member: tarfile.TarInfo, draft: LocalPath) -> None:
    source = tar.extractfile(member)
    assert source is not None  # Every regular file has content.
    with source, draft.open("wb") as copy:
        shutil.copyfileobj(source, copy)


def _is_same(draft: LocalPath, existing: LocalPath) -> bool:
    filecmp.clear_cache()  # Its cache would mistake the reused `draft`.
    return os.path.isfile(existing) and filecmp.cmp(draft, existing, shallow=False)
