"""These flags change how a model is served. They have vLLM's names, and stand for keys of the settings file."""

import re
from typing import Annotated, Any, Literal

import typer

_PANEL = "The model"
_MULTIPLIERS = {"": 1, "k": 1000, "K": 1024}
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}


def _tokens(text: str) -> int:
    """Parses a number of tokens. It may have a fraction only before a k or K."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?(?=[kK])|\d+)([kK]?)", text)):
        raise typer.BadParameter("Give a number of tokens, such as 4096, 4k (4,000) or 4K (4,096).")
    number, suffix = match.groups()
    return int(float(number) * _MULTIPLIERS[suffix])


MaxModelLen = Annotated[
    int | None,
    typer.Option(help="A context below the model's own.", parser=_tokens, metavar="TOKENS", rich_help_panel=_PANEL),
]
Dtype = Annotated[
    Literal["auto", "float32", "float", "bfloat16", "float16", "half"] | None,
    typer.Option(help="The weights' precision. The default is KOBENTO_WEIGHTS.", rich_help_panel=_PANEL),
]
Quantisation = Annotated[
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
    *,
    max_model_len: int | None = None,
    dtype: str | None = None,
    quantisation: str | None = None,
    chat_template: str | None = None,
    trust_remote_code: bool = False,
    base: str | None = None,
) -> dict[str, Any]:
    """Returns the settings keys for those flags that were given."""
    keys = {
        "context": max_model_len,
        "weights": quantisation or _DTYPE_ALIASES.get(dtype or "", dtype),
        "chat_template": chat_template,
        "trust_remote_code": trust_remote_code or None,
        "base": base,
    }
    return {key: value for key, value in keys.items() if value is not None}
