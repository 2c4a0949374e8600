"""A model that is ready to answer: its runner, its tokenizer, and its rules for prompts and defaults."""

import ctypes
import logging
from pathlib import Path
from typing import Any

from kobento.engine import limits
from kobento.engine.core import EngineCore
from kobento.engine.errors import ContextExceeded, InvalidRequest
from kobento.engine.inputs.model_files import generation_defaults, listed_end_ids
from kobento.engine.inputs.processor import admit
from kobento.engine.inputs.prompts import ChatPrompter, JuliaGPTPrompter, Prompter
from kobento.engine.jobs import Job
from kobento.engine.requests import Message, Request
from kobento.engine.specs import ModelSpec
from kobento.engine.structured.guide import TokenBytes
from kobento.runners import juliagpt
from kobento.runners.base import BLOCK_SIZE, RunnerOptions
from kobento.runners.hf.loading import context_of, load_tokenizer, read_config
from kobento.runners.select import select_runner

logger = logging.getLogger(__name__)


class Model:
    def __init__(self, folder: Path, spec: ModelSpec, options: RunnerOptions) -> None:
        self.spec = spec
        self.config = read_config(folder, spec.trust_remote_code)
        self.tokenizer = load_tokenizer(folder, spec.trust_remote_code)
        self.is_juliagpt = juliagpt.is_juliagpt(self.config)
        self.vocab_size = min(
            self.config.get_text_config().vocab_size, max(self.tokenizer.backend_tokenizer.get_vocab().values()) + 1
        )
        self.generation_defaults = generation_defaults(folder)

        self.prompter: Prompter = JuliaGPTPrompter(self.tokenizer, self.config)
        self.end_ids: frozenset[int] = frozenset()
        if not self.is_juliagpt:
            self.prompter = ChatPrompter(self.tokenizer, spec.chat_template, spec.system_prompt)
            ends = listed_end_ids(folder, self.tokenizer) | {self.prompter.turn_end_id()}
            self.end_ids = frozenset(token for token in ends if token is not None and 0 <= token < self.vocab_size)
        self.token_bytes = TokenBytes(self.tokenizer.backend_tokenizer, self.vocab_size, self.end_ids)
        self.a_word = self.prompter.encode_text("a", add_special_tokens=False)

        context = min(context_of(self.config), spec.context or context_of(self.config))
        self.selected = select_runner(folder, self.config, context, options)
        self.context = min(context, self.selected.runner.block_count * BLOCK_SIZE)
        if self.context < context:
            logger.warning(
                "%s: the KV cache holds %d of the model's %d positions. KOBENTO_KV_CACHE_MB raises that.",
                *(spec.name, self.context, context),
            )
        self.core = EngineCore(self.selected.runner, self.vocab_size, options.speculate)
        ctypes.CDLL(None).malloc_trim(0)  # loading frees tens of megabytes that the C library would keep

    def facts(self) -> dict[str, Any]:
        runner = self.selected.runner
        return {
            "runner": runner.name,
            "device": runner.device,
            "dtype": str(self.selected.dtype),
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
