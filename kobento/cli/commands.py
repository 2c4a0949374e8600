"""These are the commands and their flags. Each command imports what it needs, so that --help answers at once."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from kobento.cli.model_flags import Base, ChatTemplate, Dtype, MaxModelLen, Quantisation, Trust, model_keys
from kobento.engine.specs import Weights
from kobento.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_SOURCE = "A Hub id (with :QUANT or @revision if you like), a folder, a .gguf or .jld2 file, or bento:NAME[:VERSION]."
Source = Annotated[str, typer.Argument(help=_SOURCE, metavar="SOURCE")]
Sources = Annotated[
    list[str] | None,
    typer.Argument(help=f"{_SOURCE} Without any, models.yaml.", metavar="[SOURCE]...", show_default=False),
]


def _option(panel: str, description: str, min: int | None = None) -> object:
    return typer.Option(help=description, rich_help_panel=panel, min=min)


_JLD2 = "JLD2 checkpoints"
_HF = "Hugging Face models"
Vocab = Annotated[Path | None, _option(_JLD2, "A vocab.json or tokenizer.json, if it isn't beside the checkpoint.")]
Key = Annotated[str | None, _option(_JLD2, "Which entry to take, if the file holds several models.")]
Activation = Annotated[
    Literal["gelu", "gelu_erf", "relu", "swish"] | None,
    _option(_JLD2, "By NNlib's name. The default is gelu, or swish for a Llama-style model."),
]
Epsilon = Annotated[
    Literal["squared", "plain"], _option(_JLD2, "Flux 0.15 to 0.16.10 add ϵ² in LayerNorm, and later versions ϵ.")
]
RopeBase = Annotated[float | None, _option(_JLD2, "For a Llama-style model, if the file doesn't say.", min=1)]
Context = Annotated[int | None, _option(_JLD2, "A Llama-style model's block size, if the file doesn't say.", min=1)]
Revision = Annotated[str | None, _option(_HF, "A branch, tag or commit of a Hub repo.")]
Tokenizer = Annotated[str | None, _option(_HF, "A folder or repo to take the tokenizer from.")]
Url = Annotated[str, typer.Option(help="A key is read from KOBENTO_API_KEY.")]
System = Annotated[str | None, typer.Option(help="A system prompt.")]
Temperature = Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")]
MaxTokens = Annotated[int | None, typer.Option(help="In one answer.")]
LOCAL_URL = "http://127.0.0.1:3000"


def _show_log() -> None:
    """Prints Kobento's log, which tells what a model is waiting for, such as the kernels' first compilation."""
    logger = logging.getLogger("kobento")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kobento {__version__}")
        raise typer.Exit


@app.callback()
def _kobento(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Serve a small language model."""


@app.command()
def serve(
    sources: Sources = None,
    host: Annotated[str, typer.Option(help="Use 0.0.0.0 to accept other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, envvar="BENTOML_PORT")] = 3000,
    api_key: Annotated[str | None, typer.Option(help="Clients must send it. The default is KOBENTO_API_KEY.")] = None,
    config: Annotated[Path | None, typer.Option(help="A settings file, in place of SOURCE.")] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What requests call the first model. Repeat it to add aliases.")
    ] = None,
    lora_modules: Annotated[
        list[str] | None, typer.Option(help="Adapters of the first SOURCE, with names.", metavar="NAME=PATH...")
    ] = None,
    enable_lora: Annotated[bool, typer.Option("--enable-lora", hidden=True)] = False,  # vLLM's; it has no effect
    watch: Annotated[bool, typer.Option("--watch", help="Reload a model when a new checkpoint is saved.")] = False,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut a text that is too long to embed, rerank or classify.")
    ] = False,
    max_model_len: MaxModelLen = None,
    dtype: Dtype = None,
    quantization: Quantisation = None,
    chat_template: ChatTemplate = None,
    trust_remote_code: Trust = False,
    base: Base = None,
) -> None:
    """Start the server."""
    from kobento.cli.serve import launch, split_adapters

    keys = model_keys(
        max_model_len=max_model_len,
        dtype=dtype,
        quantisation=quantization,
        chat_template=chat_template,
        trust_remote_code=trust_remote_code,
        base=base,
    )
    if truncate:
        keys["truncate"] = True
    if served_model_name:
        keys |= {"name": served_model_name[0], "aliases": served_model_name[1:]}
    sources, adapters = split_adapters(sources or [], lora_modules or [])
    launch(sources, config, keys, host, port, api_key=api_key, lora_modules=adapters or None, watch=watch or None)


@app.command()
def run(
    source: Source,
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Answer this and stop. Piped text follows it.", metavar="[PROMPT]")
    ] = None,
    system: System = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    max_model_len: MaxModelLen = None,
    dtype: Dtype = None,
    quantization: Quantisation = None,
    chat_template: ChatTemplate = None,
    trust_remote_code: Trust = False,
    base: Base = None,
) -> None:
    """Chat with a model in the terminal, with no server."""
    from kobento.cli.chat import run_model

    _show_log()
    keys = model_keys(
        max_model_len=max_model_len,
        dtype=dtype,
        quantisation=quantization,
        chat_template=chat_template,
        trust_remote_code=trust_remote_code,
        base=base,
    )
    options = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    run_model(source, keys, " ".join(prompt) if prompt else None, system, options)


