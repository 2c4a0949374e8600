"""This module names a Flux GPT's tensors as transformers does, and writes its config.

As HDF5 shows them, a Dense weight is [inputs, outputs] and an Embedding is [count, width].
"""

import math
from collections.abc import Callable, Iterable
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
MAX_ROPE_BASE = 1e12

# transformers' name for each of NNlib's activations. NNlib's `gelu` is the tanh form.
_ACTIVATIONS = {"gelu": "gelu_new", "gelu_erf": "gelu", "relu": "relu", "swish": "silu"}


class FluxGPT:
    """This is the GPT in a Flux checkpoint. Making one checks every shape, and `tensors` then reads the values."""

    def __init__(self, root: Node, options: ImportOptions, report: Report) -> None:
        self._root = root
        self._options = options
        self._report = report
        model = find_model(root, options.key, report)
        self._model = model
        self._readers: dict[str, Callable[[], Array]] = {}  # by transformers' name for the tensor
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
        is_tied = self._take_head()
        self.config |= {
            "vocab_size": self.vocab_size,
            "tie_word_embeddings": is_tied,
            "dtype": "float32",
            "bos_token_id": None,
            "eos_token_id": None,
        }
        if unused := [f"{node} {node.shape}" for node in model.arrays() if node not in self._used]:
            report.warnings.append(
                f"These tensors have no place in a JuliaGPT and were not used: {', '.join(unused)}. "
                "If the model computes with them, its answers here will be wrong."
            )

    @property
    def parameters(self) -> int:
        """Counts the parameters as Flux does: without the zeros that stand in for absent biases, a tied head once."""
        tied = self._model.find("lm_head.weight_ref") if self.config["tie_word_embeddings"] else None
        return sum(math.prod(node.shape or ()) for node in self._used if node is not tied)

    def tensors(self) -> dict[str, Array]:
        return {name: np.ascontiguousarray(read()) for name, read in self._readers.items()}

    def _gpt2(self) -> dict[str, Any]:
        """Takes the tensors of a GPT-2-style model, and returns its config."""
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
        """Takes the tensors of a Llama-style model, and returns its config.

        Flux pairs the two halves of a head for RoPE, as transformers does, so q and k are not permuted.
        """
        model = self._model
        width = self._width
        inner = None
        kv_heads = self._count("attn.n_kv_head", dividing=self._heads)
        head_size = width // self._heads
        kv_width = head_size * kv_heads
        if head_size % 2:
            raise ModelError(f"RoPE needs an even head size, and this model's is {head_size}.")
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
                names = [f"{name}.{target}" for target in targets]
                self._linear(names, required(block, path), inputs, outputs, biased)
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

    def _take_head(self) -> bool:
        """Takes the output head, and returns whether it is tied to the embedding."""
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
        """Returns the array at `path`, after checking its shape and marking it as used."""
        node = required(parent, path)
        checked_shape(node, *shape)
        self._used.add(node)
        return node

    def _take(self, name: str, parent: Node, path: str, *shape: int | None) -> tuple[int, ...]:
        """Takes the array at `path`, unchanged, as the tensor `name`, and returns its shape."""
        node = self._use(parent, path, *shape)
        self._readers[name] = node.read
        return node.shape or ()

    def _vector(self, parent: Node, path: str, length: int, fill: float) -> Callable[[], Array]:
        """Returns a function that reads the vector at `path`, or makes one full of `fill` if there is none.

        `bias=false` is stored as the number 0, and a LayerNorm that isn't affine has no arrays.
        """
        if has_array(parent, path):
            return self._use(parent, path, length).read
        return partial(np.full, length, fill, np.float32)

    def _conv1d(self, name: str, dense: Node, inputs: int, outputs: int | None) -> int:
        """Takes a Dense layer as GPT-2's Conv1D, which has the same layout, and returns its number of outputs."""
        _, outputs = self._take(f"{name}.weight", dense, "weight", inputs, outputs)
        self._readers[f"{name}.bias"] = self._vector(dense, "bias", outputs, fill=0)
        return outputs

    def _linear(self, names: list[str], dense: Node, inputs: int, outputs: int, biased: bool) -> None:
        """Takes a Dense layer, transposed, and shares its outputs equally among the linear layers in `names`."""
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
        """Returns the epsilon that all the norms share."""
        if len(self._epsilons) > 1 or not 0 <= min(self._epsilons) < 1:
            raise ModelError(f"The norms' epsilons are {sorted(self._epsilons)}, and Kobento needs one, under 1.")
        return min(self._epsilons)

    def _count(self, path: str, dividing: int) -> int:
        """Returns the number that every block has at `path`, which must be a divisor of `dividing`."""
        counts = {number_at(block, path) for block in self._blocks}
        count = min(counts)
        is_positive_integer = count >= 1 and count % 1 == 0
        if len(counts) > 1 or not is_positive_integer or dividing % count != 0:
            raise ModelError(
                f"{path} is {sorted(counts)} in the blocks. It must be one number that divides {dividing}."
            )
        return int(count)

    def _hyperparameter(self, label: str, key: str, given: float | None, flag: str) -> float:
        """Returns the given value, or else the one that the file has under `key`, and reports which it was."""
        places = (self._model, self._root, self._root.find("hyperparams"), *self._root.children.values())
        node = _first_number(places, key) if given is None else None
        value = node.number if node else given
        if value is None:
            raise ModelError(f"The {label} is in no tensor, and the file has no `{key}`. Give it with {flag}.")
        largest = MAX_DIMENSION if key == "block_size" else MAX_ROPE_BASE
        if not 1 <= value <= largest:
            raise ModelError(f"The {label} {value:g} is out of range. Give the right one with {flag}.")
        origin = f"from the file; {flag} changes it" if node else flag
        self._report.notes.append(f"{label}: {value:.10g} ({origin}).")
        return value

    def _activation(self, default: str) -> str:
        """Returns transformers' name for the chosen activation, and reports the choice."""
        chosen = self._options.activation or default
        self._report.notes.append(f"Activation: {chosen} (--activation). A checkpoint doesn't record it.")
        return _ACTIVATIONS[chosen]

    def _describe(self, style: str, context: int) -> None:
        """Puts the model's style and sizes first in the report."""
        sizes = f"{len(self._blocks)} layers, {self._width} wide, {self._heads} heads, context {context}"
        self._report.notes.insert(0, f"{style} JuliaGPT under `{self._model}`: {sizes}.")


def _first_number(places: Iterable[Node | None], key: str) -> Node | None:
    """Returns the node under `key` in the first of the places that has a number there."""
    for place in places:
        node = place.find(key) if place else None
        if node and node.number is not None:
            return node
    return None
