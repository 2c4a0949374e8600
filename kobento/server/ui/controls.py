"""These controls choose the models, and the settings beside the chat."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import gradio as gr

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.ui.preferences import SLIDERS, Preferences, Slider, SliderName, sliders_of
from kobento.server.ui.tasks import Shown, Tasks, Updates, closing_notice, refreshes, waiting_notice

_PATIENCE_SECONDS = 0.5  # how long the lists wait for a model's kind before they are shown without it


def held_in_browser(empty: Any) -> gr.JSON:
    """Returns a hidden value, which carries something between the browser's storage and the server's handlers."""
    return gr.JSON(empty, visible=False)


def notice() -> gr.HTML:
    """Returns a place on the page for progress and errors."""
    return gr.HTML(html_template="<div class='notice'>${value}</div>", js_on_load=None, apply_default_css=False)


class Controls:
    """These are the page's settings.

    Each control writes to the browser's storage and to `kept`, with no request. Handlers read only `kept`.
    """

    def __init__(self, engine: AsyncEngine, header: gr.Row, above: gr.Column, beside: gr.Column) -> None:
        self._engine = engine
        self._tasks = Tasks()
        self.kept = held_in_browser({})
        with header:
            self._notice = notice()
        with above, gr.Row():
            self._model = gr.Dropdown([], value=None, label="Model", filterable=False, min_width=120, interactive=True)
            self._other = gr.Dropdown(
                [("Nothing", "")], label="Compare with", filterable=False, min_width=120, interactive=True
            )
        with beside:
            self._system_prompt = gr.Textbox(label="System prompt", lines=2, interactive=True)
            self._sliders = {name: _slider(slider) for name, slider in SLIDERS.items()}
            self._markdown = gr.Checkbox(label="Render Markdown", interactive=True)
            self._colours = gr.Checkbox(
                label="Colour tokens by probability", info="Green is likely, and red is not.", interactive=True
            )
            self._reset = gr.Button("Use the model's defaults")

    def wire(self, opened: Any) -> Any:
        """Connects the controls' events to their handlers. An event whose `fn` is None runs only in the browser.

        `opened` is the event after which the browser's storage can be read. Returns the one after which `kept` can.
        """

        def keep(events: list[Callable[..., Any]], change: str, *controls: Any) -> Any:
            """Has the events run the JavaScript `change` on the controls' values. It returns all the preferences."""
            return gr.on(events, fn=None, inputs=list(controls), outputs=self.kept, js=change, trigger_mode="multiple")

        restore = "() => { const all = keep({}); return [all, all.system_prompt, all.markdown, all.probabilities] }"
        restored = opened.then(
            fn=None, outputs=[self.kept, self._system_prompt, self._markdown, self._colours], js=restore
        )
        lists = [self._model, self._other]
        restored.then(self._offer, self.kept, lists, show_progress="hidden")

        self.model_changed = keep(
            [self._model.change, self._other.change],
            "(model, compared_with) => keep(model ? {model, compared_with} : {})",
            *lists,
        )
        reset = keep([self._reset.click], "() => keepSliders(() => ({}))")
        for change in (self.model_changed, reset):
            outputs = [self._notice, *self._sliders.values()]
            change.then(self._load, self.kept, outputs, show_progress="hidden", trigger_mode="multiple")

        for name, slider in self._sliders.items():
            # An emptied box counts as 0, as it does for Gradio, which then shows the lowest value of its range.
            number = "Math.round(value)" if SLIDERS[name].step == 1 else "Number(value)"
            keep([slider.input], f"(value) => keepSliders((moved) => ({{...moved, {name}: {number}}}))", slider)
            if SLIDERS[name].step == 1:
                clamped = slider.release(fn=None, js="() => {}")  # Gradio clamps the box just after this event
                clamped.then(fn=None, inputs=slider, outputs=slider, js=f"(value) => {number}")
        # A text box's `input` misses what is pasted with the mouse.
        keep([self._system_prompt.change], "(system_prompt) => keep({system_prompt})", self._system_prompt)
        self.view_changed = keep(
            [self._markdown.input, self._colours.input],
            "(markdown, probabilities) => keep({markdown, probabilities})",
            self._markdown,
            self._colours,
        )
        return restored

    async def _offer(self, kept: Any) -> AsyncIterator[Updates]:
        """Yields the lists of models with the visitor's choice, and again as the kinds of more models become known."""
        engine = self._engine
        await engine.identify(engine.models, _PATIENCE_SECONDS)
        first, second = await Preferences.model_validate(kept).usable_models(engine)
        shown = Shown()

        def lists() -> Updates:
            # A model that could not be identified is listed, because choosing it tells why.
            names = [
                served.spec.name
                for served in engine.models
                if served.spec.name in (first, second)
                or served.kind == "generation"
                or not (served.kind or served.identifying)
            ]
            others = [("Nothing", ""), *((name, name) for name in names)]
            return shown.changes({self._model: gr.update(choices=names), self._other: gr.update(choices=others)})

        updates = lists()
        yield {
            self._model: updates[self._model] | {"value": first},
            self._other: updates[self._other] | {"value": second},
        }
        while unknown := [served for served in engine.models if served.identifying and not served.kind]:
            await engine.identify(unknown, _PATIENCE_SECONDS)
            yield lists() or gr.skip()
        yield lists() or gr.skip()

    async def _load(self, visit: gr.Request, kept: Any) -> AsyncIterator[Updates]:
        """Loads the chosen models, and yields progress and then the sliders.

        A model's defaults are known only once it is loaded.
        """
        chosen = Preferences.model_validate(kept)
        names = chosen.models(self._engine)
        sliders: Updates = {slider: gr.update(interactive=False) for slider in self._sliders.values()}
        shown = Shown()

        async def load() -> None:
            sliders.update(self._show(await sliders_of(self._engine, names[0], chosen)))
            async with self._engine.admitted(self._engine.find(names[-1], exactly=True)):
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
