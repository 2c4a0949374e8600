"""The web page, in headless Chromium. A test runs at a desktop's width, unless it asks for a phone's too."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import adapters, tiny
from tests.page.visitor import LONG_NAME, Visitor
from tests.server.process import WITH_FAULTS, Server, settings_file
from tests.support import DEMO

expect.set_options(timeout=30_000)

SCREENS = {
    "desktop": {"viewport": {"width": 1400, "height": 800}},
    "phone": {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True},
}
# Gradio shows an error over a component or in a toast, and logs neither.
REPORT_GRADIOS_ERRORS = """
const reported = new WeakSet();
new MutationObserver(() => {
  for (const error of document.querySelectorAll(".wrap .error, .toast-body.error, .error-container")) {
    if (!reported.has(error)) console.error(`On the screen: ${error.textContent}`);
    reported.add(error);
  }
}).observe(document, { childList: true, subtree: true });
"""
# On leaving the page, Gradio aborts its own calls, and logs that if one was still open.
IGNORE_GRADIOS_ABORTS_ON_LEAVING = """
addEventListener("beforeunload", () => {
  const log = console.error;
  console.error = (...parts) => /AbortError|Connection errored out/.test(parts.join(" ")) || log(...parts);
});
"""


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "These tests need Chromium on the PATH."
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path_factory.mktemp("chromium"))}  # for its crash reports
    with sync_playwright() as playwright:
        options = ["--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=options, env=environment)


@pytest.fixture
def visit(browser, request):
    """Opens the page in a new browser profile, or in another tab `beside` a visitor's.

    The test fails on any error in the console or on the screen that its visitor has not been told to expect.
    """
    contexts, visitors, urls = [], [], []

    def open_page(url, beside=None, stored=None):
        if beside:
            context = beside.page.context
        else:
            items = [{"name": name, "value": value} for name, value in (stored or {}).items()]
            context = browser.new_context(
                ignore_https_errors=True,
                permissions=["clipboard-read", "clipboard-write"],
                storage_state={"origins": [{"origin": url, "localStorage": items}]} if stored else None,
                **SCREENS[getattr(request, "param", "desktop")],
            )
            context.set_default_timeout(30_000)
            context.add_init_script(REPORT_GRADIOS_ERRORS)
            context.add_init_script(IGNORE_GRADIOS_ABORTS_ON_LEAVING)
            context.on("request", lambda sent: urls.append(sent.url))
            contexts.append(context)
        visitors.append(visitor := Visitor(context.new_page()))
        visitor.page.goto(url)
        return visitor

    yield open_page
    errors = [error for visitor in visitors for error in visitor.unexpected_errors()]
    for context in contexts:
        context.close()
    own = ("http://127.0.0.1", "https://127.0.0.1", "data:", "blob:")
    assert [url for url in urls if not url.startswith(own)] == []
    assert not errors, "\n".join(errors)


@pytest.fixture(scope="package")
def studio(tmp_path_factory):
    """Tiny models that never end an answer by themselves, with faults to inject."""
    folder = tmp_path_factory.mktemp("studio")
    base = tiny.save(folder / "base")
    adapters.save(folder / "tuned", base)
    thinks = "{% if add_generation_prompt %}<think>\n{% endif %}"
    thinker = tiny.save(folder / "thinker", words=tiny.tokenizer(tiny.TEMPLATE + thinks))
    sources = {"base": base, "tuned": folder / "tuned", "thinker": thinker, "absent": "/my secrets/absent.jld2"}
    defaults = {"max_tokens": 12, "temperature": 0.9, "top_k": 250, "ignore_eos": True}
    models = [{"name": name, "source": str(source), "defaults": defaults} for name, source in sources.items()]
    models.append({"name": "julia", "source": str(DEMO)})
    models.append({"name": LONG_NAME, "source": str(DEMO)})
    with Server(folder, WITH_FAULTS, KOBENTO_CONFIG=settings_file(folder, models)) as running:
        for name in (
            "tuned",
            "thinker",
            "julia",
        ):  # a first load may compile kernels, which takes longer than a page waits
            running.post("/tokenize", model=name, prompt="a").raise_for_status()
        yield running
