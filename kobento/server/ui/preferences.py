"""Preferences are what a visitor has chosen beside the chat.

Their browser keeps them, and sends them with each message.
"""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from kobento.engine.requests import Request
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.protocol.openai.chat import DEFAULTS
from kobento.server.ui.transcript import Settings, View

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


class Preferences(BaseModel):
    model: str = ""
    compared_with: str = ""
    system_prompt: str = ""
    probabilities: bool = False
    markdown: bool = False
    # The sliders that were moved, by model. The others follow the model's defaults, as does one that is None.
    moved: dict[str, dict[SliderName, float | None]] = {}

    @property
    def view(self) -> View:
        if self.probabilities:
            return "tokens"
        return "markdown" if self.markdown else "text"

    async def usable_models(self, engine: AsyncEngine) -> tuple[str, str]:
        """Returns what the two lists are to show, since a model that was chosen earlier may be gone or unable to chat.

        If no model can chat, the first is shown, whose refusal then says what it is for.
        """
        named = [served for served in engine.models if served.spec.name in (self.model, self.compared_with)]
        await engine.identify(named)
        usable = [served.spec.name for served in named if served.kind in (None, "generation")]
        first = self.model if self.model in usable else (await engine.choose("generation")).spec.name
        return first, self.compared_with if self.compared_with in usable else ""

    def models(self, engine: AsyncEngine) -> list[str]:
        """Returns the name of the chosen model, or of two to compare. No other model ever answers in their place.

        On a first visit, none is chosen until the lists have come. The first that may generate is then meant.
        """
        generating = [served for served in engine.models if served.kind in (None, "generation")]
        first = self.model or (generating or engine.models)[0].spec.name
        return [first, self.compared_with] if self.compared_with else [first]

    async def settings(self, engine: AsyncEngine, model: str, seed: int) -> Settings:
        """Returns the settings for a new answer. A model that isn't chosen now has the sliders that it had last."""
        chosen = self.models(engine)
        sliders = await sliders_of(engine, chosen[0] if model in chosen else model, self)
        options: dict[str, int | float] = {option: slider.value for option, slider in sliders.items()}
        return Settings(system_prompt=self.system_prompt.strip(), options=options | {"seed": seed})


async def sliders_of(engine: AsyncEngine, name: str, chosen: Preferences) -> dict[SliderName, Slider]:
    """Returns the sliders with their ranges and values for a model, which this loads."""
    async with engine.admitted(engine.find(name, exactly=True)) as model:
        inputs = model.inputs
    defaults = inputs.sampling(Request(route_defaults=DEFAULTS))
    sliders = {}
    for option, slider in SLIDERS.items():
        default = getattr(defaults, option)
        usual_range = min(slider.lowest, default), max(slider.highest, default)
        lowest, highest = inputs.clamped_ranges.get(option, usual_range)
        if option == "max_tokens":
            highest = inputs.context
        moved = chosen.moved.get(name, {}).get(option)
        value = default if moved is None else moved
        value = min(max(value, lowest), highest)
        if slider.step == 1:
            value = round(value)
        sliders[option] = slider._replace(lowest=lowest, highest=highest, value=value)
    return sliders
