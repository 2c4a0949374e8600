"""Every file that Kobento reads itself, cut off or with a changed byte or value, gives a model or a refusal."""

import json
import random
import resource
import struct

import pytest
from sentence_transformers.sentence_transformer import modules

from kobento.engine.errors import RequestError
from kobento.engine.inputs.base import ProcessorSetup
from kobento.engine.inputs.texts import TextProcessor
from kobento.engine.inputs.vocabulary import vocabulary_of
from kobento.engine.requests import PoolingRequest
from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.adapter import Adapter
from kobento.runners.base import AdapterFolders, RunnerOptions, UnsuitableRunner
from kobento.runners.loading.plan import plan_load
from kobento.runners.loading.tokenizers import tokenizer_of
from tests import adapters, tiny
from tests.gguf.stored import FILES
from tests.pooling.folders import WIDTH, cross_encoder, embedder, transformer

pytestmark = pytest.mark.filterwarnings("ignore")

OPTIONS = RunnerOptions(use_gpu=False)
VALUES = [None, True, 0, -1, 3, 10**12, 0.5, "", "x", [], ["x"], [[0]], {}, {"x": 1}]


def places_in(content):
    if isinstance(content, dict | list):
        for key in content if isinstance(content, dict) else range(len(content)):
            yield content, key
            yield from places_in(content[key])


def damaged(rng, file, content):
    """Only a header is worth damaging: any bytes are weights."""
    end = 8 + struct.unpack_from("<Q", content)[0] if file.suffix == ".safetensors" else min(len(content), 9000)
    how = rng.choice(["cut", "byte", *["value"] * 4 * (file.suffix == ".json")])
    if how == "cut":
        return content[: rng.randrange(rng.choice([end, len(content)]))]
    if how == "value" and (places := list(places_in(parsed := json.loads(content)))):
        container, key = rng.choice(places)
        container[key] = rng.choice(VALUES)
        return json.dumps(parsed).encode()
    at = rng.randrange(end)
    return content[:at] + bytes([rng.choice([rng.randrange(256), *b"0189-"])]) + content[at + 1 :]


def assert_opens_or_refuses(files, opens, trials, refusals=(ModelError,)):
    rng, refused, before = random.Random(0), 0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for trial in range(trials):
        file = files[trial % len(files)]
        content = file.read_bytes()
        file.write_bytes(changed := damaged(rng, file, content))
        try:
            opens()
        except refusals:
            refused += 1
        except Exception as error:
            error.add_note(f"{file.parent.name}/{file.name}: {changed[:1500]!r}")
            raise
        file.write_bytes(content)
    assert 0 < refused < trials
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 500_000  # KB


def own_files(folder):
    """transformers reads the tokenizer's, and explains their faults itself."""
    return sorted(file for file in folder.rglob("*.*") if file.suffix != ".md" and "tokenizer" not in file.name)


@pytest.mark.parametrize("kind", ["embedding", "reranking", "classification"])
def test_a_model_that_is_pooled(tmp_path, kind):
    after = [modules.Dense(WIDTH, 8), modules.LayerNorm(8), modules.Normalize()]
    folder = {
        "embedding": lambda: embedder(tmp_path, after=after, prompts={"query": "q: "}, truncate_dim=4),
        "reranking": lambda: cross_encoder(tmp_path, transformer(tmp_path / "body", "xlm-roberta", 1)),
        "classification": lambda: transformer(tmp_path, "bert", 3),
    }[kind]()

    def opens():
        plan = plan_load(folder, OPTIONS)
        if plan.checkpoint.pipeline:
            request = PoolingRequest(kind, [("a", "b")], truncate=True, prompt_name="query")
            vocabulary = vocabulary_of(plan)
            sizes = {"vocab_size": min(plan.vocab_size, vocabulary.size), "context": plan.context}
            setup = ProcessorSetup(plan=plan, spec=ModelSpec("m", ""), vocabulary=vocabulary, **sizes)
            assert TextProcessor(setup, plan.checkpoint.pipeline).prepare(request).unfinished

    assert_opens_or_refuses(own_files(folder), opens, 400, (ModelError, RequestError))


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe", "lfm2", "phi4-mini", "granitemoe"])
def test_a_familys_settings_and_tensors(tmp_path, family):
    tiny.save(tmp_path, family)
    files = [*[tmp_path / "config.json"] * 3, tmp_path / "model.safetensors"]
    assert_opens_or_refuses(files, lambda: plan_load(tmp_path, OPTIONS), 300)


def test_an_adapter(tmp_path):
    """One that can't be read here is left to peft, which merges it or says why not."""
    base = plan_load(tiny.save(tmp_path / "base"), OPTIONS)
    lora = {
        "use_dora": True,
        "rank_pattern": {"k_proj": 2},
        "trainable_token_indices": [9],
        "modules_to_save": ["lm_head"],
    }
    adapters.save(folder := tmp_path / "adapter", base.path, **lora)
    opens = lambda: Adapter(AdapterFolders(folder, base.path), base).weight_bytes()  # noqa: E731
    assert_opens_or_refuses(own_files(folder), opens, 400, (ModelError, UnsuitableRunner))


@pytest.mark.parametrize("name", ["sentencepiece", "q8_0-hybrid", "lfm2"])
def test_a_gguf_file(tmp_path, name):
    (file := tmp_path / "m.gguf").write_bytes((FILES / f"{name}.gguf").read_bytes())
    assert_opens_or_refuses([file], lambda: tokenizer_of(plan_load(file, OPTIONS)), 150)
