"""The `kobento` command. Each command imports what it needs, so that --help answers at once."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from kobento.cli import serve as launch
from kobento.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_SOURCE = "A Hub id (with @revision if you like), a folder, a .jld2 file, or bento:NAME[:VERSION]."
Source = Annotated[str, typer.Argument(help=_SOURCE, metavar="SOURCE")]
Sources = Annotated[
    list[str] | None,
    typer.Argument(help=f"{_SOURCE} Without any, models.yaml.", metavar="[SOURCE]...", show_default=False),
]


def _option(panel: str, description: str, min: int | None = None) -> object:
    return typer.Option(help=description, rich_help_panel=panel, min=min)


_JLD2, _HF = "JLD2 checkpoints", "Hugging Face models"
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
Base = Annotated[str | None, _option(_HF, "An adapter's base model, in place of the one that it names.")]
Tokenizer = Annotated[str | None, _option(_HF, "A folder or repo to take the tokenizer from.")]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the model's own Python code.", rich_help_panel=_HF)
]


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
) -> None:
    """Start the server."""
    launch.serve(sources or [], host, port)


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
        vocab, key, activation, layernorm_epsilon, rope_base, context, base, tokenizer, trust_remote_code
    )
    import_model(f"{source}@{revision}" if revision else source, name, options)


@app.command()
def check(
    source: Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Tell whether a model will behave as it did in training. If it needs import options, import it first."""
    from kobento.cli.models import check_model
    from kobento.converters.conversion import ImportOptions

    if not check_model(source, ImportOptions(trust_remote_code=trust_remote_code), as_json):
        raise typer.Exit(1)


@app.command()
def models() -> None:
    """List the imported models."""
    from kobento.cli.models import list_models

    list_models()


@app.command()
def build(
    sources: Sources = None,
    name: Annotated[str, typer.Option(help="The Bento's name.")] = "kobento",
    torch: Annotated[str, typer.Option(help="Where its image takes torch from: a .whl file or an index's URL.")] = "",
    flavour: Annotated[Literal["cpu", "cuda"] | None, typer.Option(help="By default cpu if --torch is given.")] = None,
    base_image: Annotated[str, typer.Option(help="In place of BentoML's. It must be Debian-based, with Python.")] = "",
) -> None:
    """Import the models, and build a Bento that carries exactly those versions."""
    from kobento.cli import build as building

    building.build(sources or [], name, torch, flavour, base_image)


@app.command()
def chat(
    url: Annotated[str, typer.Option(help="A key is read from KOBENTO_API_KEY.")] = "http://127.0.0.1:3000",
    model: Annotated[str | None, typer.Option(help="By default, the server's first.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="In one answer.")] = None,
) -> None:
    """Talk to a running server."""
    from kobento.cli.chat import converse

    converse(url, system, {"model": model, "temperature": temperature, "max_tokens": max_tokens})


def main() -> None:
    for switch, value in (("BENTOML_DO_NOT_TRACK", "true"), ("HF_HUB_DISABLE_TELEMETRY", "1")):
        os.environ.setdefault(switch, value)
    if Path("models.yaml").exists() and not os.environ.get("KOBENTO_CONFIG"):
        os.environ["KOBENTO_CONFIG"] = "models.yaml"
    try:
        app()
    except Exception as error:
        from kobento.errors import ModelError, SettingsError

        if not isinstance(error, ModelError | SettingsError | launch.LaunchError | OSError):
            raise
        sys.exit(f"Error: {error}")
