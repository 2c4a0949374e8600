"""What a person does on the page, and what they see there."""

from playwright.sync_api import expect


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

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def slider(self, label):
        return self.page.get_by_label(f"number input for {label}")

    def choose(self, model, label="Model"):
        expect(self.slider("Max tokens")).to_be_attached()
        self.page.get_by_label(label, exact=True).click()
        self.page.get_by_role("option", name=model, exact=True).click()

    def send(self, text, **sliders):
        for name, value in sliders.items():
            self.slider(name.replace("_", " ")).fill(str(value))
        self.box.fill(text)
        self.tab.locator(".send").click()

    def wait_for_answers(self, count):
        """Returns their texts, once they have ended."""
        expect(self.answers).to_have_count(count)
        expect(self.button("Retry").first).to_be_visible()
        return self.answers.all_text_contents()

    def details(self, title):
        """Unfolded, for each of the last answers."""
        folds = self.tab.locator("details").filter(has=self.page.get_by_text(title, exact=True)).all()
        for fold in folds:
            fold.locator("summary").click()
            expect(fold.locator("div")).to_be_visible()
        return [fold.locator("div").text_content() for fold in folds]

    def sign_in(self, key):
        self.page.get_by_label("API key").fill(key)
        self.button("Sign in").click()
