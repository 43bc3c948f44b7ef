"""What reaches a chat template. test_reader.py has each family's history."""

import time

import pytest

from samebit import LLM, ChatPrompt, RequestError, SamplingParams
from tests.checkpoints import GRANITE, GRANITE_MOE, OLMO, SMOLLM3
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
AS_JSON = '{"name": "weather", "arguments": {"a": 1}}'
AS_TEXT = f"<tool_call>\n{AS_JSON}\n</tool_call>"
EACH = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), num_threads=1) as llm:
        yield llm


def prompt_of(llm, messages, template, **options):
    params = SamplingParams(max_tokens=0)
    return llm.chat(messages, params, False, chat_template=template, **options)[0].prompt


def test_a_role_of_no_protocol_is_refused_if_the_template_drops_it(llm):
    # Its text stands in the prompt anyway, as another message has the same.
    messages = [QUESTION, {"role": "User", "content": "Rain?"}]
    with pytest.raises(ValueError, match=r"would drop messages\[1\]; give it a role"):
        prompt_of(llm, messages, HERMES)
    assert prompt_of(llm, messages, EACH) == "Rain?Rain?"


def test_a_lone_question_is_refused_if_the_template_drops_it(llm):
    parts_only = "Rain?{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    with pytest.raises(RequestError, match=r"would drop messages\[0\]"):
        prompt_of(llm, [QUESTION], parts_only)


def test_a_speakers_name_opens_the_text_unless_the_template_writes_it(llm):
    reply = {"role": "assistant", "name": "Bot", "content": "<think>Hm.</think>\n\nYes."}
    messages = [QUESTION | {"name": "Ann"}, reply, QUESTION | {"name": "Bob"}, QUESTION]
    forgetful = EACH.replace("m.content", "m.content.split('</think>')[-1]")
    assert prompt_of(llm, messages, forgetful) == "Ann: Rain?\n\nBot: Yes.Bob: Rain?Rain?"
    own = EACH.replace("{{ m.content }}", "[{{ m.name }}]{{ m.content[-30:] }}")
    assert prompt_of(llm, messages[2:], own) == "[Bob]Rain?[]Rain?"
    one_turn = "{{ raise_exception('take turns') if messages[1] }}" + own
    assert prompt_of(llm, messages[:1:-1], one_turn) == "[]Rain?\n\nBob: Rain?"


def test_the_name_of_a_result_or_of_a_silent_caller_changes_no_prompt(llm):
    named = [QUESTION, LOOP[1] | {"name": "Bot"}, LOOP[2] | {"name": "weather"}]
    for template in (HERMES, EACH):
        assert prompt_of(llm, named, template) == prompt_of(llm, LOOP, template)


def test_the_keys_of_a_document_that_the_template_leaves_out_open_its_text(llm):
    template = "{% for d in documents %}[{{ d.doc_id }}]{{ d.text }}{% endfor %}" + EACH
    documents = [{"doc_id": "1", "title": "Cork", "text": "Wet."}, {"doc_id": "2", "text": "Dry."}]
    prompt = prompt_of(llm, [QUESTION], template, chat_template_kwargs={"documents": documents})
    assert prompt == "[1]title: Cork\nWet.[2]Dry.Rain?"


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
    assert prompt_of(llm, messages, template) == f"Be brief.\n\nRain?{AS_TEXT}wet"


def test_instructions_are_joined_for_a_template_that_takes_one_system_message(llm):
    messages = [{"role": role, "content": role} for role in ("system", "developer", "user")]
    template = EACH.replace("m.content", "m.content if loop.first or m.role == 'user'")
    assert prompt_of(llm, messages, template) == "system\n\ndeveloperuser"


def test_smol_refuses_the_tools_and_documents_that_its_template_ignores(smol):
    def weather():
        """Tells the weather."""

    for tools in (TOOLS, [weather]):
        with pytest.raises(RequestError, match=r"does not write tools\[0\]") as refusal:
            prompt_of(smol, LOOP, None, tools=tools)
        assert refusal.value.field == "tools"
    with pytest.raises(RequestError, match=r"does not write documents\[0\]"):
        prompt_of(smol, [QUESTION], None, chat_template_kwargs={"documents": [{"text": "a"}]})


def test_one_document_that_the_template_would_lose_is_refused(llm):
    template = "{% for d in documents %}{{ d.doc_id }}{{ d.text }}{% endfor %}" + EACH
    documents = [{"doc_id": "1", "text": "Wet."}]
    options = dict(chat_template_kwargs={"documents": documents})
    assert prompt_of(llm, [QUESTION], template, **options) == "1Wet.Rain?"
    documents.append({"doc_id": "2", "content": "Dry."})
    with pytest.raises(RequestError, match=r"does not write documents\[1\]"):
        prompt_of(llm, [QUESTION], template, **options)


