"""The flags that change how a model is served, under vLLM's names, and the settings keys that they stand for."""

import re
from typing import Annotated, Any, Literal

import typer

_PANEL = "The model"


def _tokens(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?(?=[kK])|\d+)([kK]?)", text)):
        raise typer.BadParameter("Give a number of tokens, such as 4096, 4k (4,000) or 4K (4,096).")
    return int(float(match[1]) * {"": 1, "k": 1000, "K": 1024}[match[2]])


MaxModelLen = Annotated[
    int | None,
    typer.Option(help="A context below the model's own.", parser=_tokens, metavar="TOKENS", rich_help_panel=_PANEL),
]
Dtype = Annotated[
    Literal["auto", "float32", "float", "bfloat16", "float16", "half"] | None,
    typer.Option(help="The weights' precision. The default is KOBENTO_WEIGHTS.", rich_help_panel=_PANEL),
]
Quantization = Annotated[
    Literal["int8", "int4"] | None,
    typer.Option("--quantization", "-q", help="Quantise at load. It comes before --dtype.", rich_help_panel=_PANEL),
]
ChatTemplate = Annotated[
    str | None, typer.Option(help="Jinja, a file with it, or `human`, in place of the model's.", rich_help_panel=_PANEL)
]
Base = Annotated[
    str | None, typer.Option(help="An adapter's base model, in place of the one that it names.", rich_help_panel=_PANEL)
]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the model's own Python code.", rich_help_panel=_PANEL)
]


def model_keys(
    max_model_len: int | None,
    dtype: str | None,
    quantization: str | None,
    template: str | None,
    trust: bool,
    base: str | None,
) -> dict[str, Any]:
    """Only those that were given."""
    keys = {
        "context": max_model_len,
        "weights": quantization or {"float": "float32", "half": "float16"}.get(dtype or "", dtype),
        "chat_template": template,
        "trust_remote_code": trust or None,
        "base": base,
    }
    return {key: value for key, value in keys.items() if value is not None}
