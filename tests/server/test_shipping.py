"""Kobento outside its checkout: a wheel, a git install and a Bento."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from kobento.image import BuildArguments
from tests import tiny
from tests.server.process import BENTOML_SERVE, Server, settings_file
from tests.server.test_clients import KOBENTO
from tests.support import CHECKPOINTS, DEMO, ROOT

pytestmark = pytest.mark.slow

BENTOML = BENTOML_SERVE[:-1]


def call(*command, cwd, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = shutil.copytree(
        ROOT, tmp_path_factory.mktemp("clone") / "kobento", symlinks=True, ignore=shutil.ignore_patterns(".*")
    )
    shutil.copy(ROOT / ".gitignore", folder)
    for command in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "All"],
    ):
        call("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_package_works_beside_a_users_own_service(way, checkout, tmp_path):
    """The new venv borrows this one's dependencies, but not its editable Kobento."""
    package, python = f"git+file://{checkout}", tmp_path / "venv/bin/python"
    if way == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", checkout, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    call(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package, cwd=tmp_path)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert {entry.name.partition("-")[0] for entry in packages.iterdir()} == {"kobento"}
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    mine = {"service.py": "mine = True", "settings.py": "mine = True", "bentofile.yaml": "service: service:Mine"}
    mine |= {f"{name}.py": "raise SystemExit('not for Kobento')" for name in ("api", "engine", "image", "runners")}
    for name, content in mine.items():
        (tmp_path / name).write_text(content)
    shutil.copy(DEMO, tmp_path / "model.jld2")
    script = "import sys; path = list(sys.path); import service, kobento, kobento.service, settings\n"
    script += (
        "print(len(kobento.LLM('model.jld2').generate('the', max_tokens=9)[0].text), service.mine, settings.mine)\n"
    )
    script += "print(sys.path == path, kobento.__file__.startswith(sys.prefix))"
    assert call(python, "-c", script, cwd=tmp_path).split() == ["9", "True", "True", "True", "True"]

    by_bentoml = [python, *BENTOML_SERVE[1:], "kobento.service:Kobento"]
    for command in ([python.with_name("kobento"), "serve", "model.jld2"], by_bentoml):
        with Server(tmp_path, command, cwd=tmp_path, MODEL_ID="model.jld2") as server:
            assert len(server.post("/generate", prompt="the", max_tokens=9).text) == 9
    assert "Built kobento:" in call(
        python.with_name("kobento"), "build", "model.jld2", cwd=tmp_path, BENTOML_HOME=tmp_path / "home"
    )


def test_bentoml_builds_a_bare_checkout(checkout, tmp_path):
    call(*BENTOML, "build", "--arg", "torch=https://index.example/cpu", cwd=checkout, BENTOML_HOME=tmp_path)
    (bento,) = tmp_path.glob("bentos/kobento/*/")
    assert (bento / "src/demo/best_model.jld2").exists()
    assert not (bento / "src/tests").exists()
    requirements = (bento / "env/python/requirements.txt").read_text()
    assert "--find-links https://index.example/cpu/torch/" in requirements
    assert re.search(r"^transformers==", requirements, re.MULTILINE)
    script = "import kobento.service, kobento.runners.base as b; print(kobento.service.__file__, b.__file__)"
    assert call(sys.executable, "-c", script, cwd=bento / "src").split() == [
        str(bento / "src" / name) for name in ("service.py", "runners/base.py")
    ]
    assert "USER bentoml" in (bento / "env/docker/Dockerfile").read_text()


