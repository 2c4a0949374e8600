"""A model that sees gives transformers' logits, and keeps the laws."""

import json
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from kobento import LLM
from kobento.converters import sources, store
from kobento.converters.conversion import ImportOptions
from kobento.engine.errors import ContextExceeded, InvalidRequest, ModelUnavailable
from kobento.engine.jobs import Ended
from kobento.engine.models.model import load_model
from kobento.engine.specs import ModelSpec
from kobento.runners.base import RunnerOptions
from kobento.runners.cpu.tower import FusedTower
from kobento.runners.loading.plan import plan_load
from kobento.runners.selection import select
from kobento.runners.vision import towers
from tests import support, tiny
from tests.pictures import seeing
from tests.pictures.seeing import FAMILIES, picture, request, shows
from tests.support import TOLERANCES, run, user, whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice

THREE = ["idefics3", "gemma4", "qwen3_5"]
TURNS = [
    ("user", ["Look", picture(1), "and at", picture(2, 30, 70)]),
    ("assistant", ["I see."]),
    ("user", [picture(3, 41, 41), "Which?"]),
]
MESSAGES = [shows(*content) | {"role": role} for role, content in TURNS]


def load(folder, weights="auto", **spec):
    family = seeing.settings_of(folder)["model_type"]
    return support.load(folder, weights, **{"max_image_tokens": seeing.BUDGETS.get(family, 320)} | spec)


def error_against(reference, model, family):
    """The median token's largest error among the 20 likeliest, as a share of the largest logit."""
    inputs = seeing.processed(family, TURNS)
    asked = request(*MESSAGES, logit_bias={seeing.IMAGE: -100})
    assert model.inputs.tokenize_chat(asked) == inputs["input_ids"][0].tolist()
    answer = whole(run(model, asked)[0]).logprobs
    logits = seeing.expected_logits(reference, inputs, [token.id for token in answer])
    expected = torch.log_softmax(torch.tensor(logits), dim=1).sort(descending=True).values[:, :20].numpy()
    found = np.array([[logprob for _, logprob in token.top] for token in answer])
    return np.median(np.abs(found - expected).max(axis=1)) / np.abs(logits).max()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_prompt_and_the_logits_are_transformers(family, precision, folder_of):
    model = load(folder_of(family), precision)
    assert model.selected.runner.name == "fused"
    bound = 2e-5 if precision == "float32" else TOLERANCES[precision]
    assert error_against(seeing.model(family), model, family) < bound


@pytest.mark.slow
@pytest.mark.parametrize(("family", "runner"), [("gemma4", "packed+triton+graphs+fused"), ("qwen3_5", "plain")])
def test_so_they_are_on_the_runners_of_a_gpu(family, runner, folder_of, monkeypatch):
    from kobento.runners.cuda.runner import FusedCudaRunner, FusedDecoder

    def candidates(plan, context):
        def build(config):
            made = FusedCudaRunner(FusedDecoder(config, plan, plan.dtype), context, plan.options, "cpu", graphs=False)
            made.name, made.runs_ahead = runner, False
            forward = made.forward
            made.forward = lambda chunks: forward(chunks).numpy()
            return made

        return [] if runner == "plain" else [select._Candidate(runner, described=True, build=build)]

    monkeypatch.setattr(select, "_candidates", candidates)
    monkeypatch.setattr(select, "_checked", lambda candidate, plan, *_: candidate.build(plan.description.config))
    model = load(folder_of(family))
    assert model.selected.runner.name == runner
    assert error_against(seeing.model(family), model, family) < 1e-3


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("family", THREE)
def test_an_answer_is_the_same_bits_alone_in_a_crowd_cached_and_on_any_threads(family, precision, folder_of):
    def opened(threads):
        plan = plan_load(folder_of(family), RunnerOptions(precision, threads, 1 << 26))
        return load_model(plan, ModelSpec("m", "", max_image_tokens=70))

    asked = [request(shows(picture(seed % 3), f"Question {seed}")) for seed in range(5)]
    asked += [request(*MESSAGES), request(user("Only words"))]
    alone = [whole(run(opened(threads=1), each)[0]) for each in asked]
    crowded = opened(threads=3)
    assert list(map(whole, run(crowded, *asked))) == alone
    assert list(map(whole, run(crowded, *asked))) == alone
    assert alone[0].logprobs != whole(run(crowded, request(shows(picture(9), "Question 0")))[0]).logprobs
    assert crowded.core.scheduler.pool.available == crowded.core.scheduler.pool.count


