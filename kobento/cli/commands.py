"""These are the commands and their flags. Each command imports what it needs, so that --help answers at once."""

import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kobento.cli.model_flags import Base, Trust, model_keys
from kobento.cli.server_flags import ServerFlags
from kobento.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_SOURCE = "A Hub id (with :QUANT or @revision if you like), a folder, a .gguf or .jld2 file, or bento:NAME[:VERSION]."
Source = Annotated[str, typer.Argument(help=_SOURCE, metavar="SOURCE")]
NameOrSource = Annotated[str, typer.Argument(help=f"{_SOURCE} Or a name in models.yaml.", metavar="SOURCE")]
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


Command = Callable[..., None]


def _with_flags(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Gives a command groups of flags that it shares with others.

    A group's parameters are its flags. The command's parameter of the group's name gets what the group returns.
    """
    flags_of = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_groups(**given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(**{flag: given.pop(flag) for flag in flags_of[name]})
            command(**given)

        parameters: list[inspect.Parameter] = []
        for name, own in inspect.signature(command).parameters.items():
            parameters += flags_of[name].values() if name in groups else [own]
        by_keyword = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        with_groups.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]  # typer reads it
        return with_groups

    return decorate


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
@_with_flags(flags=ServerFlags, keys=model_keys)
def serve(sources: Sources = None, *, flags: ServerFlags, keys: dict[str, Any]) -> None:
    """Start the server."""
    from kobento.cli.serve import launch, settings_from

    launch(settings_from(sources or [], flags, keys), flags.host, flags.port)


@app.command()
@_with_flags(keys=model_keys)
def run(
    source: NameOrSource,
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Answer this and stop. Piped text follows it.", metavar="[PROMPT]")
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture for the first message. It may be given several times.")
    ] = None,
    system: System = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    *,
    keys: dict[str, Any],
) -> None:
    """Chat with a model in the terminal, with no server."""
    from kobento.cli.chat import run_model

    _show_log()
    options = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    run_model(source, keys, " ".join(prompt) if prompt else None, image or [], system, options)


@app.command()
@_with_flags(keys=model_keys)
def batch(
    source: NameOrSource,
    requests: Annotated[Path, typer.Option("--input", "-i", help="OpenAI's batch JSONL, with a request on each line.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The answers. Those that it has already are kept.")],
    keys: dict[str, Any],
) -> None:
    """Answer a file of requests, with no server."""
    from kobento.cli.batch import run_batch

    _show_log()
    run_batch(source, keys, requests, output)


@app.command()
@_with_flags(keys=model_keys)
def pull(source: NameOrSource, keys: dict[str, Any]) -> None:
    """Download a model and prepare it, so that it starts quickly and without a network."""
    from kobento.cli.models import pull_model

    _show_log()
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
    weights: Annotated[str | None, typer.Option("--weights", "--quantization", "-q", "--dtype", hidden=True)] = None,
) -> None:
    """Convert a model and keep it in the Bento model store."""
    if weights:
        raise typer.BadParameter("An entry keeps its source's precision. Give the flag to `serve`, `run` or `build`.")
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
@_with_flags(keys=model_keys)
def check(
    source: NameOrSource,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    data: Annotated[
        Path | None,
        typer.Option(help="A JSONL of training examples, to print the loss on.", exists=True, dir_okay=False),
    ] = None,
    *,
    keys: dict[str, Any],
) -> None:
    """Tell whether a model will behave as it did in training. If it needs import options, import it first.

    With int8 or int4, also tell what quantising costs.
    """
    from kobento.cli.check import check_model

    if not check_model(source, keys, data=data, as_json=as_json):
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
@_with_flags(flags=ServerFlags, keys=model_keys)
def build(
    sources: Sources = None,
    name: Annotated[str, typer.Option(help="The Bento's name.")] = "kobento",
    torch: Annotated[str, typer.Option(help="Where its image takes torch from: a .whl file or an index's URL.")] = "",
    flavour: Annotated[Literal["cpu", "cuda"] | None, typer.Option(help="By default cpu if --torch is given.")] = None,
    base_image: Annotated[str, typer.Option(help="In place of BentoML's. It must be Debian-based, with Python.")] = "",
    *,
    flags: ServerFlags,
    keys: dict[str, Any],
) -> None:
    """Build a Bento that serves what `serve` would with the same flags and settings."""
    from kobento.cli.build import build_bento
    from kobento.cli.serve import settings_from

    settings = settings_from(sources or [], flags, keys)
    build_bento(settings, flags, name=name, torch=torch, flavour=flavour, base_image=base_image)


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
