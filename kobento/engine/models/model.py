"""A load ends in two values: a BaseModel has the weights, and a Model answers under one name."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, cast

from kobento.engine.core import EngineCore
from kobento.engine.engine import Engine
from kobento.engine.errors import WrongKind
from kobento.engine.generation.core import GeneratingCore
from kobento.engine.generation.drafters.four_bit import FourBitDrafter
from kobento.engine.generation.sampler.host import HostSampler
from kobento.engine.inputs.base import BaseProcessor, ProcessorSetup
from kobento.engine.inputs.juliagpt import JuliaGPTProcessor
from kobento.engine.inputs.processor import InputProcessor
from kobento.engine.inputs.texts import TextProcessor
from kobento.engine.inputs.vocabulary import Vocabulary, vocabulary_of
from kobento.engine.pooling import PoolingCore
from kobento.engine.specs import ModelSpec
from kobento.runners.adapter import AdaptableRunner, Adapter
from kobento.runners.base import BLOCK_SIZE, AttachedAdapter, DeviceRunner, Runner, UnsuitableRunner
from kobento.runners.cpu.drafting.copy import DraftCopy
from kobento.runners.cpu.runner import FusedRunner
from kobento.runners.files.json_files import read_image_processor
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.models.storage import AS_STORED
from kobento.runners.pooling.kinds import Kind
from kobento.runners.selection import first_load
from kobento.runners.selection.select import SelectedRunner, select_runner
from kobento.runners.selection.towers import LazyTower

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class BaseModel:
    """A base is one set of weights on its runner. Its `core` computes jobs there, in the thread of its `engine`.

    Models of the same files and precision have the same one, with or without an adapter. So they share the weights, the
    KV cache and every step.
    """

    plan: LoadPlan
    context: int  # the length that the runner was built for
    selected: SelectedRunner
    core: EngineCore[Any]
    engine: Engine
    draft_copy: DraftCopy | None  # its 4-bit copy, if it can gain by one
    tower: LazyTower


@dataclass(frozen=True, eq=False)
class Model:
    """A model is a base, and a processor that turns requests into its jobs. Any adapter is the processor's."""

    name: str
    base: BaseModel
    processor: BaseProcessor

    @property
    def plan(self) -> LoadPlan:
        return self.base.plan

    @property
    def selected(self) -> SelectedRunner:
        return self.base.selected

    @property
    def core(self) -> EngineCore[Any]:
        return self.base.core

    @property
    def engine(self) -> Engine:
        return self.base.engine

    @property
    def kind(self) -> Kind:
        return self.plan.checkpoint.purpose.kind

    @property
    def inputs(self) -> InputProcessor:
        """The processor of a model that generates. For any other model, this raises WrongKind."""
        if not isinstance(self.processor, InputProcessor):
            raise WrongKind(self.name, self.kind, "generation")
        return self.processor

    def facts(self) -> dict[str, Any]:
        """Returns what `/v1/models` says of a loaded model."""
        runner = self.selected.runner
        precision = self.selected.precision
        gguf = self.plan.checkpoint.gguf
        return {
            "runner": runner.name,
            "device": runner.device,
            "dtype": f"gguf.{gguf.quantisation}" if gguf and precision == AS_STORED else f"torch.{precision}",
            "max_model_len": self.processor.context,
        }


