"""The page's components. Everything that a model or a visitor wrote is shown as plain text."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import gradio as gr
from fastapi import FastAPI

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.ui.handlers import Handlers, bubble, conversation

_STYLE = """
.gradio-container { max-width: 1200px !important; margin: auto; }
#chat .message { white-space: pre-wrap; overflow-wrap: anywhere; }
.status textarea, .status input { border: none; box-shadow: none; background: none; font-size: 0.85em; }
"""


def build_page(engine: AsyncEngine, needs_key: bool) -> FastAPI:
    handlers = Handlers(engine, needs_key)
    names = [served.spec.name for served in engine.models]
    with gr.Blocks(title="Kobento", analytics_enabled=False, fill_width=True) as blocks:
        gr.Markdown("# Kobento")
        with gr.Row():
            work = gr.Column(scale=3, min_width=320)
            with gr.Column(scale=1, min_width=260):
                controls = _Controls(names)
        with work:
            tabs = gr.Tabs()
            with gr.Accordion("This request as code", open=False):
                code = [
                    gr.Textbox(label=name, elem_id=name, interactive=False, buttons=["copy"])
                    for name in ("curl", "Python")
                ]
            with tabs, gr.Tab("Chat"):
                _chat_tab(handlers, controls, code)
            with tabs, gr.Tab("Playground"):
                _playground_tab(handlers, controls, code)
    blocks.queue(default_concurrency_limit=None, max_size=256, api_open=False)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    page: FastAPI = gr.mount_gradio_app(
        FastAPI(openapi_url=None), blocks, path="/", ssr_mode=False, theme=theme, css=_STYLE, footer_links=[], pwa=False
    )
    return page


class _Controls:
    def __init__(self, models: list[str]) -> None:
        self.model = gr.Dropdown(models, label="Model")
        self.system_prompt = gr.Textbox(label="System prompt", lines=2)
        self.sliders = {
            "max_tokens": gr.Slider(1, 4096, 256, step=1, label="Max tokens", precision=0),
            "temperature": gr.Slider(0, 2, 0.7, step=0.05, label="Temperature"),
            "top_p": gr.Slider(0, 1, 0.95, step=0.01, label="Top-p"),
            "top_k": gr.Slider(0, 200, 50, step=1, label="Top-k", precision=0),
            "repetition_penalty": gr.Slider(1, 2, 1.1, step=0.05, label="Repetition penalty"),
        }
        self.inputs = [self.model, self.system_prompt, *self.sliders.values()]

    def ask(self, handlers: Handlers, visit: gr.Request, history: list[Any], text: str, values: tuple[Any, ...]) -> Any:
        """The stream of updates, and the request as code."""
        model, system_prompt, *numbers = values
        options = dict(zip(self.sliders, numbers, strict=True))
        request = conversation(history or [], text or "", system_prompt or ""), model, options
        return aclosing(handlers.answer(*request)), handlers.snippets(str(visit.base_url).rstrip("/"), *request)


def _wire(label: str, box: gr.Textbox, run: Callable[..., Any], inputs: list[Any], outputs: list[Any]) -> Any:
    """A tab's buttons and status line. Returns its running event."""
    with gr.Row():
        go = gr.Button(label, variant="primary", min_width=80)
        stop = gr.Button("Stop", min_width=80)
    status = gr.Textbox(label=f"{label} status", container=False, interactive=False, elem_classes="status")
    running = gr.on(
        [go.click, box.submit], run, inputs, [*outputs, status], show_progress="hidden", api_visibility="private"
    )
    stop.click(None, cancels=[running], api_visibility="private")
    return running


def _chat_tab(handlers: Handlers, controls: _Controls, code: list[gr.Textbox]) -> None:
    chat = gr.Chatbot(show_label=False, elem_id="chat", render_markdown=False, buttons=[], feedback_options=None)
    box = gr.Textbox(label="Message", container=False, placeholder="Say something", autofocus=True)

    async def send(visit: gr.Request, history: list[Any], text: str, *values: Any) -> AsyncIterator[tuple[Any, ...]]:
        updates, snippets = controls.ask(handlers, visit, history, text, values)
        asked = [*history, bubble("user", text)]
        yield asked, "", *snippets, "Waiting for the model"
        async with updates as stream:
            async for update in stream:
                if update.failed and not update.answer:
                    yield history, text, *snippets, update.status  # so that the visitor can mend it and send again
                else:
                    yield [*asked, bubble("assistant", update.answer)], gr.skip(), *snippets, update.status

    chat.clear(None, cancels=[_wire("Send", box, send, [chat, box, *controls.inputs], [chat, box, *code])])


def _playground_tab(handlers: Handlers, controls: _Controls, code: list[gr.Textbox]) -> None:
    box = gr.Textbox(label="Prompt", lines=4, info="A JuliaGPT simply continues this text.")
    output = gr.Textbox(label="Output", lines=8, interactive=False)

    async def generate(visit: gr.Request, text: str, *values: Any) -> AsyncIterator[tuple[Any, ...]]:
        updates, snippets = controls.ask(handlers, visit, [], text, values)
        yield "", *snippets, "Waiting for the model"
        async with updates as stream:
            async for update in stream:
                yield update.answer, *snippets, update.status

    _wire("Generate", box, generate, [box, *controls.inputs], [output, *code])
