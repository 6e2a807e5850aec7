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

CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
"""The schemes, each with its usual variables."""

_RETRIES = 8
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|bucket does not exist")
_REFUSED = re.compile(
    r"status code: 40[13]|InvalidAccessKeyId|InvalidToken|ExpiredToken|AuthorizationHeader"
)
_MAY_PASS = re.compile(r"status code: (408|429|5(?!01))|HTTP error|error sending|body|timed out")
_first_used_by: list[int] = []


@contextmanager
def requesting(bucket: str, key: str) -> Iterator[Any]:
    """Give the bucket's store, and turn its errors into those that a local file would raise."""
    from obstore import exceptions

    _first_used_by[:] = _first_used_by or [os.getpid()]
    url, scheme = f"{bucket}/{key}", bucket.partition(":")[0]
    if _first_used_by != [os.getpid()]:
        raise TileAssetsError(
            f"{url} cannot be read in a forked process, where obstore would hang. Start workers "
            'with multiprocessing_context="spawn", or use BatchLoader, which does.'
        )
    settings = sorted(
        each for each in os.environ.items() if each[0].startswith(("AWS", "GOOGLE", "AZURE"))
    )
    try:
        yield _store(bucket, tuple(settings))
    except (exceptions.BaseError, FileNotFoundError) as error:
        text = str(error).partition("\n\nDebug source")[0]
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
def _store(bucket: str, _settings: object) -> Any:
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
    # Any client option here would void those of the environment, such as AWS_ALLOW_HTTP.
    return from_url(bucket, retry_config=retries)


def _summarize(text: str) -> str:
    """Summarize an error without the server's reply or the URL's query, which may hold secrets."""
    code = re.search(r"<Code>(\w+)</Code>", text)
    words = re.sub(r"\?\S*|(?<=//)[^/\s]*@", "", re.split(r"<|\{|\n", text)[0]).strip(" :.")
    status = re.search(r"status code: (\d+[\w ]*)", words)
    return (f"the server answered {status[1]}" if status else words[:300]) + (
        f" ({code[1]})" if code else ""
    )
