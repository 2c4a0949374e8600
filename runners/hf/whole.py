"""The runner for any model of embeddings or scores. It runs the transformers class on one whole text at a time."""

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
        options = self._options | {"use_cache": False}
        outputs = []
        for chunk in chunks:
            inputs = {"input_ids": torch.tensor([chunk.tokens], device=self.device)}
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])  # or some models would hide padding's id
            if chunk.types:
                inputs["token_type_ids"] = torch.tensor([chunk.types], device=self.device)
            with fastest_arithmetic(self._hf_model, len(chunk.tokens)):
                rows = rows_of(self._hf_model(**inputs, **options))
            outputs.append(rows[: chunk.outputs].float().cpu().numpy())
        return np.concatenate(outputs)


def rows_of(output: Any) -> torch.Tensor:
    """Returns a model's output for one sequence as a matrix: a row for each token, or a classifier's only row."""
    values = output.logits if "logits" in output else output.last_hidden_state
    return values.reshape(-1, values.shape[-1])
