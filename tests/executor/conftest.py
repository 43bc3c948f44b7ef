import os
import textwrap

import pytest

from tests.processes import engine_processes

_PATCH_CHILDREN = """
import os, signal, sys, time

if any(argument in ("samebit.engine_core", "samebit.executor") for argument in sys.orig_argv):
    from samebit.workers.worker import Worker

    def before(name):
        def install(hook):
            original = getattr(Worker, name)
            setattr(Worker, name, lambda self, *args: (hook(*args), original(self, *args))[1])
        return install

{code}
"""


@pytest.fixture(autouse=True)
def own_processes(monkeypatch):
    """Lists the engine processes that this test started, and fails it if any is left."""
    monkeypatch.delenv("ENGINE_MULTIPROCESSING", raising=False)
    others = set(engine_processes())

    def find(kind=engine_processes):
        return [process for process in kind() if process not in others]

    yield find
    assert find() == []


@pytest.fixture
def in_children(tmp_path_factory, monkeypatch):
    """Run some code at the start of each core and rank. `@before(name)` hooks a Worker's method."""

    def install(code):
        folder = tmp_path_factory.mktemp("hooks")
        code = textwrap.indent(textwrap.dedent(code), "    ")
        (folder / "sitecustomize.py").write_text(_PATCH_CHILDREN.format(code=code))
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    return install
