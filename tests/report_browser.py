"""Opens reports in a headless Chromium that is found on PATH."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

from playwright.sync_api import Page, sync_playwright

CHROMIUM_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
CHROMIUM_FLAGS = (
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
)  # fmt: skip


@dataclass
class LoadedPage:
    page: Page
    errors: list[str] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)


@contextmanager
def launch_chromium():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser


@contextmanager
def open_report(browser, path, width=1280):
    """Yields the page after all its figures are rendered."""
    with browser.new_context(viewport={"width": width, "height": 900}, offline=True) as context:
        page, url = context.new_page(), path.resolve().as_uri()
        loaded_page = LoadedPage(page)
        page.set_default_timeout(120_000)
        page.on(
            "console", lambda message: message.type in ("error", "warning") and loaded_page.errors.append(message.text)
        )
        page.on("pageerror", lambda error: loaded_page.errors.append(str(error)))
        page.on("request", lambda request: request.url != url and loaded_page.requests.append(request.url))
        page.goto(url)
        assert not loaded_page.errors, loaded_page.errors
        page.locator("figure:not(.drawn)").first.wait_for(state="detached")
        yield loaded_page
