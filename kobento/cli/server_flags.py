"""`serve` and `build` both take these flags, so that either can stand in a command line for the other."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_PORT = 3000

# These flags of vLLM ask for what Kobento does in any case.
_ALWAYS_SO = {
    "enable_auto_tool_choice": "a model may always choose among a request's tools",
    "tool_call_parser": "the format of tool calls is read from the model's chat template",
    "reasoning_parser": "the format of thinking is read from the model's chat template",
    "enable_prefix_caching": "prefixes are always cached",
    "enable_chunked_prefill": "long prompts are computed in chunks wherever the model allows it",
    "enable_prompt_tokens_details": "usage always counts the cached tokens",
    "enable_lora": "adapters can always be served",
    "max_loras": "any number of adapters can share a step",
    "max_lora_rank": "each adapter is served at its own rank",
}


def _say_it_is_not_needed(parameter: typer.CallbackParam, value: object) -> object:
    if value:
        print(f"{parameter.opts[0]} is not needed: {_ALWAYS_SO[str(parameter.name)]}.", file=sys.stderr, flush=True)
    return value


def _needless(flag: str) -> object:
    return typer.Option(flag, hidden=True, callback=_say_it_is_not_needed)


@dataclass(frozen=True)
class ServerFlags:
    host: Annotated[str, typer.Option(help="Use 0.0.0.0 to accept other machines.")] = "127.0.0.1"
    port: Annotated[int, typer.Option(min=1, max=65535, envvar="BENTOML_PORT")] = DEFAULT_PORT
    api_key: Annotated[str | None, typer.Option(help="Clients must send it. The default is KOBENTO_API_KEY.")] = None
    config: Annotated[Path | None, typer.Option(help="A settings file, in place of SOURCE.")] = None
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What requests call the first model. Repeat it to add aliases.")
    ] = None
    lora_modules: Annotated[
        list[str] | None, typer.Option(help="Adapters of the first SOURCE, with names.", metavar="NAME=PATH...")
    ] = None
    watch: Annotated[bool, typer.Option("--watch", help="Reload a model when a new checkpoint is saved.")] = False

    enable_auto_tool_choice: Annotated[bool, _needless("--enable-auto-tool-choice")] = False
    tool_call_parser: Annotated[str | None, _needless("--tool-call-parser")] = None
    reasoning_parser: Annotated[str | None, _needless("--reasoning-parser")] = None
    enable_prefix_caching: Annotated[bool, _needless("--enable-prefix-caching")] = False
    enable_chunked_prefill: Annotated[bool, _needless("--enable-chunked-prefill")] = False
    enable_prompt_tokens_details: Annotated[bool, _needless("--enable-prompt-tokens-details")] = False
    enable_lora: Annotated[bool, _needless("--enable-lora")] = False
    max_loras: Annotated[int | None, _needless("--max-loras")] = None
    max_lora_rank: Annotated[int | None, _needless("--max-lora-rank")] = None
