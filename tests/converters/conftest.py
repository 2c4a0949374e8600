import logging

import pytest
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.models import ModelStore


@pytest.fixture(autouse=True)
def store_root(tmp_path_factory, monkeypatch):
    """An empty model store for each test, which BentoML's own calls see too."""
    root, usual = tmp_path_factory.mktemp("home") / "models", BentoMLContainer.model_store.get()
    root.mkdir()
    monkeypatch.setenv("BENTOML_HOME", str(root.parent))
    BentoMLContainer.model_store.set(ModelStore(root))
    yield root
    BentoMLContainer.model_store.set(usual)


@pytest.fixture
def kobento(capsys, monkeypatch):
    """Runs the command line in this process. Returns its exit status and all that it printed."""
    from kobento.cli import main

    monkeypatch.setattr(logging.getLogger("kobento"), "handlers", [])

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["kobento", *map(str, arguments)])
        monkeypatch.setenv("KOBENTO_CONFIG", "")
        with pytest.raises(SystemExit) as stopped:
            main()
        code, printed = stopped.value.code, capsys.readouterr().out
        return (1, printed + code) if isinstance(code, str) else (code, printed)

    return run


@pytest.fixture
def refused(kobento, store_root):
    """Imports, expects a refusal that leaves the store empty, and returns the message."""

    def run(*arguments):
        status, message = kobento("import", *arguments, "--name", "m")
        assert (status, list(store_root.iterdir())) == (1, []), message
        return message

    return run


@pytest.fixture
def imported(kobento, store_root):
    """Imports, and returns the new version's folder and what was printed."""

    def run(*arguments):
        status, printed = kobento("import", *arguments, "--name", "m")
        assert status == 0, printed
        return store_root / "m" / (store_root / "m" / "latest").read_text(), printed

    return run
