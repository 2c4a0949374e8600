"""Puts an Adapter on the card, for the kernels of lora.py. It stays there while its base is parked."""

from collections.abc import Sequence

import numpy as np
import torch

from kobento.runners.adapter import Adapter, new_version
from kobento.runners.cuda.decoder import FusedDecoder
from kobento.runners.cuda.lora import Entry
from kobento.runners.models.config import Linear
from kobento.runners.weights.floats import Array

_SCALES, _SHIFTS = -2, -1  # the last two rows of an Entry's `up`


class DeviceAdapter:
    """An AttachedAdapter for the fused decoder. Its `address` is that of a table with an Entry for each product."""

    def __init__(self, adapter: Adapter, decoder: FusedDecoder, device: str) -> None:
        self.version = new_version()
        self.vocab_size = adapter.vocab_size
        self.embedding = adapter.embedding
        self._head = decoder.config.head
        self._device = device
        self._tensors: list[torch.Tensor] = []  # the table holds only addresses, so this keeps their tensors alive
        entries = [self._entry(adapter, linears, decoder) for linears in decoder.slots]
        self.address = self._upload(np.array(entries, np.int64)).data_ptr()
        self.head_ids = self._upload(adapter.head_rows.ids)
        self._head_rows = self._upload(adapter.head_rows.values)

    def head_logits(self, inputs: torch.Tensor) -> torch.Tensor:
        """Returns the logits of the tokens for which the adapter has saved rows of the head."""
        assert self._head.output
        logits = inputs @ self._head_rows.T * self._head.output.scale
        cap = self._head.soft_cap
        return torch.tanh(logits / cap) * cap if cap else logits

    def _upload(self, array: Array) -> torch.Tensor:
        """Copies an array to the device, where it stays for as long as the adapter lives."""
        self._tensors.append(torch.tensor(array, device=self._device))
        return self._tensors[-1]

    def _entry(self, adapter: Adapter, linears: Sequence[Linear], decoder: FusedDecoder) -> Entry:
        """Returns the Entry of one product, with the updates to all its projections joined into one."""
        updates = list(map(adapter.update_of, linears))
        if not any(updates):
            return Entry()
        down = np.concatenate([update.down for update in updates if update])
        up = np.zeros((len(down) + 2, sum(linear.outputs for linear in linears)), np.float32)
        up[_SCALES] = 1
        rank = start = 0
        for linear, update in zip(linears, updates, strict=True):
            own = up[:, start : start + linear.outputs]
            start += linear.outputs
            if update:
                own[rank : rank + len(update.down)] = update.up.T
                rank += len(update.down)
                own[_SCALES] = 1 if update.scales is None else update.scales
                # The product already includes the bias, so the shift undoes what the scales do to that.
                own[_SHIFTS] = (1 - own[_SCALES]) * decoder.vector(linear.bias, linear.outputs)
                own[_SHIFTS] += 0 if update.shifts is None else update.shifts
        return Entry(rank=rank, down=self._upload(down.astype(np.float32)).data_ptr(), up=self._upload(up).data_ptr())
