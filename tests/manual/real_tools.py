"""Real tools against a real server.

Agents finish their task, lm-evaluation-harness scores as with its own `hf` back end, and guidellm finishes a run.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.models import GRANITE, SMOLLM2
from tests.server.process import Server

# Written for this check. The first answer is the right one.
QUESTIONS = {
    "What do bees make?": ["honey", "milk", "bread"],
    "What colour is a ripe banana?": ["yellow", "blue", "purple"],
    "How many legs has a spider?": ["eight", "six", "two"],
    "Which is a city in Japan?": ["Osaka", "Lisbon", "Lagos"],
    "What is frozen water called?": ["ice", "steam", "sand"],
    "Which is the heaviest?": ["a whale", "a mouse", "a horse"],
    "What is seven times six?": ["42", "36", "48"],
    "Which month follows March?": ["April", "February", "June"],
}
TEXTS = [
    "A bento is a meal for one, packed in a box with a place for each dish. Rice usually takes the largest share.",
    "The ferry left at dawn. By noon the wind had turned, and the captain brought it back to wait for the tide.",
]


def write_tasks(folder):
    rows = {
        "quiz": [{"question": question, "answers": answers} for question, answers in QUESTIONS.items()],
        "prose": [{"text": text} for text in TEXTS],
    }
    tasks = {
        "quiz": {
            "output_type": "multiple_choice",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "answers",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
        },
        "prose": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows[name])))
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / f"{name}.jsonl")}}}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "test_split": "test", **data, **task}))


def scores(tools, folder, back_end, arguments):
    command = [
        tools / "lm_eval",
        "--model",
        back_end,
        "--model_args",
        arguments,
        "--tasks",
        "quiz,prose",
        "--device",
        "cpu",
    ]
    subprocess.run(
        [*command, "--batch_size", "4", "--include_path", folder, "--output_path", folder / back_end], check=True
    )
    results = json.loads(next((folder / back_end).rglob("results*.json")).read_text())["results"]
    return {
        f"{task} {key}": value
        for task in results
        for key, value in results[task].items()
        if key.endswith(",none") and "stderr" not in key
    }


def main(tools, folder):
    with Server(folder, MODEL_ID=GRANITE, BENTOML_DO_NOT_TRACK="true") as server:
        agents = Path(__file__).with_name("real_agents.py")
        subprocess.run([tools / "python", agents, f"{server.url}/v1", GRANITE], check=True)
    write_tasks(folder)
    with Server(folder, MODEL_ID=SMOLLM2, KOBENTO_WEIGHTS="float32", BENTOML_DO_NOT_TRACK="true") as server:
        ours = scores(tools, folder, "local-completions", f"model={SMOLLM2},base_url={server.url}/v1/completions")
        load = ["--backend", f"kind=openai_http,target={server.url}", "--profile", "kind=concurrent,streams=4"]
        load += [
            "--constraint",
            "kind=max_requests,count=12",
            "--data",
            "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        ]
        subprocess.run(
            [tools / "guidellm", "run", *load, "--output", f"kind=json,path={folder}/load.json"], cwd=folder, check=True
        )
    theirs = scores(tools, folder, "hf", f"pretrained={SMOLLM2},dtype=float32")
    totals = json.loads((folder / "load.json").read_text())["benchmarks"][0]["metrics"]["request_totals"]
    print(f"Kobento: {ours}\nhf:      {theirs}\nguidellm: {totals}")
    same = len(ours) == 4 and all(math.isclose(ours[key], theirs[key], rel_tol=1e-4) for key in theirs)
    return 0 if same and totals["successful"] == 12 else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]).absolute(), Path(scratch)))
