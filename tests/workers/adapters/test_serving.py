"""Over HTTP and in batch files, an adapter is a model name."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from samebit import save_outputs
from tests.engines import generate, greedy, one
from tests.processes import wait_until
from tests.servers import Server, refusal

FLAGS = ["--dtype=bfloat16", "--served-model-name=base", "--max-loras=2", "--data-parallel-size=2"]
COMPLETION = dict(prompt="the rain", max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
CHAT = [{"role": "user", "content": "hi"}]


def modules(**adapters):
    return ["--lora-modules", *(f"{name}={adapter.path}" for name, adapter in adapters.items())]


def expected(llm, adapter):
    output = one(llm, "the rain", greedy(logprobs=0), lora_request=adapter)
    choice = output.outputs[0]
    pairs = zip(choice.logprobs, choice.token_ids, strict=True)
    return output.fingerprint, [entry[token].logprob for entry, token in pairs]


def answered(reply):
    fingerprint = reply["system_fingerprint"].partition("-")[0]
    return fingerprint, reply["choices"][0]["logprobs"]["token_logprobs"]


def answers_at_once(server, names):
    """By name. All replies under one name must agree."""

    def ask(name):
        return answered(server.post("/v1/completions", model=name, **COMPLETION))

    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(pool.map(ask, names))
    by_name = dict(zip(names, replies, strict=True))
    assert replies == [by_name[name] for name in names]
    return by_name


@pytest.fixture(scope="module")
def server(model, adapters):
    flags = *FLAGS, "--runner=pooling", *modules(a=adapters[0])
    flags += (json.dumps({"name": "b/c", "path": adapters[1].path}),)
    with Server(model, *flags, environment={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server:
        yield server


def test_each_name_is_answered_by_its_own_weights_on_every_route(server, llm, adapters):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(c["id"], c["parent"]) for c in cards] == [
        ("base", None),
        ("a", "base"),
        ("b/c", "base"),
    ]
    for card, adapter in zip(cards, [None, *adapters[:2]], strict=True):
        name = card["id"]
        assert server.http.get(f"/v1/models/{name}").json() == card
        reply = server.post("/v1/completions", model=name, **COMPLETION)
        assert answered(reply) == expected(llm, adapter)
        replies = [
            reply,
            *server.stream("/v1/chat/completions", model=name, messages=CHAT, max_tokens=2),
            server.post("/v1/responses", model=name, input="hi", max_output_tokens=2),
            server.post("/v1/messages", model=name, messages=CHAT, max_tokens=2),
            server.post("/v1/embeddings", model=name, input="hi"),
            server.post("/score", model=name, queries="a", documents=["b"]),
        ]
        labels = {(reply["model"], reply["system_fingerprint"]) for reply in replies}
        assert labels == {(name, card["system_fingerprint"])}


def test_two_replicas_answer_as_one_engine_and_either_can_be_lost(server, llm, adapters):
    right = {"base": expected(llm, None), "a": expected(llm, adapters[0])}
    assert answers_at_once(server, [*right] * 6) == right
    cores = psutil.Process(server.process.pid).children()
    assert len(cores) == 2
    for core in cores:
        core.kill()
        assert answers_at_once(server, [*right] * 3) == right
    wait_until(lambda: server.metric("engine_restarts_total") >= 2)
    assert server.http.get("/health").status_code == 200


def test_loading_replacing_and_unloading(server, llm, adapters, tmp_path):
    def load(status=200, **body):
        response = server.http.post("/v1/load_lora_adapter", json={"lora_name": "new"} | body)
        assert response.status_code == status, response.text
        return response.text

    def answer():
        (only,) = answers_at_once(server, ["new"] * 6).values()
        return only

    folder = shutil.copytree(adapters[2].path, tmp_path / "new")
    load(lora_path=str(folder))
    shutil.rmtree(folder)
    assert "already loaded" in load(400, lora_path=adapters[0].path)
    assert "is not a folder" in load(400, lora_path=str(folder), load_inplace=True)
    assert "means the base model" in load(400, lora_name="base", lora_path=adapters[0].path)
    for core in psutil.Process(server.process.pid).children():
        core.kill()
    assert answer() == expected(llm, adapters[2])
    load(lora_path=adapters[0].path, load_inplace=True)
    assert answer() == expected(llm, adapters[0])
    server.post("/v1/unload_lora_adapter", lora_name="new")
    refusal(server.http.post("/v1/unload_lora_adapter", json={"lora_name": "new"}), 404)
    error = refusal(server.http.post("/v1/completions", json={"model": "new", **COMPLETION}), 404)
    assert "ask for 'base' or 'a' or 'b/c'" in error["message"]


@pytest.mark.slow
def test_without_the_flag_there_are_no_routes_that_load(model, adapters):
    with Server(model, *modules(a=adapters[0])) as server:
        for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
            refusal(server.http.post(path, json={"lora_name": "a"}), 404)
            assert path not in server.http.get("/openapi.json").json()["paths"]


@pytest.fixture
def samebit(samebit):
    def run(*words):
        status, out, err = samebit(*words, "--dtype=bfloat16", "--num-threads=1")
        return status, out + err

    return run


def test_a_batch_runs_resumes_and_verifies_only_with_its_own_adapters(
    samebit, model, llm, adapters, tmp_path
):
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        dict(custom_id=name, url="/v1/completions", body=dict(COMPLETION, model=name))
        for name in (model, "a", "b")
    ]
    lines.append(dict(custom_id="vector", url="/v1/embeddings", body=dict(input="hi", model="b")))
    lines.append(dict(custom_id="load", url="/v1/load_lora_adapter", body={"lora_name": "c"}))
    source.write_text("".join(json.dumps(line | {"method": "POST"}) + "\n" for line in lines))
    files = "-i", source, "-o", results
    own, swapped = modules(a=adapters[0], b=adapters[1]), modules(a=adapters[1], b=adapters[0])

    assert "answers: 2, errors: 3" in samebit("run-batch", "--model", model, *files, *own[:2])[1]
    assert "answers: 4, errors: 1" in samebit("run-batch", "--model", model, *files, *own)[1]
    bodies = {r["custom_id"]: r["response"]["body"] for r in map(json.loads, results.open())}
    for name, adapter in ((model, None), ("a", adapters[0]), ("b", adapters[1])):
        assert answered(bodies[name]) == expected(llm, adapter)
    status, said = samebit("run-batch", "--model", model, *files, *swapped)
    assert (
        status == 2 and "use the same model, dtype, quantization, KV cache dtype, adapters" in said
    )

    assert "5 of 5 verified" in samebit("verify", model, *files, *own)[1]
    status, said = samebit("verify", model, *files, *swapped)
    assert status == 4
    assert "2 of 5 verified (1 with an error that recurs), 3 from another model" in said


def test_a_batch_on_two_replicas_gives_the_bodies_of_one(samebit, model, adapters, tmp_path, cores):
    with (source := tmp_path / "in.jsonl").open("w") as file:
        for i in range(16):
            body = dict(model=(model, "a")[i % 2], prompt=f"{i} rain", max_tokens=8, logprobs=0)
            body["seed"] = i
            line = dict(custom_id=str(i), method="POST", url="/v1/completions", body=body)
            print(json.dumps(line), file=file)

    def run(size):
        results = tmp_path / f"{size}.jsonl"
        flags = "-i", source, "-o", results, f"--data-parallel-size={size}", *modules(a=adapters[1])
        assert "answers: 16, errors: 0" in samebit("run-batch", "--model", model, *flags)[1]
        assert "16 of 16 verified" in samebit("verify", model, *flags)[1]
        lines = map(json.loads, results.read_text().splitlines())
        return {line["custom_id"]: line["response"]["body"]["choices"] for line in lines}

    on_two = run(2)
    assert all(core.added for core in cores.all[:2])
    assert on_two == run(1)


def test_saved_results_find_their_adapter_by_its_fingerprint(
    samebit, model, llm, adapters, tmp_path
):
    outputs = generate(llm, ["a"] * 3, greedy(), lora_request=[None, *adapters[:2]])
    save_outputs(outputs, path := tmp_path / "saved.jsonl")
    said = samebit("verify", model, path, *modules(x=adapters[1]))[1]
    assert "line 2: it has another fingerprint" in said and "2 of 3 verified" in said
