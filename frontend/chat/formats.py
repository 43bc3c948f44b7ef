"""How each family of models writes its thoughts and its tool calls.

A pattern is a row of words with spaces between them. White space may stand before any word, a word
that ends in `?` may be absent, and a word may hold one field, such as `{name}`. The reader and the
grammar of strict calls both work from these descriptions.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from samebit.frontend.chat.literals import GEMMA, PYTHON, Notation
from samebit.frontend.model.tokenizer import Codec


class Word(NamedTuple):
    prefix: str
    field: str  # empty if the prefix is the whole word
    suffix: str
    is_optional: bool


@cache
def words(pattern: str) -> tuple[Word, ...]:
    found = []
    for word in pattern.split():
        parts = re.split(r"\{(name|id|key|string)\}", word.removesuffix("?"))
        prefix, field, suffix = parts if len(parts) > 1 else (parts[0], "", "")
        found.append(Word(prefix, field, suffix, word.endswith("?")))
    return tuple(found)


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, and not as a JSON object."""

    key: str  # a pattern
    end: str  # the pattern after the last pair
    # A value is a literal in this notation, with commas between pairs...
    notation: Notation | None = None
    # ...or bare text up to this marker, whose type only the tool's schema tells.
    value_end: str = ""
    padding: str = ""  # on both sides of bare text
    # What follows a value: the next key, and the end of the call. Bare text ends there too, as
    # models leave `value_end` out. Padded text ends there only at the start of a line.
    overruns: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallForm:
    """`opener start (head arguments tail separator)... closer`; all but the first are patterns."""

    opener: str  # a marker; empty if the calls are the whole answer
    head: str
    pairs: Pairs | None = None  # None: the arguments are a JSON object
    tail: str = ""
    start: str = ""
    separator: str | None = None  # None: each call has its own opener
    closer: str = ""
    is_json: bool = False  # then JSON call objects are read in any layout and order of keys
    is_slip: bool = False  # the model has left out the real opener, so this one may be prose

    @property
    def is_marked(self) -> bool:
        """Whether its opener alone tells a call from text."""
        return bool(self.opener) and not self.is_slip


@dataclass(frozen=True)
class ThoughtForm:
    opener: str
    closer: str
    layout: tuple[str, ...] = ()  # markers around the answer, which are no part of it
    is_harmony: bool = False  # then thoughts, texts and calls are messages; see harmony.py


@dataclass(frozen=True)
class Format:
    calls: tuple[CallForm, ...]
    thought: ThoughtForm
    may_think: bool  # whether anything suggests that this model ever opens a thought
    other_calls: tuple[CallForm, ...] = ()  # the usual forms, which any model may fall back on

    def exact_calls(self) -> tuple[CallForm, ...]:
        """Returns all forms, with bare JSON only in layouts that a grammar can tell from text."""
        forms = self.calls + self.other_calls
        marked = tuple(form for form in forms if form != _BARE)
        heads = (_BARE.head, _HERMES.head, _BARE.head.replace("{", '{ "type": "function",', 1))
        layouts = (*(replace(_BARE, head=h) for h in heads), JSON_ARRAY) if _BARE in forms else ()
        return marked + tuple(replace(form, is_json=False) for form in layouts)


def _json(opener: str, closer: str = "", key: str = "arguments", array: bool = False) -> CallForm:
    head = f'{{ "name": "{{name}}", "{key}":'
    form = CallForm(opener, head, tail="}", closer=closer, is_json=True)
    return replace(form, start="[", separator=",", closer=f"] {closer}") if array else form


def _dsml(group: str) -> CallForm:
    tag = "｜DSML｜ " if group.startswith(" ") else "｜DSML｜"
    pairs = Pairs(
        '<｜DSML｜ parameter name="{key}" string="{string}">',
        "</｜DSML｜ invoke>",
        value_end=f"</{tag}parameter>",
        overruns=(f"<{tag}parameter", f"</{tag}invoke>"),
    )
    head = '<｜DSML｜ invoke name="{name}">'
    return CallForm(f"<｜DSML｜{group}>", head, pairs, separator="", closer=f"</｜DSML｜{group}>")


def _deepseek(head: str, tail: str = "") -> CallForm:
    return CallForm(
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁call▁begin｜> {head}",
        tail=f"{tail} <｜tool▁call▁end｜>",
        separator="",
        closer="<｜tool▁calls▁end｜>",
    )


_HERMES = _json("<tool_call>", "</tool_call>")
_BARE = replace(_json("", key="parameters"), separator=";")
_PYTHON_TAG = replace(_BARE, opener="<|python_tag|>")
_KEYWORDS = Pairs("{key}=", ")", PYTHON)
_PYTHONIC = CallForm("", "{name}(", _KEYWORDS, start="[", separator=",", closer="]")
_PARAMETERS = Pairs(
    "<parameter={key}>",
    "</function>",
    value_end="</parameter>",
    padding="\n",
    overruns=("<parameter=", "</function>\n</tool_call>"),
)
_QWEN_XML = CallForm("<tool_call>", "<function={name}>", _PARAMETERS, closer="</tool_call>")
_ARG_TAGS = Pairs(
    "<arg_key>{key}</arg_key> <arg_value>",
    "</tool_call>",
    value_end="</arg_value>",
    overruns=("<arg_key>", "</tool_call>"),
)
_LFM2_OPEN, _LFM2_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"

# What `required` makes any model write.
JSON_ARRAY = _json("", array=True)
# What follows the header of a Harmony message that names a tool.
HARMONY_CALL = CallForm("<|message|>", "", closer="<|call|>?")

