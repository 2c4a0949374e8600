"""A tab of the page has a transcript, a box to write in, and buttons. This module says what they do."""

import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import gradio as gr

from kobento.engine.errors import RequestError
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.ui.controls import Controls, held_in_browser, notice
from kobento.server.ui.preferences import Preferences
from kobento.server.ui.presses import Press
from kobento.server.ui.reply import Reply
from kobento.server.ui.snippets import snippets
from kobento.server.ui.tasks import Shown, Tasks, Updates, closing_notice, refreshes, waiting_notice
from kobento.server.ui.transcript import Turn, View, html, rendered


class Chat:
    """A chat is one tab of the page. The class of the same name in page.js is its half in the browser.

    The browser keeps each turn as a string of JSON, and shows it as one of HTML. Gradio sends those that changed.
    """

    def __init__(self, engine: AsyncEngine, needs_key: bool, name: str, *, remembers: bool) -> None:
        """Builds the tab. Unless it `remembers`, it has a single turn, and leaves the text in its box."""
        self._engine = engine
        self._needs_key = needs_key
        self._name = name
        self._remembers = remembers
        self._tasks = Tasks()
        self._views: dict[str | None, View] = {}  # of the visitors who are being answered
        self._turns = held_in_browser([])
        arguments = f"'{name}', {json.dumps(remembers)}, element.firstChild, trigger, watch"
        with gr.Column(elem_id=name, elem_classes="chat"):
            self._transcript = gr.HTML(
                [],
                html_template="<div class='transcript'>${value.join('')}</div>",
                js_on_load=f"chats.{name} = new Chat({arguments})",
                apply_default_css=False,
            )
            self._notice = notice()
            gr.HTML(
                "<div class='tray'></div>",
                js_on_load=f"pictures.{name} = new Pictures('{name}', element.firstChild)",
                apply_default_css=False,
            )
            self._box = gr.Textbox(
                label="Message" if remembers else "Prompt",
                placeholder="Say something" if remembers else "A JuliaGPT continues this text",
                container=False,
                lines=1 if remembers else 3,
                max_lines=6,
                autofocus=remembers,
                interactive=True,
                elem_id=f"{name}-box",
            )
            with gr.Row():
                self._send = gr.Button(
                    "Send" if remembers else "Generate", variant="primary", min_width=64, elem_classes="send"
                )
                gr.Button("Picture", min_width=64, elem_classes="attach")
                self._stop = gr.Button("Stop", interactive=False, min_width=64, elem_classes="stop-button")
                self._clear = gr.Button("Clear", min_width=64)

    def wire(self, opened: Any, controls: Controls) -> None:
        """Connects the tab's events to their handlers. An event whose `fn` is None runs only in the browser.

        `opened` is the event after which the browser's storage can be read.
        """
        name = self._name
        kept = [self._turns, controls.kept]
        contents = [self._turns, self._transcript, self._notice]
        buttons = [self._send, self._stop]

        restore = f"() => [storage.get('{name}') ?? [], storage.get('{name}-draft') ?? '']"
        restored = opened.then(fn=None, outputs=[self._turns, self._box], js=restore)
        self._transcript.change(fn=None, inputs=self._turns, js=f"(turns) => chats.{name}.keepTurns(turns)")

        # page.js turns every press, Send's too, into a click of the transcript.
        answered = self._transcript.click(
            self._answer, kept, [*contents, *buttons], show_progress="hidden", trigger_mode="multiple"
        )
        for ended in (answered.success, answered.failure):
            ended(fn=None, inputs=self._turns, outputs=buttons, js=f"(turns) => chats.{name}.finish(turns)")
        answered.failure(fn=None, outputs=self._notice, js="() => refusalNotice")
        for trigger in (restored.then, controls.view_changed.then, answered.success):
            trigger(self._show, kept, self._transcript, show_progress="hidden", trigger_mode="always_last")
        controls.model_changed.then(fn=None, outputs=self._notice, js="() => ''")

        self._stop.click(self._on_stop, show_progress="hidden")
        cleared = self._clear.click(fn=None, outputs=contents, js=f"() => chats.{name}.clear()")
        cleared.then(self._on_clear, outputs=contents, show_progress="hidden")

    async def _on_stop(self, visit: gr.Request) -> None:
        self._tasks.stop(visit)

    async def _on_clear(self, visit: gr.Request) -> Updates:
        self._tasks.abandon(visit)
        return self._cleared()

    def _cleared(self) -> Updates:
        """Returns an empty chat. The browser has emptied it already, but an update may have been on its way."""
        return {self._turns: [], self._transcript: [], self._notice: ""}

    async def _show(self, visit: gr.Request, turns: list[str], kept: Any) -> Any:
        """Returns the HTML of each turn that the browser has kept. An answer that is under way shows them itself."""
        view = Preferences.model_validate(kept).view
        if visit.session_hash in self._views:
            self._views[visit.session_hash] = view
            return gr.skip()
        return rendered(_parsed(turns), view)

    async def _answer(
        self, visit: gr.Request, event: gr.EventData, turns: list[str], kept: Any
    ) -> AsyncIterator[Updates]:
        """Answers a press of a button, and yields the page's updates until the reply has ended."""
        chosen = Preferences.model_validate(kept)
        before = _parsed(turns)
        try:
            reply = Press.model_validate(event).reply(before, chosen.models(self._engine), self._remembers)
        except RequestError as error:
            yield {self._notice: html.error(str(error))}
            return
        as_code = partial(snippets, visit.headers.get("origin", ""), needs_key=self._needs_key)
        names = [answer.model for answer in reply.answers]
        transcript = _Transcript(before, reply)
        shown = Shown()

        def updates(status: str) -> Updates:
            view = self._views.get(visit.session_hash, chosen.view)
            new: Updates = {self._turns: transcript.turns()} if reply.accepted else {}
            new |= {self._transcript: transcript.html(view), self._notice: status}
            new |= {self._send: gr.update(interactive=False), self._stop: gr.update(interactive=True)}
            return shown.changes(new) or gr.skip()

        self._views[visit.session_hash] = chosen.view
        try:
            with self._tasks.run(visit, reply.write(self._engine, chosen, as_code)) as task:
                async for _ in refreshes(task):
                    yield updates(waiting_notice(self._engine, names) if reply.is_waiting else "")
                if self._tasks.is_wanted(visit, task):
                    yield updates(closing_notice(task))
                else:
                    yield self._cleared()
        finally:
            self._views.pop(visit.session_hash, None)


class _Transcript:
    """This is a chat during a reply. Only its last turn changes, so the others are converted once."""

    def __init__(self, before: list[Turn], reply: Reply) -> None:
        self._before = before
        self._reply = reply
        self._earlier = [turn.without_details().model_dump_json() for turn in reply.earlier]
        self._earlier_html: dict[View, list[str]] = {}

    def turns(self) -> list[str]:
        return [*self._earlier, self._reply.turn.model_dump_json()]

    def html(self, view: View) -> list[str]:
        """Returns each turn's HTML.

        Until the reply is accepted, a new message is shown without its answers, and a turn that the reply would replace
        stays as it was.
        """
        reply = self._reply
        if not reply.accepted and len(reply.earlier) < len(self._before):
            return rendered(self._before, view)
        if view not in self._earlier_html:
            self._earlier_html[view] = rendered(reply.earlier, view, has_last=False)
        last = reply.turn if reply.accepted else reply.turn.model_copy(update={"answers": []})
        return [*self._earlier_html[view], html.turn(last, len(reply.earlier), is_last=True, view=view)]


def _parsed(turns: list[str]) -> list[Turn]:
    return [Turn.model_validate_json(turn) for turn in turns]
