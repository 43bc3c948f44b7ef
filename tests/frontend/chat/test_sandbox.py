"""Templates write here what they write in transformers, and can reach nothing but their data."""

import enum
from dataclasses import dataclass

import numpy as np
import pytest

from samebit import ChatPrompt, RequestError
from samebit.frontend.chat.template import render_chat
from tests.frontend.chat.templates import FAMILIES

QUESTION = {"role": "user", "content": " Größe <b> & 'x' "}
CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"é": "<"}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "é <&>", "parameters": {}}}


@pytest.fixture(scope="module")
def tokenizer():
    return FAMILIES["hermes"].tokenizer()


def assert_as_in_transformers(tokenizer, template, messages, variables=None, **options):
    options = dict(chat_template=template, add_generation_prompt=False) | options
    ours = render_chat(tokenizer, ChatPrompt(messages, chat_template_kwargs=variables, **options))
    assert ours
    assert ours == tokenizer.apply_chat_template(
        messages, tokenize=False, **options, **variables or {}
    )


@pytest.mark.parametrize("name", ["hermes", "magistral", "gemma4"])
def test_a_conversation_with_calls(tokenizer, name):
    result = {"role": "tool", "content": "3", "tool_call_id": CALL["id"]}
    messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, result]
    assert_as_in_transformers(tokenizer, FAMILIES[name].template, messages, tools=[TOOL])


class Mood(enum.StrEnum):
    CALM = "calm"


@dataclass
class Point:
    x: tuple


@pytest.mark.parametrize(
    "template",
    [
        "  {% for m in messages %}\n  {% if true %}\n{{ m.content }}\n {% endif %}\n{% endfor %}\n",
        "{% for i in 'ab' %}{{ i }}{% break %}{% endfor %}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{{ messages | tojson }}{{ messages | tojson(indent=1, sort_keys=true) }}",
        "{{ messages | tojson(ensure_ascii=true, separators=(',', ':')) }}",
        "{% set ns = namespace({'a': 1}, self=2) %}{% set ns.a = 3 %}{{ ns.a }}{{ ns.self }}",
        "{{ dict([('a', 1)], b=2) }}{{ dict.fromkeys('ab') }}",
        "{{ bos_token }}{{ eos_token }}{{ mask_token is defined }}{{ tools }}{{ documents }}",
        "{{ add_generation_prompt }}{{ strftime_now('%C') }}",
        "{{ mood }}{{ [mood] }}{{ point }}{{ flag }}{{ array }}{{ array.tofile is defined }}",
    ],
)
def test_the_dialect(tokenizer, template):
    variables = dict(mood=Mood.CALM, point=Point((1,)), flag=np.bool_(False), array=np.ones(2))
    template = "{{ messages[0].content }}\n" + template
    assert_as_in_transformers(tokenizer, template, [QUESTION], variables | {"eos_token": "!"})


@pytest.mark.parametrize("content", ["Once", "Once ", " "])
@pytest.mark.parametrize("filters", ["", " | trim"])
def test_a_continued_message(tokenizer, content, filters):
    template = "{% for m in messages %}[{{ m.content" + filters + " }}]{% endfor %}"
    messages = [QUESTION, {"role": "assistant", "content": content}]
    assert_as_in_transformers(tokenizer, template, messages, continue_final_message=True)


def test_an_empty_thought_and_a_tool_that_is_a_function(tokenizer):
    def double(x: int):
        """Doubles a number.

        Args:
            x: The number.
        """

    messages = [QUESTION, {"role": "assistant", "content": "a", "reasoning": ""}]
    assert_as_in_transformers(tokenizer, "{{ messages }}{{ tools }}", messages, tools=[double])


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ strftime_now.__closure__[0] }}",
        "{{ namespace(__html__=1) }}",
        "{% set ns = namespace() %}{% set ns._a = 1 %}",
    ],
)
def test_a_template_changes_and_reaches_nothing(tokenizer, template):
    with pytest.raises(RequestError, match=r"unsafe|no attribute 'update'"):
        render_chat(tokenizer, ChatPrompt([QUESTION], chat_template=template))
