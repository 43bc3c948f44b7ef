"""Writes a conversation out as text, with a chat template."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import reduce
from inspect import isfunction, ismethod
from typing import Any

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat import adaptations
from samebit.frontend.chat.formats import find_format
from samebit.frontend.chat.image_parts import Run, run_with_images
from samebit.frontend.chat.losses import Marks, with_details_in_body
from samebit.frontend.chat.messages import REASONING_KEYS, Message, plain_messages

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_OPEN_THOUGHT = re.compile(r"<think>(\s*)\Z")
_NAMES_IMAGES = re.compile("""['"]image['"]""")
_FINAL_MARK = "CONTINUE_FINAL_MESSAGE_TAG"  # the name that transformers uses
# The request has fields of its own for these, or they would be taken for options that do nothing.
_RESERVED_VARIABLES = (
    *("messages", "conversation", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)


def render_chat(tokenizer: Any, chat: ChatPrompt, image_marker: str = "") -> str:
    """Returns the prompt. It holds its own special tokens, so the tokenizer must add none."""
    if chat.chat_template is None and not tokenizer.chat_template:
        raise RequestError(
            "this model has no chat template; give one with chat_template, or send a plain prompt",
            "messages",
        )
    if chat.add_generation_prompt and chat.continue_final_message:
        message = "continue_final_message needs add_generation_prompt=False"
        raise RequestError(message, "continue_final_message")
    messages, source = plain_messages(chat.messages), template_source(tokenizer, chat)
    # OpenAI's newer name for "system". Qwen's template drops a message whose role it does not know.
    if "developer" not in source:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if "is_error" not in source:
        messages = [
            m | {"content": f"Error: {m['content']}"} if m.get("is_error") else m for m in messages
        ]
    template = _Template(tokenizer, replace(chat, messages=messages), image_marker)
    try:
        return template.write(messages)
    except RequestError as error:
        return _write_adapted(template, messages, source, error)


def template_source(tokenizer: Any, chat: ChatPrompt) -> str:
    """Returns the template's text, to search in. It holds all of a model's named templates."""
    return str(chat.chat_template or tokenizer.chat_template)


def _write_adapted(
    template: "_Template", messages: list[Message], source: str, error: RequestError
) -> str:
    """Makes all changes of the first plan that works, and takes back each one that is not needed.

    `error` is why the messages cannot be written as they are.
    """
    tried: list[tuple[list[Message], str | RequestError]] = [(messages, error)]

    def attempt(changes: list[adaptations.Adaptation]) -> str | RequestError:
        changed = reduce(lambda given, change: change(given), changes, messages)
        for earlier, result in tried:  # most changes find nothing to change
            if earlier == changed:
                return result
        try:
            tried.append((changed, template.write(changed)))
        except RequestError as refusal:
            tried.append((changed, refusal))
        return tried[-1][1]

    for changes, by_harm in adaptations.plans(find_format(source, ())):
        if isinstance(text := attempt(changes), RequestError):
            continue
        for change in by_harm:
            fewer = [other for other in changes if other is not change]
            if isinstance(plainer := attempt(fewer), str):
                changes, text = fewer, plainer
        return text
    # The last plan leaves the plainest messages, so it shows what no change to them can mend.
    raise text if isinstance(text, RequestError) and text.field != "messages" else error


class _Template:
    """A template with all its inputs but the messages."""

    def __init__(self, tokenizer: Any, chat: ChatPrompt, image_marker: str) -> None:
        self._tokenizer, self._image_marker = tokenizer, image_marker
        self._chat = chat
        self._only_parts: bool | None = None  # found at its first run
        self._variables = _template_variables(chat.chat_template_kwargs)

    def write(self, messages: list[Message]) -> str:
        tools, variables = self._chat.tools, self._variables
        if lost := self._check_nothing_is_lost(messages):
            numbered = enumerate(variables["documents"])
            documents = [with_details_in_body(each, lost.get(i, [])) for i, each in numbered]
            variables = variables | {"documents": documents}
        text = validation.text("messages", self._render(messages, tools, variables))
        # Some templates have no switch, and open a thought whatever they are told.
        if variables.get("reasoning_effort") == "none" and self._chat.add_generation_prompt:
            text = _OPEN_THOUGHT.sub(r"<think>\1\1</think>\1\1", text)
        if opens_with_bos(self._tokenizer) and not text.startswith(self._tokenizer.bos_token):
            return str(self._tokenizer.bos_token + text)
        return text

    def _render(self, messages: list[Message], tools: Any, variables: dict[str, Any]) -> Any:
        if variables.get("reasoning_effort") == "none":
            with suppress(RequestError):
                return self._apply(messages, tools, variables)
            # Some templates check the effort against a list that lacks "none".
            variables = {
                key: value for key, value in variables.items() if key != "reasoning_effort"
            }
        return self._apply(messages, tools, variables)

    def _apply(self, messages: list[Message], tools: Any, variables: dict[str, Any]) -> Any:
        from samebit.frontend.chat.sandbox import run_template  # only a chat pays for Jinja

        chat = self._chat
        now = datetime.now() if chat.now is None else datetime.fromtimestamp(chat.now)
        functions = {"strftime_now": lambda form: now.astimezone(chat.time_zone).strftime(form)}

        def run(messages: list[Message]) -> str:
            if self._only_parts is None:
                names_images = _NAMES_IMAGES.search(template_source(self._tokenizer, chat))
                self._only_parts = bool(names_images) and _drops_strings(run_plainly)
            return run_with_images(run_plainly, messages, self._image_marker, self._only_parts)

        def run_plainly(messages: list[Message]) -> str:
            given = {
                "messages": list(map(_with_reasoning_names, messages)),
                "tools": list(map(_describe_tool, tools)) if tools else None,
                "documents": _check_documents(variables.get("documents")),
                "add_generation_prompt": chat.add_generation_prompt,
            }
            source = _choose_source(self._tokenizer.chat_template, chat.chat_template, bool(tools))
            special_tokens = self._tokenizer.special_tokens_map
            return run_template(source, special_tokens | variables | given, functions)

        try:
            return _continue_final(messages, run) if chat.continue_final_message else run(messages)
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"the chat template cannot write these messages: {str(error)[:500]}"
            raise RequestError(message, "messages") from error

    def _check_nothing_is_lost(self, messages: list[Message]) -> dict[int, list[str]]:
        """Returns the keys that the template leaves out of each document, such as its title."""
        marks, variables = Marks(), dict(self._variables)
        if isinstance(documents := variables.get("documents"), list | tuple):
            variables["documents"] = [marks.in_document(d, i) for i, d in enumerate(documents)]
        tools = [marks.in_tool(tool, i) for i, tool in enumerate(self._chat.tools or ())]
        messages = [marks.in_message(message, i) for i, message in enumerate(messages)]
        try:
            text = self._render(messages, tools, variables)
        except RequestError:
            return {}  # the template reads the contents, and a mark is not what it expects
        return marks.check(text)


def _drops_strings(run: Run) -> bool:
    """Returns whether a template writes only a list of parts, as some for images do."""
    with suppress(Exception):
        return _FINAL_MARK not in run([{"role": "user", "content": _FINAL_MARK}])
    return False


def _choose_source(own: str | dict[str, str], given: str | None, has_tools: bool) -> str:
    """A model may have several templates. `given` is then a template or the name of one."""
    named = own if isinstance(own, dict) else {"default": own}
    if given is not None:
        return own.get(given, given) if isinstance(own, dict) else given
    name = "tool_use" if has_tools and "tool_use" in named else "default"
    if name not in named:
        raise ValueError(f"the model has no default one; set chat_template to one of {list(named)}")
    return named[name]


def _continue_final(messages: list[Message], run: Run) -> str:
    """Writes the messages, and cuts off all that follows the last one's content."""
    *earlier, final = messages
    if final["content"] is None:
        raise ValueError("the final message has no content to continue")
    text = run([*earlier, final | {"content": f"{final['content']}{_FINAL_MARK} "}])
    if _FINAL_MARK not in text or final["content"].strip() not in text:
        raise ValueError("it does not write the whole final message, which is to be continued")
    before, _, after = text.rpartition(_FINAL_MARK)
    return before if after.startswith(" ") else before.rstrip()  # as the template trims it


def _with_reasoning_names(message: Message) -> Message:
    """Puts a thought, even an empty one, under both of the names that templates read."""
    thought = next((message[key] for key in REASONING_KEYS if key in message), None)
    if thought is None:
        return message
    return {"thinking": thought} | message | {"reasoning_content": thought}


def _describe_tool(tool: Any) -> Any:
    if isfunction(tool) or ismethod(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        return get_json_schema(tool)
    if not isinstance(tool, dict):
        raise ValueError("a tool must be a dict, or a function with type hints and a docstring")
    return tool


def _check_documents(documents: Any) -> Any:
    if documents is not None and not all(isinstance(each, dict) for each in documents):
        raise ValueError("documents must be a list of dicts")
    return documents


def opens_with_bos(tokenizer: Any) -> bool:
    """Whether a chat starts with one BOS whatever its template writes, as in most GGUF files."""
    return bool(getattr(tokenizer, "opens_chats_with_bos", False))


def thinking_variables(enabled: bool) -> dict[str, Any]:
    return dict.fromkeys(_THINKING_SWITCHES, enabled)


def _template_variables(variables: object) -> dict[str, Any]:
    if not variables:
        return {}
    if not isinstance(variables, Mapping):
        raise validation.refuse("chat_template_kwargs", "a dict", variables)
    for name in variables:
        if name in _RESERVED_VARIABLES:
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    is_off = variables.get("reasoning_effort") == "none"
    return (thinking_variables(False) if is_off else {}) | dict(variables)
