"""Finds the GPT in a Flux checkpoint, and names its tensors as transformers does.

As HDF5 shows them, a Dense weight is [inputs, outputs] and an Embedding is [count, width].
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converters.conversion import ImportOptions, Report
from converters.jld2 import Node
from runners.base import ModelError

Array = NDArray[np.float32]

MAX_PARAMETERS = 2_000_000_000
MAX_DIMENSION = 1 << 20
SEARCH_DEPTH = 3
HEAD_BIAS = "lm_head.bias"

# NNlib's names. Its `gelu` is the tanh form.
_ACTIVATIONS = {"gelu": "gelu_new", "gelu_erf": "gelu", "relu": "relu", "swish": "silu"}


def find_model(root: Node, key: str | None, report: Report) -> Node:
    """An optimiser's state has the model's field names too, but no array in place of a weight."""
    unreadable: list[Exception] = []

    def is_gpt(node: Node, in_dicts: bool) -> bool:
        try:
            weight = node.find("wte.weight") if node.is_dict == in_dicts else None
        except (TypeError, ModelError) as error:  # an entry beside the model may be of any type and size
            unreadable.append(error)
            return False
        return bool(weight and weight.shape is not None)

    level = list(filter(None, [root.children.get(key) or root.find(key)])) if key else [root]
    for _ in range(SEARCH_DEPTH + 1):
        structs = [node for node in level if is_gpt(node, in_dicts=False)]  # a Dict is slow to read, and seldom it
        if found := structs or [node for node in level if is_gpt(node, in_dicts=True)]:
            chosen = next((node for node in found if str(node) == "model_state"), found[0])
            if others := ", ".join(str(node) for node in found if node is not chosen):
                if str(chosen) != "model_state":
                    raise ModelError(f"The file holds several models: {chosen}, {others}. Choose one with --key.")
                report.notes.append(f"Took model_state. The file also holds {others}; --key chooses another.")
            return chosen
        if unreadable:
            raise unreadable[0]
        level = [child for node in level if not node.is_list for child in node.children.values()]
    raise ModelError(
        f"There is no GPT {f'under {key}' if key else 'in this checkpoint'}: nothing has a token embedding `wte`. "
        f"Kobento imports JuliaGPT models, and the file's entries are: {', '.join(root.children)[:200]}."
    )


class FluxGPT:
    """Checks every shape first. `tensors` then reads them."""

    def __init__(self, root: Node, options: ImportOptions, report: Report) -> None:
        self._root, self._options, self._report = root, options, report
        self._model = model = find_model(root, options.key, report)
        self._readers: dict[str, Callable[[], Array]] = {}
        self._used: set[Node] = set()
        self._epsilons: set[float] = set()
        _check_sizes(model)

        blocks = _required(model, "blocks")
        self._blocks = list((blocks.find("layers") or blocks).children.values())
        if not self._blocks:
            raise ModelError(f"{blocks} is empty, so this is not a GPT that Kobento knows.")
        self.vocab_size, self._width = _shape(_required(model, "wte.weight"), None, None)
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
        model, width, inner = self._model, self._width, None
        self._take("transformer.wte.weight", model, "wte.weight", None, width)
        context, _ = self._take("transformer.wpe.weight", model, "wpe.weight", None, width)
        for index, block in enumerate(self._blocks):
            name = f"transformer.h.{index}"
            dense = [node for node in _required(block, "ffwd.net.layers").children.values() if node.find("weight")]
            if len(dense) != 2:
                raise ModelError(f"{block}.ffwd has {len(dense)} layers with weights, where a JuliaGPT has 2.")
            self._layer_norm(f"{name}.ln_1", _required(block, "ln1"))
            self._layer_norm(f"{name}.ln_2", _required(block, "ln2"))
            self._conv1d(f"{name}.attn.c_attn", _required(block, "attn.qkv"), width, 3 * width)
            self._conv1d(f"{name}.attn.c_proj", _required(block, "attn.proj"), width, width)
            inner = self._conv1d(f"{name}.mlp.c_fc", dense[0], width, inner)
            self._conv1d(f"{name}.mlp.c_proj", dense[1], inner, width)
        self._layer_norm("transformer.ln_f", _required(model, "ln_f"))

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
        model, width, inner = self._model, self._width, None
        kv_heads = self._count("attn.n_kv_head", dividing=self._heads)
        kv_width = width // self._heads * kv_heads
        if width // self._heads % 2:
            raise ModelError(f"RoPE needs an even head size, and this model's is {width // self._heads}.")
        biased = any(node.path[-1] == "bias" for block in self._blocks for node in block.arrays())
        self._take("model.embed_tokens.weight", model, "wte.weight", None, width)
        for index, block in enumerate(self._blocks):
            name = f"model.layers.{index}"
            inner = inner or _shape(_required(block, "ffwd.w_gate.weight"), width, None)[1]
            self._rms_norm(f"{name}.input_layernorm", _required(block, "ln1"))
            self._rms_norm(f"{name}.post_attention_layernorm", _required(block, "ln2"))
            for path, targets, inputs, outputs in (
                ("attn.wq", ["self_attn.q_proj"], width, width),
                ("attn.wkv", ["self_attn.k_proj", "self_attn.v_proj"], width, 2 * kv_width),
                ("attn.proj", ["self_attn.o_proj"], width, width),
                ("ffwd.w_gate", ["mlp.gate_proj"], width, inner),
                ("ffwd.w_up", ["mlp.up_proj"], width, inner),
                ("ffwd.w_down", ["mlp.down_proj"], inner, width),
            ):
                self._linear([f"{name}.{t}" for t in targets], _required(block, path), inputs, outputs, biased)
        self._rms_norm("model.norm", _required(model, "ln_f"))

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
        head = _required(self._model, "lm_head")
        if shared := head.find("weight_ref"):
            self._take("lm_head.weight", head, "weight_ref", self.vocab_size, self._width)
            if shared.is_same_array(_required(self._model, "wte.weight")):
                del self._readers["lm_head.weight"]
                return True
            return False
        biased = _has_array(head, "bias")
        self._linear(["lm_head"], head, self._width, self.vocab_size, biased)
        if biased:
            self._report.notes.append(
                "The output head has a bias. Kobento adds it, but transformers' class has no place for it, "
                "so plain AutoModelForCausalLM gives inexact logits for this model."
            )
        return False

    def _take(self, name: str, parent: Node, path: str, *shape: int | None) -> tuple[int, ...]:
        node = _required(parent, path)
        self._used.add(node)
        self._readers[name] = node.read
        return _shape(node, *shape)

    def _take_or_fill(self, name: str, parent: Node, path: str, length: int, fill: float) -> None:
        """`bias=false` is stored as the number 0, and a LayerNorm that isn't affine has no arrays."""
        if _has_array(parent, path):
            self._take(name, parent, path, length)
        else:
            self._readers[name] = lambda: np.full(length, fill, np.float32)

    def _conv1d(self, name: str, dense: Node, inputs: int, outputs: int | None) -> int:
        _, outputs = self._take(f"{name}.weight", dense, "weight", inputs, outputs)
        self._take_or_fill(f"{name}.bias", dense, "bias", outputs, 0)
        return outputs

    def _linear(self, names: list[str], dense: Node, inputs: int, outputs: int, biased: bool) -> None:
        """Transposed, and with its outputs shared equally among `names`."""
        self._conv1d("whole", dense, inputs, outputs)
        readers = {kind: self._readers.pop(f"whole.{kind}") for kind in ("weight", "bias")}

        def share(read: Callable[[], Array], index: int) -> Callable[[], Array]:
            return lambda: np.split(read().T, len(names))[index]

        for index, name in enumerate(names):
            for kind in ("weight", "bias") if biased else ("weight",):
                self._readers[f"{name}.{kind}"] = share(readers[kind], index)

    def _layer_norm(self, name: str, norm: Node) -> None:
        self._epsilons.add(_number(norm, "ϵ"))
        self._take_or_fill(f"{name}.weight", norm, "diag.scale", self._width, 1)
        self._take_or_fill(f"{name}.bias", norm, "diag.bias", self._width, 0)

    def _rms_norm(self, name: str, norm: Node) -> None:
        self._epsilons.add(_number(norm, "eps"))
        self._take(f"{name}.weight", norm, "weight", self._width)

    def _epsilon(self) -> float:
        if len(self._epsilons) > 1 or not 0 <= min(self._epsilons) < 1:
            raise ModelError(f"The norms' epsilons are {sorted(self._epsilons)}, and Kobento needs one, under 1.")
        return min(self._epsilons)

    def _count(self, path: str, dividing: int) -> int:
        counts = {_number(block, path) for block in self._blocks}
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