def test_a_bento_serves_the_versions_and_settings_it_was_built_with(tmp_path):
    home, secrets = tmp_path / "home", {"HF_TOKEN": "hf_not_for_the_bento", "KOBENTO_API_KEY": "nor_is_this"}
    models = [
        {"name": "julia", "source": str(DEMO), "defaults": {"max_tokens": 7, "stop": ["§"]}},
        {"name": "tiny", "source": str(tiny.save(tmp_path / "tiny"))},
        {"name": "absent", "source": "./absent.jld2"},
    ]
    settings_file(tmp_path, models)
    (tmp_path / ".env").write_text(secrets["HF_TOKEN"])
    assert "Warning: absent is left out" in call(KOBENTO, "build", cwd=tmp_path, BENTOML_HOME=home, **secrets)
    stored = [file.read_bytes() for file in home.rglob("*") if file.is_file()]
    assert not any(secret.encode() in content for secret in secrets.values() for content in stored)
    with pytest.raises(AssertionError, match=r"The Bento kobento:.* needs tiny:"):
        call(KOBENTO, "rm", "tiny", cwd=tmp_path, BENTOML_HOME=home)
    call(KOBENTO, "import", CHECKPOINTS / "upstream", "--name", "julia", cwd=tmp_path, BENTOML_HOME=home)
    shutil.rmtree(tmp_path / "tiny")
    call(*BENTOML, "export", "kobento:latest", "exported.bento", cwd=tmp_path, BENTOML_HOME=home)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    call(*BENTOML, "import", "exported.bento", cwd=tmp_path, BENTOML_HOME=elsewhere / "home")

    # As in a Bento of another release, its service needs a module that only its own copy of the package has.
    for source in tmp_path.glob("**/bentos/kobento/*/src"):
        (source / "kobento/only_in_the_bento.py").touch()
        with (source / "service.py").open("a") as service:
            service.write("\nimport kobento.only_in_the_bento\n")
    tags = {tmp_path: "kobento:latest", elsewhere: f"kobento:{source.parent.name}"}

    for folder, tag in tags.items():
        with Server(folder, [*BENTOML_SERVE, tag], cwd=elsewhere, HF_HUB_OFFLINE=1) as server:
            assert len(server.post("/generate", prompt="the").text) == 7
            assert server.post("/complete", prompt="a", model="tiny", max_tokens=1).status_code == 200
            cards = server.http.get("/v1/models").json()["data"]
            assert [(card["id"], card["max_model_len"]) for card in cards] == [("julia", 128), ("tiny", 640)]


@pytest.mark.parametrize(
    ("torch", "words"),
    [
        ("https://index.example/cpu/", "--find-links 'https://index.example/cpu/torch/'"),
        ("my torch.whl", "'my torch.whl'"),
    ],
)
def test_make_install_takes_torchs_source_as_the_image_does(torch, words, checkout):
    assert f"--constraint constraints.txt {words} " in call("make", "-n", "install", f"TORCH={torch}", cwd=checkout)


def test_the_flavours():
    assert "gcc" in str(BuildArguments().image().commands)
    assert "./wheels/torch.whl" in BuildArguments(torch="torch.whl").image().python_requirements
    for arguments, reason in (
        ({"flavour": "cpu"}, "CPU build"),
        ({"torch": "https://me:pw@index.example"}, "password"),
    ):
        with pytest.raises(ValueError, match=reason):
            BuildArguments(**arguments)


def test_the_bentofile_and_pyproject_agree():
    project, bentofile = (
        tomllib.loads((ROOT / "pyproject.toml").read_text()),
        yaml.safe_load((ROOT / "bentofile.yaml").read_text()),
    )
    pins = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#"]
    for pin, wanted in zip(pins, map(Requirement, project["project"]["dependencies"]), strict=True):
        (exact,) = pin.specifier
        assert (pin.name, pin.marker, exact.operator) == (wanted.name, wanted.marker, "==")
        assert exact.version in wanted.specifier
        assert {bound.operator for bound in wanted.specifier} == {">=", "<"}
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    in_wheel = {*wheel["only-include"], *wheel["force-include"]}
    assert {name.strip("/") for name in bentofile["include"]} ^ in_wheel == {"wheels", "prepared", "bentofile.yaml"}
