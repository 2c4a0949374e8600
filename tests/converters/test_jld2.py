"""Checkpoints that real Flux.jl wrote, against the logits that it computed from them."""

import json
import random
import re
import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from kobento.converters.conversion import ImportOptions
from kobento.converters.jld2_filters import values_of
from kobento.converters.juliagpt import convert
from kobento.converters.vocabulary import BUILT_IN
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Request
from kobento.errors import ModelError
from kobento.runners.selection import parity
from tests.converters.rewrite import read_tree, write_tree
from tests.support import CHECKPOINTS, DEMO, ask, drain, load, run

WITH_LOGITS = sorted(file.parent.name for file in CHECKPOINTS.glob("*/expected.json"))


def checkpoint(name):
    return DEMO if name == "philosopher" else CHECKPOINTS / name / "best_model.jld2"


def assert_equals_flux(folder, name):
    model, expected = load(folder), json.loads((CHECKPOINTS / name / "expected.json").read_text())
    hf_model = AutoModelForCausalLM.from_pretrained(folder)
    side_file = folder / "head_bias.safetensors"
    bias = load_file(side_file)["bias"] if side_file.exists() else 0
    assert (model.selected.runner.name, model.inputs.context) == ("fused", expected["block_size"])
    for case in expected["cases"]:
        window = case["prompt_ids"][-model.inputs.context :]
        np.testing.assert_allclose(parity.runner_logits(model.selected.runner, window, 1)[0], case["logits"], atol=1e-4)
        plain = hf_model(torch.tensor([window])).logits[0, -1].detach().numpy() + bias
        np.testing.assert_allclose(plain, case["logits"], atol=1e-4)
    model.core.forget_prefixes()  # the lines above wrote to blocks behind the scheduler's back

    prompts = [case["prompt_ids"] for case in expected["cases"]]
    job = model.inputs.prepare(Request(prompts=prompts, options={"temperature": 0, "repetition_penalty": 1}))
    choices = list(job.unfinished)
    for choice in choices:
        choice.max_tokens = model.inputs.context + 8  # past what a request is clamped to
    model.core.add(job)
    drain(model)
    assert [choice.generated for choice in choices] == [case["greedy_ids"] for case in expected["cases"]]


@pytest.mark.parametrize("name", WITH_LOGITS)
def test_logits_and_greedy_text_equal_flux(name, imported):
    folder, printed = imported(checkpoint(name))
    assert_equals_flux(folder, name)
    assert "Warning" not in printed
    assert ("inexact" in printed) == (name == "dense-bias")


@pytest.mark.parametrize(
    ("key", "how"),
    [
        ("model", {"by_reference": True}),
        ("model_state", {"dtype": np.float64}),
        ("model_state", {"shuffle": True, "compression": "gzip"}),
        ("run/best", {"shuffle": True, **hdf5plugin.Zstd()}),
    ],
)
def test_other_ways_to_store_the_same_model(key, how, imported, tmp_path):
    tree = read_tree(checkpoint("upstream"))
    tree["drop"]["active"] = h5py.Empty("u1")
    assert_equals_flux(imported(write_tree(tmp_path / "m.jld2", {key: tree}, **how))[0], "upstream")


