"""The laws, for seeded mixes of families, precisions, adapters, APIs, grammars, pictures, salts and thread counts.

Meanwhile clients hang up, requests are preempted, a 4-bit copy guesses, an adapter is reloaded and files change.
"""

import asyncio
import itertools
import json
import random
import re
import shutil
from dataclasses import dataclass, replace

import pytest
import torch
from gguf import GGUFReader
from transformers import AutoModelForImageTextToText

from kobento import LLM, ModelError
from kobento.engine.generation.drafters.gain import Costs
from kobento.engine.requests import Delta
from kobento.engine.serving.async_engine import AsyncEngine, Policy
from kobento.engine.specs import ModelSpec
from kobento.protocol.anthropic.body import MessagesBody
from kobento.protocol.anthropic.reply import MessageReply
from kobento.protocol.openai.chat import ChatCompletionBody
from kobento.protocol.responses.body import ResponsesBody
from kobento.protocol.responses.reply import ResponseReply
from kobento.protocol.responses.store import ResponseStore
from kobento.runners.base import RunnerOptions, blocks_for
from kobento.runners.cpu.drafting import copy
from kobento.runners.loading.plan import plan_load
from kobento.runners.selection.select import select_runner
from kobento.settings import Settings, read_settings
from tests import adapters, tiny
from tests.gguf.stored import CASES, FILES, QUANTISED
from tests.pictures import seeing
from tests.support import user

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"], "additionalProperties": False}
TOOL = {"name": "f", "parameters": SCHEMA}
LORAS = [{}, {"use_dora": True}, {"r": 9, "modules_to_save": ["lm_head"]}]
GROUPS = [tiny.DENSE, tiny.HYBRID, tiny.EXPERTS]
PRECISIONS = ["float32", "bfloat16", "int8", "int4", "gguf"]
SEEING = {"qwen3_5": "bfloat16", "gemma4": "int4", "idefics3": "float32"}
MIXES = len(GROUPS) * len(PRECISIONS)  # of text alone; those that see come after them
MODELS = ["base", "a", "b"]
LONGEST = 640


