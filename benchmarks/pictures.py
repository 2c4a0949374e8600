"""Races SmolVLM against llama-server on pictures, and measures what int8 costs in reading them."""

import base64
import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from benchmarks.loads import WORDS, Endpoint, Reply, chat
from benchmarks.models import SMOLVLM, hub_folder
from benchmarks.race import PEER_SETTINGS
from benchmarks.report import Figures, in_turns, print_table, times
from benchmarks.servers import kobento, llama_server

SIZE = (640, 160)  # both servers make 320 image tokens of it
CLIENTS = 8
ANSWER_TOKENS = 8
PICTURES_OF_A_KIND = 16
COLOURS = ("red", "blue", "green", "black")
NUMBERS = ("one", "two", "three", "four", "five")


class Task(NamedTuple):
    picture: Image.Image
    question: str
    answers: set[str]  # a right answer has one of these among its words


def reading_task(rng: random.Random) -> Task:
    """Returns a picture of a word or a number, in some size, place and colour."""
    text = rng.choice([rng.choice(WORDS), str(rng.randrange(100, 10_000))])
    picture = Image.new("RGB", SIZE, "white")
    font = ImageFont.load_default(rng.randrange(16, 64))
    ImageDraw.Draw(picture).text((rng.randrange(10, 350), rng.randrange(10, 80)), text, rng.choice(COLOURS), font)
    return Task(picture, "What does the text say?", {text})


def counting_task(rng: random.Random) -> Task:
    """Returns a picture of up to five circles, which don't touch."""
    count = rng.randrange(1, len(NUMBERS) + 1)
    picture = Image.new("RGB", SIZE, "white")
    for place in rng.sample(range(6), count):
        ImageDraw.Draw(picture).circle((70 + 100 * place, rng.randrange(50, 110)), 35, rng.choice(COLOURS))
    return Task(picture, "How many circles are there?", {str(count), NUMBERS[count - 1]})


def _showing(picture: Image.Image, question: str) -> list[dict[str, Any]]:
    file = io.BytesIO()
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def _ask(server: Endpoint, task: Task) -> Reply:
    return chat(server, _showing(task.picture, task.question), ANSWER_TOKENS)


def _one_client(server: Endpoint, seed: int) -> Figures:
    task = reading_task(random.Random(seed))
    first = _ask(server, task)
    second = _ask(server, task._replace(question="Which colour is the text?"))
    return {"new": 1e3 * first.arrivals[0], "again": 1e3 * second.arrivals[0], "tokens": first.prompt_tokens}


def _many_clients(server: Endpoint, seed: int) -> Figures:
    tasks = [reading_task(random.Random(f"{seed} {client}")) for client in range(CLIENTS)]
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(partial(_ask, server), tasks))
    return {"crowd": CLIENTS / (time.perf_counter() - start)}


def pictures(peers: Path) -> None:
    """Races int8 against Q8_0 for both of the peer's files. The peer is given its better setting for each load."""
    with ExitStack() as stack:
        ours = stack.enter_context(kobento(str(hub_folder(SMOLVLM)), "int8"))
        servers = [ours]
        for flags in PEER_SETTINGS:
            flags += f" --mmproj {peers / 'mmproj-smolvlm-q8_0.gguf'}"
            servers.append(stack.enter_context(llama_server(peers, peers / "smolvlm-q8_0.gguf", flags)))
        for server in servers:
            _ask(server, counting_task(random.Random(0)))  # Kobento loads its tower now
        alone = in_turns({server.name: partial(_one_client, server) for server in servers}, rounds=3)
        together = in_turns({server.name: partial(_many_clients, server) for server in servers}, rounds=1)

    figures = {name: alone[name] | together[name] for name in alone}
    own = figures.pop(ours.name)
    peer = {load: min(each[load] for each in figures.values()) for load in ("new", "again", "tokens")}
    peer["crowd"] = max(each["crowd"] for each in figures.values())
    leads = (peer["new"] / own["new"], peer["again"] / own["again"], own["crowd"] / peer["crowd"])
    columns = ("new", "again", "crowd", "tokens")
    rows: list[list[object]] = [
        ["llama-server Q8_0", *(peer[load] for load in columns)],
        [ours.name, *(own[load] for load in columns)],
        ["Times better", *map(times, leads), ""],
    ]
    header = ["", "a new picture, ms", "a second question, ms", f"{CLIENTS} clients, pictures/s", "prompt tokens"]
    print_table("SmolVLM-256M-Instruct", header, rows)


def pictures_in_int8(_: Path) -> None:
    """Counts the right answers in each precision, and the answers that are those of float32 to the letter."""
    rng = random.Random(0)
    reading = [reading_task(rng) for _ in range(PICTURES_OF_A_KIND)]
    counting = [counting_task(rng) for _ in range(PICTURES_OF_A_KIND)]
    answers: dict[str, list[str]] = {}
    for weights in ("float32", "int8"):
        with kobento(str(hub_folder(SMOLVLM)), weights) as server:
            greedy = replace(server, extra={"temperature": 0, "ignore_eos": False})
            answers[weights] = [
                chat(greedy, _showing(task.picture, task.question), 16).text for task in reading + counting
            ]
    rows = []
    for weights, texts in answers.items():
        right = [_is_right(task, text) for task, text in zip(reading + counting, texts, strict=True)]
        same = sum(text == exact for text, exact in zip(texts, answers["float32"], strict=True))
        rows.append([weights, sum(right[: len(reading)]), sum(right[len(reading) :]), same])
    header = ["", f"read right, of {len(reading)}", f"counted right, of {len(counting)}", "the same text as float32"]
    print_table("SmolVLM-256M-Instruct on drawn pictures", header, rows)


def _is_right(task: Task, answer: str) -> bool:
    return any(word.strip(".,\"'") in task.answers for word in answer.lower().split())
