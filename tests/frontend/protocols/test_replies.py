"""A reply's size, and the fingerprint that comes with it."""

import argparse
import asyncio
import json
import shutil
import tracemalloc
from pathlib import Path

import pytest

from samebit import AsyncLLM, Limits, RequestError, SamplingParams
from samebit.frontend.cli import serving
from samebit.frontend.protocols.encoding import encode_in_pieces
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.generation import Generation
from tests.checkpoints import VOCAB_SIZE
from tests.engines import streamed
from tests.frontend.protocols.services import as_read, prepared

LIMIT = 1_000_000
CHAT = dict(messages=[{"role": "user", "content": "hello"}], seed=7, max_tokens=12)
TEMPLATE = "{{ messages[0].content }}\n!"


@pytest.fixture(scope="module")
def engine(tiny):
    with AsyncLLM(tiny(), num_threads=1, limits=Limits(max_array_bytes=LIMIT)) as engine:
        yield engine


def answer(engine, path, body, *flags):
    """The reply of a server with these flags, before it is encoded."""
    parser = argparse.ArgumentParser()
    serving.add_reply_arguments(parser)
    args = parser.parse_args(flags, argparse.Namespace(model="tiny"))
    service = serving.build_service(engine, args, wait=True)

    async def ask():
        reply = await prepared(service, path, body)
        return await reply.render(await reply.run()) if isinstance(reply, Generation) else reply

    return asyncio.run(ask())


GROWING = {
    "floats": ("/pooling", lambda k: dict(input=[[5] * 10] * k, task="token_embed")),
    "base64": (
        "/pooling",
        lambda k: dict(input=[[5] * 100] * k, task="token_embed", encoding_format="base64"),
    ),
    "embeddings": ("/v1/embeddings", lambda k: dict(input=[[5]] * 20 * k)),
    "logits": (
        "/v1/completions",
        lambda k: dict(prompt=[5] * 8 * k, max_tokens=0, return_prompt_logits=True),
    ),
    "chat logits": (
        "/v1/chat/completions",
        lambda k: dict(CHAT, n=k, ignore_eos=True, return_logits=True),
    ),
    "chat logprobs": (
        "/v1/chat/completions",
        lambda k: dict(CHAT, n=k, ignore_eos=True, logprobs=True, top_logprobs=20),
    ),
    "repeated logprobs": (
        "/v1/completions",
        lambda k: dict(prompt=[5] * 50, n=k, echo=True, logprobs=5, prompt_logprobs=5),
    ),
}


@pytest.mark.parametrize(("path", "body_of"), GROWING.values(), ids=GROWING)
def test_the_largest_reply_that_passes_fits_the_limit_and_is_never_held_whole(
    engine, path, body_of
):
    passes, fails, reply = 0, 128, None
    while fails - passes > 1:
        size = (passes + fails) // 2
        try:
            reply, passes = answer(engine, path, body_of(size)), size
        except (ApiError, RequestError) as error:
            assert "max_array_bytes" in str(error).replace("-", "_")
            fails = size
    assert fails < 128
    tracemalloc.start()
    try:
        length = sum(map(len, encode_in_pieces(reply)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert LIMIT / 3 < length <= LIMIT
    assert peak < length / 2


def test_whatever_changes_an_answer_changes_its_fingerprint(engine, tiny, tmp_path):
    def ask(engine, *flags):
        body = dict(CHAT, logprobs=True, return_token_ids=True)
        reply = as_read(answer(engine, "/v1/chat/completions", body, *flags))
        return reply["system_fingerprint"], json.dumps(reply["choices"])

    clean, marked = tmp_path / "clean.jinja", tmp_path / "marked.jinja"
    clean.write_text(TEMPLATE)
    marked.write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    templated = ask(engine, f"--chat-template={clean}")
    for template in (marked, TEMPLATE, "\ufeff" + TEMPLATE):
        assert ask(engine, f"--chat-template={template}") == templated

    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    shutil.copy(marked, folder / "chat_template.jinja")
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.1}')
    with AsyncLLM(folder, num_threads=1) as other:
        assert ask(other) == templated
    with AsyncLLM(tiny(), num_threads=1, generation_config=tmp_path) as other:
        cold = ask(other)

    fingerprints, answers = zip(ask(engine), templated, cold, strict=True)
    assert len(set(fingerprints)) == len(set(answers)) == 3
    assert all(fingerprint.startswith(engine.fingerprint) for fingerprint in fingerprints)


def test_ranks_are_the_same_for_a_few_listed_ids_and_for_all(engine):
    """A long list is ranked by one sort, or it would stall every stream. Banned tokens all tie."""

    def ranks(token_ids):
        params = SamplingParams(
            max_tokens=1,
            logprob_token_ids=list(token_ids),
            allowed_token_ids=list(range(100, 300)),
            logprobs_mode="processed_logprobs",
            seed=1,
        )
        (position,) = streamed(engine, "the sea", params)[-1].outputs[0].logprobs
        return {token_id: entry.rank for token_id, entry in position.items()}

    assert ranks(range(VOCAB_SIZE)) == ranks(range(200)) | ranks(range(200, VOCAB_SIZE))
