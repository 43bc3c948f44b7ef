import asyncio
import base64
import itertools

import numpy as np
import openai
import pytest

from samebit import AsyncLLM, SamplingParams
from tests.checkpoints import BOS, EOS, SMOL
from tests.servers import Server, refusal

PATH = "/v1/completions"
PROMPT = "the rain in the north"
SAMPLED = dict(temperature=0.9, top_p=0.9, top_k=50, seed=7, max_tokens=24, logprobs=2, n=2)


def join(chunks):
    """The choices that a stream's chunks add up to."""
    joined = {}
    for piece in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = joined.setdefault(piece["index"], piece)
        if whole is not piece:
            assert whole["finish_reason"] is None
            whole["text"] += piece["text"]
            whole["token_ids"] += piece["token_ids"]
            for name, values in piece["logprobs"].items():
                whole["logprobs"][name] += values
            whole.update(finish_reason=piece["finish_reason"], stop_reason=piece["stop_reason"])
    return [joined[index] for index in sorted(joined)]


def bits(output):
    return [
        (c.text, c.token_ids, [p[i].logprob for i, p in zip(c.token_ids, c.logprobs, strict=True)])
        for c in output.outputs
    ]


def reply_bits(reply):
    return [(c.text, c.token_ids, c.logprobs.token_logprobs) for c in reply.choices]


@pytest.mark.filterwarnings("ignore:deprecated")  # says the client of all completions
def test_sync_and_async_clients_get_the_bits_of_both_engines(server, llm, tiny):
    (offline,) = llm.generate(PROMPT, SamplingParams(**SAMPLED), use_tqdm=False)
    request = dict(SAMPLED, model="tiny", prompt=PROMPT)
    request["extra_body"] = {"top_k": request.pop("top_k"), "return_token_ids": True}

    async def concurrently():
        async with AsyncLLM(tiny(), num_threads=1) as engine:
            outputs = [o async for o in engine.generate(PROMPT, SamplingParams(**SAMPLED))]
        async with server.client(openai.AsyncOpenAI) as client:
            calls = [client.completions.create(**request) for _ in range(8)]
            return outputs[-1], await asyncio.gather(*calls)

    online, replies = asyncio.run(concurrently())
    with server.client() as client:
        replies.append(client.completions.create(**request))
    assert bits(offline)[0] != bits(offline)[1]
    assert bits(online) == bits(offline)
    for reply in replies:
        assert reply_bits(reply) == bits(offline)
        assert reply.seed == 7 and reply.system_fingerprint.startswith(llm.fingerprint)


def test_the_reported_seed_repeats_an_unseeded_request(server):
    first, second = (server.post(PATH, prompt=PROMPT, ignore_eos=True) for _ in range(2))
    assert first["choices"] != second["choices"]
    assert first["usage"]["completion_tokens"] == 16
    again = server.post(PATH, prompt=PROMPT, ignore_eos=True, seed=first["seed"])
    assert again["choices"] == first["choices"]


