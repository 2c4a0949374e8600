"""These are the body and the reply of llama-server's POST /infill, which editors call to complete code."""

from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field

from kobento.engine.errors import RequestError
from kobento.engine.requests import UNTIL_CONTEXT_ENDS, Constraint, Delta, Infill, Request, Usage
from kobento.protocol.api import APIBody, Reply
from kobento.protocol.errors import openai_error
from kobento.protocol.fields import Body, Json, ListOf, example, one_constraint
from kobento.protocol.openai import completions

PATH = "/infill"
_RANDOM_SEED = -1


class OtherFile(Body):
    filename: str = "untitled"
    text: str


class InfillBody(APIBody):
    model_config = example(input_prefix="def add(a, b):\n    ", input_suffix="\n\nprint(add(1, 2))\n", n_predict=16)
    REFUSED: ClassVar = {
        "grammar": ("",),
        "logit_bias": ([], {}),
        "lora": ([],),
        "n": (1,),
        "n_cmpl": (1,),
        "n_probs": (0,),
        "return_tokens": (False,),
    }

    input_prefix: str
    input_suffix: str
    input_extra: ListOf[OtherFile] = Field([], description="Pieces of other files, which the model sees first.")
    prompt: str = Field("", description="It follows the prefix. Editors send the start of the current line here.")
    n_predict: int | None = Field(None, description="Takes the place of max_tokens. 0 only caches the prompt.")
    repeat_penalty: float | None = Field(None, description="Takes the place of repetition_penalty.")
    json_schema: Json | None = None

    def request(self) -> Request:
        self.refuse_unsupported()
        options = self.options()
        if self.n_predict is not None:
            options["max_tokens"] = self.n_predict
        if self.repeat_penalty is not None:
            options["repetition_penalty"] = self.repeat_penalty
        if self.seed == _RANDOM_SEED:
            del options["seed"]
        return Request(
            prompts=[self.input_prefix + self.prompt],
            infill=Infill(self.input_suffix, [(file.filename, file.text) for file in self.input_extra]),
            model=self.model,
            options=options,
            route=completions.PATH,
            route_defaults={"max_tokens": UNTIL_CONTEXT_ENDS},
            constraint=one_constraint(Constraint("json", self.json_schema, "json_schema")),
            cache_salt=self.cache_salt,
        )

    def own_names(self) -> dict[str, str]:
        return {"max_tokens": "n_predict", "repetition_penalty": "repeat_penalty", "suffix": "input_suffix"}


class InfillReply(Reply):
    def __init__(self, model: str, usage: Usage) -> None:
        self._model = model
        self._usage = usage

    def whole(self, answers: list[Delta]) -> Json:
        (answer,) = answers
        return self._last(answer) | {"content": answer.text}

    def opening(self, choices: int) -> list[Json]:
        return []

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.text:
            yield {"index": 0, "content": delta.text, "stop": False}
        if delta.finish_reason:
            yield self._last(delta)

    def failure(self, error: RequestError) -> list[Json]:
        return [openai_error(error)]

    def _last(self, delta: Delta) -> Json:
        """Returns the fields that say how the answer ended."""
        if delta.stop_string:
            stop_type = "word"
        elif delta.finish_reason == "length":
            stop_type = "limit"
        else:
            stop_type = "eos"
        return {
            "index": 0,
            "content": "",
            "stop": True,
            "model": self._model,
            "stop_type": stop_type,
            "stopping_word": delta.stop_string or "",
            "truncated": delta.filled_context,
            "tokens_predicted": self._usage.completion_tokens,
            "tokens_evaluated": self._usage.prompt_tokens,
            "tokens_cached": self._usage.cached_tokens,
        }
