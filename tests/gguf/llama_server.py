"""Asks llama-server about the files of published.py, and records its answers.

usage: python -m tests.gguf.llama_server, with llama-server on the PATH
"""

import contextlib
import json
import tempfile
from pathlib import Path

import httpx

from benchmarks.servers import free_port, running
from tests.gguf.published import SETTINGS, VOCABULARIES, rewrite
from tests.gguf.stored import FILES, PROBE

RECORDED = FILES / "llama_server.json"
CHAT = [
    {"role": "user", "content": "Is the train  late?\n"},
    {"role": "assistant", "content": " It is, by 12 minutes: 東京"},
    {"role": "user", "content": "the end"},
]
_EDGES = ["", " ", "\n", "the", " the"]


def text_with(marker):
    """Returns a text that has the marker between each two kinds of neighbour."""
    return "|".join(f"{before}{marker}{after}" for before in _EDGES for after in _EDGES)


@contextlib.contextmanager
def _serving(file):
    """Yields a function that posts to a llama-server of this file."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -c 256 -fa off -ctk f32 -ctv f32 --no-warmup --jinja"
    with running(["llama-server", "-m", str(file), *flags.split()], f"{url}/health", {}), httpx.Client() as client:
        yield lambda route, **body: client.post(f"{url}/{route}", json=body).raise_for_status().json()


def _about_vocabulary(post, markers):
    def ids_of(text, add_special=True):
        return post("tokenize", content=text, add_special=add_special)["tokens"]

    def stops_at(marker):
        [token] = ids_of(marker, add_special=False)
        answer = post("completion", prompt="the", n_predict=2, temperature=0, logit_bias=[[token, 100]])
        return answer["stop_type"] == "eos"

    return {
        "texts": {marker: ids_of(text_with(marker)) for marker in markers},
        "chat": ids_of(post("apply-template", messages=CHAT)["prompt"]),
        "stops": [marker for marker in markers if stops_at(marker)],
    }


def _likeliest(post):
    """Returns the ids and log-probabilities of the ten tokens that are likeliest after PROBE."""
    any_letter = 'root ::= "a"'  # the server fails on an answer that is not UTF-8
    answer = post("completion", prompt=PROBE, n_predict=1, n_probs=10, grammar=any_letter)
    return [
        [entry["id"], round(entry["logprob"], 4)] for entry in answer["completion_probabilities"][0]["top_logprobs"]
    ]


def ask(folder):
    """Returns the answers about each file, by its name. The files are written into the folder."""
    answers = {}
    for name, (source, markers, keys) in VOCABULARIES.items():
        with _serving(rewrite(folder / f"{name}.gguf", source, keys)) as post:
            answers[name] = _about_vocabulary(post, markers)
    for name, (source, keys) in SETTINGS.items():
        with _serving(rewrite(folder / f"{name}.gguf", source, keys | {"tokenizer.ggml.merges": ["Ā ā"]})) as post:
            answers[name] = _likeliest(post)
    return answers


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in ask(Path(scratch)).items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
