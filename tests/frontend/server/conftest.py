import pytest

from samebit import LLM
from tests.frontend.server.servers import Server


@pytest.fixture(scope="package")
def server(tiny):
    """A tiny Llama, with the default limits but for the count of logprobs."""
    with Server(tiny(), "--max-logprobs=-1", "--served-model-name", "tiny", "alias") as server:
        yield server


@pytest.fixture(scope="package")
def llm(tiny):
    """The model that `server` serves."""
    with LLM(tiny(), num_threads=1, max_logprobs=-1) as llm:
        yield llm
