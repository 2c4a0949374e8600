"""The commands that look at models: import, check and models."""

import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kobento.converters import sources, store
from kobento.converters.conversion import ImportOptions
from kobento.converters.huggingface import verify
from kobento.errors import ModelError
from kobento.models_file import anchor, spec_for
from kobento.settings import read_settings

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


def _from_here(options: ImportOptions) -> ImportOptions:
    base, tokenizer = (source and anchor(source, Path.cwd()) for source in (options.base, options.tokenizer))
    return replace(options, base=base, tokenizer=tokenizer, vocab=options.vocab and options.vocab.expanduser())


def import_model(source: str, name: str | None, options: ImportOptions) -> None:
    spec = spec_for(source)
    conversion = sources.find(spec.source, _from_here(options))
    entry, is_new = store.save(name or store.store_name(spec.name), conversion, conversion.digest())
    report = store.report_of(entry)
    print(f"Imported {entry.tag}" if is_new else f"{entry.tag} is already in the store")
    for line in (*conversion.notes, *report.notes, *(f"Warning: {warning}" for warning in report.warnings)):
        print(f"  {line}")
    print(f"Serve it with: kobento serve bento:{entry.tag.name}")


def list_models() -> None:
    rows = [("MODEL", "KIND", "SIZE", "IMPORTED", "SOURCE")]
    for tag, entry in store.entries():
        if entry is None:
            rows.append((tag, "damaged", "", "", "import it again to mend it"))
        else:
            metadata = store.metadata_of(entry)
            imported = f"{entry.creation_time.astimezone():%Y-%m-%d %H:%M}"
            size = f"{sum(metadata['files'].values()) / 2**20:,.1f} MB"
            rows.append((tag, metadata["kind"], size, imported, metadata["source"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    print("\n".join(lines) if rows[1:] else "Nothing is imported yet. Try: kobento import SOURCE --name NAME")


def check_model(source: str, options: ImportOptions, as_json: bool) -> bool:
    """Leaves the store as it is: a source that needs converting goes to a temporary folder."""
    from kobento.engine.models.checkup import Checkup, Finding, examine  # slow to import

    runner_options = replace(read_settings().runner_options(), trust_remote_code=options.trust_remote_code)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            conversion = sources.find(anchor(source, Path.cwd()), _from_here(options))
            folder = conversion.folder or Path(scratch)
            report = verify(folder, options) if conversion.folder else conversion.write(folder)
            checkup = examine(folder, runner_options)
        if source.startswith(sources.STORE_PREFIX):
            report = store.report_of(store.get(source.removeprefix(sources.STORE_PREFIX)))
        checkup.findings += [Finding("import", "ok", note) for note in (*conversion.notes, *report.notes)]
        checkup.findings += [Finding("import", "problem", warning) for warning in report.warnings]
    except ModelError as error:
        checkup = Checkup(findings=[Finding("load", "problem", str(error))])

    if as_json:
        print(
            json.dumps({"source": source, "ok": checkup.ok, **checkup.facts, "findings": asdict(checkup)["findings"]})
        )
        return checkup.ok
    facts = Table.grid(padding=(0, 2))
    findings = Table("Check", "Result", "", box=None, pad_edge=False)
    for name, value in checkup.facts.items():
        shown = f"{value:,}" if isinstance(value, int) else repr(value) if name in ("prompt", "sample") else str(value)
        facts.add_row(name.replace("_", " "), Text(shown))
    for finding in checkup.findings:
        findings.add_row(finding.check, Text(finding.status, _COLOURS[finding.status]), Text(finding.message))
    Console().print(facts, "", findings, "", "No problem found." if checkup.ok else "There is a problem.")
    return checkup.ok
