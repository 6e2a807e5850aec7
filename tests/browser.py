from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

from tests.needs import program

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def open_page(**options):
    """A page in headless Chromium that can reach files and loopback only."""
    executable = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_QUIET)
        page = browser.new_page(**{"viewport": {"width": 1500, "height": 950}} | options)
        page.route(
            lambda url: urlsplit(url).hostname not in (None, "127.0.0.1"),
            lambda route: route.abort(),
        )
        try:
            yield page
        finally:
            browser.close()
