"""The routes on which trainers send and get token ids."""

import json
import shutil

import pytest

from tests.engines import chosen, one, sampled
from tests.servers import Server, refusal

GENERATE, RENDER = "/inference/v1/generate", "/v1/chat/completions/render"
IDS = [5, 6, 7]
PARAMS = dict(n=2, seed=1, max_tokens=6, ignore_eos=True, logprobs=2, prompt_logprobs=1, top_k=9)


def test_a_reply_holds_the_engines_tokens_and_logprobs_whole_or_streamed(server, llm):
    body = dict(token_ids=IDS, sampling_params=PARAMS | {"output_kind": 2}, features=None)
    reply = server.post(GENERATE, **body, request_id="mine", return_token_ids=True)
    chunks = server.stream(GENERATE, **body)
    output = one(llm, IDS, sampled(6, n=2, logprobs=2, prompt_logprobs=1, top_k=9))
    assert (reply["request_id"], reply["prompt_token_ids"]) == ("mine", IDS)
    assert reply["prompt_logprobs"][1]["6"]["logprob"] == output.prompt_logprobs[1][6].logprob
    assert [chunk.get("prompt_logprobs") for chunk in chunks if "prompt_logprobs" in chunk] == [
        reply["prompt_logprobs"]
    ]
    for choice, true in zip(reply["choices"], output.outputs, strict=True):
        content = choice["logprobs"]["content"]
        assert choice["token_ids"] == true.token_ids == [each["token_id"] for each in content]
        assert [(each["logprob"], each["rank"]) for each in content] == [
            (each.logprob, each.rank) for each in chosen(true.logprobs, true.token_ids)
        ]
        assert [[top["token_id"] for top in each["top_logprobs"]] for each in content] == [
            list(position) for position in true.logprobs
        ]
        deltas = [c for chunk in chunks for c in chunk["choices"] if c["index"] == true.index]
        assert [each for delta in deltas for each in delta["logprobs"]["content"]] == content
    texts = server.post(GENERATE, **body, output_mode="text")["choices"]
    assert [each["text"] for each in texts] == [each.text for each in output.outputs]


def test_the_models_recommended_sampling_applies_only_through_render(tiny, llm, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "do_sample": True}))
    params = dict(seed=1, max_tokens=8, ignore_eos=True)
    with Server(folder) as server:
        [choice] = server.post(GENERATE, token_ids=IDS, sampling_params=params)["choices"]
        rendered = server.post(RENDER, messages=[{"role": "user", "content": "a"}])
    assert choice["token_ids"] == one(llm, IDS, sampled()).outputs[0].token_ids
    assert rendered["sampling_params"]["top_k"] == 1
    assert "seed" not in rendered["sampling_params"]


@pytest.mark.parametrize(
    "options",
    [{}, {"response_format": {"type": "json_object"}}, {"logit_bias": {"9": 4}, "stop": ["e"]}],
)
def test_a_rendered_chat_gives_the_chats_tokens(server, options):
    chat = dict(messages=[{"role": "user", "content": "a"}], seed=3, max_tokens=9, **options)
    reply = server.post(GENERATE, **server.post(RENDER, **chat, return_token_ids=True))
    direct = server.post("/v1/chat/completions", **chat, return_token_ids=True)
    assert reply["prompt_token_ids"] == direct["prompt_token_ids"]
    assert reply["choices"][0]["token_ids"] == direct["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("change", "blamed"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [10**7]}, "token_ids"),
        ({"features": {"mm_hashes": {"image": ["a"]}}}, "features"),
        ({"output_mode": "derender"}, "output_mode"),
        ({"sampling_params": {"temperature": "hot"}}, "temperature"),
        ({"sampling_params": {"best_of": 2}}, "best_of"),
        ({"sampling_params": {"token_ids": [1]}}, "token_ids"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(server, change, blamed):
    body = dict(token_ids=IDS, sampling_params={}) | change
    assert refusal(server.http.post(GENERATE, json=body))["param"] == blamed
