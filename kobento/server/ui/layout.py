"""This module puts the page together."""

from pathlib import Path

import gradio as gr
from fastapi import FastAPI

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.ui.chat import Chat
from kobento.server.ui.controls import Controls

_STYLE = Path(__file__).with_name("page.css").read_text()
_SCRIPT = Path(__file__).with_name("page.js").read_text()


def build_page(engine: AsyncEngine, needs_key: bool) -> FastAPI:
    with gr.Blocks(title="Kobento", analytics_enabled=False, fill_width=True) as page:
        with gr.Row(elem_id="header") as header:
            gr.Markdown("# Kobento", elem_id="title")
        with gr.Row():
            main = gr.Column(scale=3, min_width=300)
            settings = gr.Column(scale=1, min_width=260)
        controls = Controls(engine, header, above=main, beside=settings)
        with main, gr.Tabs():
            with gr.Tab("Chat"):
                chat = Chat(engine, needs_key, "chat", remembers=True)
            with gr.Tab("Playground", render_children=True):
                playground = Chat(engine, needs_key, "playground", remembers=False)
        controls.wire(page)
        chat.wire(page, controls)
        playground.wire(page, controls)
    page.queue(default_concurrency_limit=None, max_size=256, api_open=False)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    head = f"<style>{_STYLE}</style><script>{_SCRIPT}</script>"
    app: FastAPI = gr.mount_gradio_app(
        FastAPI(openapi_url=None), page, path="/", ssr_mode=False, pwa=False, theme=theme, head=head, footer_links=[]
    )
    return app