CALL_FORMS: dict[str, tuple[CallForm, ...]] = {
    "hermes": (_HERMES,),
    "llama3_json": (_PYTHON_TAG, _BARE, CallForm("<|python_tag|>", "{name}.call(", _KEYWORDS)),
    "pythonic": (_PYTHONIC,),
    "qwen3_coder": (
        _QWEN_XML,
        replace(
            _QWEN_XML, opener="<function=", head="{name}>", separator="<function=", is_slip=True
        ),
    ),
    "mistral": (
        CallForm("[TOOL_CALLS]", "{name} [CALL_ID]{id}? [ARGS]"),
        _json("[TOOL_CALLS]", array=True),
    ),
    "gemma4": (
        CallForm(
            "<|tool_call>", "call:{name}{", Pairs("{key}:", "}", GEMMA), closer="<tool_call|>"
        ),
    ),
    "granite": (_json("<|tool_call|>", array=True), _HERMES),
    "glm45": (CallForm("<tool_call>", "{name}", _ARG_TAGS),),
    "lfm2": (
        replace(_PYTHONIC, opener=_LFM2_OPEN, closer=f"] {_LFM2_CLOSE}"),
        _json(_LFM2_OPEN, _LFM2_CLOSE, array=True),
    ),
    "olmo3": (
        CallForm(
            "<function_calls>", "{name}(", _KEYWORDS, separator="", closer="</function_calls>"
        ),
    ),
    "deepseek_v3": (
        _deepseek("function<｜tool▁sep｜>{name} ```json", "```"),
        _deepseek("{name}<｜tool▁sep｜>"),
    ),
    "deepseek_v32": (_dsml("function_calls"), _dsml("tool_calls"), _dsml(" calls")),
    "openai": (HARMONY_CALL,),
}
CALL_FORMS |= {
    alias: CALL_FORMS[name]
    for name, aliases in {
        "hermes": ("granite4",),
        "llama3_json": ("llama4_json",),
        "qwen3_coder": ("qwen3_xml",),
        "glm45": ("glm47",),
        "deepseek_v3": ("deepseek_v31",),
        "deepseek_v32": ("deepseek_v4",),
    }.items()
    for alias in aliases
}

_THINK = ThoughtForm("<think>", "</think>")
HARMONY_THOUGHT = ThoughtForm(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    layout=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    is_harmony=True,
)
THOUGHT_FORMS: dict[str, ThoughtForm] = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "olmo3"), _THINK),
    "qwen3": _THINK,
    "mistral": ThoughtForm("[THINK]", "[/THINK]"),
    "gemma4": ThoughtForm("<|channel>thought", "<channel|>"),
    "granite": ThoughtForm("Here is my thought process:", "Here is my response:"),
    "granite33": replace(_THINK, layout=("<response>", "</response>")),
    "openai_gptoss": HARMONY_THOUGHT,
}

# The first sign that a template holds decides, and else the first that is an added token.
_CALL_SIGNS = {
    "<|channel|>": "openai",
    "<|tool_call>": "gemma4",
    "｜DSML｜": "deepseek_v32",
    "<｜tool▁calls▁begin｜>": "deepseek_v3",
    "<arg_key>": "glm45",
    "<parameter=": "qwen3_coder",
    "[TOOL_CALLS]": "mistral",
    _LFM2_OPEN: "lfm2",
    "<function_calls>": "olmo3",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
    "<|python_tag|>": "llama3_json",
}
_THOUGHT_SIGNS = {
    "<|channel|>": "openai_gptoss",
    "<channel|>": "gemma4",
    "[/THINK]": "mistral",
    "Here is my thought process:": "granite",
    "<response></response>": "granite33",
    "<think>": "qwen3",
    "</think>": "qwen3",
}


def format_of(codec: Codec, template: str | None = None, *parsers: str | None) -> Format:
    """Returns a model's format. `template` and `parsers` are those that override its own."""
    return find_format(
        str(template or codec.chat_template), {*codec.added_tokens.values()}, *parsers
    )


def find_format(
    template: str,
    added_tokens: Collection[str],
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> Format:
    """Finds the format from the template and tokens. A named parser overrides it."""

    def find(signs: dict[str, str], *places: Collection[str]) -> str | None:
        return next((signs[sign] for place in places for sign in signs if sign in place), None)

    # A model writes Harmony's headers only if its template does.
    added_tokens = {*added_tokens} - {*HARMONY_THOUGHT.layout}
    named = CALL_FORMS.get(tool_call_parser or "")
    calls = named or CALL_FORMS.get(find(_CALL_SIGNS, template, added_tokens) or "")
    calls = calls or (_HERMES, _BARE)
    usual = (_HERMES, _PYTHON_TAG, _BARE)
    reads_usual = not named or any(form in usual for form in named)
    others = tuple(form for form in usual if reads_usual and form not in calls)
    thought = THOUGHT_FORMS.get(reasoning_parser or "")
    may_think = bool(thought or find(_THOUGHT_SIGNS, template))
    thought = thought or THOUGHT_FORMS[find(_THOUGHT_SIGNS, template, added_tokens) or "qwen3"]
    # One header tells Harmony's thoughts and calls, so a model has both or neither.
    if HARMONY_CALL in calls or thought.is_harmony:
        return Format((HARMONY_CALL,), HARMONY_THOUGHT, may_think=True)
    return Format(calls, thought, may_think, others)
