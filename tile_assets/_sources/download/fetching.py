"""Bring one archive's files into the target folder, unless they are there."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tile_assets._errors import TileAssetsError, name_some
from tile_assets._files import locked
from tile_assets._sources.download.archives import Archive
from tile_assets._sources.download.notes import load_note, save_note
from tile_assets._sources.download.transfer import Progress, Transfer, check_base_url
from tile_assets._sources.download.unpacking import BadArchive, ends_like_a_tar, unpack

_STATE = ".download"


@dataclass(frozen=True)
class Fetched:
    files: int
    bytes: int
    was_present: bool


def fetch(
    archive: Archive, target: Path, *, base_url: str, retries: int, progress: Progress
) -> Fetched:
    check_base_url(base_url)
    folder, state = archive.folder_in(target), target / _STATE
    receipt = state / f"{archive.name}.json"
    if present := _present(receipt, folder):
        return present
    if not folder.resolve().is_relative_to(target.resolve()):
        raise TileAssetsError(
            f"{folder} leads through a link to {folder.resolve()}, which is outside {target}. "
            "Remove the link, or pass --to with the folder that it leads to."
        )

    waiting = partial(progress.say, "waiting for another download of it to finish.")
    with locked(state / f"{archive.name}.lock", waiting):
        if present := _present(receipt, folder):
            return present

        url = f"{base_url.rstrip('/')}/{archive.name}"
        transfer = Transfer(url, state / f"{archive.name}.part", progress, retries, ends_like_a_tar)
        transfer.run()
        try:
            unpacked = unpack(transfer.path, archive, folder)
        except BadArchive as error:
            transfer.discard()
            raise TileAssetsError(
                f"{archive.name} arrived, but {error}, so it was discarded. "
                "Run the command again, or check --base-url."
            ) from None
        save_note(receipt, sizes=unpacked.sizes)
        transfer.discard()
    if unpacked.skipped:
        names = name_some(map(repr, unpacked.skipped), 5)
        progress.say(f"left out what is not a plain npz file of this split: {names}.")
    return Fetched(len(unpacked.sizes), sum(unpacked.sizes.values()), was_present=False)


def _present(receipt: Path, folder: Path) -> Fetched | None:
    sizes: dict[str, int] = load_note(receipt).get("sizes", {})
    try:
        if sizes and all((folder / name).stat().st_size == size for name, size in sizes.items()):
            return Fetched(len(sizes), sum(sizes.values()), was_present=True)
    except FileNotFoundError:
        pass
    return None
