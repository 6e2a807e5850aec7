"""Fetch one file over HTTP, through dropped connections and restarts."""

import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol
from urllib.parse import urljoin, urlsplit

import requests

from tile_assets._errors import TileAssetsError, plural
from tile_assets._sizes import format_size
from tile_assets._sources.download.notes import load_note, save_note
from tile_assets._version import __version__

_CHUNK = 1 << 16
_TIMEOUT = 30.0
_LONGEST_WAIT = 60.0
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class Progress(Protocol):
    def advance(self, done: int, total: int | None) -> None: ...

    def say(self, message: str) -> None: ...


class _Setback(Exception):
    """A failure that another try may not meet."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


class _Changed(Exception):
    """What the server has does not continue what we have."""


def check_base_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        requests.Request("GET", url).prepare()
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or parts.query or parts.fragment:
        raise TileAssetsError(
            f"--base-url {_without_password(url)!r} is not the address of a folder. "
            "Write it as https://host/path."
        )


@dataclass(frozen=True)
class Transfer:
    url: str
    path: Path
    """Holds what has arrived so far."""
    progress: Progress
    retries: int
    looks_whole: Callable[[Path], bool]
    """Judges the file when the server does not give its length."""

    def run(self) -> None:
        """Complete `path`. Only failures that bring no new bytes use up the retries."""
        failures, furthest = 0, self._size()
        with requests.Session() as session:
            session.headers["User-Agent"] = f"tile-assets/{__version__}"
            session.headers["Accept-Encoding"] = "identity"
            session.hooks["response"].append(_refuse_downgrade)
            while setback := self._attempt(session):
                failures = 1 if self._size() > furthest else failures + 1
                furthest = max(furthest, self._size())
                if failures > self.retries:
                    raise TileAssetsError(
                        f"{self._address}: {setback}. Gave up after {plural(failures, 'attempt')}. "
                        "Check the connection, and run the command again to resume."
                    )
                wait = min(max(2 ** (failures - 1), setback.wait), _LONGEST_WAIT)
                self.progress.say(f"{setback}. Trying again in {wait:g} s.")
                time.sleep(wait)

    def discard(self) -> None:
        self._note.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    @property
    def _note(self) -> Path:
        return self.path.with_name(f"{self.path.name}.json")

    @property
    def _address(self) -> str:
        return _without_password(self.url)

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _attempt(self, session: requests.Session) -> _Setback | None:
        try:
            try:
                self._request(session)
            except _Changed:
                self.progress.say("the server's file does not continue ours. Starting over.")
                self.discard()
                self._request(session)
        except _Setback as setback:
            return setback
        except requests.Timeout:
            return _Setback("the server did not answer in time")
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise TileAssetsError(
                    f"{self._address}: the server's certificate is not trusted "
                    f"({_root_cause(error)}). Behind a proxy with its own authority, set "
                    "REQUESTS_CA_BUNDLE to that authority's certificate."
                ) from None
            return _Setback(f"the connection failed ({_root_cause(error)})")
        except requests.RequestException as error:
            raise TileAssetsError(
                f"{self._address}: {_root_cause(error)}. Check --base-url."
            ) from None
        return None

    def _request(self, session: requests.Session) -> None:
        known = load_note(self._note)
        have = self._size() if known.get("url") == self._address else 0
        if have and have == known.get("total"):
            return
        validator = known.get("validator")
        # With no validator, the only sign of a change is that bytes we have arrive differently.
        start = have if validator else max(have - _CHUNK, 0)
        headers = {"Range": f"bytes={start}-"} if start else {}
        if start and validator:
            headers["If-Range"] = validator

        with session.get(self.url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
            if start and response.status_code == 416:
                raise _Changed
            if start and response.status_code == 206:
                match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
                if not match or int(match[1]) > have or _validator(response) != validator:
                    raise _Changed
                start, total = int(match[1]), int(match[2])
                if known.get("total") not in (None, total):
                    raise _Changed
                self._receive(response, start, have, total)
            else:
                self._check_status(response)
                if start:
                    self.progress.say("the server sent the whole file. Starting over.")
                self.discard()
                length = _length(response)
                if not _is_encoded(response):  # Without a note, nothing is resumed.
                    tag = _validator(response)
                    save_note(self._note, url=self._address, total=length, validator=tag)
                self._receive(response, 0, 0, length)

    def _check_status(self, response: requests.Response) -> None:
        status = response.status_code
        answer = f"the server answered {status} {response.reason}".rstrip()
        if status in (408, 429) or status >= 500:
            asked = response.headers.get("Retry-After", "")
            raise _Setback(answer, int(asked) if asked.isdecimal() else 0)
        if status != 200:
            raise TileAssetsError(
                f"{self._address}: {answer}. Pass --base-url with a folder that has this archive."
            )

    def _receive(
        self, response: requests.Response, start: int, have: int, total: int | None
    ) -> None:
        free = shutil.disk_usage(self.path.parent).free
        if total and (needed := 2 * total - have) > free:
            raise TileAssetsError(
                f"{self._address} needs {format_size(needed)} to download and unpack, but "
                f"{self.path.parent} has {format_size(free)} free. Make room, or pass another --to."
            )
        self.progress.advance(have, total)
        with self.path.open("a+b") as file:
            file.seek(start)
            for chunk in _past_overlap(response.iter_content(_CHUNK), file, have - start):
                file.write(chunk)
                file.flush()
                have += len(chunk)
                self.progress.advance(have, total)
        if total is None:
            if not self.looks_whole(self.path):
                raise _Setback(f"the server gave no length, and stopped after {have:,} bytes")
        elif have != total:
            if have > total:
                self.discard()
            raise _Setback(f"the server sent {have:,} bytes of {total:,}")


def _past_overlap(chunks: Iterator[bytes], file: BinaryIO, overlap: int) -> Iterator[bytes]:
    """The new bytes, after checking that the first `overlap` are those next in the file."""
    for chunk in chunks:
        repeated = chunk[:overlap]
        if repeated and file.read(len(repeated)) != repeated:
            raise _Changed
        overlap -= len(repeated)
        yield chunk[len(repeated) :]


def _is_encoded(response: requests.Response) -> bool:
    """Lengths and ranges of a compressed response count other bytes than those we keep."""
    return response.headers.get("Content-Encoding", "identity") != "identity"


def _length(response: requests.Response) -> int | None:
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() and not _is_encoded(response) else None


def _validator(response: requests.Response) -> str | None:
    """What names this version of the file. If-Range does not allow a weak ETag."""
    tag = response.headers.get("ETag", "")
    return tag if tag and not tag.startswith("W/") else response.headers.get("Last-Modified")


def _refuse_downgrade(response: requests.Response, **_: object) -> None:
    if response.is_redirect and response.url.startswith("https:"):
        target = urljoin(response.url, response.headers["Location"])
        if urlsplit(target).scheme != "https":
            response.close()
            raise TileAssetsError(
                f"{_without_password(response.url)} redirects to {_without_password(target)}, "
                "which is not HTTPS. If you trust that address, pass its folder as --base-url."
            )


def _without_password(url: str) -> str:
    return re.sub(r"//[^/]*@", "//", url, count=1)


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        if isinstance(cause, _Changed):
            break
        error = cause
    return str(error).rstrip(".")
