import pytest

from samebit import AsyncLLM
from samebit.frontend.model.hub import find_folder
from samebit.frontend.model.load_tokenizer import load_tokenizer
from samebit.frontend.model.tokenizer import Codec
from tests.checkpoints import SMOL
from tests.engines import start
from tests.servers import Server


@pytest.fixture(scope="package")
def llm(tiny):
    with start(tiny(), max_logprobs=-1) as engine:
        yield engine


@pytest.fixture(scope="package")
def server(tiny):
    """Serves the model of `llm`, with the default limits but for the count of logprobs."""
    flags = "--max-logprobs=-1", "--runner=pooling", "--served-model-name", "tiny", "alias"
    with Server(tiny(), *flags) as server:
        yield server


@pytest.fixture(scope="package")
def async_llm(tiny):
    with start(tiny(), face=AsyncLLM) as engine:
        yield engine


@pytest.fixture(scope="package")
def smol():
    with start(SMOL) as engine:
        yield engine


@pytest.fixture(scope="package")
def smol_codec():
    return Codec(load_tokenizer(find_folder(SMOL)[0]))
