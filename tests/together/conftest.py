from tests.converters.conftest import store_root  # noqa: F401
