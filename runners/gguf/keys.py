"""Keys gives an architecture's function the settings of a GGUF file, and accounts for those that it doesn't take."""

from typing import Any

from kobento.runners.base import UnsuitableRunner
from kobento.runners.weights.source import StoredTensor

Settings = dict[str, Any]

# These keys don't affect a text's logits, unless the architecture's function has taken them.
_IGNORED = {
    # The tensors show these.
    "vocab_size",
    "tensor_data_layout",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "full_attention_interval",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "attention.value_length_swa",
    "attention.recurrent_layers",
    # Converters write these whether or not the model has such a norm, such layers, or a scaled RoPE.
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    # These are for pictures.
    "deepstack_mapping",
    "n_deepstack_layers",
    "rope.dimension_sections",
    "rope.section_order",
}
# With one of these values, a key asks for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # softmax
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.type": ("none",),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}


class Keys:
    """This holds the metadata under the architecture's prefix, and the tensors, as some settings show only in those."""

    def __init__(self, metadata: dict[str, Any], tensors: dict[str, StoredTensor]) -> None:
        self._prefix = f"{metadata['general.architecture']}."
        self._values = {
            key.removeprefix(self._prefix): value for key, value in metadata.items() if key.startswith(self._prefix)
        }
        self._taken: set[str] = set()
        self.tensors = tensors
        self.layers: int = self["block_count"] - self.get("nextn_predict_layers", 0)  # without those that only draft
        if not 0 < self.layers <= len(tensors):
            raise UnsuitableRunner(f"it has {len(tensors)} tensors for {self.layers} layers")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise UnsuitableRunner(f"its metadata has no {key}")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._taken.add(key)
        return self._values.get(key, default)

    def require(self, key: str, *allowed: Any) -> None:
        """Raises UnsuitableRunner if the file has this key with another value than these."""
        if key in self and self[key] not in allowed:
            raise UnsuitableRunner(f"Kobento lacks its setting {self._prefix}{key:.60} = {self[key]!r:.40}")

    def refuse_the_rest(self) -> None:
        """Raises UnsuitableRunner if a key that nothing has taken might change the logits."""
        for key in sorted(self._values.keys() - self._taken - _IGNORED):
            self.require(key, *_NEUTRAL.get(key, ()))

    def by_layer(self, key: str) -> list[Any]:
        """Returns a key's value for each layer, whether the file has a list or one value for all."""
        return self[key][: self.layers] if isinstance(self[key], list) else [self[key]] * self.layers

    def has(self, ending: str) -> bool:
        """Whether any tensor's name has this ending."""
        return any(name.endswith(ending) for name in self.tensors)

    def numbers(self, tensor: str) -> list[float]:
        """Returns the values of a vector that is stored as a tensor."""
        return [float(number) for number in self.tensors[f"{tensor}.weight"].read()]

    def renamed(self, **keys: str) -> Settings:
        """Returns the values of those of these keys that the file has, under the names of the arguments."""
        return {name: self[key] for name, key in keys.items() if key in self}

    @property
    def head_size(self) -> int:
        return int(self.get("attention.key_length") or self["embedding_length"] // self["attention.head_count"])
