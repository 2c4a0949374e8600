"""`kobento batch`"""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from kobento.batch.ledger import Ledger
from kobento.batch.runner import answer_missing
from kobento.engine.offline import OfflineEngine
from kobento.models_file import overridden, spec_for
from kobento.settings import read_settings


def run_batch(source: str, keys: dict[str, Any], requests: Path, output: Path) -> None:
    settings = read_settings()
    (spec,) = overridden([spec_for(source)], keys)
    model = json.dumps([spec.source, spec.weights or settings.weights, spec.chat_template])
    with Ledger(requests.expanduser(), output.expanduser(), model) as ledger:
        if earlier := ledger.count() - ledger.missing - ledger.failed:
            print(f"{output} has {earlier:,} of the answers already.", file=sys.stderr)
        try:
            if ledger.missing:
                with closing(OfflineEngine(settings.loader().open(spec))) as engine:
                    answer_missing(ledger, engine, spec.name)
        except KeyboardInterrupt:
            print(f"Stopped with {ledger.missing:,} requests to go. Run it again to go on.", file=sys.stderr)
            raise
    print(f"{ledger.count() - ledger.failed:,} answered and {ledger.failed:,} failed, in {output}.", file=sys.stderr)
