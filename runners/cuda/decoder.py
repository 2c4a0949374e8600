"""The fused families' forward pass on a GPU, in about nine launches a layer. It reads the same family table."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from kobento.runners.cpu.families import (
    ACTIVATIONS,
    FAMILIES,
    epsilon_of,
    joined_bias,
    part,
    qkv_projections,
    rope_of,
    weight_of,
    why_not_fused,
)
from kobento.runners.cuda.rowwise import Norm, activate, add_and_normalize, rope_and_store_kv
from kobento.runners.hf.attention import Scoring, Step


def why_not_fused_on_gpu(hf_model: Any) -> str | None:
    if getattr(hf_model.config, "do_layer_norm_before", True) is False:
        return "its norms come after its branches"
    return why_not_fused(hf_model)


def _joined(modules: list[Any]) -> nn.Linear:
    """One matrix for several projections. Theirs are dropped, so that no weight is on the device twice."""
    joined = nn.Linear(1, 1, bias=False)
    joined.weight = nn.Parameter(torch.cat([weight_of(module) for module in modules]), requires_grad=False)
    if any(module.bias is not None for module in modules):
        joined.bias = nn.Parameter(joined_bias(modules), requires_grad=False)
    for module in modules:
        module.weight = None
    return joined


class FusedDecoder:
    """Rewrites `hf_model`, which still holds every weight and so moves them between devices."""

    def __init__(self, hf_model: Any) -> None:
        self._hf_model = hf_model
        self._config = hf_model.config
        self._family = FAMILIES[hf_model.config.model_type]
        self._body = part(hf_model, self._family.body)
        self._dtype = hf_model.dtype
        self._layers = part(self._body, self._family.layers)
        self._activation = ACTIVATIONS[getattr(hf_model.config, self._family.activation)]
        self._norms: dict[tuple[Any, ...], Norm] = {}
        for layer in self._layers:
            layer.joined_qkv = _joined(qkv_projections(self._family, layer))
            layer.joined_mlp = _joined([part(layer, path) for path in self._family.mlp_in])

    def _norm(self, width: int, *modules: Any) -> Norm:
        """Made on the first pass, so before any graph is captured. Several modules give a row of weights each."""
        if modules not in self._norms:
            ones = torch.ones(width, device=self._hf_model.device)
            first = modules[0]
            weights = [
                ones if part(m, "weight") is None else m.weight.float() + self._family.norm_offset for m in modules
            ]
            self._norms[modules] = Norm(
                torch.stack(weights) if modules[1:] else weights[0],
                torch.zeros_like(ones) if part(first, "bias") is None else first.bias.float(),
                epsilon_of(first),
                isinstance(first, nn.LayerNorm),
            )
        return self._norms[modules]

    def _normalize(self, module: Any, stream: torch.Tensor, addend: torch.Tensor | None = None) -> torch.Tensor:
        return add_and_normalize(stream, addend, self._norm(stream.shape[-1], module), self._dtype)

    def __call__(self, step: Step) -> torch.Tensor:
        """The residual stream is float32. A branch's output is `pending` until the next norm adds it in."""
        family = self._family
        body = self._body
        batch = step.batch
        embedded = part(body, family.embedding)(batch.tokens)
        embedded = body.project_in(embedded) if part(body, "project_in") else embedded
        stream = embedded.float()
        table = part(body, family.positions)
        pending = None
        if table:
            stream = stream + table.weight[batch.positions + (part(table, "offset") or 0)]
        per_layer = None
        if part(body, "embed_tokens_per_layer"):
            per_layer = body.project_per_layer_inputs(embedded, body.get_per_layer_inputs(batch.tokens))
        angles: dict[str, torch.Tensor] = {}

        for index, layer in enumerate(self._layers):
            attended = self._attention(
                layer, self._normalize(part(layer, family.attention_norms[0]), stream, pending), step, angles
            )
            pending = self._output(layer, family.attention_out, family.attention_norms[1], attended)
            inner = layer.joined_mlp(self._normalize(part(layer, family.mlp_norms[0]), stream, pending))
            inner = activate(self._activation, *inner.chunk(len(family.mlp_in), dim=1))
            pending = self._output(layer, family.mlp_out, family.mlp_norms[1], inner)
            if per_layer is not None:
                stream += pending
                gate = activate(
                    self._activation, layer.per_layer_input_gate(stream.to(self._dtype)), per_layer[:, index]
                )
                pending = self._output(layer, "per_layer_projection", "post_per_layer_input_norm", gate)
            if (scalar := part(layer, "layer_scalar")) is not None:
                stream = (stream + pending) * scalar
                pending = None
        return self._head(self._normalize(part(body, family.final_norm), stream, pending)[batch.output_rows])

    def _output(self, layer: Any, projection: str, norm: str | None, inner: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = part(layer, projection)(inner)
        return self._normalize(part(layer, norm), output) if norm else output

    def _attention(self, layer: Any, source: torch.Tensor, step: Step, angles: dict[str, torch.Tensor]) -> torch.Tensor:
        attention = part(layer, self._family.attention)
        (_, call) = next(step.calls)
        modules = [norm for name in ("q_norm", "k_norm", "v_norm") if (norm := part(attention, name))]
        norms = self._norm(call.key_size, *modules) if modules else None
        norms = norms and norms._replace(weight=norms.weight.view(-1, call.key_size))
        turns = None if self._family.positions else self._angles(attention, step, angles)
        pages = step.pages[call.store]
        heads = self._config.num_attention_heads
        queries = rope_and_store_kv(layer.joined_qkv(source), heads, pages, step.slots, turns, norms)
        scoring = Scoring(attention.scaling, call.window, part(self._config, self._family.attention_cap), None)
        return step.kernel(queries, pages, step.batch, scoring).flatten(1)

    def _angles(self, attention: Any, step: Step, known: dict[str, torch.Tensor]) -> torch.Tensor:
        name, frequencies, scale = rope_of(self._body, attention)
        if name not in known:
            turns = step.batch.positions[:, None] * frequencies.float()
            known[name] = torch.cat([turns.cos(), turns.sin()], dim=1) * scale
        return known[name]

    def _head(self, rows: torch.Tensor) -> torch.Tensor:
        rows = self._body.project_out(rows) if part(self._body, "project_out") else rows
        logits = functional.linear(rows, self._hf_model.lm_head.weight).float()
        cap = part(self._config, self._family.logit_cap)
        return torch.tanh(logits / cap) * cap if cap else logits
