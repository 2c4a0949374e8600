"""Preferences are what a visitor has chosen beside the chat.

Their browser keeps them, and sends them with each message.
"""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from kobento.engine.requests import Options, Request
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.protocol.openai.chat import DEFAULTS

SliderName = Literal["max_tokens", "temperature", "top_p", "top_k", "repetition_penalty"]


class Slider(NamedTuple):
    label: str
    step: float
    lowest: float
    highest: float
    value: float = 0


SLIDERS: dict[SliderName, Slider] = {
    "max_tokens": Slider("Max tokens", 1, 1, 4096),
    "temperature": Slider("Temperature", 0.05, 0, 2),
    "top_p": Slider("Top-p", 0.01, 0, 1),
    "top_k": Slider("Top-k", 1, 0, 200),
    "repetition_penalty": Slider("Repetition penalty", 0.05, 1, 2),
}


def chat_models(engine: AsyncEngine) -> list[str]:
    """Returns the names of the models that may generate.

    If there are none it returns the first model's, whose refusal then says what it is for.
    """
    generating = [served for served in engine.models if served.kind in (None, "generation")]
    return [served.spec.name for served in generating or engine.models[:1]]


class Preferences(BaseModel):
    model: str = ""
    compared_with: str = ""
    system_prompt: str = ""
    probabilities: bool = False
    # The sliders that were moved, by model. The others follow the model's defaults. An emptied box is None.
    moved: dict[str, dict[SliderName, float | None]] = {}

    def models(self, engine: AsyncEngine) -> list[str]:
        """Returns the name of the chosen model, or of two to compare, as `restore` in page.js shows them."""
        names = chat_models(engine)
        second = [self.compared_with] if self.compared_with in names else []
        return [self.model if self.model in names else names[0], *second]

    async def sliders(self, engine: AsyncEngine) -> dict[SliderName, Slider]:
        """Returns the sliders with the ranges and values for the first chosen model, which this loads."""
        name = self.models(engine)[0]
        async with engine.admitted(engine.find(name)) as model:
            inputs = model.inputs
        defaults = inputs.sampling(Request(route_defaults=DEFAULTS))
        sliders = {}
        for option, slider in SLIDERS.items():
            default = getattr(defaults, option)
            usual_range = min(slider.lowest, default), max(slider.highest, default)
            lowest, highest = inputs.clamped_ranges.get(option, usual_range)
            if option == "max_tokens":
                highest = inputs.context
            moved = self.moved.get(name, {}).get(option)
            value = default if moved is None else moved
            value = min(max(value, lowest), highest)
            if slider.step == 1:
                value = round(value)
            sliders[option] = slider._replace(lowest=lowest, highest=highest, value=value)
        return sliders

    async def options(self, engine: AsyncEngine) -> Options:
        return {option: slider.value for option, slider in (await self.sliders(engine)).items()}
