"""vLLM's weight transfer, from a trainer under `as-vllm` to an engine or a server."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from samebit.frontend.as_vllm import weight_transfer as vllm
from samebit.frontend.as_vllm.helpers import get_open_port
from samebit.frontend.core_client.weight_stream import Sender
from tests.checkpoints import tensors_of
from tests.engines import one, sampled, start
from tests.processes import wait_until
from tests.servers import Server, refusal

INPROC, NCCL = vllm.InprocTrainerInitInfo(rank=0), vllm.NCCLTrainerInitInfo(rank=0)


class Source(vllm.WeightSource):
    def __init__(self, tensors, change=lambda pairs: pairs):
        self.metadata = [vllm.ParamMeta(n, t.dtype, t.shape) for n, t in tensors.items()]
        self._pairs = change(list(tensors.items()))

    def iter_full(self):
        return iter(self._pairs)


def send(info, client, source):
    engine = vllm.WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)
    engine.send_weights()


@pytest.fixture(scope="module")
def fresh(tiny):
    with start(tiny(seed=1)) as engine:
        yield engine


@pytest.fixture(scope="module")
def tensors(tiny):
    return tensors_of(tiny(seed=1))


@pytest.fixture
def engine(tiny):
    with start(tiny()) as engine:
        yield engine


@pytest.fixture(scope="module")
def running(tiny):
    with Server(tiny(), "--enable-control-routes", "--data-parallel-size=2") as server:
        yield server


@pytest.fixture
def served(running, tiny):
    running.post("/update_weights_from_folder", folder=tiny())
    return running


def fingerprint(server):
    return server.http.get("/v1/models").json()["data"][0]["system_fingerprint"].split("-")[0]


@pytest.mark.parametrize("info", [INPROC, NCCL, vllm.IPCTrainerInitInfo(rank=0)])
def test_each_backend_leaves_the_engine_with_the_trainers_weights(engine, fresh, tensors, info):
    send(info, vllm.LLMWeightSyncClient(engine), Source(tensors))
    assert engine.fingerprint == fresh.fingerprint


def breaking_off(pairs):
    yield from pairs[:3]
    raise MemoryError("the trainer failed")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (breaking_off, MemoryError, "the trainer failed"),
        (lambda pairs: pairs[1:], RuntimeError, "which the trainer did not send"),
        (lambda pairs: [*pairs, ("odd", pairs[0][1])], RuntimeError, "sent 'odd'"),
        (lambda pairs: [(name, t[:1]) for name, t in pairs], RuntimeError, "old weights stay"),
    ],
)
def test_a_transfer_that_fails_changes_nothing_and_the_next_one_works(
    served, llm, fresh, tensors, change, error, words
):
    client = vllm.HTTPVLLMWeightSyncClient(served.url)
    with pytest.raises(error, match=words):
        send(NCCL, client, Source(tensors, change))
    assert "no weight update is open" in served.http.post("/finish_weight_update").text
    assert fingerprint(served) == llm.fingerprint
    send(NCCL, client, Source(tensors))
    assert fingerprint(served) == fresh.fingerprint


def test_parts_count_only_once_finished_and_a_new_trainer_drops_them(engine, llm, fresh, tensors):
    client, pairs = vllm.LLMWeightSyncClient(engine), list(tensors.items())
    client.start_weight_update()
    client.update_weights({"weights": [(name, -value) for name, value in pairs]})
    engine.reset_prefix_cache()
    assert one(engine, "a", sampled()).fingerprint == llm.fingerprint
    with pytest.raises(ValueError, match="another weight update is open"):
        client.start_weight_update()
    client.init_weight_transfer_engine({})
    assert not os.listdir(engine._client.updates.scratch)
    client.start_weight_update()
    for part in (pairs[:5], pairs[5:]):
        client.update_weights({"weights": part})
    client.finish_weight_update()
    assert engine.fingerprint == fresh.fingerprint


def test_finishing_while_a_part_comes_in_applies_nothing(engine, llm, tensors):
    """TRL does so when its call to /update_weights has timed out."""
    client = vllm.LLMWeightSyncClient(engine)

    def finishing_early():
        yield from list(tensors.items())[:3]
        with pytest.raises(ValueError, match="still coming in"):
            client.finish_weight_update()

    sender = Sender("127.0.0.1", 0)
    with ThreadPoolExecutor(1) as pool:
        client.init_weight_transfer_engine(
            dict(master_address="127.0.0.1", master_port=sender.port)
        )
        sender.accept(1)
        client.start_weight_update()
        call = pool.submit(client.update_weights, {})
        with suppress(OSError):
            sender.send(finishing_early())
        assert isinstance(call.exception(), OSError | ValueError)
    sender.destroy()
    assert engine.fingerprint == llm.fingerprint


def test_a_trainer_may_call_the_routes_itself_while_the_caches_sleep(served, fresh, tensors):
    """As TRL's AsyncGRPOTrainer does, with SkyRL's way to sleep."""
    assert served.http.get("/get_world_size").json() == {"world_size": 2}
    assert served.http.get("/get_world_size?include_dp=false").json() == {"world_size": 1}
    refusal(served.http.get("/get_world_size?include_dp=some"))
    config = served.http.get("/server_info?config_format=json").json()["vllm_config"]
    assert (config["model_config"]["dtype"], config["lora_config"]) == ("torch.float32", None)
    info = dict(master_address="127.0.0.1", master_port=get_open_port(), world_size=3)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(served.post, "/init_weight_transfer_engine", init_info=info)
        group = vllm.trainer_init(info)
        call.result()
        assert served.http.post("/sleep?level=2&tags=kv_cache").status_code == 200
        served.post("/start_weight_update", is_checkpoint_format=True)
        call = pool.submit(served.post, "/update_weights", update_info={"names": list(tensors)})
        vllm.packed_nccl_broadcast_producer(tensors.items(), group, 0, lambda pair: pair[1])
        call.result()
    group.destroy()
    served.post("/finish_weight_update", weight_version=None)
    body = dict(prompt="a", n=2, seed=1, max_tokens=8, ignore_eos=True, return_token_ids=True)
    refusal(served.http.post("/v1/completions", json=body), 503)
    assert served.post("/wake_up", tags=["kv_cache"])["status"] == "awake"
    assert [each["token_ids"] for each in served.post("/v1/completions", **body)["choices"]] == [
        each.token_ids for each in one(fresh, "a", sampled(n=2)).outputs
    ]


def test_requests_are_aborted_by_their_ids_or_all_at_once(served):
    def generate(request_id):
        body = dict(token_ids=[5], sampling_params={}, request_id=request_id)
        return served.post("/inference/v1/generate", **body)["choices"][0]["finish_reason"]

    served.post("/pause", mode="keep")
    with ThreadPoolExecutor(3) as pool:
        first, *others = (pool.submit(generate, request_id) for request_id in "abc")
        wait_until(lambda: served.metric("num_requests_waiting") == 3)
        assert served.post("/abort_requests", request_ids=["a", "a", "z"])["aborted"] == 1
        assert first.result() == "abort" and not any(each.done() for each in others)
        assert served.post("/abort_requests")["aborted"] == 2
        assert [each.result() for each in others] == ["abort", "abort"]
    served.post("/resume")