@app.command()
def batch(
    source: Source,
    requests: Annotated[Path, typer.Option("--input", "-i", help="OpenAI's batch JSONL, with a request on each line.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The answers. Those that it has already are kept.")],
    max_model_len: MaxModelLen = None,
    dtype: Dtype = None,
    quantization: Quantisation = None,
    chat_template: ChatTemplate = None,
    trust_remote_code: Trust = False,
    base: Base = None,
) -> None:
    """Answer a file of requests, with no server."""
    from kobento.cli.batch import run_batch

    _show_log()
    keys = model_keys(
        max_model_len=max_model_len,
        dtype=dtype,
        quantisation=quantization,
        chat_template=chat_template,
        trust_remote_code=trust_remote_code,
        base=base,
    )
    run_batch(source, keys, requests, output)


@app.command()
def pull(
    source: Source,
    dtype: Dtype = None,
    quantization: Quantisation = None,
    trust_remote_code: Trust = False,
    base: Base = None,
) -> None:
    """Download a model and prepare it, so that it starts quickly and without a network."""
    from kobento.cli.models import pull_model

    _show_log()
    keys = model_keys(dtype=dtype, quantisation=quantization, trust_remote_code=trust_remote_code, base=base)
    pull_model(source, keys)


@app.command("import")
def import_(
    source: Source,
    name: Annotated[str | None, typer.Option(help="Its name in the store. The default comes from SOURCE.")] = None,
    vocab: Vocab = None,
    key: Key = None,
    activation: Activation = None,
    layernorm_epsilon: Epsilon = "squared",
    rope_base: RopeBase = None,
    context: Context = None,
    revision: Revision = None,
    base: Base = None,
    tokenizer: Tokenizer = None,
    trust_remote_code: Trust = False,
) -> None:
    """Convert a model and keep it in the Bento model store."""
    from kobento.cli.models import import_model
    from kobento.converters.conversion import ImportOptions

    options = ImportOptions(
        vocab=vocab,
        key=key,
        activation=activation,
        layernorm_epsilon=layernorm_epsilon,
        rope_base=rope_base,
        context=context,
        base=base,
        tokenizer=tokenizer,
        trust_remote_code=trust_remote_code,
    )
    import_model(f"{source}@{revision}" if revision else source, name, options)


@app.command()
def check(
    source: Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    data: Annotated[
        Path | None,
        typer.Option(help="A JSONL of training examples, to print the loss on.", exists=True, dir_okay=False),
    ] = None,
    weights: Annotated[
        Weights | None, typer.Option(help="The precision to check. With int8 or int4, also tell what quantising costs.")
    ] = None,
    base: Base = None,
    trust_remote_code: Trust = False,
) -> None:
    """Tell whether a model will behave as it did in training. If it needs import options, import it first."""
    from kobento.cli.check import check_model
    from kobento.converters.conversion import ImportOptions

    options = ImportOptions(base=base, trust_remote_code=trust_remote_code)
    if not check_model(source, options, data=data, weights=weights, as_json=as_json):
        raise typer.Exit(1)


@app.command("list")
def list_() -> None:
    """List the models on disk, imported or downloaded, with their sizes."""
    from kobento.cli.models import list_on_disk

    list_on_disk()


@app.command()
def rm(
    tags: Annotated[list[str], typer.Argument(help="As `kobento list` shows them.", metavar="NAME[:VERSION]...")],
    every_version: Annotated[bool, typer.Option("--all", help="Remove every version of a NAME.")] = False,
) -> None:
    """Remove entries from the model store."""
    from kobento.cli.models import remove_entries

    remove_entries(tags, every_version)


@app.command()
def ps(url: Url = LOCAL_URL) -> None:
    """Show the models that a running server has loaded."""
    from kobento.cli.models import list_loaded

    list_loaded(url)


@app.command()
def build(
    sources: Sources = None,
    name: Annotated[str, typer.Option(help="The Bento's name.")] = "kobento",
    torch: Annotated[str, typer.Option(help="Where its image takes torch from: a .whl file or an index's URL.")] = "",
    flavour: Annotated[Literal["cpu", "cuda"] | None, typer.Option(help="By default cpu if --torch is given.")] = None,
    base_image: Annotated[str, typer.Option(help="In place of BentoML's. It must be Debian-based, with Python.")] = "",
) -> None:
    """Import the models, and build a Bento that carries exactly those versions."""
    from kobento.cli.build import build_bento

    build_bento(sources or [], name=name, torch=torch, flavour=flavour, base_image=base_image)


@app.command()
def chat(
    url: Url = LOCAL_URL,
    model: Annotated[str | None, typer.Option(help="By default, the server's first.")] = None,
    system: System = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
) -> None:
    """Talk to a running server."""
    from kobento.cli.chat import talk_to_server

    talk_to_server(url, system, {"model": model, "temperature": temperature, "max_tokens": max_tokens})
