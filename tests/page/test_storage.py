"""What the browser keeps, and for how long."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.process import until
from tests.support import ROOT

pytestmark = pytest.mark.slow

FILL_THE_STORAGE = """
localStorage.junk = "";
for (let size = 1 << 22; size; size >>= 1) {
  try { localStorage.junk += "x".repeat(size) } catch {}
}
"""


def test_what_the_first_release_stored_opens_and_clear_leaves_no_copy(studio, visit):
    """That release's own page wrote the file, with Gradio's history of its calls."""
    stored = json.loads((ROOT / "tests/stored/page-0.1.0/local_storage.json").read_text())
    assert "swordfish" in str(stored)
    visitor = visit(studio.url, stored=stored | {"gradio:run-history:v2:1": "another app's"})
    visitor.wait_for_answers(4)
    visitor.page.reload()
    begun = visitor.wait_for_answers(4)[-1]
    assert begun == "p>>>>>>>>>>>"
    expect(visitor.questions).to_have_text(["My password is swordfish", "Où est le bento? 弁当"])
    expect(visitor.box).to_have_value("Half a thought")
    expect(visitor.page.get_by_label("Compare with")).to_have_value("tuned")
    expect(visitor.page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(visitor.slider("Temperature")).to_have_value("0")
    visitor.button("Continue").last.click()
    expect(visitor.tab.locator(".speed").last).to_contain_text("24 tokens")
    assert visitor.wait_for_answers(4)[-1].startswith(begun)

    visitor.button("Clear").click()
    visitor.open_tab("Playground")
    expect(visitor.questions).to_have_text(["Once upon a time"])
    visitor.button("Clear").click()
    expect(visitor.questions).to_have_count(0)
    left = visitor.stored()
    assert [words for words in ("swordfish", "Once upon", "kobento-chat", "kobento-playground") if words in left] == []
    assert "another app's" in left


def test_two_tabs_keep_their_own_chats_and_settings_also_after_they_are_closed(studio, visit):
    def expect_state(visitor, questions, temperature):
        expect(visitor.questions).to_have_text(questions)
        expect(visitor.slider("Temperature")).to_have_value(temperature)

    first = visit(studio.url)
    first.send("Both", Temperature=0.25)
    first.wait_for_answers(1)
    second = visit(studio.url, beside=first)
    expect_state(second, ["Both"], "0.25")
    second.send("Second", Temperature=0.5)
    first.send("First")
    for visitor in (second, first):
        visitor.wait_for_answers(2)
    second.page.reload()
    expect_state(second, ["Both", "Second"], "0.5")

    first.page.close(run_before_unload=True)
    second.page.wait_for_function("Object.keys(localStorage).filter((key) => key.endsWith(':owner')).length === 1")
    reopened = visit(studio.url, beside=second)
    expect_state(reopened, ["Both", "First"], "0.25")
    reopened.button("Clear").click()
    until(lambda: "Second" in second.stored() and "First" not in second.stored())

    with second.page.context.expect_page() as opening:
        second.page.evaluate("void open(location.href)")  # like a duplicate, it has a copy of the session's storage
    opening.value.get_by_role("button", name="Clear", exact=True).click()
    expect(opening.value.locator(".question")).to_have_count(0)
    second.page.reload()
    expect_state(second, ["Both", "Second"], "0.5")


def test_the_page_says_when_it_cant_save_and_catches_up_once_it_can(studio, visit):
    visitor = visit(studio.url)
    warning = visitor.page.get_by_text("This page can't save")
    expect(visitor.slider("Max tokens")).to_be_enabled()
    expect(warning).to_be_hidden()
    visitor.page.evaluate(FILL_THE_STORAGE)
    visitor.send("One")
    answers = visitor.wait_for_answers(1)
    expect(warning).to_be_in_viewport(ratio=1)
    visitor.page.evaluate("localStorage.removeItem('junk')")
    visitor.write(visitor.box, "Two")
    expect(warning).to_be_hidden()
    visitor.page.reload()
    assert visitor.wait_for_answers(1) == answers
