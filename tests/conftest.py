import io
import signal
import sys

import pytest
from hypothesis import settings

from samebit.engine_core import core
from samebit.frontend.cli import main
from tests.checkpoints import save_tiny
from tests.fragile import Cores

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and so would the children that tests send Ctrl-C to.
# A handler that does nothing is not inherited.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda number, frame: None)


def pytest_collection_modifyitems(items):
    """Files with a few long tests start first, or one of them could be left running alone."""
    long = ("tests/kernels/triton/", "tests/test_manual.py", "tests/test_install.py")
    items.sort(key=lambda item: not item.nodeid.startswith(long))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`save_tiny` without the folder. Equal calls share one checkpoint, so copy it to edit it."""
    folders = {}

    def get(family="llama", dtype="float32", **options):
        key = repr((family, dtype, sorted(options.items())))
        if key not in folders:
            folders[key] = save_tiny(tmp_path_factory.mktemp(family), family, dtype, **options)
        return folders[key]

    return get


@pytest.fixture
def cheap_drafts(monkeypatch):
    """A tiny draft is as large as its tiny model, so it would never be worth its time."""
    monkeypatch.setattr(
        core, "_draft_cost", lambda infos: 0.0 if infos[0].draft_weight_bytes else None
    )


@pytest.fixture
def cores(monkeypatch):
    """Engines that start from now on have cores on threads, which a test can lose on cue."""
    return Cores(monkeypatch)


@pytest.fixture
def samebit(capsys, monkeypatch):
    """Runs the command in this process, and returns its status, output and errors."""
    monkeypatch.setenv("ENGINE_MULTIPROCESSING", "0")

    def run(*argv, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
