"""The changes that let a template write a conversation that it would refuse, or write in part.

Each change keeps all that was said, and in its order. It is made only if the template needs it.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from samebit.frontend.chat.formats import Format
from samebit.frontend.chat.messages import (
    REASONING_KEYS,
    Arguments,
    Message,
    speaker_of,
    with_arguments,
)

Adaptation = Callable[[list[Message]], list[Message]]

RESULT_TAGS = ("<tool_response>", "</tool_response>")  # the usual ones, around a tool's result
_SHORT_ID_CHARS = 9
_INSTRUCTING = ("system", "developer")


class Plan(NamedTuple):
    changes: list[Adaptation]  # in the order in which they are made
    by_harm: list[Adaptation]  # the same, from the one that is best done without


def plans(format_: Format) -> Iterator[Plan]:
    """Plans differ in how they write calls, as one template refuses the way that another needs."""
    mild: list[Adaptation] = [
        _shorten_ids,
        _join_opening_instructions,
        _wrap_odd_arguments,
        _make_one_call_a_turn,
        _join_reasoning_to_content,
        _fill_empty_replies,
        _move_system_to_question,
    ]

    def plan(first: Sequence[Adaptation], last: Sequence[Adaptation] = ()) -> Plan:
        to_user = _give_instructions_to_user
        in_place, join = _keep_later_instructions_in_place, _join_turns_of_one_role
        names, opening = _write_names_as_text, _open_with_user
        return Plan(
            [names, *first, in_place, *mild, opening, to_user, join, *last],
            [*first, opening, to_user, in_place, join, names, *mild, *last],
        )

    for first in ([], [_part_text_from_calls]):
        yield plan(first)
        yield plan(first, [_write_arguments_as_text])
        yield plan(first, [_make_empty_content_null])
        yield plan(first, [_write_arguments_as_text, _make_empty_content_null])
    calls_as_text = partial(_write_calls_as_text, format_)
    yield plan([calls_as_text])
    yield plan([_give_results_to_user, calls_as_text])


def _change_calls(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    return [
        m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def _write_names_as_text(messages: list[Message]) -> list[Message]:
    """Few templates write a speaker's name. It goes after a thought, which they may drop."""

    def named(message: Message) -> Message:
        said = message["content"].rpartition("</think>")[2].lstrip("\n")
        before = message["content"].removesuffix(said)
        return _without(message, "name") | {"content": f"{before}{message['name']}: {said}"}

    return [named(m) if speaker_of(m) else m for m in messages]


def _shorten_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only call ids of nine letters and digits."""

    def shortened(holder: Any, key: str) -> Any:
        given = holder.get(key) if isinstance(holder, Mapping) else None
        if not isinstance(given, str) or (len(given) == _SHORT_ID_CHARS and given.isalnum()):
            return holder
        return {**holder, key: hashlib.sha256(ascii(given).encode()).hexdigest()[:_SHORT_ID_CHARS]}

    messages = [shortened(message, "tool_call_id") for message in messages]
    return _change_calls(messages, lambda call: shortened(call, "id"))


def _write_arguments_as_text(messages: list[Message]) -> list[Message]:
    """DeepSeek's templates add the arguments to a string."""

    def as_text(value: Any) -> Any:
        if isinstance(value, Arguments):
            return value.sent
        with suppress(TypeError, ValueError, RecursionError):  # a Python value that JSON lacks
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return value

    return _change_calls(messages, lambda call: with_arguments(call, as_text))


def _wrap_odd_arguments(messages: list[Message]) -> list[Message]:
    """A template that writes arguments one by one takes nothing but an object."""

    def as_object(value: Any) -> Any:
        return value if isinstance(value, Mapping) else {"arguments": value}

    return _change_calls(messages, lambda call: with_arguments(call, as_object))


def _make_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama 3's and gpt-oss's templates write one call in a message, and then its result."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if not is_result:
            turns += run
            continue
        results, calls = list(run), turns[-1].get("tool_calls", []) if turns else []
        if len(calls) < 2:
            turns += results
            continue
        reply = turns.pop()
        ids = [call.get("id") if isinstance(call, Mapping) else None for call in calls]
        result_of = {str(result.get("tool_call_id")): result for result in results}
        if len(results) == len(calls) and result_of.keys() == set(map(str, ids)):
            results = [result_of[str(i)] for i in ids] if len(result_of) == len(ids) else results
        for place, call in enumerate(calls):
            speaker = {"role": "assistant", "content": ""} if place else reply
            turns += [speaker | {"tool_calls": [call]}, *results[place : place + 1]]
        turns += results[len(calls) :]
    return turns


