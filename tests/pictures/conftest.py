import functools

import pytest

from tests.pictures import seeing


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Returns the folder of a family's tiny model."""
    return functools.cache(lambda family: seeing.save(tmp_path_factory.mktemp(family), family))
