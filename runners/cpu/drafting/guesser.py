"""Makes the 4-bit copy's program, and runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from kobento.runners.base import Chunk, Logits
from kobento.runners.batch import BatchBuffer
from kobento.runners.cpu.drafting.builder import CopyBuilder, copy_codings
from kobento.runners.cpu.drafting.quantising import HeldWeights
from kobento.runners.cpu.drafting.shortlist import Shortlist
from kobento.runners.cpu.drafting.states import SpareStates
from kobento.runners.cpu.forward_pass import ForwardPass
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.operations import entry_points_of
from kobento.runners.cpu.ops.listed_matmul import ListedMatmul
from kobento.runners.cpu.packing.carried import QuantisedRows
from kobento.runners.cpu.packing.repack import Keep
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.models.config import ModelConfig
from kobento.runners.models.forward import forward
from kobento.runners.native.entry_points import start_compiling


@dataclass(frozen=True)
class Original:
    """These are the parts of a fused runner that its copy is made from, or shares."""

    plan: LoadPlan
    config: ModelConfig
    forward_pass: ForwardPass
    pool: KVPool
    buffer: BatchBuffer
    states: SpareStates
    threads: ThreadPool


class Guesser:
    """A guesser takes decoding steps with the copy's weights. Only the compute thread runs it.

    It reads the model's own keys and values, and writes its own where the step that checks it will overwrite them.
    """

    def __init__(self, original: Original, keep: Keep, pause: Callable[[], None]) -> None:
        """Makes the copy, unless `keep` has it. `pause` is called every few milliseconds meanwhile."""
        self._original = original
        plan, config = original.plan, original.config
        model = original.forward_pass.builder
        self._vocab_size = original.forward_pass.logits.shape[1]
        codings = copy_codings(config, plan.storage, model.layouts)
        storage = plan.storage | {weight: coding for layout, coding in codings.items() for weight in layout.weights}
        source = HeldWeights(model.vectors, model.matrices, pause)
        builder = CopyBuilder(model, source, storage, original.pool, original.buffer)
        uncapped = replace(config, head=replace(config.head, soft_cap=None))  # the head applies the cap itself
        logits = forward(uncapped, builder).as_array()
        start_compiling([*builder.entry_points(), *entry_points_of(ListedMatmul)])

        operations: list[tuple[Any, int]] = builder.operations(keep, cast(QuantisedRows, source))
        head, over = operations.pop()
        strips = np.zeros(2 * head.matrix.panels, np.int64)
        self._head = ListedMatmul(head, config.head.soft_cap or 0, strips, listed=np.zeros(1, np.int64))
        operations.append((self._head, over))
        self._pass = ForwardPass(builder, operations, logits, original.buffer.batch, original.forward_pass.look_up)
        words = [product.layout.words for product in builder.products]
        self._head_share = words[-1] / sum(words)
        # An adapter's updates are numbered by the model's products. A GGUF file's mix of types can split those up.
        self._takes_adapters = len(builder.products) == len(model.products)

    def new_shortlist(self) -> Shortlist:
        return Shortlist(self._vocab_size, self._head_share)

    def begin(self, chunks: Sequence[Chunk], shortlists: Sequence[Shortlist]) -> None:
        """Starts to guess for these chunks' sequences. Their recurrent states stay as they are."""
        self._original.states.branch(chunks)
        strips = np.flatnonzero(np.logical_or.reduce([shortlist.strips for shortlist in shortlists]))
        self._head.strips[: len(strips)] = strips
        self._head.listed[0] = len(strips)

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        """Returns a row of logits for each chunk of one token. A token that no shortlist has gets -inf."""
        original = self._original
        tokens = original.buffer.fill([chunk.within(self._vocab_size) for chunk in chunks])
        original.states.redirect(chunks)
        self._pass.logits[: len(chunks)] = -np.inf
        if not self._takes_adapters:
            chunks = [replace(chunk, adapter=None) for chunk in chunks]
        return self._pass.run(chunks, tokens, original.threads)
