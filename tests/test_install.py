"""The product as users get it: a wheel, in an environment that has only its dependencies."""

import re
import shlex
import tarfile
import zipfile

import anthropic
import pytest

from samebit import SamplingParams
from samebit.kernels.cpu.backend import available_isas
from tests.engines import greedy, one, start
from tests.environments import build, environment, install_wheel, packages_of
from tests.programs import ROOT, run
from tests.servers import Server

SOURCE = "samebit", "frontend", "engine_core", "executor", "workers", "kernels"
VLLM_PROGRAM = """
import importlib.metadata, sys
import samebit, vllm

llm = vllm.LLM(model=sys.argv[1], num_threads=1, swap_space=0)
[output] = llm.generate("a", vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
print(samebit.__file__, importlib.metadata.version("vllm"), llm.stats().cpu_isa, sep="\\n")
print(output.outputs[0].token_ids)
"""

in_a_checkout = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    python = environment(tmp_path_factory.mktemp("wheel"))
    install_wheel(python)
    return python


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny()) as llm:
        yield llm


@in_a_checkout
def test_the_wheel_and_the_source_distribution_lack_no_file(python, tmp_path):
    tracked = run("git", "ls-files", *SOURCE, cwd=ROOT).stdout.splitlines()
    tracked = {name for name in tracked if (ROOT / name).is_file()}
    compiled = {name for name in tracked if name.endswith((".cpp", ".h", ".clang-format"))}
    needed = {f"samebit/{name.removeprefix('samebit/')}" for name in tracked - compiled}
    assert len(needed) > 100
    assert {name for name in needed if not (packages_of(python) / name).exists()} == set()

    with tarfile.open(build("sdist", ROOT, tmp_path)) as archive:
        archive.extractall(tmp_path, filter="data")
    (source,) = tmp_path.glob("*/pyproject.toml")
    assert {n for n in (*compiled, "CMakeLists.txt") if not (source.parent / n).exists()} == set()
    wheel = build("wheel", source.parent, tmp_path, "wheel.cmake=false")
    assert needed - set(zipfile.ZipFile(wheel).namelist()) == set()


def test_the_readmes_command_answers(python):
    words = re.search(r"^scripts/run (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)[1]
    answer = run(python.with_name("samebit"), *shlex.split(words)).stdout
    assert "blue" in answer and "light" in answer


def test_the_server_answers_the_openai_and_anthropic_clients(python, tiny, llm):
    messages = [{"role": "user", "content": "Hi"}]
    params = SamplingParams(temperature=0, max_tokens=8)
    [expected] = llm.chat(messages, params, use_tqdm=False)[0].outputs
    request = dict(model="m", messages=messages, max_tokens=8, extra_body={"temperature": 0})
    with (
        Server(tiny(), "--served-model-name=m", program=[python.with_name("samebit")]) as server,
        server.client() as chat,
        anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as claude,
    ):
        assert chat.chat.completions.create(**request).choices[0].message.content == expected.text
        assert claude.messages.create(**request).content[0].text == expected.text


def assert_stands_in_for_vllm(python, model, llm):
    as_vllm = python.with_name("samebit"), "as-vllm"
    package, *facts = run(*as_vllm, python, "-c", VLLM_PROGRAM, model).stdout.splitlines()
    assert package.startswith(str(packages_of(python)))
    tokens = one(llm, "a", greedy()).outputs[0].token_ids
    assert facts == ["0.36.0", available_isas()[0], str(tokens)]
    assert "run-batch" in run(*as_vllm, "vllm", "--help").stdout


def test_a_program_for_vllm_finds_its_version_and_the_tuned_kernels(python, tiny, llm):
    assert_stands_in_for_vllm(python, tiny(), llm)


@pytest.mark.slow
@in_a_checkout
@pytest.mark.parametrize("origin", ["sdist", "git"])
def test_so_it_does_after_pip_has_built_samebit_itself(origin, tmp_path, tiny, llm):
    requirement = build("sdist", ROOT, tmp_path) if origin == "sdist" else f"git+{ROOT.as_uri()}"
    assert_stands_in_for_vllm(environment(tmp_path, "--no-deps", requirement), tiny(), llm)
