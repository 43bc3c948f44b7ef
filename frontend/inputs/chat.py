"""Writes a conversation out as text, in the sandbox that transformers keeps for chat templates."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt

_TEXT_KEY_OF_PART = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}


def render_chat(tokenizer: Any, chat: ChatPrompt) -> str:
    """The text holds its own special tokens, so the tokenizer must add none."""
    if chat.chat_template is None and not tokenizer.chat_template:
        raise RequestError(
            "this model has no chat template; give one with chat_template, or send a plain prompt",
            "messages",
        )
    if chat.add_generation_prompt and chat.continue_final_message:
        message = "continue_final_message needs add_generation_prompt=False"
        raise RequestError(message, "continue_final_message")
    given = validation.items("messages", chat.messages, "a list of messages")
    if not given:
        raise RequestError("messages must hold at least one message", "messages")
    messages = [_plain_message(message, index) for index, message in enumerate(given)]
    # OpenAI's newer name for "system". Qwen's template drops a message whose role it does not know.
    if "developer" not in str(chat.chat_template or tokenizer.chat_template):
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    variables = _template_variables(tokenizer, chat.chat_template_kwargs)
    try:
        text = tokenizer.apply_chat_template(
            messages,
            tools=chat.tools or None,
            chat_template=chat.chat_template,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            tokenize=False,
            **variables,
        )
    except Exception as error:  # a template is a program, and can fail in any way
        message = f"the chat template cannot write these messages: {str(error)[:500]}"
        raise RequestError(message, "messages") from error
    return validation.text("messages", text)


def _template_variables(tokenizer: Any, variables: object) -> Mapping[str, Any]:
    if not variables:
        return {}
    if not isinstance(variables, Mapping):
        raise validation.refuse("chat_template_kwargs", "a dict", variables)
    # These would reach the renderer as its own arguments, and one of them replaces the template.
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters
    reserved = {*arguments, "messages", "conversations"} - {"documents"}
    for name in variables:
        if name in reserved:
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    return variables


def _plain_message(message: Any, index: int) -> dict[str, Any]:
    """From OpenAI's form to that of templates: content is a string, and arguments are parsed."""
    if hasattr(message, "model_dump"):
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _refuse(index, "must be a dict with a role")
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content")
    if content is None and plain["role"] != "assistant":
        raise _refuse(index, "has no content")
    if isinstance(content, list | tuple):
        content = "\n".join(_text_of_part(part, index) for part in content)
    if not isinstance(content, str | None):
        raise _refuse(index, "must have a string or a list of parts as its content")
    plain["content"] = content or ""
    # Templates test whether the key is there, not whether its list is empty.
    if calls := plain.pop("tool_calls", None):
        calls = validation.items("messages", calls, "given their tool_calls as a list")
        plain["tool_calls"] = [_plain_call(call, index) for call in calls]
    return plain


def _text_of_part(part: object, index: int) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or not isinstance(kind, str) or kind not in _TEXT_KEY_OF_PART:
        raise _refuse(index, f"has a part of type {kind!r}, and only text is supported")
    text = part.get(_TEXT_KEY_OF_PART[kind])
    if not isinstance(text, str):
        raise _refuse(index, f"has a {kind} part without a string")
    return text


def _plain_call(call: object, index: int) -> object:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise _refuse(index, "has a tool call whose arguments are not JSON") from None
    return {**call, "function": {**function, "arguments": arguments}}


def _refuse(index: int, problem: str) -> RequestError:
    return RequestError(f"messages[{index}] {problem}", "messages")
