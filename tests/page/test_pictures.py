"""Pictures on the page."""

import base64
import io
import subprocess
import sys

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.page.visitor import on_both_screens
from tests.pictures import seeing
from tests.pictures.seeing import picture, saved, shows
from tests.server.process import Server, settings_file
from tests.support import user

pytestmark = pytest.mark.slow

FIRST, SECOND, THIRD = map(picture, (1, 2, 3))
FILE_FROM_BASE64 = (
    "new File([Uint8Array.from(atob(content), (each) => each.charCodeAt(0))], 'a.png', { type: 'image/png' })"
)


@pytest.fixture(scope="module")
def gallery(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("gallery")
    models = seeing.served(idefics3=seeing.speller(folder / "speller", "idefics3"), blind=tiny_folder)
    with Server(folder, KOBENTO_CONFIG=settings_file(folder, models)) as running:
        assert answer_to(running, shows(FIRST)) != answer_to(running, shows(SECOND))  # which also loads the tower
        running.post("/tokenize", model="blind", prompt="a").raise_for_status()
        yield running


def answer_to(server, *messages, **fields):
    reply = server.post("/v1/chat/completions", messages=messages, **fields).raise_for_status()
    return reply.json()["choices"][0]["message"]["content"]


def assistant(text):
    return {"role": "assistant", "content": text}


def last_answer(visitor, count):
    return visitor.wait_for_answers(count)[-1]


def waiting(visitor):
    return visitor.tab.get_by_role("button", name="Remove the picture")


def sent(visitor):
    return visitor.tab.get_by_role("button", name="Save the picture")


def shown_by(thumbnail):
    """The file that is drawn on it."""
    background = thumbnail.evaluate("thumbnail => getComputedStyle(thumbnail).backgroundImage")
    return base64.b64decode(background.partition(";base64,")[2].rstrip('")'))


def choose_files(visitor, *pictures, kind="image/png"):
    expect(visitor.slider("Max tokens")).to_be_enabled()
    with visitor.page.expect_file_chooser() as opened:
        visitor.button("Picture").click()
    contents = [each if isinstance(each, bytes) else saved(each) for each in pictures]
    opened.value.set_files([{"name": "a", "mimeType": kind, "buffer": content} for content in contents])


def paste(visitor, image):
    copy = f"content => navigator.clipboard.write([new ClipboardItem({{ 'image/png': {FILE_FROM_BASE64} }})])"
    visitor.box.click()
    visitor.page.evaluate(copy, base64.b64encode(saved(image)).decode())
    visitor.page.keyboard.press("ControlOrMeta+v")


def drop(visitor, image, folder):
    """Drags a file in from outside the browser."""
    image.save(folder / "dropped.png")
    place = visitor.tab.locator(".transcript").bounding_box()
    dragged = {"items": [], "files": [str(folder / "dropped.png")], "dragOperationsMask": 1}
    browser = visitor.page.context.new_cdp_session(visitor.page)
    for step in ("dragEnter", "dragOver", "drop"):
        browser.send(
            "Input.dispatchDragEvent", {"type": step, "x": place["x"] + 20, "y": place["y"] + 20, "data": dragged}
        )


def test_pictures_come_by_button_paste_and_drop_and_stay_through_turns_and_reloads(gallery, visit, tmp_path):
    visitor = visit(gallery.url)
    choose_files(visitor, THIRD, FIRST)
    expect(waiting(visitor)).to_have_count(2)
    waiting(visitor).first.click()
    paste(visitor, SECOND)
    expect(waiting(visitor)).to_have_count(2)
    visitor.page.reload()
    expect(waiting(visitor)).to_have_count(2)
    assert shown_by(waiting(visitor).first) == saved(FIRST)
    visitor.send("Which?")
    chat = [shows(FIRST, SECOND, "Which?")]
    chat.append(assistant(last_answer(visitor, 1)))
    assert chat[-1]["content"] == answer_to(gallery, chat[0])
    expect(waiting(visitor)).to_have_count(0)

    visitor.page.reload()
    expect(sent(visitor)).to_have_count(2)
    assert shown_by(sent(visitor).first) == saved(FIRST)
    drop(visitor, THIRD, tmp_path)
    expect(waiting(visitor)).to_have_count(1)
    visitor.box.press("Enter")  # a picture needs no words
    chat.append(shows(THIRD))
    chat.append(assistant(last_answer(visitor, 2)))
    assert chat[-1]["content"] == answer_to(gallery, *chat[:-1])
    visitor.send("And?")
    answer = last_answer(visitor, 3)
    assert answer == answer_to(gallery, *chat, user("And?"))

    for thumbnail in sent(visitor).all():
        with visitor.page.expect_download() as download:
            thumbnail.click()
        download.value.save_as(tmp_path / download.value.suggested_filename)
    [python] = visitor.details("Python")
    assert subprocess.check_output([sys.executable, "-c", python], cwd=tmp_path).decode() == answer


def test_continue_retry_and_edit_keep_a_turns_pictures_and_clear_leaves_no_copy(gallery, visit):
    visitor = visit(gallery.url)
    choose_files(visitor, FIRST)
    visitor.send("One")
    first = last_answer(visitor, 1)
    for action, expected in (("Continue", answer_to(gallery, shows(FIRST, "One"), max_tokens=32)), ("Retry", first)):
        visitor.button(action).click()
        expect(visitor.answers).to_have_text(expected)
        visitor.wait_for_answers(1)
    choose_files(visitor, SECOND)
    visitor.send("Two")
    visitor.wait_for_answers(2)
    first_file, second_file = (base64.b64encode(saved(each)).decode() for each in (FIRST, SECOND))
    assert first_file in visitor.stored() and second_file in visitor.stored()

    visitor.tab.get_by_label("Edit the message").first.click()
    visitor.write(visitor.tab.get_by_label("Edited message").first, "Three")
    visitor.button("Send again").first.click()
    assert last_answer(visitor, 1) == answer_to(gallery, shows(FIRST, "Three"))
    assert first_file in visitor.stored() and second_file not in visitor.stored()

    choose_files(visitor, SECOND)
    expect(waiting(visitor)).to_have_count(1)
    visitor.button("Clear").click()
    expect(visitor.tab.locator("[data-picture]")).to_have_count(0)
    assert "base64" not in visitor.stored()
    assert first_file not in visitor.page.content()


@on_both_screens
def test_a_refusal_leaves_the_pictures_in_the_tray(gallery, visit):
    visitor = visit(gallery.url)
    visitor.choose("blind")
    choose_files(visitor, FIRST, SECOND, THIRD, b"%PDF-1.7")
    visitor.send("What?")
    expect(visitor.error).to_contain_text("'blind' can't see pictures")
    expect(visitor.box).to_have_value("What?")
    expect(waiting(visitor)).to_have_count(4)
    expect(sent(visitor)).to_have_count(0)
    visitor.choose("idefics3")
    visitor.button("Send").click()
    expect(visitor.error).to_contain_text("Picture 4 is PDF")
    expect(visitor.box).to_have_value("What?")
    waiting(visitor).last.click()
    visitor.button("Send").click()
    assert last_answer(visitor, 1) == answer_to(gallery, shows(FIRST, SECOND, THIRD, "What?"))
    buttons = [visitor.button(name).bounding_box() for name in ("Send", "Picture", "Stop", "Clear")]
    assert len({(box["y"], box["height"]) for box in buttons}) == 1
    choose_files(visitor, *[FIRST] * 12)
    expect(waiting(visitor)).to_have_count(12)
    for in_view in (waiting(visitor).last, visitor.button("Send")):
        expect(in_view).to_be_in_viewport(ratio=0.9)
    assert visitor.page.evaluate("document.documentElement.scrollWidth") == visitor.page.viewport_size["width"]


def test_a_phones_photo_is_kept_small_and_upright(gallery, visit):
    visitor = visit(gallery.url)
    choose_files(visitor, seeing.photo(), kind="image/jpeg")
    visitor.send("What?")
    answer = last_answer(visitor, 1)
    visitor.page.reload()
    kept = shown_by(sent(visitor))
    assert Image.open(io.BytesIO(kept)).size == (1152, 1536)
    assert answer == answer_to(gallery, shows(kept, "What?"))


def test_the_playground_keeps_its_own_picture_as_it_does_its_prompt(gallery, visit):
    visitor = visit(gallery.url)
    choose_files(visitor, SECOND)
    visitor.open_tab("Playground")
    choose_files(visitor, FIRST)
    for words in ("One", "Two"):
        visitor.send(words)
        expect(visitor.questions).to_have_text([words])
        assert last_answer(visitor, 1) == answer_to(gallery, shows(FIRST, words))
        expect(waiting(visitor)).to_have_count(1)
    visitor.page.reload()
    expect(waiting(visitor)).to_have_count(1)
    visitor.open_tab("Playground")
    assert shown_by(sent(visitor)) == saved(FIRST)
    visitor.button("Clear").click()
    expect(visitor.tab.locator("[data-picture]")).to_have_count(0)
    visitor.open_tab("Chat")
    assert shown_by(waiting(visitor)) == saved(SECOND)
