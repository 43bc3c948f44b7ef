import io
import sys

import pytest

from samebit.frontend.cli import main
from tests.engines import start


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny()) as engine:
        yield engine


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
