"""Small chat templates that write replies as each family's own template does, quirks included."""

from typing import NamedTuple

from tokenizers import AddedToken

from tests.checkpoints import _tiny_tokenizer

_FRAME = (
    "{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}<|assistant|>REPLY</s>"
    "{% elif m.role in ('system', 'user', 'tool') %}RESULT<|{{ m.role }}|>{{ m.content }}</s>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>OPENING{% endif %}"
)
_EACH_CALL = "{% for call in m.tool_calls %}{% set f = call.function %}"
_EACH_PAIR = "{% for key, value in f.arguments.items() %}"
_END = "{% endfor %}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_TEXT = _THOUGHT + "{{ m.content }}"
_JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_TEXT_OR_JSON = "{{ value if value is string else value | tojson }}"
_COMMA = "{{ '' if loop.last else ', ' }}"
_NINE = "{% if ID | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
_MISTRAL_RESULT = (
    "{% if m.role == 'tool' %}" + _NINE.replace("ID", "m.tool_call_id") + "{% endif %}"
)
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ show(x) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_DEEPSEEK = ("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>")
_DEEPSEEK += ("<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>")


class Family(NamedTuple):
    reply: str
    tokens: tuple[str, ...] = ()  # added, and shown in the text
    special_tokens: tuple[str, ...] = ()
    opening: str = ""
    result: str = ""
    max_calls: int = 2
    has_text: bool = True  # beside calls
    has_reasoning: bool = True

    @property
    def template(self):
        template = _FRAME.replace("REPLY", self.reply).replace("OPENING", self.opening)
        return template.replace("RESULT", self.result)

    def tokenizer(self):
        tokenizer = _tiny_tokenizer(is_encoder=False, with_segments=False)
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in self.tokens])
        tokenizer.add_tokens(list(self.special_tokens), special_tokens=True)
        tokenizer.chat_template = self.template
        return tokenizer


def _if_calls(text):
    return "{% if m.tool_calls %}" + text + "{% endif %}"


def _deepseek(call):
    begin, call_begin, _, call_end, end = _DEEPSEEK
    calls = _if_calls(begin + _EACH_CALL + call_begin + call + call_end + _END + end)
    return Family(_TEXT + calls, (*_DEEPSEEK, "<think>", "</think>"), opening="<think>\n")


_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
FAMILIES = {
    "hermes": Family(
        _TEXT + _EACH_CALL + "{{ '\n' }}<tool_call>\n" + _JSON_CALL + "}\n</tool_call>" + _END,
        _TAGS,
    ),
    "qwen3.5": Family(
        _TEXT + _EACH_CALL + "{{ '\n' }}<tool_call>\n<function={{ f.name }}>\n" + _EACH_PAIR
        + "<parameter={{ key }}>\n"
        + "{{ value | tojson if value is iterable and value is not string else value }}"
        + "\n</parameter>\n" + _END + "</function>\n</tool_call>" + _END,
        _TAGS,
        opening="<think>\n",
    ),
    "llama3": Family(
        "{% if not m.tool_calls %}{{ m.content }}{% elif m.tool_calls | length > 1 %}"
        "{{ raise_exception('one call at once') }}{% endif %}"
        + _EACH_CALL + _JSON_CALL.replace('"arguments"', '"parameters"') + "}" + _END,
        special_tokens=("<|python_tag|>",),
        max_calls=1,
        has_text=False,
        has_reasoning=False,
    ),
    "mistral-nemo": Family(
        "{% if not m.tool_calls %}{{ m.content }}{% endif %}"
        + _if_calls(
            "[TOOL_CALLS][" + _EACH_CALL + _NINE.replace("ID", "call.id") + _JSON_CALL
            + ', "id": "{{ call.id }}"}' + _COMMA + _END + "]"
        ),
        special_tokens=("[TOOL_CALLS]",),
        result=_MISTRAL_RESULT,
        has_text=False,
        has_reasoning=False,
    ),
    "magistral": Family(
        "{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}{{ m.content }}"
        + _EACH_CALL + _NINE.replace("ID", "call.id")
        + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}" + _END,
        special_tokens=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        result=_MISTRAL_RESULT,
    ),
    "gemma4": Family(
        _GEMMA_VALUE
        + "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
        + "{{ m.content }}" + _EACH_CALL
        + "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>" + _END,
        special_tokens=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "granite3": Family(
        "{{ m.content }}"
        + _if_calls("<|tool_call|>[" + _EACH_CALL + _JSON_CALL + "}" + _COMMA + _END + "]"),
        special_tokens=("<|tool_call|>",),
        has_reasoning=False,
    ),
    "granite4": Family(
        "{{ m.content }}" + _EACH_CALL + "<tool_call>\n"
        + _JSON_CALL.replace("| tojson", "| tojson | tojson") + "}\n</tool_call>" + _END,
        _TAGS,
        has_reasoning=False,
    ),
    "glm": Family(
        "{{ '\n' }}" + _TEXT + _EACH_CALL + "{{ '\n' }}<tool_call>{{ f.name }}\n" + _EACH_PAIR
        + "<arg_key>{{ key }}</arg_key>\n<arg_value>" + _TEXT_OR_JSON + "</arg_value>\n" + _END
        + "</tool_call>" + _END,
        (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "lfm2": Family(
        _TEXT + _if_calls(
            "<|tool_call_start|>[" + _EACH_CALL + "{{ f.name }}(" + _EACH_PAIR
            + "{{ key }}={{ ([value] | string)[1:-1] }}" + _COMMA + _END + ")" + _COMMA + _END
            + "]<|tool_call_end|>"
        ),
        ("<think>", "</think>"),
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "deepseek-v3": _deepseek(
        "function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```"
    ),
    "deepseek-v3.1": _deepseek("{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}"),
    "deepseek-v3.2": Family(
        _TEXT + _if_calls(
            "{{ '\n\n' }}<｜DSML｜function_calls>\n" + _EACH_CALL
            + '<｜DSML｜invoke name="{{ f.name }}">\n' + _EACH_PAIR
            + '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
            + _TEXT_OR_JSON + "</｜DSML｜parameter>\n" + _END + "</｜DSML｜invoke>\n" + _END
            + "</｜DSML｜function_calls>"
        ),
        ("<think>", "</think>"),
        ("｜DSML｜",),
    ),
    "harmony": Family(
        "{% if m.tool_calls and m.thinking and m.content %}{{ raise_exception('not both') }}"
        "{% elif m.thinking or m.tool_calls and m.content %}<|channel|>analysis<|message|>"
        "{{ m.thinking or m.content }}<|end|><|start|>assistant{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        special_tokens=(
            "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|call|>", "<|constrain|>"
        ),
        max_calls=1,
        has_text=False,
    ),
}  # fmt: skip
