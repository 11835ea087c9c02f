import pytest

from tests.support.server import running, shared_engine


@pytest.fixture(scope="module")
def server():
    with running() as found:
        yield found


@pytest.fixture
def engine():
    return shared_engine()
