"""The library inside someone's program: what it imports, reads and leaves behind."""

import gc
import shutil
import sys
import threading
from importlib.util import find_spec

import pytest

import samebit
from samebit import RequestError
from samebit.frontend.model.hub import find_folder
from tests.checkpoints import SMOL
from tests.engines import greedy, one, start
from tests.environments import OFFLINE
from tests.processes import wait_until
from tests.programs import run, run_python
from tests.workers.loading.files import SIZES, write_gguf


def test_every_public_name_resolves():
    aliases = {"AsyncLLMEngine": "AsyncLLM"} | {
        task + kind: "Pooling" + kind
        for task in ("Classification", "Embedding", "Scoring")
        for kind in ("Output", "RequestOutput")
    }
    for name in set(samebit.__all__) - {"PromptType"}:
        assert getattr(samebit, name).__name__ == aliases.get(name, name)
    assert samebit.TextPrompt in samebit.PromptType.__args__
    assert not hasattr(samebit, "Nothing")


def test_importing_the_package_loads_nothing_else():
    script = "import sys, samebit; print([m for m in sys.modules if m.startswith('samebit.')])"
    assert run_python("-c", script) == "[]"


def test_a_chat_from_the_cache_needs_no_network_and_no_torch_and_changes_no_setting(smol):
    script = """
import logging, os, random, signal, sys
from samebit import LLM, SamplingParams

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, logging.root.handlers[:], random.getstate()

before = settings()
llm = LLM(sys.argv[1], num_threads=1, device="cpu")
llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=2, logprobs=1))
llm.embed("Hi")[0].outputs.embedding
assert settings() == before
print(llm.fingerprint, {"torch", "llguidance", "starlette", "uvloop"} & set(sys.modules))
"""
    assert run_python("-c", script, SMOL, variables=OFFLINE) == f"{smol.fingerprint} set()"


def test_offline_a_cache_serves_if_it_has_the_files_that_matter(tmp_path, monkeypatch):
    snapshot, commit, _ = find_folder(SMOL)
    repository = snapshot.parent.parent
    spare = shutil.ignore_patterns("blobs", "*.safetensors", "merges.txt", "vocab.json")
    shutil.copytree(repository, tmp_path / repository.name, ignore=spare)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder, found, _ = find_folder(SMOL, cache=str(tmp_path))
    assert (folder.is_relative_to(tmp_path), found) == (True, commit)
    with pytest.raises(ValueError, match="cannot be fetched"):
        find_folder(SMOL, cache=str(tmp_path / "empty"))


def test_a_folder_without_a_tokenizer_works_with_token_ids(tiny, tmp_path, llm):
    folder = shutil.copytree(tiny(), tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ValueError, match=r"no tokenizer.*skip_tokenizer_init"):
        start(folder)
    [expected] = one(llm, [5, 6], greedy()).outputs
    with start(folder, skip_tokenizer_init=True) as bare:
        [choice] = one(bare, [5, 6], greedy(logprobs=0)).outputs
        assert (choice.token_ids, choice.text, bare.tokenizer) == (expected.token_ids, "", None)
        for prompt, params in (("a", greedy()), ([5], greedy(stop="a"))):
            with pytest.raises(RequestError, match="needs a tokenizer"):
                one(bare, prompt, params)
    with start(folder, tokenizer=tiny()) as borrowed:
        assert one(borrowed, [5, 6], greedy()).outputs == [expected]
        assert borrowed.fingerprint == llm.fingerprint


def test_a_model_that_is_not_there_is_named(tmp_path):
    with pytest.raises(ValueError, match="missing' is not a folder"):
        start(tmp_path / "missing")
    with pytest.raises(ValueError, match=r"config\.json"):
        start(tmp_path)


def test_an_engine_that_is_dropped_shuts_down(tiny):
    before = set(threading.enumerate())
    llm = start(tiny())
    one(llm, "a", greedy())
    assert set(threading.enumerate()) - before
    del llm
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_chat_from_a_gguf_file_imports_few_libraries_in_any_process(tiny, tmp_path):
    script = """
import sys
from samebit import LLM, SamplingParams
with LLM(sys.argv[1], num_threads=1, device="cpu", quantization="q8_0") as llm:
    llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=2), use_tqdm=False)
"""
    path = write_gguf(tiny("llama", **SIZES), tmp_path / "a.gguf")
    variables = {"PYTHONPROFILEIMPORTTIME": "1", "ENGINE_MULTIPROCESSING": "1"}

    def imported(*arguments):
        lines = run(sys.executable, "-c", *arguments, variables=variables).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    modules = imported(script, path) - imported("")
    assert {"samebit.frontend.chat.sandbox", "samebit.workers.worker"} <= modules
    tops = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    needed = {"samebit", "jinja2", "markupsafe", "msgspec", "numpy", "tokenizers", "zmq"}
    others = tops - needed - {"typing_extensions"}
    assert not {name for name in others if name[0] != "_" and find_spec(name)}
