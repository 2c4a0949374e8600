"""Builds a described model's transformers class, with weights from a WeightSource and not transformers' loader."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from kobento.runners.hf.loading import options_for_experts, read_config, served_part
from kobento.runners.hf.tokenizer import loading
from kobento.runners.hf.widening import SLAB_VALUES
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.models.config import Experts
from kobento.runners.weights.floats import rounded, widened
from kobento.runners.weights.names import is_for_tower
from kobento.runners.weights.source import StoredRows, Weight, WeightSource


@dataclass(frozen=True)
class _Matrix:
    """Stands in for a parameter, and reads only the rows that are being used."""

    source: WeightSource
    weight: Weight
    precision: str
    device = torch.device("cpu")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.widened(self.source.stored(self.weight)[index]).to(self.dtype)

    def widened(self, rows: StoredRows) -> torch.Tensor:
        """Returns stored rows in float32, after rounding them to the precision."""
        return torch.tensor(rounded(self.source.decoded(self.weight, rows), self.precision))

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs, matrix, *others = args
        if function is functional.embedding:
            return matrix[inputs.numpy()]
        if function is not functional.linear:
            return NotImplemented
        step = max(1, SLAB_VALUES // matrix.shape[1])
        outputs = torch.empty(*inputs.shape[:-1], matrix.shape[0])
        stored = matrix.source.stored(matrix.weight)
        for start in range(0, matrix.shape[0], step):
            slab = slice(start, start + step)
            outputs[..., slab] = functional.linear(inputs.float(), matrix.widened(stored[slab]))
        bias = others[0] if others else None
        if bias is not None:
            outputs = outputs + bias
        return outputs.to(inputs.dtype)


@dataclass(frozen=True)
class _Stack:
    """Stands in for the parameter that holds all the experts' matrices."""

    of_expert: Callable[[int], torch.Tensor]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.of_expert(int(index))


def hf_model_of(plan: LoadPlan, *, streamed: bool, dtype: str | None = None) -> Any:
    """Returns the transformers model of a plan, with the weights of its description.

    If it is `streamed`, its matrices stay on disk: it takes next to no memory, and each pass reads them anew.
    """
    assert plan.description
    described = plan.description.config
    source = plan.description.weights
    dtype = dtype or plan.dtype
    torch_dtype = getattr(torch, dtype)

    def read_whole(*weights: Weight) -> torch.Tensor:
        return torch.cat([_Matrix(source, weight, dtype)[:] for weight in weights])

    def stack(parts: Sequence[Sequence[Weight]]) -> Any:
        if streamed:
            return _Stack(lambda index: read_whole(*parts[index]))
        return torch.stack([read_whole(*of_expert) for of_expert in parts])

    model = _shell(plan, torch_dtype, {"experts_implementation": "eager"} if streamed else {})
    weights = {_name_in(model, name): weight for name, weight in plan.description.tensors.items()}
    names = {module: name for name, module in model.named_modules()}
    weights[f"{names[model.get_input_embeddings()]}.weight"] = described.embedding.table
    if output := described.head.output:
        weights[f"{names[model.get_output_embeddings()]}.weight"] = output.weight
        if output.bias:
            _set(model.get_output_embeddings(), "bias", read_whole(output.bias))
    mixtures = (layer.mlp.experts for layer in described.layers if isinstance(layer.mlp, Experts))
    loaded: dict[Weight, torch.Tensor] = {}  # so that tied ones are held once
    for module, prefix in names.items():
        if prefix.endswith(".experts"):
            experts = next(mixtures)
            _set(module, "gate_up_proj", stack([(mlp.gate.weight, mlp.up.weight) for mlp in experts if mlp.gate]))
            _set(module, "down_proj", stack([(mlp.output.weight,) for mlp in experts]))
        for name, weight in _stored_in(module, prefix, weights):
            if streamed and name == "weight" and isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
                _set(module, name, _Matrix(source, weight, dtype))
            else:
                if weight not in loaded:
                    loaded[weight] = read_whole(weight)
                tensor = loaded[weight]
                _set(module, name, tensor.T if isinstance(module, Conv1D) and name == "weight" else tensor)
        if streamed and isinstance(module, Conv1D):  # GPT-2's name for a linear layer that is stored transposed
            module.__class__ = torch.nn.Linear
    return model.eval()


def hf_tower_of(plan: LoadPlan) -> Any:
    """Returns the multimodal model in float32, with only its tower's weights. Its matrices stay on disk."""
    assert plan.description
    source = plan.description.weights
    with loading("settings"):
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(read_config(plan.path), dtype=torch.float32)
        for name, _ in list(model.model.named_children()):
            if not is_for_tower(f"{name}."):
                delattr(model.model, name)
        del model.lm_head
        _make_buffers(model)
    for prefix, module in model.named_modules():
        for name, weight in _stored_in(module, prefix, plan.description.tower_tensors):
            if name == "weight" and isinstance(module, torch.nn.Linear):
                _set(module, name, _Matrix(source, weight, "float32"))
            else:
                _set(module, name, torch.tensor(widened(source.tensors[weight.name].read().ravel())).view(weight.shape))
    return model.eval()


def _name_in(model: Any, parameter: str) -> str:
    """Returns the model's own name for a parameter, given the one that it is stored under."""
    name = parameter.replace("router.layer.", "router.")
    return name.partition(".")[2] if model.base_model is model else name


def _shell(plan: LoadPlan, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    """Returns the transformers model without any weights.

    It has the buffers that follow from the config, such as RoPE's frequencies.
    """
    if plan.checkpoint.gguf:
        with loading("settings"):
            config = AutoConfig.for_model(**copy.deepcopy(plan.checkpoint.settings))
    else:
        config = served_part(read_config(plan.path)).get_text_config()
    options = options | options_for_experts(config)
    model_class = AutoModel if plan.checkpoint.purpose.output == "hidden" else AutoModelForCausalLM
    with loading("settings"):
        with torch.device("meta"):
            model = model_class.from_config(config, dtype=dtype, attn_implementation="eager", **options)
        if getattr(model, "pooler", None):  # BERT's, which plays no part in its hidden states
            model.pooler = None
        _make_buffers(model)
    return model


def _make_buffers(model: Any) -> None:
    """Gives a model without weights the buffers that follow from its config."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()


def _stored_in(module: torch.nn.Module, prefix: str, weights: dict[str, Weight]) -> Iterator[tuple[str, Weight]]:
    """Yields the name and weight of each of the module's own parameters and buffers that the checkpoint has."""
    for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if weight := weights.get(f"{prefix}.{name}"):
            yield name, weight


def _set(module: torch.nn.Module, name: str, value: Any) -> None:
    """Replaces a module's parameter with a tensor, or with something that stands in for one."""
    delattr(module, name)
    setattr(module, name, torch.nn.Parameter(value, requires_grad=False) if isinstance(value, torch.Tensor) else value)