def load_model(
    plan: LoadPlan, spec: ModelSpec, adapter: Adapter | None = None, loaded: Collection[BaseModel] = ()
) -> Model:
    """Loads a model, on one of the `loaded` bases if one will do.

    Raises UnsuitableRunner if the adapter can't share its base.
    """
    alike = [other for other in loaded if other.plan.identity == plan.identity]
    if alike:
        plan = alike[0].plan  # with all that has been found out about it
    first_load.begin(plan)
    vocabulary = vocabulary_of(plan, adapter.folders.tokenizer if adapter else ())
    if adapter and vocabulary.has_new_tokens and vocabulary.size > adapter.vocab_size:
        raise UnsuitableRunner("it lacks some embeddings of its new tokens")
    vocab_size = min(adapter.vocab_size if adapter else plan.vocab_size, vocabulary.size)
    context = _wanted_context(plan, spec, vocabulary)

    base = next((other for other in alike if other.context >= context), None)
    if base is None:
        for note in plan.notes:
            logger.warning("%s: %s", spec.name, note)
        base = _load_base(plan, plan.context if adapter else context, vocab_size)

    runner = base.selected.runner
    blindness = _blindness(plan, runner)
    image_processor = plan.checkpoint.image_processor
    if adapter and image_processor:  # a fine-tune may have been trained on pictures of another size
        image_processor = read_image_processor(adapter.folders.folder) or image_processor
    setup = ProcessorSetup(
        plan=base.plan,
        spec=spec,
        vocabulary=vocabulary,
        vocab_size=vocab_size,
        context=_context_that_fits(runner, context, spec.name),
        bidirectional=runner.limits.bidirectional,
        adapter=_attached(adapter, runner) if adapter else None,
        adapter_folder=adapter.folders.folder if adapter else None,
        tower=None if blindness else base.tower,
        blindness=blindness,
        tower_updates=adapter.tower_updates if adapter else {},
        image_processor=image_processor,
    )
    return Model(spec.name, base, _processor_for(setup))


def _blindness(plan: LoadPlan, runner: Runner) -> str:
    """Returns why the model can't see pictures, as a clause, or nothing if it can."""
    if not plan.description:
        return "Kobento has no tower for its family"
    if plan.description.blindness:
        return plan.description.blindness
    if not plan.checkpoint.image_processor:
        return "its folder has no preprocessor_config.json. Copy that from its base, or import the model again"
    return "" if runner.takes_tiles else f"it is on the {runner.name} runner"


def _wanted_context(plan: LoadPlan, spec: ModelSpec, vocabulary: Vocabulary) -> int:
    """Returns the shortest context that the model, its settings and any pooling pipeline allow."""
    context = min(plan.context, spec.context or plan.context)
    if pipeline := plan.checkpoint.pipeline:
        return min(context, pipeline.longest or int(vocabulary.tokenizer.model_max_length))
    return context


def _context_that_fits(runner: Runner, context: int, name: str) -> int:
    """Returns as much of the context as the KV cache holds, and warns if that is not all of it."""
    room = (runner.block_count - runner.state_blocks) * BLOCK_SIZE
    if room < context:
        message = "%s: the KV cache holds %d of the model's %d positions. KOBENTO_KV_CACHE_MB raises that."
        logger.warning(message, name, room, context)
    return min(room, context)


def _load_base(plan: LoadPlan, context: int, vocab_size: int) -> BaseModel:
    selected = select_runner(plan, context)
    runner = selected.runner
    core: EngineCore[Any]
    copy = runner.draft_copy if isinstance(runner, FusedRunner) else None
    if plan.checkpoint.pipeline:
        core = PoolingCore(runner)
    elif runner.runs_ahead:
        from kobento.engine.generation.overlapping import OverlappingCore  # it needs torch and Triton

        core = OverlappingCore(cast(DeviceRunner, runner))
    else:
        pool = runner.thread_pool if isinstance(runner, FusedRunner) else None
        four_bit = FourBitDrafter(copy, vocab_size) if copy else None
        core = GeneratingCore(runner, HostSampler(vocab_size, pool), plan.options.speculate, four_bit)
    return BaseModel(plan, context, selected, core, Engine(core, plan.options.threads), copy, LazyTower(plan))


def _attached(adapter: Adapter, runner: Runner) -> AttachedAdapter:
    if not isinstance(runner, AdaptableRunner):
        raise UnsuitableRunner(f"its base is on the {runner.name} runner")
    return runner.attach(adapter)


def _processor_for(setup: ProcessorSetup) -> BaseProcessor:
    checkpoint = setup.plan.checkpoint
    if checkpoint.pipeline:
        return TextProcessor(setup, checkpoint.pipeline)
    return InputProcessor(setup) if checkpoint.juliagpt is None else JuliaGPTProcessor(setup)
