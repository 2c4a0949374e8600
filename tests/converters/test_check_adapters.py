"""`kobento check` on adapters, and its losses on training data."""

import json
from itertools import pairwise

import pytest
import torch

from kobento.check.training_data import read_examples
from kobento.cli.check import check_model
from kobento.errors import KobentoError
from tests import adapters, tiny
from tests.support import user

ANSWER = {"role": "assistant", "content": "Rice and fish."}
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [SYSTEM, user("Hi"), {"role": "assistant", "content": "Hello"}, user("Lunch?\nToday"), ANSWER]
SHAREGPT = [{"from": role, "value": turn["content"]} for role, turn in zip(["human", "gpt"] * 2, CHAT[1:], strict=True)]


def data(folder, *rows, **saving):
    (folder / "data.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), **saving)
    return folder / "data.jsonl"


def trainer_loss(model, examples):
    """As Trainer computes it for one padded batch. An example is a list of texts, each with whether it is scored."""
    encode = tiny.tokenizer().encode
    rows = [
        [(token, token if scored else -100) for text, scored in parts for token in encode(text)] for parts in examples
    ]
    padded = torch.tensor([row + [(0, -100)] * (max(map(len, rows)) - len(row)) for row in rows])
    return pytest.approx(model(padded[..., 0], labels=padded[..., 1].clone()).loss.item(), abs=2e-4)


def test_both_losses_are_those_of_trainer(kobento, tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder)
    rows = {"messages": CHAT}, {"prompt": CHAT[:-1], "completion": [ANSWER]}, {"prompt": "2+2=", "completion": "4"}
    status, printed = kobento("check", tmp_path / "adapter", "--json", "--data", data(tmp_path, *rows, {"text": "abc"}))
    report = json.loads(printed)

    def rendered(count, prompt):
        return tiny.tokenizer().apply_chat_template(CHAT[:count], tokenize=False, add_generation_prompt=prompt)

    cuts = [0, *(len(rendered(*cut)) for cut in [(2, True), (3, False), (4, True), (5, False)])]
    texts = [rendered(5, False)[start:stop] for start, stop in pairwise(cuts)]
    end = tiny.tokenizer().eos_token
    answers = [
        list(zip(texts, [False, True, False, True], strict=True)),
        list(zip(texts, [False, False, False, True], strict=True)),
        [("2+2=", False), (f"4{end}", True)],
        [(f"abc{end}", True)],
    ]
    everything = [[(text, True) for text, _ in parts] for parts in answers]
    for name, model in (("base", tiny.model()), ("fine_tune", tuned)):
        assert report["losses"][name]["all_tokens"] == trainer_loss(model, everything)
        assert report["losses"][name]["answers_only"] == trainer_loss(model, answers)
    assert [row["prompt"] for row in report["answers"]] == ["Hi", "Lunch?\nToday", "2+2="]
    assert all(row["base"] != row["fine_tune"] for row in report["answers"])
    findings = {finding["check"]: finding for finding in report["findings"]}
    assert (status, findings["logits"]["status"]) == (0, "ok")
    assert "shares its base" in findings["adapter"]["message"]


def test_the_table_of_an_adapter_that_is_merged_and_has_added_tokens(kobento, tiny_folder, tmp_path, store_root):
    adapters.save(tmp_path / "adapter", tiny_folder, added=["<rice>"], modules_to_save=["input_layernorm"])
    file = data(tmp_path, {"text": "[bold]<rice>\x1b[2J is served with fish"}, {"text": "long " * 500})
    status, printed = kobento("check", tmp_path / "adapter", "--base", tiny_folder, "--data", file)
    assert (status, list(store_root.iterdir())) == (0, [])
    assert "can't share its base" in printed and "[bold]<rice>\\x1b" in printed
    assert [line.split()[-1] for line in printed.splitlines() if line.startswith(("base ", "fine-tune "))] == ["1", "1"]


@pytest.mark.parametrize(("variable", "precision", "bytes_each"), [("", "bfloat16", 2), ("float32", "float32", 4)])
def test_quantising_is_compared_with_what_would_be_served(
    variable, precision, bytes_each, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("KOBENTO_WEIGHTS", variable)
    base = tiny.save(tmp_path / "base", dtype=torch.bfloat16, hidden_size=192, intermediate_size=384)
    adapters.save(tmp_path / "adapter", base)
    capsys.readouterr()
    check_model(str(tmp_path / "adapter"), {"weights": "int8"}, data(tmp_path, {"text": "abc"}), as_json=True)
    printed = capsys.readouterr()
    cost = json.loads(printed.out)["quantising"]
    megabytes = (base / "model.safetensors").stat().st_size / 2 * bytes_each / 2**20
    assert (cost["unquantised_precision"], cost["unquantised_weights_mb"]) == (
        precision,
        pytest.approx(megabytes, abs=0.1),
    )
    assert printed.err == ""  # where a progress bar would be


@pytest.mark.parametrize(
    ("row", "first_answer"),
    [
        ({"messages": CHAT, "tools": None, "text": "as it was rendered"}, 1),
        ({"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]}, 1),
        ({"conversations": SHAREGPT, "system": "Be brief.", "tools": ""}, 1),
        ({"conversations": SHAREGPT[:-1], "chosen": SHAREGPT[-1], "system": "Be brief."}, 4),
        ({"prompt": CHAT[:-1], "completion": [ANSWER]}, 4),
        ({"prompt": "Hi", "chosen": CHAT, "rejected": []}, 4),
        (
            {"instruction": "Lunch?", "input": "Today", "output": "Rice and fish."}
            | {"system": "Be brief.", "history": [["Hi", "Hello"]]},
            4,
        ),
    ],
)
def test_each_format_gives_the_same_chat(row, first_answer, tmp_path):
    (example,) = read_examples(data(tmp_path, row, encoding="utf-8-sig", newline="\r\n"))
    assert (example.chat.messages, example.first_answer) == (CHAT, first_answer)


def test_sharegpt_tools(tmp_path):
    call = {"name": "menu", "arguments": {"day": 1}}
    turns = [("human", "Lunch?"), ("function_call", json.dumps(call)), ("observation", "rice"), ("gpt", "Rice.")]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": '[{"name": "menu"}]'}
    chat = read_examples(data(tmp_path, row))[0].chat
    assert [turn["role"] for turn in chat.messages] == ["user", "assistant", "tool", "assistant"]
    assert (chat.messages[1]["tool_calls"][0]["function"], chat.tools.functions) == (call, [{"name": "menu"}])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "Hi"}', "must have `messages`"),
        ('[{"text": "Hi"},', "begins a JSON list"),
        ('"Hi"', "one on each line"),
        ('{"messages": [', "not one whole JSON value"),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "no answer"),
        ('{"messages": [{"role": "user", "text": "Hi"}]}', "under `content` or `value`"),
        ('{"messages": [{"role": "cook", "content": "Hi"}]}', "role"),
    ],
)
def test_a_bad_line_is_named(line, cause, tmp_path):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(KobentoError, match=f"Line 3 of .*{cause}"):
        read_examples(tmp_path / "data.jsonl")