def test_a_failed_result_says_so_unless_the_template_does(llm):
    messages = [*LOOP[:2], LOOP[2] | {"is_error": True}]
    assert "<|tool|>Error: wet</s>" in prompt_of(llm, messages, HERMES)
    own = HERMES.replace("{{ m.content }}</s>", "{{ '!' if m.is_error }}{{ m.content }}</s>")
    assert "<|tool|>!wet</s>" in prompt_of(llm, messages, own)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (EACH, f"Rain?{AS_TEXT}wet"),
        ("{# <|tool_call|> #}" + EACH, f"Rain?<|tool_call|>[{AS_JSON}]wet"),
        (EACH.replace("m.content", "m.content ~ m.tool_calls[0].function.name if m.tool_calls "
                      "else m.content"), f"Rain?{AS_TEXT}wet"),
        (EACH.replace("m.content", "m.tool_calls[0].function | tojson if m.content is none "
                      "else m.content"), f"Rain?{AS_JSON}wet"),
        (EACH.replace("messages", "messages if m.role != 'tool'"),
         f"Rain?{AS_TEXT}<tool_response>\nwet\n</tool_response>"),
    ],
    ids=["no calls", "Granite's form", "no arguments", "null content", "no results"],
)  # fmt: skip
def test_calls_and_results_reach_a_template_that_would_lose_them(llm, template, expected):
    assert prompt_of(llm, LOOP, template) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_the_text_beside_a_call_reaches_every_template(llm, name):
    messages = [QUESTION, LOOP[1] | {"content": "Let me look."}, LOOP[2]]
    prompt = prompt_of(llm, messages, FAMILIES[name].template)
    assert prompt.index("Let me look.") < prompt.index("weather") < prompt.index("wet")


def test_a_refusal_and_a_call_in_the_older_form_reach_the_template(llm):
    replies = [{"refusal": "No."}, {"function_call": CALL["function"]}]
    messages = [QUESTION, *({"role": "assistant", **reply} for reply in replies)]
    assert prompt_of(llm, messages, EACH) == f"Rain?No.{AS_TEXT}"
    for content, said in (("", "No."), ("Well.", "Well.\nNo.")):
        assert prompt_of(llm, [messages[1] | {"content": content}], EACH) == said
    prompt = prompt_of(llm, [*messages, {"role": "function", "content": "wet"}], HERMES)
    assert prompt.endswith("<|user|><tool_response>\nwet\n</tool_response></s><|assistant|>")


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_later_instruction_keeps_its_place_and_all_that_came_before(llm, role):
    picky = (
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('first only') }}"
        "{% endfor %}" + FAMILIES["qwen3.5"].template
    )
    later, answer = {"role": role, "content": "Hurry."}, {"role": "assistant", "content": "Yes."}
    for before, added in [(LOOP, "\n\nHurry."), ([QUESTION, answer], "</s><|user|>Hurry.")]:
        messages = [{"role": "system", "content": "Be brief."}, *before]
        cached = prompt_of(llm, messages, picky, add_generation_prompt=False).removesuffix("</s>")
        assert prompt_of(llm, [*messages, later], picky).startswith(f"{cached}{added}</s>")
    assert "<|system|>Hurry.</s>" in prompt_of(llm, [QUESTION, later], HERMES)


def test_any_history_reaches_a_template_that_wants_two_roles_in_turn(llm):
    template = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('take turns') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, *LOOP, QUESTION]
    assert prompt_of(llm, messages, template) == (
        f"[Be brief.\n\nRain?][{AS_TEXT}][<tool_response>\nwet\n</tool_response>\n\nRain?]"
    )
    greeted = [{"role": "assistant", "content": "Hello."}, QUESTION]
    assert prompt_of(llm, greeted, template) == "[][Hello.][Rain?]"
    assert prompt_of(llm, [messages[0], *greeted], template) == "[Be brief.][Hello.][Rain?]"


@pytest.mark.slow
@pytest.mark.parametrize("model", [GRANITE, GRANITE_MOE, SMOLLM3, OLMO])
def test_published_templates_lose_no_call_failure_or_name(smol, model):
    from transformers import AutoTokenizer

    messages = [QUESTION | {"name": "Ann"}, LOOP[1], LOOP[2] | {"is_error": True}]
    prompt = prompt_of(smol, messages, AutoTokenizer.from_pretrained(model).chat_template)
    assert prompt.index("Ann: Rain?") < prompt.index('"weather"') < prompt.index("Error: wet")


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
        "{{ messages[0].content }}"
    )
    then = time.mktime((2001, 2, 3, 12, 0, 0, 0, 0, -1))
    prompts = [ChatPrompt([QUESTION], chat_template=template, now=now) for now in (then, None)]
    fixed, real = llm.generate(prompts, SamplingParams(max_tokens=0), use_tqdm=False)
    assert fixed.prompt == "\n03 Feb 2001Rain?" and real.prompt.endswith(time.strftime(" %YRain?"))
