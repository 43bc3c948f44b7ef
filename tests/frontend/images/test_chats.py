"""Images in chats, in the three protocols, in batch files, in records and on the command line."""

import asyncio
import base64
import json
from dataclasses import replace

import pytest

from samebit import RequestError, load_outputs, save_outputs
from samebit.frontend.batch.verdict import Outcome
from samebit.frontend.images import files
from samebit.frontend.protocols.bodies import tokenizing_bytes
from samebit.frontend.protocols.memory import Lease
from samebit.frontend.protocols.routes import POST_ROUTES
from samebit.frontend.protocols.service import ReplyMeta
from tests.checkpoints import with_tensors
from tests.engines import greedy, one, sampled, start, verify
from tests.frontend.batch.batches import Batch, write
from tests.frontend.protocols.services import App
from tests.images import as_file, data_url, picture, prompt_with
from tests.servers import refusal

PHOTO, SHOT = picture(70, 45), picture(40, 90, 1)
FILES = as_file(PHOTO), as_file(SHOT)
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def text(words, kind="text"):
    return {"type": kind, "text": words}


def bodies(first, second):
    """One conversation in each protocol: an image from the user, and one from a tool."""
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = [{"type": "image_url", "image_url": {"url": data_url(f)}} for f in (first, second)]
    items = [{"type": "input_image", "image_url": data_url(f)} for f in (first, second)]
    blocks = [
        {"type": "image", "source": {"type": "base64", "data": base64.b64encode(f).decode()}}
        for f in (first, second)
    ]
    messages = [
        {"role": "user", "content": [chat[0], text("What?")]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [text("See:"), chat[1]]},
    ]
    input = [
        {"role": "user", "content": [items[0], text("What?", "input_text")]},
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": [text("See:"), items[1]]},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("See:"), blocks[1]]}
    turns = [
        {"role": "user", "content": [blocks[0], text("What?")]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}],
        },
        {"role": "user", "content": [result]},
    ]
    common = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {
        CHAT: common | {"messages": messages, "max_tokens": 16},
        RESPONSES: common | {"input": input, "max_output_tokens": 16},
        MESSAGES: common | {"messages": turns, "max_tokens": 16},
    }


def chat(llm, messages, **options):
    (output,) = llm.chat(messages, greedy(16), use_tqdm=False, **options)
    return output


def ask(*parts):
    content = [
        text(p) if isinstance(p, str) else {"type": "image_pil", "image_pil": p} for p in parts
    ]
    return [{"role": "user", "content": content}]


def test_each_protocol_answers_as_the_library_does(seeing, engine):
    app, asked = App(engine), bodies(*FILES)
    expected = chat(seeing, asked[CHAT]["messages"])
    both = one(seeing, prompt_with("idefics3", PHOTO, SHOT), greedy(1))
    assert expected.prompt_tiles == both.prompt_tiles
    assert expected.fingerprint == seeing.fingerprint_with(None, images=True) != seeing.fingerprint
    for path, body in asked.items():
        reply = app.post(path, body)
        assert reply["prompt_token_ids"] == expected.prompt_token_ids
        assert reply.get("choices", [reply])[0]["token_ids"] == expected.outputs[0].token_ids
        assert reply["system_fingerprint"].startswith(expected.fingerprint)
    opening = app.stream(MESSAGES, asked[MESSAGES])[0]["message"]
    assert opening["system_fingerprint"].startswith(expected.fingerprint)
    count = app.post(f"{MESSAGES}/count_tokens", {"messages": asked[MESSAGES]["messages"]})
    assert count["input_tokens"] == len(expected.prompt_token_ids)
    whole = {
        "messages": asked[CHAT]["messages"],
        "mm_processor_kwargs": {"do_image_splitting": False},
    }
    assert app.post("/tokenize", whole)["count"] < count["input_tokens"] / 2
    assert "cannot carry images" in refusal(app.send(f"{CHAT}/render", asked[CHAT]))["message"]


@pytest.mark.parametrize(
    ("path", "place"),
    [
        (CHAT, "messages[2].content[1]"),
        (RESPONSES, "input[2].output[1]"),
        (MESSAGES, "messages[2].content[0].content[1]"),
    ],
)
def test_a_cut_off_jpeg_is_refused_by_its_place(engine, path, place):
    response = App(engine).send(path, bodies(FILES[0], as_file(SHOT, "JPEG")[:-300])[path])
    assert response.status_code == 400
    assert f"{place} is cut off" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "'input_audio'"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "'video_url'"),
        ({"type": "image_url"}, "no image_url"),
        ({"type": "image_url", "image_url": {"url": 5}}, "not int"),
        ({"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}, '"low"'),
    ],
)
def test_other_parts_are_refused_by_name(engine, part, cause):
    body = {"messages": [{"role": "user", "content": [part]}]}
    assert cause in refusal(App(engine).send(CHAT, body))["message"]


def test_a_users_text_that_spells_the_placeholder_stays_text(seeing):
    output = chat(seeing, ask("<image>", PHOTO, "<image></s>"))
    placeholder = seeing.tokenizer.convert_tokens_to_ids("<image>")
    assert output.prompt_token_ids.count(placeholder) == 16 * len(output.prompt_tiles)
    spelt = [output.prompt[start:end] for start, end in output.prompt_literal_spans]
    assert spelt == ["<image>", "<image>", "</s>"]
    assert verify(seeing, output)[0].ok