@pytest.fixture
def begun(monkeypatch):
    """The tiles that any tower has begun."""
    tiles = []
    begin = FusedTower.begin
    monkeypatch.setattr(
        FusedTower, "begin", lambda tower, tile, adapter: tiles.append(tile) or begin(tower, tile, adapter)
    )
    return tiles


def usage_of(model, asked):
    job = model.inputs.prepare(asked)
    model.core.add(job)
    support.drain(model)
    return job.usage


@pytest.mark.parametrize("family", THREE)
def test_a_picture_is_computed_once_and_its_prefix_is_reused(family, folder_of, begun):
    model = load(folder_of(family))
    first = usage_of(model, request(shows(picture(1), "What is in this picture, if anything?")))
    begun.clear()
    second = usage_of(model, request(shows(seeing.saved(picture(1), "BMP"), "Count the things in it, please.")))
    up_to_the_question = first.prompt_tokens - 51
    assert second.cached_tokens >= (up_to_the_question - 1) // 16 * 16 >= 16
    usage_of(model, request(shows("Words come first here.", picture(1))))
    assert begun == []
    other = usage_of(model, request(shows(picture(2), "What is in this picture, if anything?")))
    assert (other.cached_tokens == 0, bool(begun)) == (True, True)
    begun.clear()
    salted = usage_of(model, request(shows(picture(1), "What is in this picture, if anything?"), cache_salt="b"))
    assert (salted.cached_tokens, bool(begun)) == (0, True)


def test_the_same_bytes_in_another_shape_are_another_picture(folder_of):
    model = load(folder_of("gemma4"))
    wide = picture(1, 100, 30)
    tall = seeing.Image.frombytes("RGB", (30, 100), wide.tobytes())
    run(model, request(shows(wide)))
    assert whole(run(model, request(shows(tall)))[0]) == whole(run(load(folder_of("gemma4")), request(shows(tall)))[0])


def test_a_short_chat_passes_a_tower_and_a_client_that_leaves_stops_it(folder_of, begun):
    model = load(folder_of("gemma4"), max_image_tokens=560)
    looking = model.inputs.prepare(request(shows(picture(1))))
    (tile,) = looking.unfinished[0].sequence.unseen_tiles
    model.core.add(looking)
    model.core.step()
    chat = model.inputs.prepare(request(user("Hi"), max_tokens=8))
    model.core.add(chat)
    for _ in range(8):
        model.core.step()
    assert (chat.unfinished, tile in begun, tile.rows) == ([], True, None)
    model.core.end(looking, Ended(cancelled=True))
    assert not model.core.busy
    small = request(shows(picture(2), detail="low"))
    assert whole(run(model, small)[0]) == whole(run(load(folder_of("gemma4")), small)[0])
    assert tile.rows is None


def test_a_tower_that_fails_ends_only_its_own_request(folder_of, monkeypatch):
    model = load(folder_of("idefics3"))
    asked = request(shows(picture(1)))
    model.inputs.prepare(asked)
    with monkeypatch.context() as broken:
        broken.setattr(FusedTower, "advance", lambda *_: 1 / 0)
        failed, fine = run(model, asked, request(user("Hi")))
    assert (failed[-1].error.code, fine[-1]) == ("generation_failed", Ended())
    assert whole(run(model, asked)[0]) == whole(run(load(folder_of("idefics3")), asked)[0])


@pytest.mark.parametrize("size", [(305, 30), (1, 1), (2000, 3), (3, 2000), (900, 700)])
@pytest.mark.parametrize("family", THREE)
def test_any_shape_keeps_to_its_budget(family, size, folder_of, tmp_path):
    folder = shutil.copytree(folder_of(family), tmp_path / "model")
    if family == "qwen3_5":
        support.edit_json(folder / "preprocessor_config.json", size={"shortest_edge": 4096, "longest_edge": 1 << 24})
    model = load(folder, max_image_tokens=150)
    for detail, most in (("high", 150), ("low", 70)):
        asked = request(shows(picture(1, *size), detail=detail), max_tokens=1)
        assert 0 < model.inputs.tokenize_chat(asked).count(seeing.IMAGE) <= most
    assert whole(run(model, asked)[0]).finish_reason == "length"


def test_text_that_spells_the_placeholder_is_text(folder_of):
    model = load(folder_of("qwen3_5"))
    assert seeing.IMAGE not in model.inputs.tokenize_chat(request(user("an <image>")))
    counts = [
        model.inputs.tokenize_chat(request(shows(picture(1), text))).count(seeing.IMAGE) for text in ("a", "<image>")
    ]
    assert counts[0] == counts[1]
    assert whole(run(model, replace(request(), prompts=["an <image>"]))[0]).finish_reason == "length"


