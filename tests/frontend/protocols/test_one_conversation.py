"""One conversation gives the same tokens in each protocol, and a stream adds up to the reply."""

import asyncio
import json

import pytest

from samebit.frontend.protocols.service import Service
from tests.frontend.protocols.scripted import (
    CHAT_TOOLS,
    CORK,
    DRAFT,
    MESSAGES_TOOLS,
    QUESTION,
    RESPONSES_TOOLS,
    SCHEMA,
)
from tests.frontend.protocols.services import as_read, prepared, written

CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": CORK}}
TOOLS = dict(tools=CHAT_TOOLS), dict(tools=RESPONSES_TOOLS), dict(tools=MESSAGES_TOOLS)
# At this temperature the script counts for nothing, and the seed decides.
NOISE = (dict(temperature=1000, ignore_eos=True),) * 3
HISTORY = (
    dict(messages=[
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "wet"},
    ]),
    dict(instructions="Be brief.", input=[
        QUESTION,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": CORK},
        {"type": "function_call_output", "call_id": "1", "output": "wet"},
    ]),
    dict(system=[{"type": "text", "text": "Be brief.", "cache_control": {}}], messages=[
        QUESTION,
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": ""},
            {"type": "text", "text": "Wait."},
            {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Cork"}},
        ]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "1", "content": "wet"},
        ]},
    ]),
)  # fmt: skip
NAMED = (
    dict(tool_choice={"type": "function", "function": {"name": "weather"}}),
    dict(tool_choice={"type": "function", "name": "weather"}),
    dict(tool_choice={"type": "tool", "name": "weather"}),
)
FORMAT = (
    dict(response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}),
    dict(text={"format": {"type": "json_schema", "schema": SCHEMA}}),
    dict(output_config={"format": {"type": "json_schema", "schema": SCHEMA}}),
)
NO_THOUGHT = (
    dict(reasoning_effort="none"),
    dict(reasoning={"effort": "none"}),
    dict(thinking={"type": "disabled"}),
)
SHORT = dict(max_tokens=1), dict(max_output_tokens=1), dict(max_tokens=1)
CUT_CALL = dict(max_tokens=6), dict(max_output_tokens=6), dict(max_tokens=6)
BUDGET = (
    dict(thinking_token_budget=0),
    dict(thinking_token_budget=0),
    dict(thinking={"type": "enabled", "budget_tokens": 0}),
)
QUESTIONS = (
    dict(messages=[QUESTION], max_tokens=20),
    dict(input="Rain?", max_output_tokens=20),
    dict(messages=[QUESTION], max_tokens=20),
)
# The parts of a request in the three protocols, and the blocks of Messages' reply.
CASES = {
    "a call": ([TOOLS], "thinking text tool_use"),
    "a named call": ([TOOLS, NAMED], "thinking tool_use"),
    "a format": ([FORMAT], "thinking text"),
    "no thought": ([NO_THOUGHT], "text"),
    "a cut thought": ([SHORT], "thinking"),
    "a cut call": ([TOOLS, CUT_CALL], "thinking text"),
    "no budget to think": ([BUDGET], "text"),
    "no budget to think, and a format": ([BUDGET, FORMAT], "text"),
    "a tool's result": ([TOOLS, HISTORY], "text"),
    "noise": ([TOOLS, HISTORY, NOISE], "text"),
}


def fold_chat(chunks):
    first, *middle, last, done = chunks
    assert done == "[DONE]" and not last["choices"]
    message, token_ids = {"reasoning": None, **first["choices"][0]["delta"]}, []
    for chunk in middle:
        (choice,) = chunk["choices"]
        delta = choice.pop("delta")
        token_ids += choice["token_ids"]
        for key in ("reasoning", "content"):
            if delta.get(key):
                message[key] = (message[key] or "") + delta[key]
        for call in delta.get("tool_calls", ()):
            calls = message.setdefault("tool_calls", [])
            if (index := call.pop("index")) == len(calls):
                calls.append(call)
            else:
                calls[index]["function"]["arguments"] += call["function"]["arguments"]
    if "tool_calls" in message:
        message["content"] = message["content"] or None
    choices = [choice | {"message": message, "token_ids": token_ids}]
    return first | {"object": "chat.completion", "choices": choices, "usage": last["usage"]}


