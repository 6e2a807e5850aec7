"""Fetch one file over HTTP, through dropped connections and restarts."""

import re
import shutil
from base64 import b64encode
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
from urllib3 import Retry, exceptions

from tile_assets._src.errors import TileAssetsError, plural
from tile_assets._src.sources.download.addresses import explain, open_session, without_password
from tile_assets._src.sources.download.progress_bar import Display
from tile_assets._src.sources.download.receipts import crc32c, load_note, save_note
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.utils.sizes import format_sizes

_CHUNK = 1 << 16
_TIMEOUT = 30.0
_LONGEST_WAIT = 60


class _Retry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        return min(super().parse_retry_after(retry_after), _LONGEST_WAIT)


class _Setback(Exception):
    """A failure that another try may not meet."""


@dataclass(frozen=True)
class Transfer:
    url: str
    path: LocalPath
    """Holds what has arrived so far."""
    progress: Display
    looks_whole: Callable[[Path], bool]
    """Judges the file when the server does not give its length."""

    def run(self, retries: int) -> None:
        """Finish downloading `path`. Only failures that bring no new bytes use up the retries."""
        retry = fresh = _Retry(retries, backoff_factor=1, backoff_max=_LONGEST_WAIT)
        furthest = self._size()
        with open_session() as session:
            while True:
                try:
                    return self._request(session)
                except (_Setback, requests.RequestException) as error:
                    cause, response = explain(self.url, error), getattr(error, "response", None)
                retry, furthest = (
                    fresh if self._size() > furthest else retry,
                    max(furthest, self._size()),
                )
                try:
                    retry = retry.increment()
                except exceptions.MaxRetryError:
                    raise TileAssetsError(
                        f"{without_password(self.url)}: {cause}. Gave up after "
                        f"{plural(retries + 1, 'attempt')}. Run the command again to resume."
                    ) from None
                self.progress.echo(f"{cause}. Trying again.")
                try:
                    retry.sleep(None if response is None else response.raw)
                except exceptions.InvalidHeader:
                    retry.sleep()

    def discard(self) -> None:
        self._note.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    @property
    def _note(self) -> LocalPath:
        return self.path.with_suffix(".part.json")

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _request(self, session: requests.Session) -> None:
        known = load_note(self._note)
        have = self._size() if known.get("url") == without_password(self.url) else 0
        if not have or have != known.get("total"):
            # With no ETag, the surest sign of a change is that bytes we have arrive differently.
            start = have if str(known.get("validator")).startswith('"') else max(have - _CHUNK, 0)
            asked = (
                {"Range": f"bytes={start}-", "If-Range": known.get("validator")} if start else {}
            )
            with session.get(self.url, headers=asked, stream=True, timeout=_TIMEOUT) as response:
                # A discarded iterator would close the reply.
                chunks = response.iter_content(_CHUNK)
                if not (start and self._continues(response, chunks, known, start)):
                    if start and response.status_code in (200, 206, 416):
                        self.progress.echo("the reply does not continue our part. Starting over.")
                        self.discard()
                        if response.status_code != 200:
                            return self._request(session)
                    if response.status_code != 200:
                        raise requests.HTTPError(response=response)
                    self.discard()
                    if known := _file_headers(response):
                        save_note(self._note, url=without_password(self.url), **known)
                self._receive(chunks, known.get("total"))
        if (
            known.get("crc32c")
            and known["crc32c"] != b64encode(crc32c(self.path).to_bytes(4)).decode()
        ):
            self.discard()
            raise _Setback("what arrived fails the server's CRC32C checksum, and was discarded")
        return None

    def _continues(
        self,
        response: requests.Response,
        chunks: Iterator[bytes],
        known: dict[str, object],
        start: int,
    ) -> bool:
        """Whether a 206 reply is of the same file. It may omit headers, but not contradict them."""
        found = re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if response.status_code != 206 or not found or not (headers := _file_headers(response)):
            return False
        headers["total"] = int(found[1])
        if any(value and known.get(name) not in (None, value) for name, value in headers.items()):
            return False
        known |= {name: headers[name] for name in ("total", "crc32c") if headers[name]}
        with self.path.open("rb") as file:
            file.seek(start)
            overlap = file.read()
        if not overlap:
            return bool(headers["validator"])
        arrived = b""
        while len(arrived) < len(overlap) and (chunk := next(chunks, b"")):
            arrived += chunk
        if arrived.startswith(overlap):
            with self.path.open("ab") as file:
                file.write(arrived[len(overlap) :])
        return arrived.startswith(overlap)

    def _receive(self, chunks: Iterator[bytes], total: int | None) -> None:
        have, free = self._size(), shutil.disk_usage(self.path.parent).free
        if total and 2 * total - have > free:
            needed, left = format_sizes(2 * total - have, free)
            raise TileAssetsError(
                f"{without_password(self.url)} needs {needed} to download and unpack, but "
                f"{self.path.parent} has {left} free. Make room, or pass another --to."
            )
        with self.path.open("ab") as file:
            for chunk in chunks:
                have += file.write(chunk)
                file.flush()
                self.progress.advance(have, total)
        if total and have > total:
            self.discard()
        if have != total if total else not self.looks_whole(self.path):
            raise _Setback(
                f"the server stopped after {have:,} bytes" + f" of {total or 0:,}" * bool(total)
            )


def _file_headers(response: requests.Response) -> dict[str, Any]:
    """Return what the headers say of the file. Those of a compressed reply describe other bytes."""
    headers = response.headers
    if {headers.get("Content-Encoding"), headers.get("x-goog-stored-content-encoding")} - {
        None,
        "identity",
    }:
        return {}
    tag, length = headers.get("ETag", "W/"), headers.get("Content-Length", "")
    checksum = re.search(r"crc32c=([\w+/=]+)", headers.get("x-goog-hash", ""))
    return {
        # If-Range does not allow a weak ETag.
        "validator": headers.get("Last-Modified") if tag.startswith("W/") else tag,
        "total": int(length) if length.isdecimal() else None,
        "crc32c": checksum and checksum[1],
    }
