"""Measures the engine without HTTP: beside OpenVINO GenAI, the memory's bandwidth, and JuliaGPT's old server."""

import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.ceilings import bytes_per_second
from benchmarks.loads import long_prompt, story_prompts
from benchmarks.models import SMOLLM2, SMOLLM2_1_7B, hub_folder, load, save_random, seconds_for
from benchmarks.report import Figures, in_turns, print_figures
from kobento.runners.hf.loading import load_hf_model

_PASSAGE = (
    "The old ferry left the harbour at dawn, carrying letters, lamps and two sleepy goats to the island. Its captain "
    "had made the crossing every day for thirty years, and still could not say which way the wind would turn at noon. "
    "On the quay, the teacher waited with a list of everything that the village had run out of since the storm, and "
    "the children argued about who would be allowed to lead the goats up the hill to the library garden."
)


def three_loads(seconds: Callable[[list[str], int], float], number: int) -> Figures:
    """Returns one round's figures. `seconds` times the continuation of some prompts by a number of tokens."""
    rng = random.Random(number)
    return {
        "solo, tokens/s": 128 / seconds(story_prompts(rng, 1), 128),
        "crowd, tokens/s": 16 * 64 / seconds(story_prompts(rng, 16), 64),
        "prefill, ms": 1e3 * seconds([long_prompt(rng)], 1),
    }


def openvino(peers: Path) -> None:
    import openvino_genai as genai  # `make benchmark` names its folder in PYTHONPATH

    def peer_seconds(pipeline: Any, prompts: list[str], tokens: int) -> float:
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, apply_chat_template=False)
        began = time.perf_counter()
        pipeline.generate(prompts, config)
        return time.perf_counter() - began

    contenders = {}
    for weights, kind in (("bfloat16", "f16"), ("int8", "q8_0")):
        model = load(hub_folder(SMOLLM2), weights)
        contenders[f"Kobento {weights}"] = partial(three_loads, partial(seconds_for, model))
        pipeline = genai.LLMPipeline(str(peers / f"{kind}.gguf"), "CPU")
        peer_seconds(pipeline, ["Warm up."], 16)
        contenders[f"OpenVINO GenAI {kind.upper()}"] = partial(three_loads, partial(peer_seconds, pipeline))
    print_figures("In-process and greedy", in_turns(contenders, rounds=5))


def bandwidth(_: Path) -> None:
    """Compares how fast decoding reads the weights with a plain read of memory, on the same threads."""

    def read(_: int) -> Figures:
        return {"GB/s": bytes_per_second(passes=20) / 1e9}

    def decode(model: Any, number: int) -> Figures:
        return {"GB/s": 64 * model.plan.weight_bytes() / seconds_for(model, [[number + 5]], 64) / 1e9}

    decoders = {
        f"135M, {weights}": partial(decode, load(hub_folder(SMOLLM2), weights))
        for weights in ("bfloat16", "int8", "int4")
    }
    decoders["1.7B, int4"] = partial(decode, load(hub_folder(SMOLLM2_1_7B), "int4"))
    results = in_turns({"plain read": read, **decoders}, rounds=9)
    ceiling = results["plain read"]["GB/s"]
    with_shares = {name: figures | {"share": figures["GB/s"] / ceiling} for name, figures in results.items()}
    print_figures("Solo decoding", with_shares)


def speculation(_: Path) -> None:
    """Measures speculation where it helps, in copying a passage, and where it can't, in a story."""

    def speeds(model: Any, number: int) -> Figures:
        copying = f"{number}\n{_PASSAGE}\n\nAgain:\n{_PASSAGE[:40]}"
        story = story_prompts(random.Random(number), 1)
        return {
            "copying, tokens/s": 80 / seconds_for(model, [copying], 80),
            "a story, tokens/s": 128 / seconds_for(model, story, 128, temperature=0.7, seed=number),
        }

    both = {name: partial(speeds, load(hub_folder(SMOLLM2), speculate=name == "on")) for name in ("on", "off")}
    print_figures("Speculation", in_turns(both, rounds=5))


def juliagpt(_: Path) -> None:
    """Measures the full-size JuliaGPT, beside the way in which its old server computed it."""
    characters = 200
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_random("JuliaGPT", Path(scratch))
        model = load(folder)
        hf_model = load_hf_model(folder, torch.float32)

        @torch.inference_mode()
        def old_server(prompt: list[int]) -> None:
            """Computes the whole context again for every character, as the old server did."""
            ids = torch.tensor([prompt])
            for _ in range(characters):
                logits = hf_model(ids[:, -256:], use_cache=False).logits[:, -1]
                ids = torch.cat([ids, torch.multinomial((logits / 0.8).softmax(-1), 1)], dim=1)

        def prompts(count: int, number: int) -> list[list[int]]:
            return [random.Random(100 * number + index).choices(range(38), k=20) for index in range(count)]

        def ours(number: int) -> Figures:
            figures = {}
            for count in (1, 16):
                seconds = seconds_for(model, prompts(count, number), characters, temperature=0.8)
                figures[f"{count} at once, characters/s"] = characters * count / seconds
            return figures

        def theirs(number: int) -> Figures:
            began = time.perf_counter()
            old_server(prompts(1, number)[0])
            speed = characters / (time.perf_counter() - began)
            # It serves one request at a time, so a crowd gets no more.
            return {"1 at once, characters/s": speed, "16 at once, characters/s": speed}

        def only_reading(_: int) -> Figures:
            steps = bytes_per_second(passes=10) / model.plan.weight_bytes()
            return {f"{count} at once, characters/s": count * steps for count in (1, 16)}

        contenders = {"Kobento": ours, "recomputing in torch": theirs, "only reading the weights": only_reading}
        print_figures("The full-size JuliaGPT", in_turns(contenders, rounds=7))
