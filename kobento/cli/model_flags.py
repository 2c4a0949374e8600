"""These flags change how a model is served. They have vLLM's names, and stand for keys of the settings file."""

import re
from typing import Annotated, Any, Literal

import typer

from kobento.engine.specs import Weights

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
    typer.Option(help="vLLM's flag for a float precision. --weights comes before it.", rich_help_panel=_PANEL),
]
Precision = Annotated[
    Weights | None,
    typer.Option(
        "--weights",
        "--quantization",
        "-q",
        help="Or --quantization. int8 and int4 quantise at load. The default is KOBENTO_WEIGHTS.",
        rich_help_panel=_PANEL,
    ),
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
Truncate = Annotated[
    bool,
    typer.Option(
        "--truncate", help="Cut a text that is too long to embed, rerank or classify.", rich_help_panel=_PANEL
    ),
]


def model_keys(
    *,
    weights: Precision = None,
    dtype: Dtype = None,
    max_model_len: MaxModelLen = None,
    chat_template: ChatTemplate = None,
    trust_remote_code: Trust = False,
    base: Base = None,
    truncate: Truncate = False,
) -> dict[str, Any]:
    """Returns the settings keys for those flags that were given. Every command that loads a model has them all."""
    keys = {
        "context": max_model_len,
        "weights": weights or _DTYPE_ALIASES.get(dtype or "", dtype),
        "chat_template": chat_template,
        "trust_remote_code": trust_remote_code or None,
        "base": base,
        "truncate": truncate or None,
    }
    return {key: value for key, value in keys.items() if value is not None}
