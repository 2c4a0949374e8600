"""One real server with a model of each kind, through the clients that people use."""

import contextlib
import re
import subprocess
import sys

import cohere
import httpx
import numpy as np
import pytest
import yaml
from langchain_openai import OpenAIEmbeddings
from openai import BadRequestError, OpenAI
from sentence_transformers import CrossEncoder, SentenceTransformer

import kobento
from benchmarks.models import MINILM, SMOLLM2
from tests.pooling.test_models import assert_close
from tests.server.documented import assert_documented
from tests.server.process import Server, settings_file, until
from tests.server.test_guards import POOLING_PATHS, assert_no_server_error
from tests.support import DEMO, ROOT, user

KEY = "sesame-123"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What is a bento?"
DOCUMENTS = ["A dinghy is a small boat.", "A bento is a Japanese lunch in a box.", "", "Rice is often in a bento."]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The example's models, with one that doesn't exist before the classifier."""
    folder = tmp_path_factory.mktemp("retrieval")
    models = yaml.safe_load((ROOT / "examples/retrieval/models.yaml").read_text())["models"]
    models[-1]["source"] = SMOLLM2
    models[0]["prompts"] = {"query": "query: "}
    models += [{"name": "absent", "source": "/secret/absent"}]
    models += [{"name": "sentiment", "source": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}]
    with Server(folder, KOBENTO_CONFIG=settings_file(folder, models), KOBENTO_API_KEY=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def openai(served):
    return OpenAI(base_url=f"{served.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MINILM)


def test_kinds_are_shown_and_a_wrong_one_is_refused_without_a_load(served):
    def cards():
        return served.http.get("/v1/models").json()["data"]

    until(
        lambda: [card["kind"] for card in cards()] == ["embedding", "reranking", "generation", None, "classification"]
    )
    loaded = [card["loaded"] for card in cards()]
    for path, body, words in [
        ("/v1/chat/completions", {"model": "embedder", "messages": [user("a")]}, "It is an embedding model"),
        ("/v1/messages/count_tokens", {"model": "embedder", "messages": [user("a")]}, "It is an embedding model"),
        ("/generate", {"model": "reranker", "prompt": "a"}, "It is a reranker, for /v1/rerank"),
        ("/v1/embeddings", {"model": "writer", "input": "a"}, "can't embed. It is a language model"),
        ("/v1/rerank", {"model": "sentiment", "query": "a", "documents": ["b"]}, "It is a classifier"),
        ("/classify", {"model": "embedder", "input": "a"}, "can't classify"),
    ]:
        reply = served.post(path, **body)
        assert (reply.status_code, words in reply.text) == (400, True), reply.text
    assert [card["loaded"] for card in cards()] == loaded


def test_with_no_model_named_the_first_of_the_kind_answers_and_each_example_works(served):
    specification = served.http.get("/openapi.json").json()
    answered = []
    for path in (*POOLING_PATHS, "/complete"):
        schema = specification["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        schema = specification["components"]["schemas"].get(schema.get("$ref", "").rpartition("/")[2], schema)
        reply, refusal = served.post(path, **schema["example"]), httpx.post(served.url + path, json=schema["example"])
        answered.append(reply.json()["model"])
        assert refusal.status_code == 401
        assert_documented(specification, reply)
        assert_documented(specification, refusal)
    assert answered == ["embedder", "reranker", "reranker", "embedder", "reranker", "sentiment", "writer"]


def test_any_name_reaches_the_only_model_of_its_kind(served):
    for path, body, name in [
        ("/v1/embeddings", {"input": "a"}, "embedder"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "reranker"),
        ("/classify", {"input": "a"}, "sentiment"),
    ]:
        field = "results" if name == "reranker" else "data"
        guessed, named = (served.post(path, model=model, **body).json() for model in ("text-embedding-3-small", name))
        assert guessed[field] == named[field]
    # The model that can't be read may be a second language model.
    assert served.post("/v1/completions", model="gpt-4o", prompt="a").status_code == 404


def test_a_prompt_from_the_settings_file_goes_before_the_text(served, reference):
    (item,) = served.post("/v1/embeddings", input=QUERY, prompt_name="query").json()["data"]
    assert_close(item["embedding"], reference.encode(QUERY, prompt="query: "))


@pytest.mark.slow
def test_with_the_truncate_flag_langchain_ingests_long_chunks(tmp_path, reference):
    chunks = ["A bento is a lunch in a box. " * 130, "Short."]  # its splitters' default is 4,000 characters
    with Server(tmp_path, [sys.executable, "-m", "kobento", "serve", DEMO, MINILM, "--truncate"]) as server:
        embeddings = OpenAIEmbeddings(base_url=f"{server.url}/v1", api_key="none", check_embedding_ctx_length=False)
        assert_close(embeddings.embed_documents(chunks), reference.encode(chunks))
        with kobento.Client(server.url) as client:
            assert_close(client.embed(chunks), reference.encode(chunks))
            with pytest.raises(kobento.BadRequestError, match="past this model's limit"):
                client.embed(chunks, truncate=False)
        assert server.post("/v1/completions", model="gpt-4o", prompt="a", max_tokens=1).status_code == 200


def test_openais_client(served, openai, reference):
    def vectors(given, **options):
        reply = openai.embeddings.create(model="embedder", input=given, **options)
        assert [item.index for item in reply.data] == list(range(len(reply.data)))
        return [item.embedding for item in reply.data]

    ids = [served.post("/tokenize", model="embedder", prompt=text).json()["tokens"] for text in DOCUMENTS]
    assert_close(expected := vectors(DOCUMENTS), reference.encode(DOCUMENTS))
    assert vectors(DOCUMENTS, encoding_format="float") == vectors(ids) == expected
    assert vectors(DOCUMENTS[1]) == vectors(ids[1]) == expected[1:2]
    assert vectors("") == expected[2:3]
    assert_close(
        vectors(DOCUMENTS, dimensions=64), reference.encode(DOCUMENTS, truncate_dim=64, normalize_embeddings=True)
    )
    before = served.metric("kobento_prompt_tokens_total", model="embedder")
    usage = openai.embeddings.create(model="embedder", input=DOCUMENTS).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    until(lambda: served.metric("kobento_prompt_tokens_total", model="embedder") == before + usage.total_tokens)

    assert vectors(["", DOCUMENTS[1]] * 1024) == [expected[2], expected[1]] * 1024
    long = ["a", "word " * 300]
    with pytest.raises(BadRequestError, match=r"input\[1\] has 302 tokens, past this model's limit of 256"):
        vectors(long)
    for asking in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert_close(vectors(long, extra_body=asking), reference.encode(long))
    assert vectors(long[1], extra_body={"truncate_prompt_tokens": 4}) == vectors("word word")
    first, word, *_, last = ids[1]
    assert vectors([first, *[word] * 5000, last], extra_body={"truncate": True}) == vectors(
        [first, *[word] * 254, last]
    )


def test_langchain(served, reference):
    embeddings = OpenAIEmbeddings(
        model="embedder", base_url=f"{served.url}/v1", api_key=KEY, check_embedding_ctx_length=False
    )
    assert_close(embeddings.embed_documents(DOCUMENTS), reference.encode(DOCUMENTS))
    assert_close(embeddings.embed_query(QUERY), reference.encode(QUERY))


def test_coheres_clients(served):
    expected = CrossEncoder(RERANKER).rank(QUERY, DOCUMENTS, top_k=2)
    for shape, documents in [(cohere.Client, [{"text": text} for text in DOCUMENTS]), (cohere.ClientV2, DOCUMENTS)]:
        client = shape(api_key=KEY, base_url=served.url)
        results = client.rerank(model="reranker", query=QUERY, documents=documents, top_n=2).results
        assert [each.index for each in results] == [each["corpus_id"] for each in expected] == [1, 3]
        assert_close([each.relevance_score for each in results], [each["score"] for each in expected])
    cut = client.rerank(model="reranker", query=QUERY, documents=["a lunch " * 900, "a lunch"], max_tokens_per_doc=2)
    assert len({each.relevance_score for each in cut.results}) == 1


async def test_kobentos_clients(served, reference):
    with kobento.Client(served.url, KEY) as client:
        answers = (
            client.embed(DOCUMENTS),
            client.rerank(QUERY, DOCUMENTS, top_n=1),
            client.classify(["Lovely!", "Awful."]),
        )
        with pytest.raises(kobento.BadRequestError, match=r"documents\[1\] has 6\d\d tokens with the query"):
            client.rerank(QUERY, ["a", "word " * 600])
    assert_close(answers[0], reference.encode(DOCUMENTS))
    assert [(each.index, each.text) for each in answers[1]] == [(1, DOCUMENTS[1])]
    assert [each.label for each in answers[2]] == ["POSITIVE", "NEGATIVE"]
    assert np.allclose([sum(each.probs) for each in answers[2]], 1)
    async with kobento.AsyncClient(served.url, KEY) as client:
        assert await client.embed(DOCUMENTS) == answers[0]
        assert await client.rerank(QUERY, DOCUMENTS, top_n=1) == answers[1]
        assert await client.classify(["Lovely!", "Awful."]) == answers[2]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "at least one text"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "limit of 2,048"),
        (
            "/v1/embeddings",
            {"input": [[4438, 311, 743, 279]]},
            r"begin with \[101\] .*check_embedding_ctx_length=False",
        ),
        ("/v1/embeddings", {"input": [101, 4438]}, r"end with \[102\]"),
        ("/classify", {"input": [4438, 311]}, r"begin with \[101\]"),
        ("/v1/embeddings", {"input": [[101, 5, 102], [99999]]}, r"input\[1\] has a token id outside .* LangChain"),
        ("/v1/embeddings", {"input": ["a", "b" * 300_000]}, r"input\[1\] has 300,000 characters"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions must be from 1 to the model's 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "add_special_tokens": False}, "add_special_tokens"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents.0.text"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/classify", {"input": "a", "use_activation": False}, "use_activation"),
    ],
)
def test_a_bad_request_is_told_why(served, path, body, words):
    reply = served.post(path, **body)
    assert reply.status_code == 400
    assert re.search(words, reply.text), reply.text


def test_a_client_that_hangs_up_frees_its_work(served):
    body = {"input": ["word " * 250] * 2048}
    with contextlib.suppress(httpx.ReadTimeout):
        served.http.post("/v1/embeddings", json=body, timeout=2)
    until(lambda: served.metric("kobento_requests_total", model="embedder", outcome="cancelled") == 1)
    until(served.is_idle)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(served):
    assert_no_server_error(served, POOLING_PATHS, {"authorization": f"Bearer {KEY}"})


def test_the_example_answers_from_its_notes(served, monkeypatch):
    monkeypatch.setenv("KOBENTO_API_KEY", KEY)
    output = subprocess.check_output([sys.executable, ROOT / "examples/retrieval/answer.py", served.url], text=True)
    assert "Tuesday" in output.splitlines()[-1]
