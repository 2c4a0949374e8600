"""Loads the tokenizer of a model or an adapter.

AutoTokenizer imports torch, which takes seconds and stays in memory. So the class that it chooses is remembered, and
for a described model a child process finds that out.
"""

from pathlib import Path
from typing import Any

from kobento.runners.files.json_files import read_json
from kobento.runners.hf.tokenizer import load_tokenizer, public_class_name
from kobento.runners.loading.plan import LoadPlan

_TOPIC = "tokenizer"


def is_tokenizer_class_known(plan: LoadPlan) -> bool:
    return bool(plan.checkpoint.gguf or plan.cache.recall(_TOPIC))


def remember_tokenizer_class(plan: LoadPlan, name: str | None) -> None:
    if name and name != plan.cache.recall(_TOPIC):
        plan.cache.remember(_TOPIC, value=name)


def tokenizer_of(plan: LoadPlan) -> Any:
    if plan.checkpoint.gguf:
        return plan.checkpoint.gguf.tokenizer()
    tokenizer = load_tokenizer(plan.path, plan.options.trust_remote_code, plan.cache.recall(_TOPIC))
    remember_tokenizer_class(plan, public_class_name(tokenizer))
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
