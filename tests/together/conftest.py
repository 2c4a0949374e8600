from tests.converters.conftest import imported, kobento, store_root  # noqa: F401
