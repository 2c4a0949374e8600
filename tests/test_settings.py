import re

import pytest

from kobento.errors import SettingsError
from kobento.models_file import read_models
from kobento.settings import Settings, read_settings
from tests.support import DEMO, ROOT


def test_the_shipped_models():
    assert [(spec.name, spec.source) for spec in read_settings().models()] == [
        ("smollm2", "HuggingFaceTB/SmolLM2-360M-Instruct"),
        ("juliagpt-demo", str(DEMO)),
        ("juliagpt-philosophy", "LisaMegaWatts/JuliaGPT"),
    ]


@pytest.mark.parametrize(
    ("variable", "value", "name", "source"),
    [
        ("MODEL_ID", "owner/model@v2", "owner/model", "owner/model@v2"),
        ("MODEL_ID", "demo/best_model.jld2", "demo", str(DEMO)),
        ("MODEL_ID", "bento:mine:abc", "mine", "bento:mine:abc"),
        ("HF_REPO", "owner/julia", "juliagpt-philosophy", "owner/julia"),
    ],
)
def test_one_model_from_the_environment(variable, value, name, source, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv(variable, value)
    assert [(spec.name, spec.source) for spec in read_settings().models()] == [(name, source)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    (tmp_path / "mes modèles" / "a").mkdir(parents=True)
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    text = """models:
  - {name: 135, source: mes modèles/a, chat_template: chat.jinja, defaults: {temperature: "0.5", stop: [x]}}
  - {name: b, source: ~/b.jld2}
  - {name: c, source: ../c}
  - {name: d, source: owner/d}
"""
    (tmp_path / "m.yaml").write_text(text, encoding, newline="\r\n")
    first, *_ = specs = read_models(tmp_path / "m.yaml")
    sources = [str(tmp_path / "mes modèles" / "a"), "/home/someone/b.jld2", str(tmp_path.parent / "c"), "owner/d"]
    assert [spec.source for spec in specs] == sources
    assert (first.name, first.chat_template, first.defaults) == (
        "135",
        "{{ messages }}",
        {"temperature": 0.5, "stop": ("x",)},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [{name: a, sorce: b}]", "models[0].sorce: unknown key 'sorce'. Did you mean 'source'?"),
        ("models: [{name: a, source: b, max_model_len: 9}]", "unknown key 'max_model_len'. Did you mean 'context'?"),
        ("models: [{name: a, source: b, dtype: half}]", "Did you mean 'weights'?"),
        ("models: [{name: a, model: b}]", "Did you mean 'source'?"),
        ("models: [{name: a, source: b, num_predict: 9}]", "Did you mean 'max_tokens', under `defaults:`?"),
        ("models: [{name: a, source: b, defaults: {repeat_penalty: 1}}]", "Did you mean 'repetition_penalty'?"),
        ("max-model-len: 9", "Did you mean 'context', in an entry of `models:`?"),
        ("modles: []", "Did you mean 'models'?"),
        ("models: [{name: a, source: b, defaults: {temprature: 1}}]", "Did you mean 'temperature'?"),
        ("models: [{name: a, source: b, defaults: {temperature: 3}}]", "temperature must be from 0"),
        ("models: [{name: a, source: b, routes: [/generat]}]", "Did you mean '/generate'?"),
        ("models: [{name: a, source: b, weights: fp8}]", "models[0].weights"),
        ("models: [{name: a, source: b, chat_template: absent.jinja}]", "absent.jinja can't be read"),
        ("models: [{name: a}]", "models[0].source: Field required"),
        ("models: [{name: a, source: b}, {name: c, source: d, aliases: [a]}]", "both have 'a'"),
        ("models:\n  - name: a\n    source: b\n    name: c\n", "line 4: the key 'name' is repeated"),
        ("models:\n\t- name: a", "line 2"),
        ("models: []", "at least 1 item"),
        ("", "must have a `models:` list"),
    ],
)
def test_a_mistake_is_named(text, message, tmp_path):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(SettingsError, match=re.escape(message)):
        read_models(tmp_path / "m.yaml")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("KOBENTO_WEIGHTS", "fp8"),
        ("CPU_THREADS", "0"),
        ("KOBENTO_GPUS", "x"),
        ("KOBENTO_SOURCES", "a"),
        ("KOBENTO_OVERRIDES", "a"),
    ],
)
def test_a_bad_variable_is_named(variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingsError, match=f"^{variable}: "):
        read_settings()


@pytest.mark.parametrize("file", sorted((ROOT / "examples" / "settings").iterdir()), ids=lambda file: file.name)
def test_the_examples_are_valid(file):
    assert read_models(file)


def variables():
    return sorted(field.validation_alias or f"KOBENTO_{name.upper()}" for name, field in Settings.model_fields.items())


def test_every_setting_is_documented():
    from kobento.engine.specs import ModelSpec

    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [name for name in (*variables(), *ModelSpec.__annotations__) if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize(("given", "key"), [("", None), ("secret\n", "secret"), (" secret\r\n", "secret")])
def test_a_key_is_read_without_the_whitespace_round_it(given, key, monkeypatch):
    monkeypatch.setenv("KOBENTO_API_KEY", given)
    read = read_settings().api_key
    assert (read and read.get_secret_value()) == key
