"""An Adapter on the card, for the kernels of lora.py. It stays there while its base is parked."""

from collections.abc import Sequence

import numpy as np
import torch

from kobento.runners.adapter import Adapter, new_version
from kobento.runners.cuda.decoder import FusedDecoder
from kobento.runners.cuda.lora import Entry
from kobento.runners.models.config import Linear
from kobento.runners.weights.floats import Array


class DeviceAdapter:
    def __init__(self, adapter: Adapter, decoder: FusedDecoder, device: str) -> None:
        self.version = new_version()
        self.vocab_size = adapter.vocab_size
        self.embedding = adapter.embedding
        self._head = decoder.config.head
        self._device = device
        self._tensors: list[torch.Tensor] = []  # that the table points to
        entries = [self._entry(adapter, linears, decoder) for linears in decoder.slots]
        self.address = self._kept(np.array(entries, np.int64)).data_ptr()
        self.head_ids, self._head_rows = self._kept(adapter.head_rows.ids), self._kept(adapter.head_rows.values)

    def head_logits(self, inputs: torch.Tensor) -> torch.Tensor:
        """Of the tokens whose rows it has saved."""
        assert self._head.output
        logits, cap = inputs @ self._head_rows.T * self._head.output.scale, self._head.soft_cap
        return torch.tanh(logits / cap) * cap if cap else logits

    def _kept(self, array: Array) -> torch.Tensor:
        self._tensors.append(torch.tensor(array, device=self._device))
        return self._tensors[-1]

    def _entry(self, adapter: Adapter, linears: Sequence[Linear], decoder: FusedDecoder) -> Entry:
        updates = list(map(adapter.update_of, linears))
        if not any(updates):
            return Entry()
        down = np.concatenate([update.down for update in updates if update])
        up = np.zeros((len(down) + 2, sum(linear.outputs for linear in linears)), np.float32)
        up[-2] = 1
        rank = start = 0
        for linear, update in zip(linears, updates, strict=True):
            own = up[:, start : start + linear.outputs]
            start += linear.outputs
            if update:
                own[rank : rank + len(update.down)] = update.up.T
                rank += len(update.down)
                own[-2] = 1 if update.scales is None else update.scales
                own[-1] = (1 - own[-2]) * decoder.vector(linear.bias, linear.outputs)  # which is in the product
                own[-1] += 0 if update.shifts is None else update.shifts
        return Entry(rank, self._kept(down.astype(np.float32)).data_ptr(), self._kept(up).data_ptr())