def test_each_of_several_prompts_reports_its_own_seed(server):
    choices = server.post(PATH, prompt=["one", "two"], n=2)["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    alone = server.post(PATH, prompt="two", n=2, seed=choices[3]["seed"])["choices"]
    assert [choice["text"] for choice in alone] == [choice["text"] for choice in choices[2:]]


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("form", ["text", "ids", "texts", "lists of ids"])
def test_echo_has_one_entry_for_each_token_and_the_first_is_null(server, llm, form, max_tokens):
    params = SamplingParams(max_tokens=0, prompt_logprobs=1)
    (scored,) = llm.generate(PROMPT, params, use_tqdm=False)
    ids = scored.prompt_token_ids
    prompt = {"text": PROMPT, "ids": ids, "texts": [PROMPT] * 2, "lists of ids": [ids] * 2}[form]
    reply = server.post(
        PATH, prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    expected = [None] + [
        p[i].logprob for i, p in zip(ids[1:], scored.prompt_logprobs[1:], strict=True)
    ]
    assert len(reply["choices"]) == (1 if form in ("text", "ids") else 2)
    for choice in reply["choices"]:
        logprobs = choice["logprobs"]
        assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
        assert logprobs["token_logprobs"][: len(ids)] == expected
        assert logprobs["top_logprobs"][0] is None
        assert choice["text"].startswith(PROMPT if "text" in form else f"<s>{PROMPT}")
        for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[
            1 : len(ids)
        ]:
            assert choice["text"].startswith(token, offset)


@pytest.mark.parametrize(
    "options",
    [{}, {"echo": True}, {"echo": True, "max_tokens": 0}, {"stop": ["e", "t "], "max_tokens": 99}],
)
def test_a_stream_joins_to_the_whole_reply(server, options):
    body = dict(SAMPLED, prompt=[PROMPT, "größer 😀"], return_token_ids=True, **options)
    whole = server.post(PATH, **body)
    *chunks, last = server.stream(PATH, **body, stream_options={"include_usage": True})
    assert join(chunks) == whole["choices"]
    assert last["choices"] == []
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert last["usage"][count] == whole["usage"][count]
    assert {(c["seed"], c["system_fingerprint"]) for c in chunks} == {
        (7, whole["system_fingerprint"])
    }
    if "stop" in options:
        assert {choice["stop_reason"] for choice in whole["choices"]} & {"e", "t "}


def test_text_offsets_point_at_the_tokens_past_omitted_special_ones(server, llm):
    letters = llm.tokenizer.convert_tokens_to_ids(["a", "th", "Ġt"])
    (choice,) = server.post(
        PATH, prompt=PROMPT, echo=True, logprobs=0, seed=1, temperature=50, max_tokens=40,
        allowed_token_ids=[BOS, *letters],
    )["choices"]  # fmt: skip
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert tokens.count("<s>") > 1
    lengths = [len(token) * (token != "<s>") for token in tokens]
    assert [*offsets, len(choice["text"])] == [0, *itertools.accumulate(lengths)]


def test_line_separators_in_the_text_do_not_split_an_event(server):
    prompt = "a\u2028b\x85c\u2029\r\n\ndata: [DONE]"
    chunks = server.stream(PATH, prompt=prompt, echo=True, max_tokens=0)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == [prompt]


def test_minus_infinity_is_the_floor(server):
    (choice,) = server.post(
        PATH, prompt=PROMPT, max_tokens=1, logprobs=3, top_p=0.001,
        logprobs_mode="processed_logprobs",
    )["choices"]  # fmt: skip
    assert sorted(choice["logprobs"]["top_logprobs"][0].values()) == [-9999.0, -9999.0, 0.0]


def test_no_two_tokens_share_a_key_in_top_logprobs(tiny):
    # The tokenizer has no text for the ids that only pad the vocabulary.
    with Server(tiny(vocab_size=400), "--max-logprobs=400") as padded:
        (choice,) = padded.post(PATH, prompt=PROMPT, max_tokens=1, logprobs=400)["choices"]
    (top,) = choice["logprobs"]["top_logprobs"]
    assert len(top) == 400
    assert sum(name.startswith("token_id:") for name in top) == 15
    assert top[choice["logprobs"]["tokens"][0]] == choice["logprobs"]["token_logprobs"][0]


def test_arrays_and_prompt_logprobs_travel_exactly(server, llm):
    asked = dict(return_logits=True, return_prompt_logits=True, return_hidden_states=True)
    asked |= dict(temperature=0, max_tokens=3, prompt_logprobs=2)
    (offline,) = llm.generate(PROMPT, SamplingParams(**asked), use_tqdm=False)
    (choice,) = server.post(PATH, prompt=PROMPT, **asked)["choices"]
    tensors = {
        "logits": offline.outputs[0].logits,
        "hidden_states": offline.outputs[0].hidden_states,
        "prompt_logits": offline.prompt_logits,
        "prompt_hidden_states": offline.prompt_hidden_states,
    }
    for name, tensor in tensors.items():
        array = choice[name]
        assert (array["dtype"], array["shape"]) == ("float32", list(tensor.shape))
        assert base64.b64decode(array["data"]) == np.asarray(tensor).tobytes()
    assert choice["prompt_logprobs"] == [
        position
        and {
            str(i): {"logprob": e.logprob, "rank": e.rank, "decoded_token": e.decoded_token}
            for i, e in position.items()
        }
        for position in offline.prompt_logprobs
    ]


def test_usage_counts_cached_tokens_within_one_salt(server):
    def cached(salt):
        reply = server.post(PATH, prompt=list(range(5, 45)), max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_a_prompt_is_cut_only_on_request(server):
    prompt = [5] * 1500 + [6, 7]
    error = refusal(server.http.post(PATH, json={"prompt": prompt}))
    assert "1,502" in error["message"] and "1,024" in error["message"]
    (choice,) = server.post(
        PATH, prompt=prompt, truncate_prompt_tokens=3, return_token_ids=True,
        return_tokens_as_token_ids=True, logprobs=0, logit_bias={str(EOS): 100},
    )["choices"]  # fmt: skip
    assert choice["prompt_token_ids"] == [5, 6, 7]
    assert choice["logprobs"]["tokens"] == [f"token_id:{EOS}"]


def test_smol_answers_and_labels_the_bytes_of_a_split_emoji():
    emoji = [187, 249, 242, 228]
    with Server(SMOL, "--max-model-len=256") as smol, smol.client() as client:
        text = smol.post("/detokenize", tokens=emoji)["prompt"]
        ask = dict(model=SMOL, temperature=0, max_tokens=16)
        ask["messages"] = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in client.chat.completions.create(**ask).choices[0].message.content
        only_emoji = {"allowed_token_ids": emoji, "return_token_ids": True}
        ask |= dict(temperature=1000, seed=1, max_tokens=32, logprobs=True, extra_body=only_emoji)
        (choice,) = client.chat.completions.create(**ask).choices
        scored = smol.post(PATH, prompt=[28, *emoji, 28], echo=True, logprobs=0, max_tokens=0)
        unfinished = smol.post(
            PATH, prompt=[173, 220], echo=True, max_tokens=1, allowed_token_ids=[122]
        )
        for bad in ("", [], [49152], [-1]):
            assert refusal(smol.http.post(PATH, json={"prompt": bad}))["param"] == "prompt"
    own_bytes = dict(zip(emoji, text.encode(), strict=True))
    assert len(text) == 1 and set(choice.token_ids) == set(emoji)
    assert [e.bytes for e in choice.logprobs.content] == [[own_bytes[i]] for i in choice.token_ids]
    assert unfinished["choices"][0]["text"] == "€"
    (echo,) = scored["choices"]
    assert echo["text"] == f",{text},"
    assert echo["logprobs"]["tokens"][1:5] == [f"bytes:\\x{byte:02x}" for byte in text.encode()]
    assert echo["logprobs"]["text_offset"] == [0, 1, 1, 1, 1, 2]
