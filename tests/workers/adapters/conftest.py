import pytest

from tests.engines import start
from tests.workers.adapters.making import EVERYTHING, save_adapter
from tests.workers.loading.files import SIZES


@pytest.fixture(scope="session")
def model(tiny):
    return tiny(**SIZES)


@pytest.fixture(scope="session")
def adapters(model, tmp_path_factory):
    """Of different ranks. The last changes only some projections, so it has to empty the others."""
    configs = [
        dict(r=16),
        dict(r=3, target_modules=EVERYTHING),
        dict(r=8, target_modules=["k_proj", "up_proj", "embed_tokens"]),
    ]
    return [
        save_adapter(model, tmp_path_factory.mktemp("adapter"), seed, **config)
        for seed, config in enumerate(configs)
    ]


@pytest.fixture(scope="session")
def llm(model):
    with start(model, dtype="bfloat16", enable_lora=True, max_loras=3, runner="pooling") as engine:
        yield engine
