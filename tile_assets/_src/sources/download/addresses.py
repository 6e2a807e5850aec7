"""Which addresses are used, and what is said when one fails. No message shows a password."""

import re
from urllib.parse import urljoin, urlsplit

import requests

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.version import __version__


def check_base_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        requests.Request("GET", url).prepare()
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or parts.query or parts.fragment:
        shown = re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL)  # It cannot be parsed.
        raise TileAssetsError(
            f"--base-url {shown!r} is not the address of a folder. Write it as https://host/path."
        )


def open_session() -> requests.Session:
    session = requests.Session()
    session.headers.update(
        {"User-Agent": f"tile-assets/{__version__}", "Accept-Encoding": "identity"}
    )
    session.hooks["response"].append(_refuse_downgrade)
    return session


def explain(url: str, error: BaseException) -> str:
    """Return the cause of a temporary failure. A permanent failure is raised."""
    way_out = "Check --base-url"
    may_pass = not isinstance(error, ValueError | requests.TooManyRedirects)
    if isinstance(error, requests.HTTPError) and (reply := error.response) is not None:
        cause = f"the server answered {reply.status_code} {reply.reason}".rstrip()
        may_pass = reply.status_code in (408, 429) or reply.status_code >= 500
    else:
        while earlier := error.__cause__ or error.__context__:
            error = earlier
        cause = str(error).rstrip(".")
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        cause, may_pass = f"the server's certificate is not trusted ({cause})", False
        way_out = "Behind a proxy, set REQUESTS_CA_BUNDLE to its authority's certificate"
    if not may_pass:
        raise TileAssetsError(f"{without_password(url)}: {cause}. {way_out}.") from None
    return cause


def _refuse_downgrade(response: requests.Response, **_: object) -> None:
    if response.is_redirect and response.url.startswith("https:"):
        target = urljoin(response.url, response.headers["Location"])
        if urlsplit(target).scheme != "https":
            response.close()
            raise TileAssetsError(
                f"{without_password(response.url)} redirects to {without_password(target)}, "
                "which is not HTTPS. If you trust that address, pass its folder as --base-url."
            )


def without_password(url: str) -> str:
    return re.sub(r"//[^/]*@", "//", url, count=1)
