"""Any model for embeddings or scores, through its transformers class, one whole text at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kobento.runners.base import Chunk, Logits, StepLimits, blocks_for
from kobento.runners.hf.plain import PlainRunner
from kobento.runners.hf.widening import fastest_arithmetic


class WholeRunner(PlainRunner):
    def __init__(self, hf_model: Any, context: int, device: str) -> None:
        super().__init__(hf_model, context, device)
        self.limits = StepLimits().for_encoder(context)
        self.block_count = blocks_for(self.limits.rows) + self.limits.sequences

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        self._wake()
        outputs = []
        for chunk in chunks:
            given = {"input_ids": chunk.tokens} | ({"token_type_ids": chunk.types} if chunk.types else {})
            inputs = {name: torch.tensor([ids], device=self.device) for name, ids in given.items()}
            with fastest_arithmetic(self._hf_model, len(chunk.tokens)):
                rows = rows_of(self._hf_model(**inputs, **self._options | {"use_cache": False}))
            outputs.append(rows[: chunk.outputs].float().cpu().numpy())
        return np.concatenate(outputs)


def rows_of(output: Any) -> torch.Tensor:
    """Of one sequence: a row for each token, or a classifier's only row."""
    values = output.logits if "logits" in output else output.last_hidden_state
    return values.reshape(-1, values.shape[-1])