_PARTS = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        _PARTS,
        "{% if m.role == 'user' and m.content is not string %}" + _PARTS + "{% else %}"
        "{{ m.content }}{% endif %}",
    ],
)
def test_templates_that_take_only_strings_or_only_parts_write_everything(seeing, content):
    template = (
        "<s>{% for m in messages %}<|{{ m.role }}|>" + content + "</s>{% endfor %}<|assistant|>"
    )
    for messages in (bodies(*FILES)[CHAT]["messages"], [{"role": "user", "content": "Hi"}]):
        assert (
            chat(seeing, messages, chat_template=template).prompt == chat(seeing, messages).prompt
        )


def test_a_template_that_drops_an_image_is_refused(seeing):
    with pytest.raises(RequestError, match="writes <image> 0 times for 1 images"):
        chat(seeing, ask(PHOTO), chat_template="Hello")


def test_images_follow_their_messages_where_those_are_put_in_another_order(seeing):
    calls = [{"id": id, "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
    messages = [*ask("Look"), {"role": "assistant", "tool_calls": calls}]
    for id, image in (("b", SHOT), ("a", PHOTO)):
        messages.append(ask(image)[0] | {"role": "tool", "tool_call_id": id})
    one_call = "{{ m.tool_calls[0].function.name if m.tool_calls }}"
    template = "{% for m in messages %}{{ m.content }}" + one_call + "{% endfor %}"
    output = chat(seeing, messages, chat_template=template)
    assert output.prompt_tiles == chat(seeing, ask(PHOTO, SHOT)).prompt_tiles


def test_the_memory_budget_counts_decoded_pixels_and_not_base64_as_text(engine):
    class Watched(Lease):
        peak = 0

        async def hold(self, **shares):
            await super().hold(**shares)
            self.peak = max(self.peak, self.wanted)

    def leased(side):
        body = bodies(as_file(picture(1, 1).resize((side, side))), FILES[1])[CHAT]
        (route,) = (route for route in POST_ROUTES if CHAT in route.paths)
        asyncio.run(
            route.answer(App(engine).service, body, ReplyMeta("id", memory=(own := Watched())))
        )
        return own

    small, large = leased(10), leased(1000)
    assert large.peak - small.peak > 3 * 1000**2
    assert 10 * 3 * 48**2 < large.wanted < 10**6
    for body in bodies(bytes(10**5), bytes(10**5)).values():
        assert tokenizing_bytes(body, len(json.dumps(body))) < 10**6


def _nudged(tile, by):
    return tile._replace(pixels=bytes([(tile.pixels[0] + by) % 256]) + tile.pixels[1:])


def test_a_record_holds_the_pixels_and_verifies_only_with_them(seeing, tiny, tmp_path):
    output = one(seeing, prompt_with("idefics3", PHOTO, "a"), sampled(logprobs=0))
    save_outputs(output, path := tmp_path / "saved.jsonl")
    assert json.loads(path.read_text())["samebit_record"] == 3
    assert load_outputs(path) == [output]
    first, *others = output.prompt_tiles
    forms = [output.prompt_tiles, [_nudged(first, 128), *others], others, [], [PHOTO]]
    true, other, fewer, none, odd = verify(seeing, [replace(output, prompt_tiles=t) for t in forms])
    assert true.ok and none.other_fingerprint
    assert other.first_mismatch == 0
    assert "placeholder" in fewer.reason and "malformed" in odd.reason

    def change(tensors):
        tensors["model.connector.modality_projection.proj.weight"] *= 2

    for folder in (tiny(), with_tensors(tiny("idefics3"), tmp_path / "other", change)):
        with start(folder) as llm:
            assert verify(llm, output)[0].other_fingerprint


def test_a_batch_with_images_resumes_and_verifies(engine, tmp_path, monkeypatch):
    asked = [*bodies(*FILES).items(), (CHAT, {"messages": ask("no image"), "max_tokens": 2})]
    lines = [
        json.dumps({"custom_id": str(i), "method": "POST", "url": url, "body": body})
        for i, (url, body) in enumerate(asked)
    ]
    batch = Batch(engine, tmp_path)
    write(batch.output, [line for line in batch.run(lines) if line["custom_id"] in "03"])
    assert len({line["samebit"]["fingerprint"] for line in batch.run()}) == 2
    assert batch.outcomes() == {Outcome.VERIFIED: 4}

    decode = files.to_rgb
    for levels, outcome in ((1, Outcome.UNCHECKED), (100, Outcome.FAILED)):

        def otherwise(image, levels=levels):  # as another library would decode the request's file
            is_tile = image.size == (48, 48)
            return decode(image).point(lambda level: level + levels * (not is_tile))

        monkeypatch.setattr(files, "to_rgb", otherwise)
        assert batch.outcomes() == {Outcome.VERIFIED: 1, outcome: 3}


def test_the_command_takes_images_and_its_record_verifies(seeing, samebit, tiny, tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png", saved := tmp_path / "saved.jsonl"]
    for path, file in zip(paths, FILES, strict=False):
        path.write_bytes(file)
    flags = "--image", paths[0], "--image", paths[1], "--max-tokens=4", "--num-threads=1"
    assert samebit("generate", tiny("idefics3"), "What?", *flags, "--save", saved)[0] == 0
    (output,), expected = load_outputs(saved), chat(seeing, ask(PHOTO, SHOT, "What?"))
    assert (output.prompt, output.prompt_tiles) == (expected.prompt, expected.prompt_tiles)
    assert samebit("verify", tiny("idefics3"), saved, "--num-threads=1")[:2] == (
        0,
        "1 of 1 verified\n",
    )
    status, _, errors = samebit("generate", tiny("idefics3"), "What?", "--image", saved)
    assert status == 2 and f"{saved} is not a PNG" in errors
