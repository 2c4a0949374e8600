"""A tab of the page has a transcript, a box to write in, and buttons. This module says what they do."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, Literal

import gradio as gr
from pydantic import BaseModel, NonNegativeInt

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.ui.controls import Controls, kept_in_browser, notice
from kobento.server.ui.preferences import Preferences
from kobento.server.ui.reply import Reply
from kobento.server.ui.snippets import snippets
from kobento.server.ui.tasks import Shown, Tasks, Updates, closing_notice, refreshes, waiting_notice
from kobento.server.ui.transcript import Answer, Turn, html


class Press(BaseModel, from_attributes=True):
    """This says which button was pressed: one in the transcript, or by default Send."""

    action: Literal["send", "edit", "retry", "continue"] = "send"
    turn: NonNegativeInt = 0
    answer: NonNegativeInt = 0
    edited: str = ""


class Chat:
    """A chat is one tab of the page.

    The browser keeps each turn as a string of JSON, and shows it as one of HTML. Gradio sends those that changed.
    """

    def __init__(self, engine: AsyncEngine, needs_key: bool, name: str, *, remembers: bool) -> None:
        """Builds the tab. Unless it `remembers`, it has a single turn, and leaves the text in its box."""
        self._engine = engine
        self._needs_key = needs_key
        self._remembers = remembers
        self._tasks = Tasks()
        self._turns = kept_in_browser(name, [])
        self._draft = kept_in_browser(f"{name}-draft", [""])
        with gr.Column(elem_id=name, elem_classes="chat"):
            self._transcript = gr.HTML(
                [],
                html_template="<div class='transcript'>${value.join('')}</div>",
                js_on_load="follow(element.firstChild, trigger, watch)",
                apply_default_css=False,
            )
            self._notice = notice()
            self._box = gr.Textbox(
                label="Message" if remembers else "Prompt",
                placeholder="Say something" if remembers else "A JuliaGPT continues this text",
                container=False,
                lines=1 if remembers else 4,
                max_lines=6,
                autofocus=remembers,
            )
            with gr.Row():
                self._send = gr.Button(
                    "Send" if remembers else "Generate", variant="primary", min_width=80, elem_classes="send"
                )
                self._stop = gr.Button("Stop", interactive=False, min_width=80, elem_classes="stop-button")
                self._clear = gr.Button("Clear", min_width=80)

    def wire(self, page: gr.Blocks, controls: Controls) -> None:
        """Connects the tab's events to their handlers. An event whose `fn` is None runs only in the browser."""
        kept = [self._turns, controls.kept]
        outputs = [self._turns, self._transcript, self._notice, self._box, self._send, self._stop]
        presses = [self._send.click, self._box.submit, self._transcript.click]
        answered = gr.on(presses, self._answer, [*kept, self._box], outputs, show_progress="hidden")
        for trigger in (page.load, controls.recoloured.then, answered.then):
            trigger(_shown, kept, self._transcript, show_progress="hidden", trigger_mode="always_last")
        answered.failure(fn=None, outputs=self._notice, js="() => refusalNotice")
        self._stop.click(self._on_stop, show_progress="hidden")
        self._clear.click(self._on_clear, outputs=outputs, show_progress="hidden")
        self._box.change(fn=None, inputs=self._box, outputs=self._draft, js="(text) => [[text]]")
        page.load(fn=None, inputs=self._draft, outputs=self._box, js="([text]) => text")

    async def _on_stop(self, visit: gr.Request) -> None:
        self._tasks.stop(visit)

    async def _on_clear(self, visit: gr.Request) -> Updates:
        self._tasks.abandon(visit)
        return self._cleared()

    def _cleared(self) -> Updates:
        return {self._turns: [], self._transcript: [], self._notice: ""} | self._buttons(busy=False)

    def _buttons(self, busy: bool) -> Updates:
        return {self._send: gr.update(interactive=not busy), self._stop: gr.update(interactive=busy)}

    async def _answer(
        self, visit: gr.Request, event: gr.EventData, turns: list[str], kept: Any, text: str | None
    ) -> AsyncIterator[Updates]:
        """Answers a press of a button, and yields the page's updates until the reply has ended."""
        chosen = Preferences.model_validate(kept)
        press = Press.model_validate(event) if isinstance(event.target, gr.HTML) else Press()
        reply = self._reply_to(press, _parsed(turns), chosen.models(self._engine), text or "")
        if not reply.turn.question.strip():
            yield gr.skip()
            return
        as_code = partial(snippets, visit.headers.get("origin", ""), needs_key=self._needs_key)
        names = [answer.model for answer in reply.answers]
        chat_updates = self._chat_updates(reply, chosen.probabilities)
        shown = Shown()

        def updates(status: str, busy: bool) -> Updates:
            box = {self._box: ""} if reply.accepted and press.action == "send" and self._remembers else {}
            others = box | {self._notice: status} | self._buttons(busy)
            changes = next(chat_updates) | shown.changes(others)
            return changes or gr.skip()

        with self._tasks.run(visit, reply.write(self._engine, chosen, as_code)) as task:
            async for _ in refreshes(task):
                yield updates(waiting_notice(self._engine, names) if reply.is_waiting else "", busy=True)
            if self._tasks.is_wanted(visit, task):
                yield updates(closing_notice(task), busy=False)
            else:
                yield self._cleared()  # an update may have been on its way when Clear was pressed

    def _chat_updates(self, reply: Reply, probabilities: bool) -> Iterator[Updates]:
        """Yields the transcript's updates without end, each with the reply as it is by then."""
        while not reply.accepted:
            yield {}
        for turn in reply.earlier:
            turn.drop_details()
        kept = [turn.model_dump_json() for turn in reply.earlier]
        earlier = [
            html.turn(turn, number, is_last=False, probabilities=probabilities)
            for number, turn in enumerate(reply.earlier)
        ]
        while True:
            last = html.turn(reply.turn, len(earlier), is_last=True, probabilities=probabilities)
            yield {self._turns: [*kept, reply.turn.model_dump_json()], self._transcript: [*earlier, last]}

    def _reply_to(self, press: Press, turns: list[Turn], models: list[str], text: str) -> Reply:
        """Returns the reply that a press asks for. It replaces the pressed turn and drops those after it."""
        if press.action == "send":
            earlier = turns if self._remembers else []
        else:
            earlier = turns[: press.turn]
            turn = turns[press.turn]
            if press.action == "continue":
                return Reply(earlier, turn, [turn.answers[press.answer]])
            text = press.edited if press.action == "edit" else turn.question
        turn = Turn(question=text, answers=[Answer(model=model) for model in models])
        return Reply(earlier, turn, turn.answers)


def _parsed(turns: list[str]) -> list[Turn]:
    return [Turn.model_validate_json(turn) for turn in turns]


async def _shown(turns: list[str], kept: Any) -> list[str]:
    """Returns the HTML of each turn that the browser has kept."""
    coloured = Preferences.model_validate(kept).probabilities
    last = len(turns) - 1
    return [
        html.turn(turn, number, is_last=number == last, probabilities=coloured)
        for number, turn in enumerate(_parsed(turns))
    ]
