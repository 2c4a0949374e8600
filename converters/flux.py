"""Names a Flux GPT's tensors as transformers does, and writes its config.

As HDF5 shows them, a Dense weight is [inputs, outputs] and an Embedding is [count, width].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kobento.converters.conversion import ImportOptions, Report
from kobento.converters.flux_tree import (
    MAX_DIMENSION,
    check_sizes,
    checked_shape,
    find_model,
    has_array,
    number_at,
    required,
)
from kobento.converters.jld2 import Node
from kobento.errors import ModelError

Array = NDArray[np.float32]

HEAD_BIAS = "lm_head.bias"

# NNlib's names. Its `gelu` is the tanh form.
_ACTIVATIONS = {"gelu": "gelu_new", "gelu_erf": "gelu", "relu": "relu", "swish": "silu"}


class FluxGPT:
    """Checks every shape first. `tensors` then reads them."""

    def __init__(self, root: Node, options: ImportOptions, report: Report) -> None:
        self._root = root
        self._options = options
        self._report = report
        self._model = model = find_model(root, options.key, report)
        self._readers: dict[str, Callable[[], Array]] = {}
        self._used: set[Node] = set()
        self._epsilons: set[float] = set()
        check_sizes(model)

        blocks = required(model, "blocks")
        self._blocks = list((blocks.find("layers") or blocks).children.values())
        if not self._blocks:
            raise ModelError(f"{blocks} is empty, so this is not a GPT that Kobento knows.")
        self.vocab_size, self._width = checked_shape(required(model, "wte.weight"), None, None)
        self._heads = self._count("attn.n_head", dividing=self._width)
        self.config = self._llama() if self._blocks[0].find("attn.wq") else self._gpt2()
        self.config |= {"vocab_size": self.vocab_size, "tie_word_embeddings": self._head(), "dtype": "float32"}
        self.config |= dict.fromkeys(("bos_token_id", "eos_token_id"))
        if unused := [f"{node} {node.shape}" for node in model.arrays() if node not in self._used]:
            report.warnings.append(
                f"These tensors have no place in a JuliaGPT and were not used: {', '.join(unused)}. "
                "If the model computes with them, its answers here will be wrong."
            )

    @property
    def parameters(self) -> int:
        """As Flux counts them: without the zeros that stand in for absent biases, and a tied head once."""
        tied = self._model.find("lm_head.weight_ref") if self.config["tie_word_embeddings"] else None
        return sum(math.prod(node.shape or ()) for node in self._used if node is not tied)

    def tensors(self) -> dict[str, Array]:
        return {name: np.ascontiguousarray(read()) for name, read in self._readers.items()}

    def _gpt2(self) -> dict[str, Any]:
        model = self._model
        width = self._width
        inner = None
        self._take("transformer.wte.weight", model, "wte.weight", None, width)
        context, _ = self._take("transformer.wpe.weight", model, "wpe.weight", None, width)
        for index, block in enumerate(self._blocks):
            name = f"transformer.h.{index}"
            dense = [node for node in required(block, "ffwd.net.layers").children.values() if node.find("weight")]
            if len(dense) != 2:
                raise ModelError(f"{block}.ffwd has {len(dense)} layers with weights, where a JuliaGPT has 2.")
            self._layer_norm(f"{name}.ln_1", required(block, "ln1"))
            self._layer_norm(f"{name}.ln_2", required(block, "ln2"))
            self._conv1d(f"{name}.attn.c_attn", required(block, "attn.qkv"), width, 3 * width)
            self._conv1d(f"{name}.attn.c_proj", required(block, "attn.proj"), width, width)
            inner = self._conv1d(f"{name}.mlp.c_fc", dense[0], width, inner)
            self._conv1d(f"{name}.mlp.c_proj", dense[1], inner, width)
        self._layer_norm("transformer.ln_f", required(model, "ln_f"))

        if self._options.rope_base or self._options.context:
            raise ModelError(f"This model has {context} learned positions, so --rope-base and --context don't apply.")
        squared = self._options.layernorm_epsilon == "squared"
        epsilon = self._epsilon() ** (2 if squared else 1)
        self._describe("GPT-2-style", context)
        self._report.notes.append(
            f"LayerNorm epsilon: {'squared' if squared else 'plain'}, {epsilon:.3g} (--layernorm-epsilon). "
            "Flux 0.15 to 0.16.10 add ϵ² to the variance (squared); later versions add ϵ (plain)."
        )
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_layer": len(self._blocks),
            "n_embd": width,
            "n_head": self._heads,
            "n_inner": inner,
            "n_positions": context,
            "layer_norm_epsilon": epsilon,
            "activation_function": self._activation(default="gelu"),
        }

    def _llama(self) -> dict[str, Any]:
        """Flux pairs the two halves of a head for RoPE, as transformers does, so q and k are not permuted."""
        model = self._model
        width = self._width
        inner = None
        kv_heads = self._count("attn.n_kv_head", dividing=self._heads)
        kv_width = width // self._heads * kv_heads
        if width // self._heads % 2:
            raise ModelError(f"RoPE needs an even head size, and this model's is {width // self._heads}.")
        biased = any(node.path[-1] == "bias" for block in self._blocks for node in block.arrays())
        self._take("model.embed_tokens.weight", model, "wte.weight", None, width)
        for index, block in enumerate(self._blocks):
            name = f"model.layers.{index}"
            inner = inner or checked_shape(required(block, "ffwd.w_gate.weight"), width, None)[1]
            self._rms_norm(f"{name}.input_layernorm", required(block, "ln1"))
            self._rms_norm(f"{name}.post_attention_layernorm", required(block, "ln2"))
            for path, targets, inputs, outputs in (
                ("attn.wq", ["self_attn.q_proj"], width, width),
                ("attn.wkv", ["self_attn.k_proj", "self_attn.v_proj"], width, 2 * kv_width),
                ("attn.proj", ["self_attn.o_proj"], width, width),
                ("ffwd.w_gate", ["mlp.gate_proj"], width, inner),
                ("ffwd.w_up", ["mlp.up_proj"], width, inner),
                ("ffwd.w_down", ["mlp.down_proj"], inner, width),
            ):
                self._linear([f"{name}.{t}" for t in targets], required(block, path), inputs, outputs, biased)
        self._rms_norm("model.norm", required(model, "ln_f"))

        rope_base = self._hyperparameter("RoPE base", "rope_base", self._options.rope_base, "--rope-base")
        context = int(self._hyperparameter("Context length", "block_size", self._options.context, "--context"))
        self._describe("Llama-style", context)
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "num_hidden_layers": len(self._blocks),
            "hidden_size": width,
            "num_attention_heads": self._heads,
            "num_key_value_heads": kv_heads,
            "intermediate_size": inner,
            "max_position_embeddings": context,
            "rope_theta": rope_base,
            "rms_norm_eps": self._epsilon(),
            "attention_bias": biased,
            "mlp_bias": biased,
            "hidden_act": self._activation(default="swish"),
        }

    def _head(self) -> bool:
        """Returns whether it is tied to the embedding."""
        head = required(self._model, "lm_head")
        if shared := head.find("weight_ref"):
            self._take("lm_head.weight", head, "weight_ref", self.vocab_size, self._width)
            if shared.is_same_array(required(self._model, "wte.weight")):
                del self._readers["lm_head.weight"]
                return True
            return False
        biased = has_array(head, "bias")
        self._linear(["lm_head"], head, self._width, self.vocab_size, biased)
        if biased:
            self._report.notes.append(
                "The output head has a bias. Kobento adds it, but transformers' class has no place for it, "
                "so plain AutoModelForCausalLM gives inexact logits for this model."
            )
        return False

    def _use(self, parent: Node, path: str, *shape: int | None) -> Node:
        node = required(parent, path)
        checked_shape(node, *shape)
        self._used.add(node)
        return node

    def _take(self, name: str, parent: Node, path: str, *shape: int | None) -> tuple[int, ...]:
        node = self._use(parent, path, *shape)
        self._readers[name] = node.read
        return node.shape or ()

    def _vector(self, parent: Node, path: str, length: int, fill: float) -> Callable[[], Array]:
        """`bias=false` is stored as the number 0, and a LayerNorm that isn't affine has no arrays."""
        if has_array(parent, path):
            return self._use(parent, path, length).read
        return partial(np.full, length, fill, np.float32)

    def _conv1d(self, name: str, dense: Node, inputs: int, outputs: int | None) -> int:
        _, outputs = self._take(f"{name}.weight", dense, "weight", inputs, outputs)
        self._readers[f"{name}.bias"] = self._vector(dense, "bias", outputs, fill=0)
        return outputs

    def _linear(self, names: list[str], dense: Node, inputs: int, outputs: int, biased: bool) -> None:
        """Transposed, and with its outputs shared equally among `names`."""
        readers = {"weight": self._use(dense, "weight", inputs, outputs).read}
        if biased:
            readers["bias"] = self._vector(dense, "bias", outputs, fill=0)

        def share(read: Callable[[], Array], index: int) -> Array:
            return np.split(read().T, len(names))[index]

        for index, name in enumerate(names):
            self._readers |= {f"{name}.{kind}": partial(share, read, index) for kind, read in readers.items()}

    def _layer_norm(self, name: str, norm: Node) -> None:
        self._epsilons.add(number_at(norm, "ϵ"))
        self._readers[f"{name}.weight"] = self._vector(norm, "diag.scale", self._width, fill=1)
        self._readers[f"{name}.bias"] = self._vector(norm, "diag.bias", self._width, fill=0)

    def _rms_norm(self, name: str, norm: Node) -> None:
        self._epsilons.add(number_at(norm, "eps"))
        self._take(f"{name}.weight", norm, "weight", self._width)

    def _epsilon(self) -> float:
        if len(self._epsilons) > 1 or not 0 <= min(self._epsilons) < 1:
            raise ModelError(f"The norms' epsilons are {sorted(self._epsilons)}, and Kobento needs one, under 1.")
        return min(self._epsilons)

    def _count(self, path: str, dividing: int) -> int:
        counts = {number_at(block, path) for block in self._blocks}
        if len(counts) > 1 or not min(counts) >= 1 or min(counts) % 1 or dividing % min(counts):
            raise ModelError(
                f"{path} is {sorted(counts)} in the blocks. It must be one number that divides {dividing}."
            )
        return int(min(counts))

    def _hyperparameter(self, label: str, key: str, given: float | None, flag: str) -> float:
        places = (self._model, self._root, self._root.find("hyperparams"), *self._root.children.values())
        stored = (node for place in places if place and (node := place.find(key)) and node.number is not None)
        node = next(stored, None) if given is None else None
        value = node.number if node else given
        if value is None:
            raise ModelError(f"The {label} is in no tensor, and the file has no `{key}`. Give it with {flag}.")
        if not 1 <= value <= (MAX_DIMENSION if key == "block_size" else 1e12):
            raise ModelError(f"The {label} {value:g} is out of range. Give the right one with {flag}.")
        self._report.notes.append(f"{label}: {value:.10g} ({f'from the file; {flag} changes it' if node else flag}).")
        return value

    def _activation(self, default: str) -> str:
        chosen = self._options.activation or default
        self._report.notes.append(f"Activation: {chosen} (--activation). A checkpoint doesn't record it.")
        return _ACTIVATIONS[chosen]

    def _describe(self, style: str, context: int) -> None:
        sizes = f"{len(self._blocks)} layers, {self._width} wide, {self._heads} heads, context {context}"
        self._report.notes.insert(0, f"{style} JuliaGPT under `{self._model}`: {sizes}.")
