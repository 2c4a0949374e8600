"""`kobento check`"""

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
from kobento.models_file import anchor
from kobento.settings import read_settings

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


def check_model(source: str, options: ImportOptions, as_json: bool) -> bool:
    """Leaves the store as it is: a source that needs converting goes to a temporary folder."""
    from kobento.engine.models.checkup import Checkup, Finding, examine  # slow to import

    runner_options = replace(read_settings().runner_options(), trust_remote_code=options.trust_remote_code, cache=None)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            conversion = sources.find(anchor(source, Path.cwd()), options)
            folder = conversion.folder or Path(scratch)
            report = verify(folder, options) if conversion.folder else conversion.write(folder)
            checkup = examine(folder, runner_options)
        if source.startswith(sources.STORE_PREFIX):
            report = store.get(source.removeprefix(sources.STORE_PREFIX)).report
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