def _join_opening_instructions(messages: list[Message]) -> list[Message]:
    """Many templates take one system message, at the start."""
    opening = list(takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    if len(opening) < 2:
        return messages
    return [_joined(opening), *messages[len(opening) :]]


def _join_reasoning_to_content(messages: list[Message]) -> list[Message]:
    """Beside a call, gpt-oss's template takes one of the two, and writes it as reasoning."""

    def joined(message: Message) -> Message:
        text = f"{message['thinking']}\n\n{message['content']}"
        return _without(message, *REASONING_KEYS) | {"content": text}

    return [
        joined(m) if m.get("tool_calls") and m.get("thinking") and m["content"] else m
        for m in messages
    ]


def _fill_empty_replies(messages: list[Message]) -> list[Message]:
    """Mistral's newer templates refuse a reply with nothing in it, which a model can write."""
    return [
        _without(m, "name") | {"content": " "}
        if m["role"] == "assistant" and not m["content"] and "tool_calls" not in m
        else m
        for m in messages
    ]


def _move_system_to_question(messages: list[Message]) -> list[Message]:
    """Mistral's older templates join the two, but only while the question is the last message."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not questions or messages[0]["role"] != "system" or messages[-1]["role"] != "tool":
        return messages
    last = questions[-1]
    joined = _joined([messages[0], messages[last]]) | {"role": "user"}
    return [*messages[1:last], joined, *messages[last + 1 :]]


def _make_empty_content_null(messages: list[Message]) -> list[Message]:
    """DeepSeek R1's templates write calls only where the content is null."""
    return [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]


def _part_text_from_calls(messages: list[Message]) -> list[Message]:
    """Llama 3's template writes a reply's calls or its text, and not both."""
    turns: list[Message] = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            turns.append(_without(message, "tool_calls"))
            message = _without(message, *REASONING_KEYS) | {"content": ""}
        turns.append(message)
    return turns


def _write_calls_as_text(format_: Format, messages: list[Message]) -> list[Message]:
    """Granite 3's and SmolLM3's templates expect the calls in the text, as the model wrote them."""
    array = next((form for form in format_.calls if form.is_json and form.start), None)

    def as_json(call: Any) -> str:
        if isinstance(call, Mapping) and isinstance(function := call.get("function"), Mapping):
            call = {"name": function.get("name"), "arguments": function["arguments"]}
        return json.dumps(call, ensure_ascii=False, skipkeys=True, default=str)

    def written(message: Message) -> Message:
        calls = list(map(as_json, message["tool_calls"]))
        if array:
            calls = [f"{array.opener}[{', '.join(calls)}{array.closer.replace(' ', '')}"]
        else:
            calls = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
        text = "\n".join(filter(None, [message["content"], *calls]))
        rest = message if speaker_of(message) else _without(message, "name")
        return _without(rest, "tool_calls") | {"content": text}

    return [written(m) if "tool_calls" in m else m for m in messages]


def _give_results_to_user(messages: list[Message]) -> list[Message]:
    opener, closer = RESULT_TAGS
    return [
        {"role": "user", "content": f"{opener}\n{m['content']}\n{closer}"}
        if m["role"] in ("tool", "function")
        else m
        for m in messages
    ]


def _keep_later_instructions_in_place(messages: list[Message]) -> list[Message]:
    """Qwen3.5's template takes a system message only at the start.

    A later one joins the question or the result before it. Moved to the start it would change the
    whole prompt, and as a new question it would make the template drop the thoughts before it.
    """
    turns: list[Message] = []
    for instructs, run in groupby(messages, lambda message: message["role"] in _INSTRUCTING):
        if not instructs or not turns:
            turns += run
        elif turns[-1]["role"] in ("user", "tool"):
            turns.append(_joined([turns.pop(), *run]))
        else:
            turns.append(_joined(list(run)) | {"role": "user"})
    return turns


def _open_with_user(messages: list[Message]) -> list[Message]:
    """Gemma's and Mistral's templates refuse a chat that opens with the assistant's greeting."""
    start = next((i for i, m in enumerate(messages) if m["role"] not in _INSTRUCTING), 0)
    if messages[start]["role"] != "assistant":
        return messages
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def _give_instructions_to_user(messages: list[Message]) -> list[Message]:
    """Gemma 2's template takes no system message."""
    return [m | {"role": "user"} if m["role"] in _INSTRUCTING else m for m in messages]


def _join_turns_of_one_role(messages: list[Message]) -> list[Message]:
    """Gemma's and Mistral's templates want the user and the assistant to take turns."""
    turns: list[Message] = []
    for role, run in groupby(messages, lambda m: None if "tool_calls" in m else m["role"]):
        alike = list(run)
        turns += [_joined(alike)] if role in ("user", "assistant") else alike
    return turns


def _joined(messages: list[Message]) -> Message:
    if len(set(map(speaker_of, messages))) > 1:  # one message has room for one name
        messages = _write_names_as_text(messages)
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}
