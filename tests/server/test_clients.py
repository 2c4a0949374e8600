"""The API methods, through BentoML's generated clients, Kobento's own, the examples and the README."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import bentoml
import httpx
import pytest
from bentoml.exceptions import BentoMLException

import kobento
from benchmarks.servers import free_port
from kobento.client import Options
from kobento.replies import Completion
from tests.server.conftest import KEY
from tests.server.test_openai import Pet
from tests.support import ROOT, user

SAME = {"seed": 3, "max_tokens": 10, "temperature": 1, "top_p": 0.9, "stop": ["zzz"]}
KOBENTO = Path(sys.executable).with_name("kobento")


async def joined(stream):
    return "".join([text async for text in stream])


def test_the_generated_sync_client(server):
    with bentoml.SyncHTTPClient(server.url) as client:
        pieces, reply = list(client.generate("Hi there", **SAME)), client.complete("Hi there", **SAME)
        assert "".join(pieces) == "".join(client.chat([user("Hi there")], **SAME)) == reply["text"]
        assert len(pieces) > 1
        assert client.complete(messages=[user("Hi there")], **SAME)["usage"]["completion_tokens"] == 10
        assert client.list_models()[0]["id"] == "smollm2"
        with pytest.raises(BentoMLException, match="temperature must be"):
            list(client.generate("Hi", temperature=5))


async def test_the_generated_async_client(server):
    async with bentoml.AsyncHTTPClient(server.url) as client:
        whole = (await client.complete("Hi there", **SAME))["text"]
        assert await joined(client.generate("Hi there", **SAME)) == whole
        assert await joined(client.chat([user("Hi there")], **SAME)) == whole
        assert len(await client.list_models()) == 3


async def test_a_failure_in_mid_stream_is_an_error_in_every_client(five):
    received = []
    with bentoml.SyncHTTPClient(five.url) as client, pytest.raises(httpx.RemoteProtocolError):
        received.extend(client.generate("FAIL"))
    assert len("".join(received)) == 10
    with pytest.raises(kobento.IncompleteAnswerError):
        list(kobento.Client(five.url).chat([user("FAIL")]))
    async with kobento.AsyncClient(five.url) as client:
        with pytest.raises(kobento.IncompleteAnswerError):
            await joined(client.generate("FAIL"))
        with pytest.raises(kobento.KobentoError, match="Generation failed"):
            await client.complete("FAIL")
        assert (await client.complete("fine", max_tokens=2, ignore_eos=True)).finish_reason == "length"


async def test_the_typed_clients(server):
    with kobento.Client(server.url) as client:
        reply = client.complete("Hi there", **SAME)
        assert (
            "".join(client.generate("Hi there", **SAME))
            == "".join(client.chat([user("Hi there")], **SAME))
            == reply.text
        )
        assert isinstance(client.parse(Pet, "Invent a pet."), Pet)
        assert client.complete("Pick", choices=["a", "b"]).text in "ab"
        with pytest.raises(kobento.IncompleteAnswerError):
            client.parse(Pet, "Invent a pet.", max_tokens=2)
    async with kobento.AsyncClient(server.url) as client:
        assert await joined(client.chat([user("Hi there")], **SAME)) == reply.text
        assert isinstance(await client.parse(Pet, [user("Invent a pet.")]), Pet)
        assert (await client.list_models())[0].runner == "fused"


async def test_clear_exceptions(server, guarded, monkeypatch):
    with pytest.raises(kobento.BadRequestError, match=r"^max_tokens: "):
        kobento.Client(server.url).complete("Hi", max_tokens="many")
    with pytest.raises(kobento.ModelNotFoundError, match="This server has"):
        list(kobento.Client(server.url).generate("Hi", model="other"))
    with pytest.raises(kobento.UnreachableError):
        await kobento.AsyncClient(f"http://127.0.0.1:{free_port()}").list_models()
    with pytest.raises(kobento.AuthenticationError):
        kobento.Client(guarded.url, api_key="wrong").list_models()
    monkeypatch.setenv("KOBENTO_API_KEY", f"{KEY}\n")  # as a secrets file has it
    assert kobento.Client(guarded.url).list_models()[0].id == "demo"


def test_the_typed_clients_have_not_drifted_from_the_schema(server):
    routes = {route["name"]: route for route in server.http.get("/schema.json").json()["routes"]}
    for client in (kobento.Client, kobento.AsyncClient):
        methods = {name for name, _ in inspect.getmembers(client, inspect.isfunction) if not name.startswith("_")}
        assert methods == {*routes, "parse", "close"}
    kinds = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "array": "list", "object": "dict"}
    for name in ("generate", "chat", "complete"):
        fields = routes[name]["input"]["properties"]
        assert fields.keys() - {"prompt", "messages"} == Options.__annotations__.keys()
        assert all(field["description"] for field in fields.values())
        assert all(str(hint).startswith(kinds[fields[key]["type"]]) for key, hint in Options.__annotations__.items())
    assert routes["complete"]["output"]["properties"].keys() == Completion.model_fields.keys()


def test_the_client_and_the_help_do_not_import_torch():
    script = "import sys, kobento.cli; kobento.Client, kobento.AsyncClient; sys.argv[1:] = ['--help']\n"
    script += "try: kobento.cli.main()\nfinally: print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-1] == "False"
    assert subprocess.check_output([KOBENTO, "--version"], text=True) == f"kobento {kobento.__version__}\n"


def test_the_terminal_chat_remembers_its_history(server):
    command = [KOBENTO, "chat", "--url", server.url, "--temperature", "0", "--max-tokens", "20"]
    done = subprocess.run(
        command, input="My name is Ada.\nWhat is my name?\n", text=True, capture_output=True, check=True
    )
    assert "Ada" in done.stdout.splitlines()[-1]


@pytest.mark.parametrize("file", sorted((ROOT / "examples" / "clients").glob("*.*")), ids=lambda file: file.name)
@pytest.mark.slow
def test_the_examples_run(file, server):
    output = subprocess.check_output(["sh" if file.suffix == ".sh" else sys.executable, file, server.url], text=True)
    assert re.search("bento|Paris", output, re.IGNORECASE)


@pytest.mark.slow
def test_the_readmes_requests_run(server):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    requests = [(language, code) for language, code in blocks if "127.0.0.1:3000" in code]
    assert len(requests) >= 2
    for language, code in requests:
        command = [
            "sh" if language == "sh" else sys.executable,
            "-c",
            code.replace("http://127.0.0.1:3000", server.url),
        ]
        output = subprocess.check_output(command, text=True)
        assert output.strip()
        assert '"error"' not in output
