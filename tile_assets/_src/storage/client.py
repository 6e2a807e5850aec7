"""Requests through obstore, which retries them, and what each failure means to a user."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.backend import ChangedError, RefusedError
from tile_assets._src.storage.credentials import CREDENTIALS, SIGN_IN, sign_in

_RETRIES = 8
_SILENCE = "30s"
"""How long a server may send nothing."""
_LONGEST_REQUEST = "15m"
"""For one piece of a download or an upload, of about 5 MB, or for a copy on the server."""
_PREFIXES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "default_content_type"),
    *("http1_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
    *("http2_keep_alive_while_idle", "http2_only", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("proxy_ca_certificate", "proxy_excludes", "proxy_url", "randomize_addresses"),
    *("read_timeout", "timeout", "user_agent"),
)
_NO_CREDENTIALS = re.compile(
    r"latest/api/token|computeMetadata|metadata/identity|credential error|service account file"
)
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|bucket does not exist")
_REFUSED = re.compile(
    r"status code: 40[13]|InvalidAccessKeyId|InvalidToken|ExpiredToken|AuthorizationHeader"
)
_MAY_PASS = re.compile(r"status code: (408|429|5(?!01))|HTTP error|error sending|body|timed out")
_first_used_by: list[int] = []
_signed_in: set[str] = set()
"""The buckets that have answered. For these, a silent credential service is only an outage."""


@contextmanager
def requesting(bucket: str, key: str, *, is_slow: bool = False) -> Iterator[Any]:
    """Give the bucket's store, and turn its errors into those that a local file would raise.

    `is_slow` is for uploads and copies, during which a healthy server sends nothing.
    """
    from obstore import exceptions

    _first_used_by[:] = _first_used_by or [os.getpid()]
    url, scheme = f"{bucket}/{key}", bucket.partition(":")[0]
    if _first_used_by != [os.getpid()]:
        raise TileAssetsError(
            f"{url} cannot be read in a forked process, where obstore would hang. Start workers "
            'with multiprocessing_context="spawn", or use BatchLoader, which does.'
        )
    settings = sorted(each for each in os.environ.items() if each[0].startswith(_PREFIXES[scheme]))
    try:
        yield _store(bucket, is_slow, tuple(settings))
        _signed_in.add(bucket)
    except (exceptions.BaseError, FileNotFoundError) as error:
        text = str(error).partition("\n\nDebug source")[0]
        is_outage = bucket in _signed_in and _MAY_PASS.search(text)
        if _NO_CREDENTIALS.search(text) and not is_outage:
            raise RefusedError(
                f"There are no usable credentials for {bucket}: {_summarize(text)}. "
                f"Set {CREDENTIALS[scheme]}. {SIGN_IN[scheme]}."
            ) from None
        if _NO_BUCKET.search(text):
            raise TileAssetsError(
                f"There is no bucket {bucket}. Check its name and the endpoint, or create it."
            ) from None
        if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
        if isinstance(error, exceptions.AlreadyExistsError):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url) from None
        if isinstance(error, exceptions.PreconditionError):
            raise ChangedError(errno.EAGAIN, "It changed while it was being read", url) from None
        if _REFUSED.search(text) or isinstance(
            error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
        ):
            raise RefusedError(
                f"Access to {url} was refused: {_summarize(text)}. Check {CREDENTIALS[scheme]}, "
                "and that they may list, read and, for a build, write there."
            ) from None
        if _MAY_PASS.search(text) and "builder error" not in text:
            raise OSError(
                errno.EIO, f"It failed even when tried again: {_summarize(text)}", url
            ) from None
        way_out = f"Check the endpoint and {CREDENTIALS[scheme]}"
        if "empty path segment" in text:
            way_out = "Rename or remove that object, whose key has '//'"
        raise TileAssetsError(f"{url} cannot be used: {_summarize(text)}. {way_out}.") from None


@lru_cache(16)
def _store(bucket: str, is_slow: bool, _settings: object) -> Any:
    from obstore.store import from_url

    pauses: Any = {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=5),
        "base": 2,
    }
    retries: Any = {
        "max_retries": _RETRIES,
        "backoff": pauses,
        "retry_timeout": timedelta(minutes=3),
    }
    scheme = bucket.partition(":")[0]
    options: Any = {"timeout": _LONGEST_REQUEST} | ({} if is_slow else {"read_timeout": _SILENCE})
    # obstore ignores the environment's client options as soon as it is given any.
    for name in _CLIENT_OPTIONS:
        if value := os.environ.get(f"{_PREFIXES[scheme]}_{name.upper()}"):
            options[name] = value
    return from_url(bucket, retry_config=retries, client_options=options, **sign_in(scheme))


def _summarize(text: str) -> str:
    """Summarize an error without the server's reply or the URL's query, which may hold secrets."""
    code = re.search(r"<Code>(\w+)</Code>", text)
    words = re.sub(r"\?\S*|(?<=//)[^/\s]*@", "", re.split(r"<|\{|\n", text)[0]).strip(" :.")
    status = re.search(r"status code: (\d+[\w ]*)", words)
    return (f"the server answered {status[1]}" if status else words[:300]) + (
        f" ({code[1]})" if code else ""
    )
