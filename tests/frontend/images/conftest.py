import pytest

from samebit import AsyncLLM
from tests.engines import start


@pytest.fixture(scope="package")
def seeing(tiny):
    with start(tiny("idefics3")) as llm:
        yield llm


@pytest.fixture(scope="package")
def engine(tiny):
    with start(tiny("idefics3"), face=AsyncLLM) as engine:
        yield engine
