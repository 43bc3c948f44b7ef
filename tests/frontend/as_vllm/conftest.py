import pytest

from samebit import AsyncLLM
from tests.engines import start


@pytest.fixture(scope="package")
def llm(tiny):
    with start(tiny()) as engine:
        yield engine


@pytest.fixture(scope="package")
def async_llm(tiny):
    with start(tiny(), face=AsyncLLM, enable_sleep_mode=True) as engine:
        yield engine
