"""The choice of models, and the settings beside the chat."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import gradio as gr

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.ui.preferences import SLIDERS, Preferences, Slider, SliderName, chat_models
from kobento.server.ui.tasks import Shown, Tasks, Updates, closing_notice, refreshes, waiting_notice


def kept_in_browser(name: str, empty: Any) -> gr.BrowserState:
    """Gradio would make up a new secret at each start, and then could read nothing that was kept."""
    return gr.BrowserState(empty, storage_key=f"kobento-{name}", secret="kobento")


def notice() -> gr.HTML:
    """For progress and errors."""
    return gr.HTML(html_template="<div class='notice'>${value}</div>", js_on_load=None, apply_default_css=False)


class Controls:
    """Each control writes to `kept` in the browser, with no request. Handlers read only that."""

    def __init__(self, engine: AsyncEngine, header: gr.Row, above: gr.Column, beside: gr.Column) -> None:
        self._engine = engine
        self._tasks = Tasks()
        self.kept = kept_in_browser("preferences", {})
        self._names = names = chat_models(engine)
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
        def keep(event: Callable[..., Any], change: str, *controls: Any) -> Any:
            return event(None, [self.kept, *controls], self.kept, js=change)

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
        page.load(None, self.kept, restored, js=f"(kept) => restore(kept, {json.dumps(self._names)})")
        for trigger in (page.load, *(change.then for change in loads)):
            outputs = [self._notice, *self._sliders.values()]
            trigger(self._load, self.kept, outputs, show_progress="hidden", trigger_mode="multiple")

    async def _load(self, visit: gr.Request, kept: Any) -> AsyncIterator[Updates]:
        """A model's defaults are known only once it is loaded."""
        chosen = Preferences.model_validate(kept)
        names = chosen.models(self._engine)
        sliders: Updates = {slider: gr.update(interactive=False) for slider in self._sliders.values()}
        shown = Shown()

        async def load() -> None:
            sliders.update(self._show(await chosen.sliders(self._engine)))
            async with self._engine.admitted(self._engine.find(names[-1])):
                pass

        with self._tasks.run(visit, load()) as task:
            async for _ in refreshes(task):
                yield shown.changes(sliders | {self._notice: waiting_notice(self._engine, names)}) or gr.skip()
            is_latest = self._tasks.is_wanted(visit, task)
            yield shown.changes(sliders) | {self._notice: closing_notice(task)} if is_latest else gr.skip()

    def _show(self, sliders: dict[SliderName, Slider]) -> Updates:
        return {
            self._sliders[name]: gr.update(
                minimum=each.lowest, maximum=each.highest, value=each.value, interactive=True
            )
            for name, each in sliders.items()
        }


def _slider(slider: Slider) -> gr.Slider:
    return gr.Slider(slider.lowest, slider.highest, step=slider.step, label=slider.label, buttons=[], interactive=False)