def test_a_user_of_text_alone_loads_no_tower(folder_of, monkeypatch):
    monkeypatch.setattr(FusedTower, "__init__", lambda *_: pytest.fail("the tower was loaded"))
    assert whole(run(load(folder_of("idefics3")), request(user("Hi")))[0]).finish_reason == "length"


def test_a_picture_that_cannot_reach_the_model_is_refused_with_the_cause(folder_of, tiny_folder, tmp_path):
    bare = shutil.copytree(folder_of("idefics3"), tmp_path / "bare")
    (bare / "preprocessor_config.json").unlink()
    other = tmp_path / "gemma3"
    tiny.multimodal("gemma3").save_pretrained(other)
    tiny.tokenizer().save_pretrained(other)
    words_only = "{% for m in messages %}{{ m.content if m.content is string else m.content[-1].text }}{% endfor %}"
    for model, cause in [
        (support.load(tiny_folder), "'test' can't see pictures, as it is a model of text alone"),
        (support.load(other), "lacks the tower of gemma3"),
        (load(bare), "has no preprocessor_config.json"),
        (load(folder_of("idefics3"), chat_template=words_only), "leaves out a picture"),
        (load(folder_of("idefics3"), chat_template="human"), "has no chat template"),
        (load(folder_of("gemma4"), max_image_tokens=69), "at least 70 tokens"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            model.inputs.prepare(request(shows(picture(1), "What?")))
    with pytest.raises(ContextExceeded, match="the pictures alone"):
        load(folder_of("gemma4")).inputs.prepare(request(shows(*map(picture, range(20)))))


def test_the_check_finds_a_tower_that_is_read_wrongly(folder_of, monkeypatch):
    def with_its_axes_swapped(*given):
        with monkeypatch.context() as swapped:
            swapped.setattr(towers, "ROW", 2)
            swapped.setattr(towers, "COLUMN", 1)
            return towers.qwen3_5(*given)

    monkeypatch.setitem(towers.TOWERS, "qwen3_5", with_its_axes_swapped)
    model = load(folder_of("qwen3_5"))
    with pytest.raises(InvalidRequest, match="its tower's rows differ from transformers'"):
        model.inputs.prepare(request(shows(picture(1))))
    assert whole(run(model, request(user("Hi")))[0]).finish_reason == "length"


def test_a_tower_never_comes_from_another_version_of_the_files(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("idefics3"), tmp_path / "model")
    early, late = load(folder), load(folder)
    expected = whole(run(load(folder), request(shows(picture(2))))[0])
    run(early, request(shows(picture(1))))
    seeing.save(folder, "idefics3", torch.bfloat16)
    assert whole(run(early, request(shows(picture(2))))[0]) == expected
    with pytest.raises(ModelUnavailable, match="have changed since it was loaded"):
        late.inputs.prepare(request(shows(picture(2))))


@pytest.mark.parametrize("whole_module", [False, True], ids=["shared", "merged"])
@pytest.mark.parametrize("family", THREE)
def test_a_lora_keeps_its_vision_part(family, whole_module, folder_of, tmp_path, monkeypatch):
    monkeypatch.setenv("BENTOML_HOME", str(tmp_path / "home"))
    saved_whole = ["connector", "embed_vision", "merger"] if whole_module else None
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, modules_to_save=saved_whole)
    adapted = peft.get_peft_model(seeing.model(family), config).eval()
    for name, tensor in adapted.named_parameters():
        if "modules_to_save" in name:
            tensor.data *= 0.7
    adapted.save_pretrained(tmp_path / "adapter")
    with LLM(
        tmp_path / "adapter", base=str(folder_of(family)), max_image_tokens=seeing.BUDGETS.get(family, 320)
    ) as llm:
        model = llm._engine.model
        assert (model.inputs.adapter is None) == whole_module
        assert error_against(adapted, model, family) < 1e-4
        assert error_against(seeing.model(family), model, family) > 1e-2


def test_an_import_keeps_what_a_model_needs_to_see(folder_of, tmp_path):
    """transformers 5 saves a processor's settings in one file."""
    folder = shutil.copytree(folder_of("idefics3"), tmp_path / "model")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    entry = store.find_or_save("sees", sources.find(str(folder), ImportOptions()))
    assert error_against(seeing.model("idefics3"), load(entry.folder), "idefics3") < 2e-5
