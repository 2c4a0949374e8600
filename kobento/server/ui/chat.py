"""A tab of the page: a transcript, a box to write in, and what their buttons do."""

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
    """Of a button in the transcript, or else of Send."""

    action: Literal["send", "edit", "retry", "continue"] = "send"
    turn: NonNegativeInt = 0
    answer: NonNegativeInt = 0
    edited: str = ""


class Chat:
    """The browser keeps each turn as a string of JSON, and shows it as one of HTML. Gradio sends those that changed."""

    def __init__(self, engine: AsyncEngine, needs_key: bool, name: str, *, remembers: bool) -> None:
        """One that doesn't remember has a single turn, and leaves the text in its box."""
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
            label, hint = ("Message", "Say something") if remembers else ("Prompt", "A JuliaGPT continues this text")
            self._box = gr.Textbox(
                label=label,
                placeholder=hint,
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
        kept = [self._turns, controls.kept]
        outputs = [self._turns, self._transcript, self._notice, self._box, self._send, self._stop]
        presses = [self._send.click, self._box.submit, self._transcript.click]
        answered = gr.on(presses, self._answer, [*kept, self._box], outputs, show_progress="hidden")
        for trigger in (page.load, controls.recoloured.then, answered.then):
            trigger(_shown, kept, self._transcript, show_progress="hidden", trigger_mode="always_last")
        answered.failure(None, None, self._notice, js="() => refusalNotice")
        self._stop.click(self._on_stop, show_progress="hidden")
        self._clear.click(self._on_clear, None, outputs, show_progress="hidden")
        self._box.change(None, self._box, self._draft, js="(text) => [[text]]")
        page.load(None, self._draft, self._box, js="([text]) => text")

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
        chosen = Preferences.model_validate(kept)
        press = Press.model_validate(event) if isinstance(event.target, gr.HTML) else Press()
        reply = self._reply_to(press, _parsed(turns), chosen.models(self._engine), text or "")
        if not reply.turn.question.strip():
            yield gr.skip()
            return
        as_code = partial(snippets, visit.headers.get("origin", ""), needs_key=self._needs_key)
        names = [answer.model for answer in reply.answers]
        chat, shown = self._chat_updates(reply, chosen.probabilities), Shown()

        def updates(status: str, busy: bool) -> Updates:
            box = {self._box: ""} if reply.accepted and press.action == "send" and self._remembers else {}
            return next(chat) | shown.changes(box | {self._notice: status} | self._buttons(busy)) or gr.skip()

        with self._tasks.run(visit, reply.write(self._engine, chosen, as_code)) as task:
            async for _ in refreshes(task):
                yield updates(waiting_notice(self._engine, names) if reply.is_waiting else "", busy=True)
            # An update may have been on its way when Clear was pressed.
            yield updates(closing_notice(task), busy=False) if self._tasks.is_wanted(visit, task) else self._cleared()

    def _chat_updates(self, reply: Reply, probabilities: bool) -> Iterator[Updates]:
        """Each has the reply as it is by then."""
        while not reply.accepted:
            yield {}
        for turn in reply.earlier:
            turn.drop_details()
        kept = [turn.model_dump_json() for turn in reply.earlier]
        earlier = [html.turn(turn, number, False, probabilities) for number, turn in enumerate(reply.earlier)]
        while True:
            last = html.turn(reply.turn, len(earlier), True, probabilities)
            yield {self._turns: [*kept, reply.turn.model_dump_json()], self._transcript: [*earlier, last]}

    def _reply_to(self, press: Press, turns: list[Turn], models: list[str], text: str) -> Reply:
        if press.action == "send":
            earlier = turns if self._remembers else []
        else:
            earlier, turn = turns[: press.turn], turns[press.turn]
            if press.action == "continue":
                return Reply(earlier, turn, [turn.answers[press.answer]])
            text = press.edited if press.action == "edit" else turn.question
        turn = Turn(question=text, answers=[Answer(model=model) for model in models])
        return Reply(earlier, turn, turn.answers)


def _parsed(turns: list[str]) -> list[Turn]:
    return [Turn.model_validate_json(turn) for turn in turns]


async def _shown(turns: list[str], kept: Any) -> list[str]:
    coloured = Preferences.model_validate(kept).probabilities
    return [html.turn(turn, n, n == len(turns) - 1, coloured) for n, turn in enumerate(_parsed(turns))]