@pytest.mark.parametrize("compression", [hdf5plugin.Zstd(), hdf5plugin.BZip2()], ids=["zstd", "bzip2"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f8", "<i8,<f4"])
def test_compressed_arrays_come_back_as_the_plugin_wrote_them(compression, shuffle, dtype, tmp_path):
    values = np.random.default_rng(0).normal(scale=100, size=(37, 12, 3)).astype(dtype)
    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        for chunks in (values.shape, (16, 5, 2)):
            dataset = file.create_dataset(str(chunks), data=values, chunks=chunks, shuffle=shuffle, **compression)
            np.testing.assert_array_equal(values_of(dataset), values, strict=True)


def test_a_chunk_that_skipped_its_filter_is_read_and_one_that_holds_too_much_is_not(tmp_path):
    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        large = file.create_dataset("large", data=np.zeros(1000, "f4"), chunks=(1000,), **hdf5plugin.Zstd())
        small = file.create_dataset("small", (4,), "f4", chunks=(4,), shuffle=True, **hdf5plugin.Zstd())
        small.id.write_direct_chunk((0,), large.id.read_direct_chunk((0,))[1])
        with pytest.raises(ValueError, match="not of its declared size"):
            values_of(small)
        plain = file.create_dataset("plain", (4,), "f4", chunks=(4,), shuffle=True, **hdf5plugin.Zstd())
        plain.id.write_direct_chunk((0,), np.arange(4, dtype="f4").tobytes(), filter_mask=0b11)
    with h5py.File(tmp_path / "arrays.h5") as file:
        assert values_of(file["plain"]).tolist() == [0, 1, 2, 3]


def test_another_compression_is_named(refused, tmp_path):
    file = write_tree(tmp_path / "m.jld2", {"model_state": read_tree(checkpoint("upstream"))}, **hdf5plugin.LZ4())
    assert re.search(r"filter 32004 .*lz4.* Save it with zstd", refused(file))


def test_what_the_file_cannot_tell_is_printed_and_is_an_option(imported):
    _, printed = imported(checkpoint("upstream"))
    assert "Activation: gelu" in printed
    assert "LayerNorm epsilon: squared, 1e-10" in printed
    folder, _ = imported(checkpoint("upstream"), "--activation", "relu", "--layernorm-epsilon", "plain")
    config = json.loads((folder / "config.json").read_text())
    assert (config["activation_function"], config["layer_norm_epsilon"]) == ("relu", pytest.approx(1e-5))


def test_a_llama_needs_its_rope_base_and_context(imported, refused, tmp_path):
    bare = write_tree(tmp_path / "m.jld2", {"model_state": read_tree(checkpoint("llama-v2"))})
    shutil.copy(CHECKPOINTS / "llama-v2" / "tokenizer.json", tmp_path)
    assert "--rope-base" in refused(bare)
    assert "--context" in refused(bare, "--rope-base", 10000)
    assert_equals_flux(imported(bare, "--rope-base", 10000, "--context", 16)[0], "llama-v2")
    assert "RoPE base: 10000 (from the file" in imported(checkpoint("llama-v2"))[1]


def test_a_tensor_that_is_not_used_is_reported(imported, kobento, tmp_path):
    tree = read_tree(checkpoint("upstream"))
    tree["blocks"]["layers"]["2"]["attn"]["q_norm"] = {"weight": np.ones(4)}
    _, printed = imported(write_tree(tmp_path / "m.jld2", {"model_state": tree}))
    assert "not used: model_state.blocks.layers.2.attn.q_norm.weight" in printed
    assert kobento("check", "bento:m")[0] == 1


def test_of_several_models_one_must_be_chosen(imported, refused, tmp_path):
    trees = {"last": read_tree(checkpoint("dense-bias")), "best": read_tree(checkpoint("upstream"))}
    assert "--key" in refused(write_tree(tmp_path / "m.jld2", trees))
    assert_equals_flux(imported(tmp_path / "m.jld2", "--key", "best")[0], "upstream")


@pytest.fixture
def alone(tmp_path):
    (tmp_path / "mon modèle").mkdir()
    return shutil.copy(checkpoint("upstream"), tmp_path / "mon modèle" / "é.jld2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_vocabulary_in_any_script_as_people_save_it(encoding, alone, imported):
    russian = [" ", "\n", "🦩", *map(chr, range(0x430, 0x430 + 35))]
    alone.with_name("vocab.json").write_text(
        json.dumps(russian, indent=1, ensure_ascii=False), encoding, newline="\r\n"
    )
    folder, _ = imported(alone)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.encode("Аб x🦩\n") == [3, 4, 0, 2, 1]
    assert tokenizer.decode(list(range(38))) == "".join(russian)


def test_the_built_in_vocabulary_and_capitals(alone, imported, tmp_path):
    assert load(imported(alone)[0]).inputs.prompter.encode(ask(" Ab€ ")) == [BUILT_IN.index("a"), BUILT_IN.index("b")]
    (tmp_path / "other.json").write_text(json.dumps(["A", *BUILT_IN[1:]]))
    assert load(imported(alone, "--vocab", tmp_path / "other.json")[0]).inputs.prompter.encode(ask("Aa")) == [0, 12]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (json.dumps(list("abc")), "has 3 entries, but the model has 38"),
        (json.dumps(["a"] * 38), "more than once"),
        (json.dumps(["<bos>", *BUILT_IN[1:]]), "not a single character"),
        (json.dumps({"a": 1}), "JSON list"),
        ("[", "not JSON"),
    ],
)
def test_a_wrong_vocabulary_is_refused(content, reason, alone, refused):
    alone.with_name("vocab.json").write_text(content)
    assert reason in refused(alone)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (DEMO.read_bytes()[:100_000], "cut off"),
        (DEMO.read_bytes()[:20], "cut off"),
        (b"", "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"<!doctype html>", "not a JLD2 file"),
        (b"GGUF\3\0\0\0", "cut off"),
        (checkpoint("mlp").read_bytes(), "no GPT"),
        (checkpoint("nan").read_bytes(), "model_state.blocks.layers.2.attn.proj.weight holds NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_refused(content, reason, refused, tmp_path):
    (tmp_path / "m.jld2").write_bytes(content)
    assert reason in refused(tmp_path / "m.jld2")


def declared(*shape):
    return lambda file, name: file.create_dataset(name, shape, "f4", chunks=True)


def cycle(file, name):
    dataset = file.create_dataset(name, (1,), h5py.ref_dtype)
    dataset[0] = dataset.ref
    return dataset


@pytest.mark.parametrize(
    ("weight", "reason"),
    [
        (declared(2**31, 12), "past the limit of 1,048,576"),
        (declared(2**20, 2**20), "parameters, past the limit"),
        (declared(2**20, 12), "not stored at its declared size"),
        (cycle, "nests deeper than the limit"),
        (lambda file, name: file.create_dataset(name, (2**40,), h5py.ref_dtype, chunks=True), "for a struct"),
        (lambda file, name: file.create_dataset(name, (16, 12), "f4", external=[("other", 0, 768)]), "another file"),
        (lambda file, name: file.create_dataset(name, data=np.ones((16, 12), int)), "not Float16"),
        (np.ones((16, 13)), "is 13 x 16, but the model's other tensors need 12 x n"),
    ],
)
def test_sizes_and_nesting_past_the_limits_are_refused(weight, reason, refused, tmp_path):
    tree = read_tree(checkpoint("upstream"))
    tree["wpe"]["weight"] = weight
    assert reason in refused(write_tree(tmp_path / "m.jld2", {"model_state": tree}))


@pytest.mark.parametrize("name", ["state-only", "deflate", "zstd", "twelve-layers", "llama-v2"])
def test_a_mangled_file_is_a_model_or_a_refusal(name, tmp_path):
    rng, original, outcomes = random.Random(name), checkpoint(name).read_bytes(), set()
    options = ImportOptions(vocab=next((CHECKPOINTS / name).glob("[vt]*.json")))
    for attempt in range(60):
        mangled = bytearray(original[: rng.randrange(len(original))] if attempt % 6 == 0 else original)
        for _ in range(rng.choice([1, 1, 3, 20])):
            mangled[rng.randrange(len(mangled))] ^= 1 << rng.randrange(8)
        (tmp_path / "m.jld2").write_bytes(mangled)
        try:
            convert(tmp_path / "m.jld2", options, tmp_path)
            outcomes.add("model")
        except ModelError:
            outcomes.add("refusal")
    assert outcomes == {"model", "refusal"}


def test_the_prompt_rule_and_the_clamps(imported):
    model = load(imported(DEMO)[0])
    job = model.inputs.prepare(
        ask("€" + "Ab" * 100, max_tokens=10**9, temperature=-5, top_k=999, repetition_penalty=9, n=50)
    )
    sampling = job.sampling
    assert (sampling.max_tokens, sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (
        128,
        0.01,
        38,
        3,
    )
    assert (sampling.n, job.usage.prompt_tokens, len(job.unfinished[0].sequence.tokens)) == (4, 200, 128)
    sampling = model.inputs.prepare(ask("a", max_tokens=0, temperature=0, top_k=0, repetition_penalty=0, n=0)).sampling
    assert (sampling.max_tokens, sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (128, 0, 20, 1.3)
    assert model.inputs.prompter.encode(ask("€")) == [0]
    assert run(model, ask("a", max_tokens=3))[0][-2].finish_reason == "length"
    for blank in (ask(" \n"), Request([])):
        with pytest.raises(InvalidRequest, match=r"^No content in messages$"):
            model.inputs.prepare(blank)


def test_other_entries_may_be_of_any_size(imported, tmp_path):
    file = write_tree(tmp_path / "m.jld2", {"model_state": read_tree(checkpoint("upstream"))})
    with h5py.File(file, "r+") as entries:
        entries.create_dataset("losses", (200_000,), h5py.ref_dtype)
        entries["corpus"] = np.bytes_(b"a" * 20_000_000)
    assert_equals_flux(imported(file)[0], "upstream")


def test_a_damaged_string_heap_is_refused_and_does_not_hang(refused, tmp_path):
    content = bytearray(checkpoint("llama-v2").read_bytes())
    first_object = content.index(b"GCOL") + 16
    content[first_object : first_object + 16] = bytes(16)
    (tmp_path / "m.jld2").write_bytes(content)
    assert "is damaged" in refused(tmp_path / "m.jld2")
