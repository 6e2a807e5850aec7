from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.needs import program

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# Blocking through `page.route` would turn the cache off, and Dagster's scripts are large.
_LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def open_page(**options):
    """A page in headless Chromium that can reach files and loopback only."""
    executable = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=_QUIET + _LOOPBACK_ONLY
        )
        page = browser.new_page(**{"viewport": {"width": 1500, "height": 950}} | options)
        try:
            yield page
        finally:
            browser.close()