@dataclass
class Ask:
    api: str
    model: str
    question: str
    form: str  # text, json or tool
    sampling: dict
    hangs_up: bool
    salt: str | None
    picture: int | None  # its seed

    def content(self, api):
        if self.picture is None:
            return self.question
        url = seeing.url_of(seeing.picture(self.picture, 40, 20))
        part = {
            "chat": {"type": "image_url", "image_url": {"url": url}},
            "responses": {"type": "input_image", "image_url": url},
            "messages": {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}},
        }[api]
        return [part, {"type": "text", "text": self.question}]

    def fields(self, api):
        """The same request, in each API's own words."""
        schema = {"name": "answer", "schema": SCHEMA}
        messages, limit = {"messages": [user(self.content(api))]}, {"max_tokens": 48}
        given, as_json, as_tool = {
            "chat": (
                messages | limit,
                {"response_format": {"type": "json_schema", "json_schema": schema}},
                {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
            ),
            "responses": (
                {"input": messages["messages"], "max_output_tokens": 48},
                {"text": {"format": {"type": "json_schema", **schema}}},
                {"tools": [{"type": "function", **TOOL}], "tool_choice": "required"},
            ),
            "messages": (
                messages | limit,
                {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
                {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
            ),
        }[api]
        return given | {"text": {}, "json": as_json, "tool": as_tool}[self.form] | self.sampling

    def translated(self):
        """Its Request, and what makes its Reply."""
        fields = self.fields(self.api) | {"model": self.model, "cache_salt": self.salt}
        if self.api == "chat":
            body = ChatCompletionBody(**fields)
            return body.request(), body.reply
        if self.api == "messages":
            return MessagesBody(**fields).request(), MessageReply
        body, store = ResponsesBody(**fields), ResponseStore()
        items = body.conversation(store)
        return body.request(items), lambda *about: ResponseReply(body, items, store, *about)

    def alone(self, llm):
        fields = self.fields("chat")
        return llm.chat(fields.pop("messages"), **fields)[0]


def asks(rng, count, sees):
    """The first ones go to each model in turn, and have a picture if they can."""
    for number in range(count):
        sampling = {"seed": rng.randrange(99), "temperature": rng.choice([0, 1]), "top_p": 0.9, "top_k": 40}
        sampling |= rng.choice([{}, {"repetition_penalty": 1.3, "frequency_penalty": 0.4}])
        question = rng.choice(["A shared start, " * 3, "Another. "]) + "?" * rng.randrange(30)
        api, form = rng.choice(["chat", "responses", "messages"]), rng.choice(["text", "json", "tool"])
        model = MODELS[number] if number < len(MODELS) else rng.choice(MODELS)
        salt = rng.choice([None, None, "shared", f"its own {rng.random()}"])
        picture = rng.choice([1, 2] if number < len(MODELS) else [None, 1, 2]) if sees else None
        yield Ask(api, model, question, form, sampling, hangs_up=rng.random() < 0.2, salt=salt, picture=picture)


def strings(content, key):
    """All that stand under this key, at any depth."""
    if isinstance(content, dict | list):
        for name, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from [value] if name == key and isinstance(value, str) else strings(value, key)


async def streamed_and_whole(ask, generation, new_reply):
    """The text of each, and the answer."""
    reply, answer = new_reply(ask.model, generation.usage), Delta(0)
    events = list(reply.opening(1))
    async for deltas in generation.deltas():
        if ask.hangs_up:
            return generation.cancel()
        for delta in deltas:
            answer.extend(delta)
            events += reply.events(delta)
    events += reply.ending()
    whole = new_reply(ask.model, generation.usage).whole([answer])
    if ask.api == "responses":
        events, whole = [{"text": e["delta"]} for e in events if e["type"].endswith("text.delta")], whole["output"]
    return *("".join(strings(each, "content" if ask.api == "chat" else "text")) for each in (events, whole)), answer


def mix_for(seed, folder):
    """The base to serve, the folder that its adapters are trained on, and the precision."""
    if seed >= MIXES:
        family, precision = list(SEEING.items())[seed - MIXES]
        return (base := seeing.save(folder, family, torch.bfloat16)), base, precision
    rng = random.Random(seed)
    group, precision = GROUPS[seed % len(GROUPS)], PRECISIONS[seed % len(PRECISIONS)]
    if precision != "gguf":
        family = rng.choice(list(group))
        return (base := tiny.save(folder, family, dtype=torch.bfloat16)), base, precision
    files = {name: case for name, case in (CASES if group is tiny.EXPERTS else QUANTISED).items() if case[0] in group}
    name, (family, changes, _) = rng.choice(list(files.items()))
    original = tiny.save(folder, family, dtype=torch.bfloat16, **changes)
    return shutil.copyfile(FILES / f"{name}.gguf", folder.with_suffix(".gguf")), original, "auto"


def overwrite_weights(folder):
    """In place, so that a mapping would show it."""
    for file in [*folder.rglob("*.safetensors"), *folder.glob("*.gguf")]:
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))


@pytest.mark.parametrize("seed", range(MIXES + len(SEEING)))
async def test_the_laws_hold_for_a_mix(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    base, original, precision = mix_for(seed, tmp_path / "base")
    has_experts = "expert" in (original / "config.json").read_text()
    sees = seed >= MIXES
    is_unquantised = precision in ("float32", "bfloat16")
    if precision == "auto":
        is_unquantised = {tensor.tensor_type.name for tensor in GGUFReader(base).tensors} <= {"F32", "F16", "BF16"}

    def train(name, version):
        if sees:
            model = AutoModelForImageTextToText.from_pretrained(original, dtype=torch.float32)
            adapted = adapters.trained(model, version, task_type=None, target_modules="all-linear")
            adapted.save_pretrained(tmp_path / name)
        else:
            targets = r".*self_attn\.._proj" if has_experts else "all-linear"
            adapters.save(tmp_path / name, original, version, target_modules=targets, **rng.choice(LORAS))

    def by_itself(spec):
        return LLM(spec.source, weights=precision, base=spec.base, max_image_tokens=70, progress=False)

    async def start(wave):
        for ask in wave:
            request, new_reply = ask.translated()
            generations.append(await engine.submit(request))
            readers.append(asyncio.create_task(streamed_and_whole(ask, generations[-1], new_reply)))

    specs = [ModelSpec("base", str(base), weights=precision, max_image_tokens=70)]
    specs += [replace(specs[0], name=name, source=str(tmp_path / name), base=str(base)) for name in "ab"]
    before, after = list(asks(rng, 9, sees)), list(asks(rng, 6, sees))
    last = replace(after[1], form="text", hangs_up=False)  # it runs alone, so the copy guesses for it
    generations, readers, ends = [], [], []
    train("a", 0), train("b", 1), train("retrained", 2)
    llms = {spec.name: by_itself(spec) for spec in specs}
    expected = [ask.alone(llms[ask.model]) for ask in before]
    llms["a"] = by_itself(replace(specs[1], source=str(tmp_path / "retrained")))
    expected += [ask.alone(llms[ask.model]) for ask in (*after, last)]

    passes = itertools.count(1)  # a tiny model's copy is no faster than the model, so the clock must not decide
    monkeypatch.setattr(Costs, "is_worth_a_pass", lambda self, tokens, rows: rows > 0 and next(passes) % 4 > 0)
    monkeypatch.setattr(copy, "SMALLEST_MODEL_BYTES", 0)
    monkeypatch.setattr(copy, "_START_SECONDS", 0)

    roomy = select_runner(plan_load(base, RunnerOptions(precision, use_gpu=False)), LONGEST).runner
    room = (blocks_for(LONGEST) + 2 * roomy.state_blocks) * 16 * roomy.kv_bytes_per_token  # for one of the longest
    with monkeypatch.context() as cramped:
        options = RunnerOptions(threads=1 + seed % 4, kv_bytes=room, use_gpu=False)
        cramped.setattr(Settings, "runner_options", lambda _: options)
        engine = AsyncEngine(specs, read_settings().loader(), Policy())
    engine.on_end = ends.append
    await engine.start()
    draft_copy = engine.find("base").model.base.draft_copy
    if draft_copy:
        await asyncio.to_thread(draft_copy.wait)
    await start(before)
    shutil.copytree(tmp_path / "retrained", tmp_path / "a", dirs_exist_ok=True)
    await engine.reload(engine.find("a"))
    overwrite_weights(tmp_path)
    await start(after)
    await asyncio.gather(*readers)
    await start([last])
    results = await asyncio.gather(*readers)
    await engine.drain(None)

    assert sorted(map(id, ends)) == sorted(map(id, generations))
    (core,) = {served.model.core for served in engine.models if served.model}
    assert (core.runner.name, core.scheduler.pool.available) == ("fused", core.scheduler.pool.count)
    assert (next(passes) > 1) == is_unquantised
    for ask, generation in zip(before + after, generations, strict=False):
        assert ask.salt in (None, "shared") or generation.usage.cached_tokens == 0
    for ask, result, reference in zip([*before, *after, last], results, expected, strict=True):
        if ask.hangs_up:
            continue
        streamed, whole, answer = result
        assert streamed == whole == reference.text
        calls = answer.tool_calls[: -1 if answer.in_call else None]
        assert [call.arguments for call in calls] == [call.arguments for call in reference.tool_calls]
        for text in [answer.text] * (ask.form == "json" and answer.finish_reason == "stop") + [
            c.arguments for c in calls
        ]:
            assert json.loads(text) in [{"n": n} for n in (1, 2, 3)]
    engine.close()


def test_a_mix_that_is_not_supported_is_refused_by_name(tmp_path):
    family, changes, _ = CASES["qwen3_moe"]
    adapters.save(tmp_path / "on-experts", tiny.save(tmp_path / "base", family, **changes))
    for source, keys, words in [
        (tmp_path / "on-experts", {"base": str(FILES / "qwen3_moe.gguf")}, "can't be merged into a GGUF file"),
        (tmp_path / "on-experts", {"weights": "float16"}, "float16 weights are for GPUs"),
    ]:
        with pytest.raises(ModelError, match=re.escape(words)):
            LLM(source, **keys)
