"""This module puts the page together."""

from pathlib import Path

import gradio as gr
from fastapi import FastAPI

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.ui.chat import Chat
from kobento.server.ui.controls import Controls

_STYLE = Path(__file__).with_name("page.css").read_text()
_SCRIPT = "".join(Path(__file__).with_name(name).read_text() for name in ("storage.js", "pictures.js", "page.js"))
_UNSAVED = (
    "<div class='notice'><div role='alert'>This page can't save, because the browser's storage is full. "
    "What is new will be lost on a reload. Clear makes room.</div></div>"
)


def build_page(engine: AsyncEngine, needs_key: bool) -> FastAPI:
    with gr.Blocks(title="Kobento", analytics_enabled=False, fill_width=True) as page:
        with gr.Row(elem_id="header") as header:
            gr.Markdown("# Kobento", elem_id="title")
        gr.HTML(_UNSAVED, elem_id="unsaved", js_on_load=None, apply_default_css=False)
        with gr.Row():
            main = gr.Column(scale=3, min_width=300)
            settings = gr.Column(scale=1, min_width=260)
        controls = Controls(engine, header, above=main, beside=settings)
        with main, gr.Tabs():
            with gr.Tab("Chat"):
                chat = Chat(engine, needs_key, "chat", remembers=True)
            with gr.Tab("Playground", render_children=True):
                playground = Chat(engine, needs_key, "playground", remembers=False)
        if needs_key:
            with header:
                gr.Button("Sign out", size="md").click(fn=None, js="() => signOut()")
        opened = page.load(fn=None, inputs=_stored_by_first_release(), js="(...values) => adopt(values)")
        restored = controls.wire(opened)
        chat.wire(restored, controls)
        playground.wire(restored, controls)
    page.queue(default_concurrency_limit=None, max_size=256, api_open=False)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    theme.set(body_text_color_subdued="*neutral_500")  # Gradio's own grey is too pale to read
    head = f"<style>{_STYLE}</style><script>{_SCRIPT}</script>"
    app: FastAPI = gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        page,
        path="/",
        ssr_mode=False,
        pwa=False,
        theme=theme,
        head=head,
        footer_links=[],
        run_history=False,  # it would keep a copy of the whole chat in the browser for every message
    )
    return app


def _stored_by_first_release() -> list[gr.BrowserState]:
    """Returns what 0.1.0 stored in the browser, which only Gradio can decrypt, in the order that storage.js has."""
    names = ("preferences", "chat", "chat-draft", "playground", "playground-draft")
    return [gr.BrowserState(storage_key=f"kobento-{name}", secret="kobento") for name in names]