def fold_responses(chunks):
    """The last event holds the whole reply, so its items are put together from the deltas too."""
    assert [chunk["sequence_number"] for chunk in chunks] == list(range(len(chunks)))
    items = []
    for chunk in chunks:
        match chunk:
            case {"type": "response.output_item.added", "item": item}:
                items.append(item)
            case {"type": "response.content_part.added", "part": part}:
                items[-1]["content"].append(part)
            case {"type": "response.function_call_arguments.delta", "delta": delta}:
                items[-1]["arguments"] += delta
            case {"delta": delta}:
                items[-1]["content"][0]["text"] += delta
            case {"type": "response.output_item.done", "item": item}:
                items[-1]["status"] = item["status"]
                assert items[chunk["output_index"]] == item
    assert chunks[-1]["response"]["output"] == items
    return chunks[-1]["response"]


def fold_messages(chunks):
    message, arguments = chunks[0]["message"], ""
    blocks = message["content"]
    for chunk in chunks:
        match chunk:
            case {"type": "content_block_start", "content_block": block}:
                blocks.append(block)
            case {"delta": {"partial_json": text}}:
                arguments += text
            case {"type": "content_block_delta", "delta": delta, "index": index}:
                key = delta["type"].removesuffix("_delta")
                blocks[index][key] += delta[key]
            case {"type": "content_block_stop", "index": index} if arguments:
                blocks[index]["input"], arguments = json.loads(arguments), ""
            case {"type": "message_delta", "delta": delta, "usage": usage, "token_ids": ids}:
                message |= {**delta, "usage": usage, "token_ids": ids}
    return message


FOLDS = {
    "/v1/chat/completions": fold_chat,
    "/v1/responses": fold_responses,
    "/v1/messages": fold_messages,
}


async def ask(service, path, body):
    """Returns the whole reply, or the chunks of a stream, as a client reads them."""
    generation = await prepared(service, path, body)
    if not body.get("stream"):
        return as_read(await generation.render(await generation.run()))
    with service.engine.submit(generation.states) as outputs:
        chunks = [chunk async for item in outputs for chunk in written(generation, *item)]
    return list(map(as_read, chunks + generation.closing_chunks()))


def test_a_stop_string_does_not_end_a_thought_that_is_split_off(scripted):
    service = Service(engine=scripted, model_names=("tiny",))
    body = QUESTIONS[2] | dict(stop_sequences=["."])
    reply = asyncio.run(ask(service, "/v1/messages", body))
    thought, text = reply["content"]
    assert (thought["thinking"], text["text"], reply["stop_sequence"]) == (DRAFT, "Wait", ".")


@pytest.mark.parametrize(("parts", "kinds"), CASES.values(), ids=CASES)
def test_the_protocols_give_equal_tokens_and_each_reply_is_its_stream_folded(
    scripted, parts, kinds
):
    parsers = dict(reasoning_parser="auto", tool_call_parser="auto")
    service = Service(engine=scripted, model_names=("tiny",), **parsers)
    replies = []
    for (path, fold), *own_parts in zip(FOLDS.items(), QUESTIONS, *parts, strict=True):
        body = {key: value for part in own_parts for key, value in part.items()}
        body |= dict(seed=5, return_token_ids=True)
        # Each has a salt of its own, or the second would count cached tokens.
        whole = asyncio.run(ask(service, path, body | {"cache_salt": repr(body)}))
        body |= {"stream_options": {"include_usage": True}} if fold is fold_chat else {}
        body |= {"stream": True}
        assert fold(asyncio.run(ask(service, path, body | {"cache_salt": repr(body)}))) == whole
        replies.append(whole)
    chat, response, message = replies
    assert [block["type"] for block in message["content"]] == kinds.split()
    chat["token_ids"] = chat["choices"][0]["token_ids"]
    for name in ("prompt_token_ids", "token_ids", "seed", "system_fingerprint"):
        assert chat[name] == response[name] == message[name]
    prompt = scripted.codec.decode(chat["prompt_token_ids"])
    assert ("Hm." in prompt) == (HISTORY in parts)
