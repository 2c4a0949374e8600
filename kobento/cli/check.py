"""`kobento check` examines a model, and prints what it finds as tables or as JSON."""

import json
import tempfile
import textwrap
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kobento.check.findings import Checkup, Finding, Quantising
from kobento.check.training_data import Example, read_examples
from kobento.converters import gguf, sources, store
from kobento.converters.conversion import Conversion, Report
from kobento.converters.huggingface import verify
from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.files.versions import read_one_version
from kobento.settings import Settings, read_settings

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}
_SHOWN_CHARACTERS = 300  # of a prompt


def check_model(source: str, keys: dict[str, Any], data: Path | None, as_json: bool) -> bool:
    """Examines the model, prints the results, and returns whether it found no problem."""
    examples = read_examples(data) if data else []
    settings = read_settings()
    spec = settings.model_called(source, keys)
    try:
        checkup = _examined(spec, settings, examples)
    except ModelError as error:
        checkup = Checkup(findings=[Finding("load", "problem", str(error))])
    if as_json:
        parts = {name: part for name, part in asdict(checkup).items() if part and name != "facts"}
        print(json.dumps({"source": source, "ok": checkup.ok, **checkup.facts, **parts}))
    else:
        _print(checkup)
    return checkup.ok


def _examined(spec: ModelSpec, settings: Settings, examples: list[Example]) -> Checkup:
    """Returns the model's checkup. The store stays as it is: a source is converted into a temporary folder."""
    from kobento.check.checkup import examine  # slow to import

    options = settings.import_options(spec)
    runner_options = replace(settings.runner_options(), trust_remote_code=spec.trust_remote_code, cache=None)

    def convert_and_examine(scratch: str) -> tuple[Conversion, Report, Checkup]:
        conversion = sources.find(spec.source, options)
        path = conversion.in_place or Path(tempfile.mkdtemp(dir=scratch))
        if conversion.adapter and conversion.adapter.base.is_file():
            path = conversion.adapter.base
        if path.is_file():
            report = gguf.verify(path)
        elif conversion.in_place:
            report = verify(path, options)
        else:
            report = conversion.write(path)
        return conversion, report, examine(path, spec, runner_options, conversion.adapter, examples)

    with tempfile.TemporaryDirectory() as scratch:
        conversion, report, checkup = read_one_version(lambda: convert_and_examine(scratch))
    if conversion.in_place and spec.source.startswith(sources.STORE_PREFIX):
        report = store.get(spec.source.removeprefix(sources.STORE_PREFIX)).report
    notes = list(conversion.notes)
    if not conversion.adapter:  # an adapter's report is on its merged copy, which is only a reference
        notes += report.notes
    checkup.findings += [Finding("import", "ok", note) for note in notes]
    checkup.findings += [Finding("import", "problem", warning) for warning in report.warnings]
    return checkup


def _print(checkup: Checkup) -> None:
    facts = Table.grid(padding=(0, 2))
    for name, value in checkup.facts.items():
        shown = repr(value) if name in ("prompt", "sample") else _shown(value)
        facts.add_row(name.replace("_", " "), Text(shown))
    answers = Table("Prompt", "Base", "Fine-tune", show_lines=True)
    for row in checkup.answers:
        prompt, *texts = row.values()
        shortened = textwrap.shorten(prompt, _SHOWN_CHARACTERS) if len(prompt) > _SHOWN_CHARACTERS else prompt
        answers.add_row(*(Text(_escaped(text)) for text in (shortened, *texts)))
    losses = Table(
        "Loss", "All tokens", "Answers only", "Tokens", "In answers", "Examples cut", box=None, pad_edge=False
    )
    for name, loss in checkup.losses.items():
        losses.add_row(name.replace("_", "-"), *map(_shown, asdict(loss).values()))
    findings = Table("Check", "Result", "", box=None, pad_edge=False)
    for finding in checkup.findings:
        findings.add_row(finding.check, Text(finding.status, _COLOURS[finding.status]), Text(finding.message))
    console = Console()
    for table in (facts, findings, answers, losses, _costs(checkup.quantising)):
        if table.row_count:
            console.print(table, "")
    console.print("No problem found." if checkup.ok else "There is a problem.")


def _costs(cost: Quantising | None) -> Table:
    """Returns the table of what quantising costs, which has no rows if that was not measured."""
    table = Table("Quantising", "With", "Without", box=None, pad_edge=False)
    if cost:
        table.add_row("Precision", cost.precision, cost.unquantised_precision)
        table.add_row("Weights, MB", str(cost.weights_mb), str(cost.unquantised_weights_mb))
        table.add_row(
            "Tokens a second", str(cost.tokens_per_second or ""), str(cost.unquantised_tokens_per_second or "")
        )
        table.add_row(f"KL divergence from float32, over {cost.tokens:,} tokens", str(cost.kl_divergence))
        table.add_row("The same top token as float32", f"{cost.top_token_agreement:.1%}")
    return table


def _escaped(text: str) -> str:
    """Returns the text as Python would write it, without the quotes."""
    return repr(text)[1:-1]


def _shown(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)