def _required(parent: Node, path: str) -> Node:
    if (node := parent.find(path)) is None:
        raise ModelError(f"{parent}.{path} is missing, so this is not a GPT that Kobento knows. See docs/models.md.")
    return node


def _has_array(parent: Node, path: str) -> bool:
    node = parent.find(path)
    return node is not None and node.shape is not None


def _number(parent: Node, path: str) -> float:
    if (number := _required(parent, path).number) is None:
        raise ModelError(f"{parent}.{path} is not a number, so this is not a GPT that Kobento knows.")
    return number


def _shape(node: Node, *expected: int | None) -> tuple[int, ...]:
    """None stands for any size."""
    shape = node.shape or ()
    if len(shape) != len(expected) or any(not n or e not in (None, n) for n, e in zip(shape, expected, strict=True)):
        wanted = " x ".join(str(size or "n") for size in reversed(expected))
        found = " x ".join(map(str, reversed(shape))) or "no array"
        raise ModelError(f"The tensor {node} is {found}, but the model's other tensors need {wanted}.")
    return shape


def _check_sizes(model: Node) -> None:
    shapes = {node: node.shape or () for node in model.arrays()}
    for node, shape in shapes.items():
        if max(shape) > MAX_DIMENSION:
            raise ModelError(
                f"The tensor {node} declares the shape {shape}, past the limit of {MAX_DIMENSION:,} a side."
            )
    if (total := sum(map(math.prod, shapes.values()))) > MAX_PARAMETERS:
        raise ModelError(f"The checkpoint declares {total:,} parameters, past the limit of {MAX_PARAMETERS:,}.")
