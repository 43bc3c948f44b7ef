"""How Samebit 0.1 read a conversation and wrote its reply, which its batch results depend on.

This file is frozen. The chat path has moved on, so a stored request is first made into one that it
still answers as it did: the prompt is written out here, and the calls are read here.
"""

import json
import re
import time
from typing import Any

from samebit.frontend.protocols.service import ReplyMeta

VERBATIM_TEMPLATE = "{{ messages[0].content }}"

_CHAT_FIELDS = {
    "messages",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template_kwargs",
    "reasoning_effort",  # these two were accepted and not read
    "include_reasoning",
}
# Outside logprobs, whose keys can be tokens, a field that is not among these came later.
REPLY_KEYS = """
    arguments bytes cached_tokens choices completion_tokens content count created data decoded_token
    document dtype embedding finish_reason function hidden_states id index label logits logprob
    logprobs max_model_len message model name num_classes object probs prompt prompt_hidden_states
    prompt_logits prompt_logprobs prompt_token_ids prompt_tokens prompt_tokens_details rank
    relevance_score results role score seed shape stop_reason system_fingerprint text text_offset
    token token_ids token_logprobs token_strs tokens tool_calls top_logprobs total_tokens type usage
""".split()  # noqa: SIM905
_DATED = re.compile(r"""date_string = strftime_now\(["']([^"']+)["']\)""")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_LLAMA_MARK = "<|python_tag|>"
_BETWEEN_CALLS = re.compile(r"[\s;,]*")

Json = dict[str, Any]
Call = tuple[str, str]  # the name and the arguments


def restate(body: Json, tokenizer: Any, template: str | None, meta: ReplyMeta) -> Json:
    """The same request without tools, and with its whole prompt as the only message."""
    body = _without_nulls(body)
    restated = {name: value for name, value in body.items() if name not in _CHAT_FIELDS}
    text = _write_prompt(body, tokenizer, template, meta)
    restated["messages"] = [{"role": "user", "content": text}]
    if schema := _forced_schema(body):
        restated["structured_outputs"] = {"json": schema}
    return restated


def add_calls(reply: Json, body: Json, meta: ReplyMeta) -> None:
    """Turn the reply to a restated request into the reply to `body`."""
    body = _without_nulls(body)
    wanted = body.get("tool_choice", "auto")
    if not body.get("tools") or wanted == "none":
        return
    names = [tool["function"]["name"] for tool in body["tools"]]
    for choice in reply["choices"]:
        message = choice["message"]
        if isinstance(wanted, dict):
            content, calls = "", [(wanted["function"]["name"], message["content"])]
        else:
            content, calls = _read_calls(message["content"], names)
            calls = calls if body.get("parallel_tool_calls", True) else calls[:1]
            if calls and choice["finish_reason"] == "stop":
                choice["finish_reason"] = "tool_calls"
        if calls:
            message["content"] = content or None
            message["tool_calls"] = [
                {
                    "id": f"call_{meta.id[:24]}_{choice['index']}_{number}",
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                for number, (name, arguments) in enumerate(calls)
            ]


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _write_prompt(body: Json, tokenizer: Any, template: str | None, meta: ReplyMeta) -> str:
    then, tools = time.localtime(meta.created), body.get("tools") or None
    templates = str(template or tokenizer.chat_template)
    messages = list(map(_plain_message, body["messages"]))
    if "developer" not in templates:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    dated = _DATED.search(templates)
    variables = {"date_string": time.strftime(dated[1], then)} if dated else {}
    # The template read the clock just when the reply was created.
    source = tokenizer.get_chat_template(template, tools)
    source = _CLOCK.sub(lambda call: json.dumps(time.strftime(call[2], then)), source)
    continues = body.get("continue_final_message", False)
    text: str = tokenizer.apply_chat_template(
        messages,
        tools=tools,
        chat_template=source,
        add_generation_prompt=body.get("add_generation_prompt", not continues),
        continue_final_message=continues,
        tokenize=False,
        **variables | body.get("chat_template_kwargs", {}),
    )
    return text


def _plain_message(message: Json) -> Json:
    plain = _without_nulls(message)
    content = plain.get("content", "")
    if isinstance(content, list):
        content = "\n".join(p["refusal" if p["type"] == "refusal" else "text"] for p in content)
    plain["content"] = content
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = list(map(_plain_call, calls))
    return plain


def _plain_call(call: Json) -> Json:
    arguments = call["function"]["arguments"] or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _forced_schema(body: Json) -> Json | None:
    functions = {tool["function"]["name"]: tool["function"] for tool in body.get("tools", ())}
    wanted = body.get("tool_choice")
    if isinstance(wanted, dict):
        return _arguments_schema(functions[wanted["function"]["name"]])
    if wanted != "required":
        return None
    definitions, calls = {}, []
    for index, (name, function) in enumerate(functions.items()):
        home = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _move_references(_arguments_schema(function), home)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": home}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    schema = {"$defs": definitions, "type": "array", "items": {"anyOf": calls}, "minItems": 1}
    return schema if body.get("parallel_tool_calls", True) else {**schema, "maxItems": 1}


def _arguments_schema(function: Json) -> Json:
    no_arguments = {"properties": {}, "additionalProperties": False}
    return {"type": "object", **(function.get("parameters") or no_arguments)}


def _move_references(schema: Any, home: str) -> Any:
    """A schema's references count from its root, which now lies at `home`."""
    if isinstance(schema, list):
        return [_move_references(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _move_references(value, home) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = home + reference[1:]
    return moved


def _read_calls(text: str, names: list[str]) -> tuple[str, list[Call]]:
    """The content and the calls: the whole text as JSON, or else Hermes tags after any thought."""
    head = text.lstrip()
    if head.startswith(("{", "[", _LLAMA_MARK)):
        calls, rest = _parse_calls(head.removeprefix(_LLAMA_MARK))
        if calls and not rest and all(name in names for name, _ in calls):
            return "", calls
    content, calls = "", []
    if head.startswith("<think>"):
        thought, tag, text = text.partition("</think>")
        content = thought + tag
    while _OPEN in text:
        before, _, inside = text.partition(_OPEN)
        found, rest = _parse_calls(inside) if inside.lstrip()[:1] in ("{", "[") else ([], "")
        content += before.rstrip() if found else before + _OPEN
        text = rest.removeprefix(_CLOSE).lstrip() if found else inside
        calls += found
    return content + text, calls


def _parse_calls(text: str) -> tuple[list[Call], str]:
    """Calls in a row or in an array, up to a closing tag or the end, and the text from there on.

    Nothing, if anything else stands among them.
    """
    values: list[Any] = []
    position = 0
    try:
        while gap := _BETWEEN_CALLS.match(text, position):
            position = gap.end()
            if position == len(text) or text.startswith(_CLOSE, position):
                break
            value, position = json.JSONDecoder().raw_decode(text, position)
            values += value if isinstance(value, list) else [value]
        return [_to_call(value) for value in values], text[position:]
    except (ValueError, RecursionError):
        return [], ""


def _to_call(value: Any) -> Call:
    if isinstance(value, dict) and value.keys() <= {"type", "name", "arguments", "parameters"}:
        name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
        if isinstance(name, str) and isinstance(arguments, dict):
            encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (name + encoded).encode()  # an escaped lone surrogate could not be sent
            return name, encoded
    raise ValueError("not a tool call")
