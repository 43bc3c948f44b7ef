"""Runs vLLM's own examples under `samebit as-vllm`, with only the model's name changed.

    python scripts/vllm_examples_check.py [WORD...]

With words, only the examples whose path holds one. vLLM's source package is downloaded into
.peers/, and is neither built nor installed. The clients insist on port 8000, so all of it runs in
a network namespace of its own, with no route out. That needs iproute2, and root or user namespaces.
"""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import httpx
from lm_eval_check import SAMEBIT
from peer_env import PEERS, peer_python

from samebit.frontend.as_vllm.modules import VERSION
from samebit.frontend.model.hub import find_folder

sys.path.append(str(Path(__file__).resolve().parent.parent))

from tests.checkpoints import GRANITE, MARCO, MINILM, NER, SMOL, SST2

RELEASE = ".".join(map(str, VERSION))
URL = "http://127.0.0.1:8000"
MODEL_NAME = re.compile(r'((?:\bmodel(?:_name)?\s*=|"model":|default=)\s*)"[\w.-]+/[\w.-]+"', re.I)
ADAPTER_NAME = re.compile(r'(repo_id=)"[\w.-]+/[\w.-]+"')
ADAPTER, COMMIT = "samebit-check/adapter", "0" * 40

# Each line is an example's path and its flags, by the model that it gets.
OFFLINE = {
    SMOL: f"""
        basic/offline_inference/basic.py
        basic/offline_inference/chat.py
        basic/offline_inference/generate.py
        deployment/async_llm_streaming.py
        deployment/llm_engine_example.py --model {SMOL}
        features/automatic_prefix_caching/automatic_prefix_caching_offline.py
        features/automatic_prefix_caching/prefix_caching_offline.py
        features/context_extension/context_extension_offline.py
        features/data_parallel/data_parallel_offline.py -dp 2 --num-threads 1
        features/lora/multilora_offline.py
        features/reset_kv/reset_kv_offline.py --model {SMOL}
        features/structured_outputs/structured_outputs_offline.py
        observability/metrics/offline.py
        rl/batch_invariance/reproducibility_offline.py
        rl/pause_resume/pause_resume_offline.py
    """,
    MINILM: """
        basic/offline_inference/embed.py
        pooling/embed/embed_jina_embeddings_v3_offline.py
        pooling/embed/embed_matryoshka_fy_offline.py
    """,
    SST2: """
        basic/offline_inference/classify.py
    """,
    MARCO: """
        basic/offline_inference/score.py
        pooling/reward/sequence_reward_offline.py --max-model-len auto
    """,
    NER: """
        pooling/reward/token_reward_offline.py --max-model-len auto
        pooling/token_classify/ner_offline.py
    """,
}
CLIENTS = {
    SMOL: """
        basic/online_serving/openai_chat_completion_client.py
        basic/online_serving/openai_chat_completion_client.py --stream
        basic/online_serving/openai_completion_client.py
        basic/online_serving/openai_completion_client.py --stream
        features/structured_outputs/structured_outputs_client.py --constraint choice regex json grammar
        reasoning/openai_chat_completion_with_reasoning.py
        reasoning/openai_chat_completion_with_reasoning_streaming.py
        reasoning/openai_responses_client.py
        rl/pause_resume/data_parallel_pause_resume.py
    """,  # noqa: E501
    GRANITE: """
        reasoning/openai_chat_completion_tool_calls_with_reasoning.py
        tool_calling/openai_chat_completion_client_with_tools.py
        tool_calling/openai_chat_completion_client_with_tools_required.py
        tool_calling/openai_responses_client_with_tools.py
    """,
    MINILM: """
        pooling/embed/openai_embedding_client.py
        pooling/embed/openai_embedding_matryoshka_fy_client.py
    """,
    SST2: """
        pooling/classify/classification_online.py
    """,
    MARCO: """
        pooling/score/rerank_api_online.py
        pooling/score/score_api_online.py
    """,
    NER: """
        pooling/token_classify/ner_online.py
    """,
}


def chosen(table, words):
    for model, text in table.items():
        lines = [line.split() for line in text.strip().splitlines()]
        if lines := [line for line in lines if not words or any(w in line[0] for w in words)]:
            yield model, lines


