"""The tests run beside their own tools, but a server has only what `make install` gives it."""

import ast
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu_check
from tests.support import ROOT

NOT_INSTALLED = {"kobento", "compression", "triton"}  # our own, Python 3.14's, and a part of torch's CUDA build


def installed_for_serving():
    """The names of the packages that Kobento depends on, directly or not."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return with_their_requirements(dependencies)


def with_their_requirements(dependencies):
    waiting, seen = [(Requirement(line), "") for line in dependencies], set()
    while waiting:
        requirement, parents_extra = waiting.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": parents_extra}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += [(Requirement(line), extra) for line in metadata.requires(name) or ()]
    return {name for name, _ in seen}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_package_imports_none_of_the_test_tools():
    files = [file for folder in ("kobento", "runners", "converters") for file in (ROOT / folder).rglob("*.py")]
    modules = {module for file in files for module in imported_by(file)} - sys.stdlib_module_names - NOT_INSTALLED
    packages, installed = metadata.packages_distributions(), installed_for_serving()
    assert "h5py" in modules and not installed & {"hdf5plugin", "pytest"}
    assert [module for module in modules if not installed & set(map(canonicalize_name, packages[module]))] == []


@pytest.mark.parametrize(("target", "takes_tools"), [("serve", False), ("test", True), ("lint", True)])
def test_make_installs_the_test_tools_only_for_the_targets_that_use_them(target, takes_tools):
    command = ["make", "--dry-run", "--always-make", target]
    commands = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert (commands.count("pip install"), "[dev]" in commands) == (1, takes_tools)


@pytest.mark.slow
def test_the_gpu_check_imports_only_what_it_asks_for():
    pytest.importorskip("triton", reason="Triton is for Linux only")
    asked_for = with_their_requirements([*gpu_check.OF_THE_HOST, *gpu_check.WHEELS])
    assert asked_for >= set(gpu_check.THEIR_REQUIREMENTS)
    absent = [
        module
        for module, packages in metadata.packages_distributions().items()
        if not (asked_for | {"kobento"}) & set(map(canonicalize_name, packages))
    ]
    absent = set(absent) - sys.stdlib_module_names - {"benchmarks", "tests"}
    assert {"bentoml", "h5py", "hypothesis"} <= absent
    modules = [f"tests.gpu.{file.stem}" for file in (ROOT / "tests" / "gpu").glob("test_*.py")]
    modules += ["benchmarks.models", "tests.adapters", "tests.shared_child", "kobento.runners.native.compiler"]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_the_gpu_check_goes_by_the_version_that_comes_first_on_the_path(tmp_path, monkeypatch):
    """Wheels that are brought to a machine lie in a folder before its own packages."""

    def bring(version):
        folder = tmp_path / version / f"transformers-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: transformers\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)
        return [name for name in gpu_check.missing_packages() if name.startswith("transformers")]

    assert bring("5.17.0") == ["transformers 5.27.x"]
    assert bring("5.27.1") == []
    assert "transformers==5.27.1" in gpu_check.wheels_to_bring()
