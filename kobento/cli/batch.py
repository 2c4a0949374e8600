"""`kobento batch` answers a file of requests, and goes on from where an earlier run stopped."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from kobento.batch.ledger import Ledger, ModelIds, sole_writer
from kobento.batch.runner import answer_missing
from kobento.engine.models.loading import Located
from kobento.engine.models.model import Model
from kobento.engine.offline import OfflineEngine
from kobento.engine.specs import ModelSpec
from kobento.runners.files.versions import read_one_version
from kobento.settings import read_settings


def run_batch(source: str, keys: dict[str, Any], requests: Path, output: Path) -> None:
    settings = read_settings()
    loader = settings.loader()
    spec = settings.model_called(source, keys)
    requests = requests.expanduser()
    output = output.expanduser()

    with sole_writer(output, requests):
        ledger = Ledger(requests, output)

        def resume() -> Model | None:
            """Takes the output's earlier rows, and loads the model if any row is missing.

            Both happen in one call, so that the rows are checked against the version of the files that is loaded.
            """
            by_source = json.dumps([spec.source, spec.weights or settings.weights, spec.chat_template])
            by_content = _identity(spec, loader.locate(spec))
            ledger.resume(ModelIds(by_content, by_source))
            return loader.open(spec) if ledger.missing else None

        model = read_one_version(resume)
        if earlier := ledger.count() - ledger.missing - ledger.failed:
            print(f"{output} has {earlier:,} of the answers already.", file=sys.stderr)
        with ledger:
            try:
                if model:
                    with closing(OfflineEngine(model)) as engine:
                        answer_missing(ledger, engine, spec.name)
            except KeyboardInterrupt:
                print(f"Stopped with {ledger.missing:,} requests to go. Run it again to go on.", file=sys.stderr)
                raise
    print(f"{ledger.count() - ledger.failed:,} answered and {ledger.failed:,} failed, in {output}.", file=sys.stderr)


def _identity(spec: ModelSpec, located: Located) -> str:
    """Returns a text that changes with all that changes the model's answers, and not with where its files are.

    `truncate` is left out, so that a second run with it can answer the rows that were refused as too long.
    """
    plan = located.plan
    weights = plan.cache.content_hash()
    adapter_files = located.adapter.files if located.adapter else []
    adapter = [files.content_hash(spec.trust_remote_code) for files in adapter_files]
    context = min(plan.context, spec.context or plan.context)
    identity: list[object] = [weights, adapter, plan.precision, context, spec.chat_template]
    if spec.system_prompt or spec.defaults or spec.prompts:
        identity += [spec.system_prompt, spec.defaults, spec.prompts]
    if plan.checkpoint.image_processor:
        identity.append(spec.max_image_tokens)
    return json.dumps(identity, sort_keys=True)
