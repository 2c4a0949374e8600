"""A model that is ready to answer: its runner, its tokenizer, and its rules for prompts and defaults."""

import json
import logging
from pathlib import Path
from typing import Any

from engine import limits
from engine.admission import admit
from engine.batcher import Batcher
from engine.errors import ContextExceeded, InvalidRequest
from engine.grammar import Spelling
from engine.jobs import Job
from engine.prompts import ChatPrompter, JuliaGPTPrompter, Prompter
from engine.requests import Message, Options, Request
from engine.specs import ModelSpec
from runners import juliagpt
from runners.base import BLOCK_SIZE, RunnerOptions
from runners.choice import choose_runner
from runners.stock import context_of, load_tokenizer, read_config

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_FILES_WITH_END_TOKENS = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")


class Model:
    def __init__(self, folder: Path, spec: ModelSpec, options: RunnerOptions) -> None:
        self.spec = spec
        self.config = read_config(folder, spec.trust_remote_code)
        self.tokenizer = load_tokenizer(folder, spec.trust_remote_code)
        self.is_juliagpt = juliagpt.is_juliagpt(self.config)
        self.vocab_size = min(
            self.config.get_text_config().vocab_size, max(self.tokenizer.backend_tokenizer.get_vocab().values()) + 1
        )
        self.generation_defaults = _generation_defaults(folder)

        self.prompter: Prompter = JuliaGPTPrompter(self.tokenizer, self.config)
        self.end_ids: frozenset[int] = frozenset()
        if not self.is_juliagpt:
            self.prompter = ChatPrompter(self.tokenizer, spec.chat_template, spec.system_prompt)
            ends = listed_end_ids(folder, self.tokenizer) | {self.prompter.turn_end_id()}
            self.end_ids = frozenset(token for token in ends if token is not None and 0 <= token < self.vocab_size)
        self.spelling = Spelling(self.tokenizer.backend_tokenizer, self.vocab_size, self.end_ids)
        self.a_word = self.prompter.encode_text("a", add_special_tokens=False)

        context = min(context_of(self.config), spec.context or context_of(self.config))
        self.choice = choose_runner(folder, self.config, context, options)
        self.context = min(context, self.choice.runner.block_count * BLOCK_SIZE)
        if self.context < context:
            logger.warning(
                "%s: the KV cache holds %d of the model's %d positions. KOBENTO_KV_CACHE_MB raises that.",
                *(spec.name, self.context, context),
            )
        self.batcher = Batcher(self.choice.runner, self.vocab_size, options.speculate)

    def facts(self) -> dict[str, Any]:
        runner = self.choice.runner
        return {
            "runner": runner.name,
            "device": runner.device,
            "dtype": str(self.choice.dtype),
            "max_model_len": self.context,
        }

    def prepare(self, request: Request) -> Job:
        return admit(self, request)

    def detokenize(self, ids: list[int]) -> str:
        limits.check("tokens", len(ids), max(limits.MAX_TOKENS, self.context))
        self.check_ids("tokens", ids)
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def check_ids(self, field: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise InvalidRequest(f"{field} has a token id outside the model's 0 to {self.vocab_size - 1}.", field)

    def check_messages(self, messages: list[Message]) -> None:
        limits.check("messages", len(messages), limits.MESSAGES)
        self.check_characters("messages", sum(len(m["content"]) + len(str(m.get("tool_calls", ""))) for m in messages))

    def check_characters(self, field: str, count: int) -> None:
        if count > (limit := limits.prompt_characters(self.context)):
            raise ContextExceeded(
                f"This model's maximum context length is {self.context} tokens, and {field} has {count:,} characters, "
                f"past the limit of {limit:,}.",
                field,
            )


def _read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def listed_end_ids(folder: Path, tokenizer: Any) -> set[Any]:
    """The union of what every file lists: loaders let one file's list replace another's."""
    ids: set[Any] = {tokenizer.eos_token_id}
    files = [_read_json(folder / name) for name in _FILES_WITH_END_TOKENS]
    for settings in (*files, files[0].get("text_config", {})):
        listed = settings.get("eos_token_id")
        ids.update(listed if isinstance(listed, list) else [listed])
        for token in filter(None, (settings.get("eos_token"), settings.get("eot_token"))):
            ids.add(tokenizer.backend_tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token))
    return ids - {None}


def _generation_defaults(folder: Path) -> Options:
    config = _read_json(folder / "generation_config.json")
    defaults = {key: config.get(key) for key in _SAMPLING_KEYS} | {"max_tokens": config.get("max_new_tokens")}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    return {key: value for key, value in defaults.items() if value is not None}
