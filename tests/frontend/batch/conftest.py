import pytest


@pytest.fixture
def verify(samebit, tmp_path_factory, monkeypatch):
    """Runs the command in the folder that holds all checkpoints."""
    monkeypatch.chdir(tmp_path_factory.getbasetemp())
    return lambda *argv: samebit("verify", *argv, "--num-threads=1")
