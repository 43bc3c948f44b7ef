"""vLLM's own examples, with only the model's name changed.

vLLM's source package is downloaded into .peers/, and is neither built nor installed.
"""

import json
import re
import sys
import tarfile
import time
from pathlib import Path

from samebit.frontend.as_vllm.modules import VERSION
from samebit.frontend.model.hub import find_folder
from tests.checkpoints import GRANITE, MARCO, MINILM, NER, SMOL, SST2
from tests.environments import PEERS
from tests.programs import run
from tests.servers import Server

RELEASE = ".".join(map(str, VERSION))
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


def prepare(python, folder, only):
    """Unpacks the examples into `folder`, and returns a hub cache that has what they download."""
    from tests.workers.adapters.making import save_adapter

    archive = PEERS / "vllm-examples" / f"vllm-{RELEASE}.tar.gz"
    if not archive.exists():
        # pip would run the package's build script to learn its metadata.
        run(
            python, "-m", "unearth", "--no-binary", "--download", archive.parent, f"vllm=={RELEASE}"
        )
    with tarfile.open(archive) as source:
        members = [each for each in source if each.name.startswith(f"vllm-{RELEASE}/examples/")]
        source.extractall(folder, members, filter="data")
    cache = folder / "hub"
    adapter = cache / f"models--{ADAPTER.replace('/', '--')}"
    (adapter / "refs").mkdir(parents=True)
    (adapter / "refs" / "main").write_text(COMMIT)
    save_adapter(SMOL, adapter / "snapshots" / COMMIT, target_modules=["q_proj"])
    for model in [only] if only else OFFLINE | CLIENTS:
        repository = find_folder(model, weights=True).path.parent.parent
        (cache / repository.name).symlink_to(repository)
    return str(cache)


def serving(model):
    """Greedy and brief, as a small model that is left to sample rambles and forgets its tools."""
    # The clients insist on this port.
    flags = ["--port=8000", "--num-threads=2", "--enable-control-routes"]
    flags += ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 120}']
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=auto"] * (model == GRANITE)
    return Server(model, *flags, program=["vllm"])


def run_examples(model, lines, server=None):
    def refusals():
        """Some clients print an error's body and exit with 0."""
        metrics = server.http.get("/metrics").text if server else ""
        return re.findall(r'http_requests_total.*status="[^2].*', metrics)

    for line in lines.strip().splitlines():
        name, *flags = line.split()
        path = Path(f"vllm-{RELEASE}", "examples", name)
        renamed = MODEL_NAME.sub(rf'\1"{model}"', path.read_text())
        path.write_text(ADAPTER_NAME.sub(rf'\1"{ADAPTER}"', renamed))
        before, began = refusals(), time.monotonic()
        done = run(sys.executable, path, *flags, status=None, timeout=900)
        passes = not done.returncode and done.stdout and "Test failed" not in done.stdout
        passes = passes and before == refusals()
        printed = "" if passes else f"\n{done.stdout[-1000:]}{done.stderr[-2000:]}"
        yield line.strip(), f"{time.monotonic() - began:.0f} s{printed}", passes


def check_dashboard(server):
    """Each series that a panel of vLLM's Grafana dashboard reads is there, with its label."""
    path = Path(f"vllm-{RELEASE}", "examples/observability/prometheus_grafana/grafana.json")
    served = set(re.findall(r"^(\S+)\{.*model_name=", server.http.get("/metrics").text, re.M))
    for panel in json.loads(path.read_text())["panels"]:
        read = {name for each in panel["targets"] for name in re.findall(r"vllm:\w+", each["expr"])}
        yield (
            f"panel {panel['title']}",
            f"{len(read & served)} series",
            bool(read) and read <= served,
        )


def check(only):
    for model, lines in OFFLINE.items():
        if only in (None, model):
            yield from run_examples(model, lines)
    for model, lines in CLIENTS.items():
        if only in (None, model):
            with serving(model) as server:
                yield from run_examples(model, lines, server)
                if model == SMOL:
                    yield from check_dashboard(server)
