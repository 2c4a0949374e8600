"""Loads the tokenizer of a model or an adapter.

AutoTokenizer imports torch, which takes seconds. So the class that it chose is remembered for the next start.
"""

from pathlib import Path
from typing import Any

from kobento.runners.files.json_files import read_json
from kobento.runners.hf.tokenizer import load_tokenizer, public_class_name
from kobento.runners.loading.plan import LoadPlan

_TOPIC = "tokenizer"


def tokenizer_of(plan: LoadPlan) -> Any:
    if plan.checkpoint.gguf:
        return plan.checkpoint.gguf.tokenizer()
    known_class = plan.cache.recall(_TOPIC)
    tokenizer = load_tokenizer(plan.path, plan.options.trust_remote_code, known_class)
    if not known_class and (name := public_class_name(tokenizer)):
        plan.cache.remember(_TOPIC, text=name)
    return tokenizer


def adapters_tokenizer(folder: Path, base: LoadPlan) -> Any:
    """Returns an adapter's own tokenizer. If that is of its base's kind, it takes the class chosen for the base's."""
    base_class = None
    if not base.checkpoint.gguf:
        base_class = base.cache.recall(_TOPIC) or public_class_name(tokenizer_of(base))
    same_kind = _stated_class(folder) in (base_class, _stated_class(base.path))
    return load_tokenizer(folder, base.options.trust_remote_code, base_class if same_kind else None)


def _stated_class(folder: Path) -> str:
    return read_json(folder / "tokenizer_config.json").get("tokenizer_class") or ""
