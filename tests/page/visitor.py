"""What a person does on the page, and what they see there."""

import re

import pytest
from playwright.sync_api import expect

LONG_NAME = "a-fine-tune-with-a-very-long-name-checkpoint-12000"
LOST_CONNECTION = (
    r"net::ERR_|status of 50\d|Connection (to the server was lost|errored out)|Failed to fetch|AbortError|proxy"
)

on_both_screens = pytest.mark.parametrize("visit", ["desktop", "phone"], indirect=True)


class Visitor:
    def __init__(self, page):
        self.page = page
        self.tab = page.locator(".chat:visible")
        self.box = self.tab.get_by_test_id("textbox")
        self.questions = self.tab.locator(".question > .text")
        self.answers = self.tab.locator(".answer > .text")
        self.marks = self.tab.locator(".mark:visible")
        self.notice = self.tab.locator(".notice")
        self.error = self.notice.get_by_role("alert")
        self.model_notice = page.locator("#header .notice")
        self.model = page.get_by_label("Model", exact=True)
        self._errors = []
        self._expected = []
        page.on("console", lambda message: message.type == "error" and self._errors.append(message.text))
        page.on("pageerror", lambda error: self._errors.append(f"Uncaught: {error}"))

    def expect_errors(self, pattern):
        """Allows the errors that the test causes on purpose."""
        self._expected.append(pattern)

    def unexpected_errors(self):
        return [error for error in self._errors if not any(re.search(each, error) for each in self._expected)]

    def write(self, box, text):
        """Clicks on a box, which fails if something covers it, and replaces its text."""
        box.click()
        self.page.keyboard.press("ControlOrMeta+a")
        if text:
            self.page.keyboard.insert_text(text)
        else:
            self.page.keyboard.press("Delete")

    def set(self, **sliders):
        for name, value in sliders.items():
            self.write(self.slider(name.replace("_", " ")), str(value))

    def tick(self, label):
        self.page.get_by_label(label).click()

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()
        expect(self.tab).to_have_id(name.lower())

    def copy(self, what):
        """Presses the last Copy button of this kind, and returns what the clipboard then has."""
        button = self.button(f"Copy {what}").last
        button.click()
        expect(button).to_have_class("copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def stored(self):
        """All that the browser has stored, as one text."""
        return self.page.evaluate("JSON.stringify([localStorage, sessionStorage])")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def slider(self, label):
        return self.page.get_by_label(f"number input for {label}")

    def choose(self, model, label="Model"):
        expect(self.model).not_to_have_value("")
        self.page.get_by_label(label, exact=True).click()
        with self.page.expect_response("**/queue/join*"):  # which asks for the model's sliders
            self.page.get_by_role("option", name=model, exact=True).click()

    def send(self, text, **sliders):
        self.set(**sliders)
        self.write(self.box, text)
        self.tab.locator(".send").click()

    def wait_for_answers(self, count):
        """Returns their texts, once they have ended."""
        expect(self.answers).to_have_count(count)
        expect(self.button("Retry").first).to_be_visible()
        expect(self.tab.locator(".send")).to_be_enabled()
        return self.answers.all_text_contents()

    def details(self, title):
        """Unfolded, for each of the last answers."""
        folds = self.tab.locator("details").filter(has=self.page.get_by_text(title, exact=True)).all()
        for fold in folds:
            if not fold.evaluate("fold => fold.open"):
                fold.locator("summary").click()
            expect(fold.locator("div")).to_be_visible()
        return [fold.locator("div").text_content() for fold in folds]

    def sign_in(self, key):
        self.write(self.page.get_by_label("API key"), key)
        self.button("Sign in").click()
