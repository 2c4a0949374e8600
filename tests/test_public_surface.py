"""A program written against a release must keep working, so a line may join public_surface.txt but never leave it."""

import dataclasses
import inspect

import typer

import kobento
from kobento import cli
from kobento.engine.specs import ModelSpec
from kobento.server.app import app
from kobento.service import Kobento
from tests.support import ROOT
from tests.test_settings import variables


def is_our_function(member):
    return inspect.isfunction(member) and member.__module__.startswith("kobento")


def surface():
    specification = app.openapi()
    for path, methods in specification["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
        if body := methods.get("post", {}).get("requestBody"):
            schema = specification["components"]["schemas"][
                body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            ]
            yield from (f"field {path} {name}" for name in schema["properties"])
    for name, method in Kobento.apis.items():
        yield f"method {name}"
        yield from (f"argument {name} {field}" for field in method.input_spec.model_fields)
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield f"command {name}"
        yield from (f"flag {name} {flag}" for parameter in command.params for flag in parameter.opts if flag[0] == "-")
    yield from (f"variable {name}" for name in variables())
    yield from (f"key {field.name}" for field in dataclasses.fields(ModelSpec))
    for name in kobento.__all__:
        yield f"class {name}"
        members = inspect.getmembers(getattr(kobento, name), is_our_function)
        yield from (f"function {name}.{member}" for member, _ in members if not member.startswith("_"))


def test_the_public_surface_is_the_recorded_one():
    assert set(surface()) == set((ROOT / "tests" / "public_surface.txt").read_text().splitlines())
