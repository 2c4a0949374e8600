"""The runner for any causal model. It runs the transformers class with its own cache, one sequence at a time."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kobento.runners.base import Chunk, Logits, StepLimits, blocks_for, is_past_rope_boundary
from kobento.runners.hf import capture_lock
from kobento.runners.hf.loading import rope_boundary
from kobento.runners.hf.widening import fastest_arithmetic
from kobento.runners.picture_tiles import PlacedTile, coordinates_of, rows_within

FULL_CONTEXTS = 8  # the models' own caches hold about this many sequences of full length between them
_TAKING_TILES = ("qwen3_5_text", "qwen3_5_moe_text")  # the models with a tower that a GPU runs here


@dataclass
class _State:
    """What the runner keeps of one sequence."""

    tokens: list[int] = field(default_factory=list)
    cached: int = 0  # how many of them the cache covers
    cache: Any = None
    tiles: Sequence[PlacedTile] = ()


class PlainRunner:
    name = "plain"
    paged = False
    exact = False
    runs_ahead = False
    limits = StepLimits()
    state_blocks = 0
    rope_boundary: int | None = None  # the engine need not know: `_advance` starts again at the boundary
    kv_bytes_per_token: int | None = None

    def __init__(self, hf_model: Any, context: int, device: str) -> None:
        self.device = device
        self.block_count = FULL_CONTEXTS * blocks_for(context)
        self._hf_model = hf_model.to(device)
        self.takes_tiles = hf_model.config.model_type in _TAKING_TILES
        self._boundary = rope_boundary(hf_model.config)
        self._states: dict[int, _State] = {}
        self._options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in inspect.signature(hf_model.forward).parameters:
            self._options["logits_to_keep"] = 1

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        """Returns the chunks' logits. Tokens are only collected until one needs logits.

        So a prompt is run whole, as `generate` runs it: not every recurrent cache can take one in pieces.
        """
        self._wake()
        rows = []
        for chunk in chunks:
            state = self._states.setdefault(chunk.sequence_id, _State())
            state.tiles = chunk.tiles
            first_output = len(chunk.tokens) - chunk.outputs
            state.tokens += chunk.tokens[:first_output]
            for token in chunk.tokens[first_output:]:
                state.tokens.append(token)
                rows.append(self._advance(state))
        return np.array(rows, np.float32)

    def _wake(self) -> None:
        if self._hf_model.device.type != self.device:
            self._hf_model.to(self.device)

    @torch.inference_mode()
    def _advance(self, state: _State) -> Logits:
        """Runs the tokens that the sequence's cache doesn't cover, and returns the logits of the last."""
        was_past = is_past_rope_boundary(state.cached, self._boundary)
        is_past = is_past_rope_boundary(len(state.tokens), self._boundary)
        if was_past != is_past:
            state.cache = None
        cache_option = {} if state.cache is None else {"cache": state.cache}
        start = 0 if state.cache is None else state.cached
        with fastest_arithmetic(self._hf_model, len(state.tokens) - start):
            output = self._hf_model(**self._inputs(state, start), **cache_option, **self._options)
        state.cache = output.get("cache")
        state.cached = len(state.tokens)
        logits: Logits = output.logits[0, -1].float().cpu().numpy()
        return logits

    def _inputs(self, state: _State, start: int) -> dict[str, torch.Tensor]:
        """Returns the model's inputs for the sequence's tokens from `start` on."""
        tokens = torch.tensor([state.tokens[start:]], device=self.device)
        if not state.tiles:
            return {"input_ids": tokens}
        embeddings = self._hf_model.get_input_embeddings()(tokens)
        for run, rows in rows_within(state.tiles, start, len(state.tokens)):
            embeddings[0, run] = torch.from_numpy(rows).to(embeddings)
        coordinates = torch.from_numpy(coordinates_of(state.tiles, start, len(state.tokens)))
        return {"inputs_embeds": embeddings, "position_ids": coordinates[:, None].to(self.device)}

    def copy_block(self, source: int, target: int) -> None:
        """Does nothing, since this runner's blocks only count tokens."""

    def release(self, sequence_id: int) -> None:
        self._states.pop(sequence_id, None)

    def park(self) -> None:
        self._hf_model.to("cpu")
        capture_lock.empty_cache()
