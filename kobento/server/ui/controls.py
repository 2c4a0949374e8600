"""These controls choose the models, and the settings beside the chat."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import gradio as gr

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.ui.preferences import SLIDERS, Preferences, Slider, SliderName, chat_models
from kobento.server.ui.tasks import Shown, Tasks, Updates, closing_notice, refreshes, waiting_notice


def kept_in_browser(name: str, empty: Any) -> gr.BrowserState:
    """Returns a value that the browser stores.

    Its secret is fixed, because Gradio would make up a new one at each start, and then could read nothing that was
    kept.
    """
    return gr.BrowserState(empty, storage_key=f"kobento-{name}", secret="kobento")


def notice() -> gr.HTML:
    """Returns a place on the page for progress and errors."""
    return gr.HTML(html_template="<div class='notice'>${value}</div>", js_on_load=None, apply_default_css=False)


class Controls:
    """These are the page's settings.

    Each control writes to `kept` in the browser, with no request. Handlers read only that.
    """

    def __init__(self, engine: AsyncEngine, header: gr.Row, above: gr.Column, beside: gr.Column) -> None:
        self._engine = engine
        self._tasks = Tasks()
        self.kept = kept_in_browser("preferences", {})
        names = chat_models(engine)
        self._names = names
        with header:
            self._notice = notice()
        with above, gr.Row():
            self._model = gr.Dropdown(names, label="Model", filterable=False, min_width=120, interactive=True)
            others = [("Nothing", ""), *((name, name) for name in names)]
            self._other = gr.Dropdown(others, label="Compare with", filterable=False, min_width=120, interactive=True)
        with beside:
            self._system_prompt = gr.Textbox(label="System prompt", lines=2, interactive=True)
            self._sliders = {name: _slider(slider) for name, slider in SLIDERS.items()}
            self._colours = gr.Checkbox(
                label="Colour tokens by probability", info="Green is likely, and red is not.", interactive=True
            )
            self._reset = gr.Button("Use the model's defaults")

    def wire(self, page: gr.Blocks) -> None:
        """Connects the controls' events to their handlers. An event whose `fn` is None runs only in the browser."""

        def keep(event: Callable[..., Any], change: str, *controls: Any) -> Any:
            """Has the event run the JavaScript `change` on `kept` and the controls' values, and keep the result."""
            return event(fn=None, inputs=[self.kept, *controls], outputs=self.kept, js=change)

        # After each of these changes, the sliders are read again from the chosen model.
        loads = [
            keep(self._model.input, "(kept, model) => keep(kept, {model})", self._model),
            keep(self._other.input, "(kept, compared_with) => keep(kept, {compared_with})", self._other),
            keep(self._reset.click, "(kept, model) => keepSliders(kept, model, () => ({}))", self._model),
        ]
        for name, slider in self._sliders.items():
            move = f"(kept, model, {name}) => keepSliders(kept, model, (moved) => ({{...moved, {name}}}))"
            keep(slider.input, move, self._model, slider)
        # A text box's `input` misses what is pasted with the mouse.
        keep(self._system_prompt.change, "(kept, system_prompt) => keep(kept, {system_prompt})", self._system_prompt)
        self.recoloured = keep(
            self._colours.input, "(kept, probabilities) => keep(kept, {probabilities})", self._colours
        )

        restored = [self._model, self._other, self._system_prompt, self._colours]
        page.load(fn=None, inputs=self.kept, outputs=restored, js=f"(kept) => restore(kept, {json.dumps(self._names)})")
        for trigger in (page.load, *(change.then for change in loads)):
            outputs = [self._notice, *self._sliders.values()]
            trigger(self._load, self.kept, outputs, show_progress="hidden", trigger_mode="multiple")

    async def _load(self, visit: gr.Request, kept: Any) -> AsyncIterator[Updates]:
        """Loads the chosen models, and yields progress and then the sliders.

        A model's defaults are known only once it is loaded.
        """
        chosen = Preferences.model_validate(kept)
        names = chosen.models(self._engine)
        sliders: Updates = {slider: gr.update(interactive=False) for slider in self._sliders.values()}
        shown = Shown()

        async def load() -> None:
            sliders.update(self._show(await chosen.sliders(self._engine)))
            async with self._engine.admitted(self._engine.find(names[-1])):
                pass  # this loads the model to compare with, if there is one

        with self._tasks.run(visit, load()) as task:
            async for _ in refreshes(task):
                yield shown.changes(sliders | {self._notice: waiting_notice(self._engine, names)}) or gr.skip()
            if self._tasks.is_wanted(visit, task):
                yield shown.changes(sliders) | {self._notice: closing_notice(task)}
            else:
                yield gr.skip()

    def _show(self, sliders: dict[SliderName, Slider]) -> Updates:
        return {
            self._sliders[name]: gr.update(
                minimum=slider.lowest, maximum=slider.highest, value=slider.value, interactive=True
            )
            for name, slider in sliders.items()
        }


def _slider(slider: Slider) -> gr.Slider:
    return gr.Slider(slider.lowest, slider.highest, step=slider.step, label=slider.label, buttons=[], interactive=False)
