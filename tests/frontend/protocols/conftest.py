import pytest

from samebit import AsyncLLM
from tests.engines import start
from tests.frontend.chat.templates import FAMILIES
from tests.frontend.protocols.scripted import ROOM, SCRIPTS, TEMPLATE, save_scripted


@pytest.fixture(scope="package")
def scripted_model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted") / "model"
    # Special tokens are missing from an output's text, so calls have to be read from its tokens.
    special = ["<tool_call>", *(t for family in FAMILIES.values() for t in family.special_tokens)]
    return save_scripted(tiny(vocab_size=ROOM), folder, SCRIPTS, TEMPLATE, special)


@pytest.fixture(scope="package")
def scripted(scripted_model):
    with start(scripted_model, face=AsyncLLM) as engine:
        yield engine
