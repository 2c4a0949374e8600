from tests.converters.conftest import imported, kobento, refused, store_root  # noqa: F401
