"""What reaches a chat template. test_reader.py has each family's history."""

import logging
import time

import pytest

from samebit import LLM, ChatPrompt, SamplingParams
from tests.frontend.chat.templates import FAMILIES

HERMES = FAMILIES["hermes"].template
QUESTION = {"role": "user", "content": "Rain?"}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"a":1}'}}
LOOP = [
    QUESTION,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "wet"},
]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
EACH = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), num_threads=1) as llm:
        yield llm


def prompt_of(llm, messages, template, **options):
    params = SamplingParams(max_tokens=0)
    return llm.chat(messages, params, False, chat_template=template, **options)[0].prompt


@pytest.mark.parametrize("role", ["function", "User"])
def test_a_message_that_the_template_drops_is_refused(llm, role):
    # Its text stands in the prompt anyway, as another message has the same.
    messages = [QUESTION, {"role": role, "content": "Rain?"}]
    with pytest.raises(ValueError, match=rf"messages\[1\] has the role '{role}'.* drop"):
        prompt_of(llm, messages, HERMES)
    assert prompt_of(llm, messages, EACH) == "Rain?Rain?"


@pytest.mark.parametrize(
    "shown",
    [
        "m.content | upper",
        "m.content[:30]",
        "m.content.split('</think>')[-1]",
        "'' if m.tool_calls else m.content",
        "{'Rain?': 1, 'wet': 2, '': 3}[m.content] + 1",
    ],
)
def test_a_message_that_the_template_only_rewrites_is_not(llm, shown):
    assert prompt_of(llm, LOOP, EACH.replace("m.content", shown))


def test_a_value_is_changed_only_for_a_template_that_cannot_take_it(llm):
    ids = "{% for m in messages %}{{ m.content }} {{ m.tool_call_id }}{% endfor %}"
    assert prompt_of(llm, LOOP, ids).endswith("wet call_1")
    assert "call_1" not in prompt_of(llm, LOOP, FAMILIES["magistral"].template)
    assert '"arguments": {"a": 1}' in prompt_of(llm, LOOP, HERMES)
    assert '```json\n{"a":1}' in prompt_of(llm, LOOP, FAMILIES["deepseek-v3"].template)


def test_a_system_message_that_is_written_only_beside_the_last_question_is_not_lost(llm):
    template = (
        "{% for m in messages if m.role != 'system' %}"
        "{% if loop.last and m.role == 'user' %}{{ messages[0].content + '\n\n' }}{% endif %}"
        "{{ m.content }}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, *LOOP]
    assert prompt_of(llm, messages[:2], template) == "Be brief.\n\nRain?"
    assert prompt_of(llm, messages, template) == "Be brief.\n\nRain?wet"


def test_instructions_are_joined_for_a_template_that_takes_one_system_message(llm):
    messages = [{"role": role, "content": role} for role in ("system", "developer", "user")]
    template = EACH.replace("m.content", "m.content if loop.first or m.role == 'user'")
    assert prompt_of(llm, messages, template) == "system\n\ndeveloperuser"


def test_a_template_that_ignores_tools_gets_one_warning(llm, caplog):
    with caplog.at_level(logging.WARNING):
        for template in (HERMES, EACH + "!", EACH + "!"):
            assert "Rain?" in prompt_of(llm, [QUESTION], template, tools=TOOLS)
    assert ["ignores tools" in message for message in caplog.messages] == [True]


def test_the_effort_none_ends_a_thought_that_the_template_always_opens(llm):
    template, off = FAMILIES["qwen3.5"].template, {"reasoning_effort": "none"}
    assert prompt_of(llm, [QUESTION], template).endswith("<think>\n")
    closed = prompt_of(llm, [QUESTION], template, chat_template_kwargs=off)
    assert closed.endswith("<think>\n\n</think>\n\n")
    picky = "{% if reasoning_effort == 'none' %}{{ raise_exception('low or high') }}{% endif %}"
    assert prompt_of(llm, [QUESTION], picky + template, chat_template_kwargs=off) == closed


def test_a_template_sees_the_time_that_it_is_given(llm):
    template = (
        "\n{% set form = '%Y' %}{% set today = strftime_now('%d %b') %}"
        "{% if strftime_now is defined %}{{ today }} {{ strftime_now(form) }}{% endif %}"
    )
    then = time.mktime((2001, 2, 3, 12, 0, 0, 0, 0, -1))
    prompts = [ChatPrompt([QUESTION], chat_template=template, now=now) for now in (then, None)]
    fixed, real = llm.generate(prompts, SamplingParams(max_tokens=0), use_tqdm=False)
    assert fixed.prompt == "\n03 Feb 2001" and real.prompt.endswith(time.strftime(" %Y"))
