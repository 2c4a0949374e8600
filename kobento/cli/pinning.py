"""This module copies the models of a Bento into the model store, each in the form in which `serve` would run it."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from kobento.cli.serve import is_required
from kobento.converters import adapter_entries, sources, store
from kobento.converters.conversion import Conversion
from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.models_file import spec_for
from kobento.runners.files.versions import ModelFiles, read_one_version
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.models.storage import AS_STORED
from kobento.runners.selection import first_load
from kobento.settings import Settings

_ANY_MEMORY_MB = 1 << 30  # the Bento may run where there is more memory


@dataclass(frozen=True)
class PinnedModel:
    spec: ModelSpec  # its source and any base are exact versions in the store, and its `weights` are never None
    entry: store.Entry
    base: store.Entry | None  # for an adapter that shares its base
    precision: str  # as this machine would serve it


def pin_models(settings: Settings) -> list[PinnedModel]:
    """Stores the settings' models. One that fails is left out with a warning, if a server would start without it."""
    specs = settings.models()
    pinner = _Pinner(settings)
    pinned = []
    for spec in specs:
        try:
            pinned.append(pinner.pin(replace(spec, weights=spec.weights or settings.weights)))
        except ModelError as error:
            if is_required(spec, specs, settings):
                raise
            print(f"Warning: {spec.name} is left out. {error}", file=sys.stderr)
    return pinned


def write_prepared(specs: list[ModelSpec], settings: Settings, prepared: Path) -> None:
    """Fills the Bento's folder of prepared things, with what the first load of each pinned model would work out."""
    loader = settings.model_copy(update={"gpus": 0}).loader()
    plans = [loader.locate(_plannable(spec)).plan for spec in specs]
    for plan in {plan.identity: plan for plan in plans}.values():  # once each: an adapter has its base's plan
        first_load.write_prepared(plan, prepared)


class _Pinner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loader = settings.model_copy(update={"memory_mb": _ANY_MEMORY_MB}).loader()
        # The key is the files, and whether their code is stored too. So a base is hashed once for all its adapters.
        self._stored: dict[tuple[ModelFiles, bool], store.Entry] = {}

    def pin(self, spec: ModelSpec) -> PinnedModel:
        model = read_one_version(lambda: self._pin(spec))
        self._loader.check(_plannable(model.spec))
        return model

    def _pin(self, spec: ModelSpec) -> PinnedModel:
        conversion = sources.find(spec.source, self._settings.import_options(spec))
        located = self._loader.locate(_plannable(spec))
        base = None
        if located.adapter:
            assert conversion.base
            base = self._entry(spec_for(conversion.base.source).name, conversion.base, spec.trust_remote_code)
            conversion = adapter_entries.unmerged(conversion, _source_of(base))
        entry = self._entry(spec.name, conversion, spec.trust_remote_code)
        pinned = replace(spec, source=_source_of(entry), base=_source_of(base) if base else None)
        precision = "float16" if spec.weights == "float16" else _precision_of(located.plan)
        return PinnedModel(pinned, entry, base, precision)

    def _entry(self, name: str, conversion: Conversion, with_code: bool) -> store.Entry:
        if not conversion.in_place:
            return store.find_or_save(name, conversion)
        if conversion.source.startswith(sources.STORE_PREFIX):
            return store.get(conversion.source.removeprefix(sources.STORE_PREFIX))
        key = ModelFiles.of(conversion.in_place), with_code
        if key not in self._stored:
            self._stored[key] = store.find_or_save(name, conversion)
        return self._stored[key]


def _source_of(entry: store.Entry) -> str:
    return sources.STORE_PREFIX + entry.tag


def _plannable(spec: ModelSpec) -> ModelSpec:
    """Returns a spec that any machine can plan a load for. Only a GPU takes float16, and a build needs none."""
    return replace(spec, weights="auto") if spec.weights == "float16" else spec


def _precision_of(plan: LoadPlan) -> str:
    if plan.checkpoint.gguf and plan.precision == AS_STORED:
        return plan.checkpoint.gguf.quantisation
    return plan.precision if plan.description else plan.dtype  # only the fused runner quantises
