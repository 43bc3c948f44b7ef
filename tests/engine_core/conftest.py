import pytest

from tests.engines import start


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny()) as engine:
        yield engine