def unpack_examples(folder):
    archive = PEERS / "vllm-examples" / f"vllm-{RELEASE}.tar.gz"
    if not archive.exists():
        # pip would run the package's build script to learn its metadata.
        fetch = [peer_python("vllm-examples", "unearth==0.19.0"), "-m", "unearth", "--no-binary"]
        fetch += ["--download", archive.parent, f"vllm=={RELEASE}"]
        subprocess.run(fetch, check=True, stdout=subprocess.DEVNULL)
    with tarfile.open(archive) as source:
        members = [each for each in source if each.name.startswith(f"vllm-{RELEASE}/examples/")]
        source.extractall(folder, members, filter="data")
    return Path(folder, f"vllm-{RELEASE}", "examples")


def make_hub_cache(cache, models):
    """With links to the models, and a random adapter for the example that downloads one."""
    from tests.workers.adapters.making import save_adapter

    adapter = cache / f"models--{ADAPTER.replace('/', '--')}"
    (adapter / "refs").mkdir(parents=True)
    (adapter / "refs" / "main").write_text(COMMIT)
    if SMOL in models:
        save_adapter(SMOL, adapter / "snapshots" / COMMIT, target_modules=["q_proj"])
    for model in models:
        repository = find_folder(model, weights=True).path.parent.parent
        (cache / repository.name).symlink_to(repository)
    return str(cache)


@contextmanager
def serving(model):
    """Greedy and brief, as a small model that is left to sample rambles and forgets its tools."""
    command = [SAMEBIT, "as-vllm", "vllm", "serve", model, "--enable-control-routes"]
    command += ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 120}']
    command += ["--enable-auto-tool-choice", "--tool-call-parser=auto"] * (model == GRANITE)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while URL not in log:
                log += (line := server.stderr.readline())
                if not line:
                    sys.exit(f"the server did not start:\n{log}")
            yield
        finally:
            server.terminate()


def refusals():
    """Some clients print an error's body and exit with 0."""
    metrics = httpx.get(f"{URL}/metrics", trust_env=False).text
    return re.findall(r'http_requests_total.*status="[^2].*', metrics)


def passes(examples, model, line, *, is_client):
    path = examples / line[0]
    renamed = MODEL_NAME.sub(rf'\1"{model}"', path.read_text())
    path.write_text(ADAPTER_NAME.sub(rf'\1"{ADAPTER}"', renamed))
    before, began = is_client and refusals(), time.monotonic()
    command = [SAMEBIT, "as-vllm", sys.executable, path, *line[1:]]
    run = subprocess.run(command, capture_output=True, text=True, timeout=900)
    is_ok = not run.returncode and run.stdout and "Test failed" not in run.stdout
    is_ok = is_ok and before == (is_client and refusals())
    print(f"{'ok' if is_ok else 'FAILED':8}{time.monotonic() - began:4.0f} s  {' '.join(line)}")
    print("" if is_ok else f"{run.stdout[-1000:]}{run.stderr[-2000:]}\n", end="", flush=True)
    return bool(is_ok)


def run_all(examples, words):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    results = []
    for table in (OFFLINE, CLIENTS):
        for model, lines in chosen(table, words):
            with serving(model) if table is CLIENTS else nullcontext():
                for line in lines:
                    results.append(passes(examples, model, line, is_client=table is CLIENTS))
    print(f"{sum(results)} of {len(results)} passed")
    return 0 if results and all(results) else 1


def main(words):
    if os.getpid() == 1 and words[:1] == ["--inside"]:
        return run_all(Path(words[1]), words[2:])
    models = {model for table in (OFFLINE, CLIENTS) for model, _ in chosen(table, words)}
    with tempfile.TemporaryDirectory() as folder:
        hub = {"HF_HUB_CACHE": make_hub_cache(Path(folder, "hub"), models), "HF_HUB_OFFLINE": "1"}
        isolate = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        isolate += ["--map-root-user"] if os.geteuid() else []
        command = [*isolate, sys.executable, __file__, "--inside", unpack_examples(folder), *words]
        kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        return subprocess.run(command, env=kept | hub).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
