"""The laws, for seeded mixes of families, precisions, adapters, APIs, grammars, hang-ups, reloads and preemption."""

import asyncio
import json
import random
import re
from dataclasses import dataclass

import pytest
import torch

from kobento import LLM, ModelError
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
from kobento.runners.loading.plan import plan_load
from kobento.runners.selection.select import select_runner
from kobento.settings import Settings, read_settings
from tests import adapters, tiny
from tests.gguf.stored import CASES, FILES, QUANTISED
from tests.support import user

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"], "additionalProperties": False}
TOOL = {"name": "f", "parameters": SCHEMA}
LORAS = [{}, {"use_dora": True}, {"r": 9, "modules_to_save": ["lm_head"]}]
GROUPS = [tiny.DENSE, tiny.HYBRID, tiny.EXPERTS]
PRECISIONS = ["float32", "bfloat16", "int8", "int4", "gguf"]
LONGEST = 640


@dataclass
class Ask:
    api: str
    model: str
    question: str
    form: str  # text, json or tool
    sampling: dict
    hangs_up: bool

    def fields(self, api):
        """The same request, in each API's own words."""
        schema = {"name": "answer", "schema": SCHEMA}
        messages, limit = {"messages": [user(self.question)]}, {"max_tokens": 48}
        given, as_json, as_tool = {
            "chat": (
                messages | limit,
                {"response_format": {"type": "json_schema", "json_schema": schema}},
                {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
            ),
            "responses": (
                {"input": self.question, "max_output_tokens": 48},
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
        fields = self.fields(self.api) | {"model": self.model}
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


def asks(rng, count):
    for _ in range(count):
        sampling = {"seed": rng.randrange(99), "temperature": rng.choice([0, 1]), "top_p": 0.9, "top_k": 40}
        sampling |= rng.choice([{}, {"repetition_penalty": 1.3, "frequency_penalty": 0.4}])
        question = rng.choice(["A shared start, " * 3, "Another. "]) + "?" * rng.randrange(30)
        api, model, form = map(
            rng.choice, (["chat", "responses", "messages"], ["base", "a", "b"], ["text", "json", "tool"])
        )
        yield Ask(api, model, question, form, sampling, hangs_up=rng.random() < 0.2)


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
    rng = random.Random(seed)
    group, precision = GROUPS[seed % len(GROUPS)], PRECISIONS[seed % len(PRECISIONS)]
    if precision != "gguf":
        family = rng.choice(list(group))
        return (base := tiny.save(folder, family, dtype=torch.bfloat16)), base, precision
    files = {name: case for name, case in (CASES if group is tiny.EXPERTS else QUANTISED).items() if case[0] in group}
    name, (family, changes, _) = rng.choice(list(files.items()))
    return FILES / f"{name}.gguf", tiny.save(folder, family, dtype=torch.bfloat16, **changes), "auto"


@pytest.mark.parametrize("seed", range(len(GROUPS) * len(PRECISIONS)))
async def test_the_laws_hold_for_a_mix(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    base, original, precision = mix_for(seed, tmp_path / "base")
    has_experts = "expert" in (original / "config.json").read_text()

    def train(name, version):
        targets = r".*self_attn\.._proj" if has_experts else "all-linear"
        adapters.save(tmp_path / name, original, version, target_modules=targets, **rng.choice(LORAS))

    def alone(wave):
        llms = {spec.name: LLM(spec.source, weights=precision, base=spec.base, progress=False) for spec in specs}
        return [ask.alone(llms[ask.model]) for ask in wave]

    async def start(wave):
        for ask in wave:
            request, new_reply = ask.translated()
            generations.append(await engine.submit(request))
            readers.append(asyncio.create_task(streamed_and_whole(ask, generations[-1], new_reply)))

    specs = [ModelSpec("base", str(base), weights=precision)]
    specs += [ModelSpec(name, str(tmp_path / name), weights=precision, base=str(base)) for name in "ab"]
    waves, generations, readers, ends = (list(asks(rng, 9)), list(asks(rng, 7))), [], [], []
    train("a", 0), train("b", 1)
    expected = alone(waves[0])

    roomy = select_runner(plan_load(base, RunnerOptions(precision, use_gpu=False)), LONGEST).runner
    room = (blocks_for(LONGEST) + 2 * roomy.state_blocks) * 16 * roomy.kv_bytes_per_token  # for one of the longest
    with monkeypatch.context() as cramped:
        cramped.setattr(Settings, "runner_options", lambda _: RunnerOptions(threads=2, kv_bytes=room, use_gpu=False))
        engine = AsyncEngine(specs, read_settings().loader(), Policy())
    engine.on_end = ends.append
    await engine.start()
    await start(waves[0])
    train("a", 2)
    await engine.reload(engine.find("a"))
    await start(waves[1])
    results = await asyncio.gather(*readers)
    await engine.drain(None)

    assert sorted(map(id, ends)) == sorted(map(id, generations))
    (core,) = {served.model.core for served in engine.models if served.model}
    assert (core.runner.name, core.scheduler.pool.available) == ("fused", core.scheduler.pool.count)
    for ask, result, reference in zip(waves[0] + waves[1], results, expected + alone(waves[1]), strict=True):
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
