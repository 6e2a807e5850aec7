"""Bring one archive's files into the target folder, unless they are there."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.sources.download.addresses import check_base_url
from tile_assets._src.sources.download.archives import OFFICIAL_URLS, SHA256, Archive
from tile_assets._src.sources.download.progress_bar import Display
from tile_assets._src.sources.download.receipts import crc32c, load_note, save_note
from tile_assets._src.sources.download.transfer import Transfer
from tile_assets._src.sources.download.unpack import BadArchive, ends_like_a_tar, unpack
from tile_assets._src.storage.local_path import LocalPath


@dataclass(frozen=True)
class Fetched:
    files: int
    bytes: int
    was_present: bool


def fetch(
    archive: Archive,
    target: LocalPath,
    *,
    base_url: str,
    retries: int,
    accepted: Collection[str],
    progress: Display,
) -> Fetched:
    """`accepted` has SHA-256 values that the user allows in place of the recorded one."""
    check_base_url(base_url)
    folder, receipt = archive.folder_in(target), archive.receipt_in(target)
    state = receipt.parent
    seen = load_note(receipt)
    if present := _present(receipt, folder, progress):
        return present
    if not folder.resolve().is_relative_to(target.resolve()):
        raise TileAssetsError(
            f"{folder} leads through a link to {folder.resolve()}, which is outside {target}. "
            "Remove the link, or pass --to with the folder that it leads to."
        )

    waiting = partial(progress.echo, "waiting for another download of it to finish.")
    with (state / f"{archive.name}.lock").lock(waiting):
        if load_note(receipt) != seen and (present := _present(receipt, folder, progress)):
            return present

        url = f"{base_url.rstrip('/')}/{archive.name}"
        transfer = Transfer(url, state / f"{archive.name}.part", progress, ends_like_a_tar)
        transfer.run(retries)
        if base_url.rstrip("/") in OFFICIAL_URLS and archive.name in SHA256:
            _require_checksum(archive, transfer.path, accepted)
        try:
            unpacked = unpack(transfer.path, archive, folder, progress.echo)
        except BadArchive as error:
            transfer.discard()
            raise TileAssetsError(
                f"{archive.name} arrived, but {error}, so it was discarded. "
                "Run the command again, or check --base-url."
            ) from None
        _save_receipt(receipt, folder, unpacked.sizes)
        transfer.discard()
    if unpacked.skipped:
        names = format_list(map(repr, unpacked.skipped), 5)
        progress.echo(f"left out what is not a plain npz file of this split: {names}.")
    return Fetched(len(unpacked.sizes), sum(unpacked.sizes.values()), was_present=False)


def _require_checksum(archive: Archive, path: LocalPath, accepted: Collection[str]) -> None:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found not in (SHA256[archive.name], *map(str.lower, accepted)):
        raise TileAssetsError(
            f"{archive.name} has the SHA-256 {found}, and {SHA256[archive.name]} was expected, so "
            "it was not unpacked. The download may be damaged, or the expected value, which "
            f"another project recorded, may be wrong. The file is kept as {path}. To download it "
            f"again, delete it. To use it, run the command again with --accept-sha256 {found}."
        )


def _save_receipt(receipt: LocalPath, folder: LocalPath, sizes: dict[str, int]) -> None:
    checksums = {name: crc32c(folder / name) for name in sizes}
    save_note(receipt, sizes=sizes, crc32c=checksums)


def _present(receipt: LocalPath, folder: LocalPath, progress: Display) -> Fetched | None:
    note = load_note(receipt)
    if not (sizes := note.get("sizes")):
        return None

    def is_sound(name: str) -> bool:
        path = folder / name
        if not path.is_file() or path.stat().st_size != sizes[name]:
            return False
        return bool(crc32c(path) == note.get("crc32c", {}).get(name))

    if faulty := [name for name in sizes if not is_sound(name)]:
        progress.echo(
            f"fetching it again, as these are missing or changed: {format_list(faulty, 3)}."
        )
        return None
    return Fetched(len(sizes), sum(sizes.values()), was_present=True)
