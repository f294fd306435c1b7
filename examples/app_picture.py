"""Take the README's screenshot of `kbvqa app`, on the example catalog. Accepts that command's options."""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Locator, Page, sync_playwright

from kbvqa_hf.app.samples import CATALOG_SAMPLES
from kbvqa_hf.cli import app

CHROMIUM_PATH = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
TIMEOUT_MS = 600_000
"""The first question on the catalog may download a model."""


@contextmanager
def launch_browser() -> Iterator[Browser]:
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM_PATH) as browser:
        yield browser


def upload_image(tab: Page, path: Path) -> None:
    tab.locator("#image input[type=file]").set_input_files(path)
    tab.locator(f"#image img[src$='{path.name}']").wait_for(state="attached")


def submit_question(tab: Page, question: str) -> Locator:
    """Press Ask, and return the question's card, which may still be in progress."""
    card_count = tab.locator(".kb-card").count()
    tab.locator("#question").get_by_role("textbox").fill(question)
    tab.locator("#ask").click()
    tab.locator(".kb-card").nth(card_count).wait_for()
    return tab.locator(f"[data-card-id='{tab.locator('.kb-card').first.get_attribute('data-card-id')}']")


def wait_for_answers(tab: Page) -> None:
    tab.locator(".kb-card[aria-busy=true]").first.wait_for(state="detached")


def ask_question(tab: Page, question: str) -> Locator:
    """Return the question's card once it has an answer or an error."""
    card = submit_question(tab, question)
    wait_for_answers(tab)
    return card


def take_screenshot(browser: Browser, url: str, output_path: Path) -> None:
    image_path, question = next(iter(CATALOG_SAMPLES.items()))
    tab = browser.new_page(viewport={"width": 1280, "height": 735}, device_scale_factor=1.5)
    tab.set_default_timeout(TIMEOUT_MS)
    tab.goto(url)
    upload_image(tab, image_path)
    tab.get_by_label("Example catalog", exact=True).check()
    ask_question(tab, question)
    tab.evaluate("window.scrollTo(0, 0)")
    tab.screenshot(path=output_path, animations="disabled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs", "app.jpg"), dest="output_path", metavar="FILE")
    app.add_arguments(parser)
    args = parser.parse_args()
    page = app.start_demo(args)
    with launch_browser() as browser:
        take_screenshot(browser, page.local_url, args.output_path)
    page.close()
    print(f"Wrote {args.output_path}")


if __name__ == "__main__":
    main()
