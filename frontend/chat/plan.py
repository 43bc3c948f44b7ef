"""From a conversation's tools and constraints: what the model may write, and how to read it."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any, Literal

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.params import StructuredOutputsParams
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat import schemas
from samebit.frontend.chat.conversation import ChatModel, Conversation, Function
from samebit.frontend.chat.formats import JSON_ARRAY, CallForm, ThoughtForm
from samebit.frontend.chat.grammar import CallGrammar
from samebit.frontend.chat.messages import plain_message
from samebit.frontend.chat.reader import ReadingPlan
from samebit.frontend.chat.template import render_chat


@dataclass(frozen=True)
class OutputPlan:
    constraint: StructuredOutputsParams | None
    field: str  # of the request, to blame for the constraint
    calls: tuple[CallForm, ...] = ()
    named_tool: str | None = None  # the whole answer is its arguments
    allows_prose: bool = False  # the constraint holds only the calls
    writes_markers: bool = False  # the constraint has the markers that go before an answer


def callable_functions(conversation: Conversation) -> dict[str, Function]:
    """Returns the functions that the model may call, by name. The prompt may show others too."""
    functions = {tool["function"]["name"]: tool["function"] for tool in conversation.tools}
    if len(functions) < len(conversation.tools):
        raise RequestError("two tools have the same name", "tools")
    if conversation.tool_choice == "none":
        return {}
    if not functions and (conversation.forces_call or conversation.chosen_tools):
        raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
    for name in conversation.chosen_tools:
        if name not in functions:
            raise RequestError(f"tool_choice names {name!r}, which is not in tools", "tool_choice")
    return {name: functions[name] for name in conversation.chosen_tools or functions}


async def plan_output(
    model: ChatModel, conversation: Conversation, prompt: ChatPrompt
) -> OutputPlan:
    """Returns the constraint on the output, which starts where the model's thought ends."""
    if conversation.tools:
        plan = await asyncio.to_thread(_plan_answer, model, conversation)
    else:
        plan = _plan_answer(model, conversation)
    # Where thoughts stay in the text, one would spoil a text that has to be JSON.
    allows_thought = conversation.splits_reasoning or plan.allows_prose
    if plan.constraint is None or not (allows_thought and model.format.may_think):
        return plan
    thought = model.format.thought
    text = await asyncio.to_thread(render_chat, model.codec.chat_tokenizer, prompt)
    if (state := _thought_state(conversation, text, thought)) == "closed":
        return plan
    start, end = None if state == "open" else thought.opener, thought.closer
    if thought.answer and not plan.writes_markers:
        start, end = None, thought.answer
    constraint = replace(plan.constraint, reasoning_start=start, reasoning_end=end)
    return replace(plan, constraint=constraint)


async def plan_thinking(
    model: ChatModel,
    conversation: Conversation,
    prompt: ChatPrompt,
    plan: OutputPlan,
    budget: int | None,
    *,
    has_stops: bool,
) -> dict[str, Any]:
    """Returns the sampling parameters that limit the thought, and keep stop strings out of it."""
    if budget is None and not (has_stops and conversation.splits_reasoning):
        return {}
    thought, no_thought = model.format.thought, {"thinking_token_budget": -1}
    may_think = model.format.may_think or thought.closer in model.control_tokens
    if not may_think or not _leaves_room_for_thought(conversation, plan):
        return no_thought
    text = await asyncio.to_thread(render_chat, model.codec.chat_tokenizer, prompt)
    if (state := _thought_state(conversation, text, thought)) == "closed":
        return no_thought
    start = None if state == "open" else thought.opener
    return {"reasoning_start": start, "reasoning_end": thought.closer}


def _leaves_room_for_thought(conversation: Conversation, plan: OutputPlan) -> bool:
    """A constraint that holds from the first token leaves none, unless it spells a thought."""
    given = conversation.structured_outputs
    may_spell_thought = given and given.json is None and not given.json_object
    return bool(not plan.constraint or plan.constraint.reasoning_end or may_spell_thought)


def plan_reading(
    model: ChatModel, conversation: Conversation, plan: OutputPlan, prompt: str
) -> ReadingPlan | None:
    """Returns None if the answer is all text, as no thought or call is to be found in it."""
    functions = callable_functions(conversation)
    if not functions and not conversation.splits_reasoning:
        return None
    thought = model.format.thought
    is_open = _thought_state(conversation, prompt, thought) == "open"
    return ReadingPlan(
        thought=thought,
        starts_in_thought=is_open and _leaves_room_for_thought(conversation, plan),
        splits_reasoning=conversation.splits_reasoning,
        calls=plan.calls,
        tools={name: function.get("parameters") or {} for name, function in functions.items()},
        named_tool=plan.named_tool,
        parallel=conversation.parallel_tool_calls,
        streams_arguments=conversation.streams_arguments,
        only_calls=conversation.forces_call,
    )


def _plan_answer(model: ChatModel, conversation: Conversation) -> OutputPlan:
    given = conversation.response_format or conversation.structured_outputs
    field = "response_format" if conversation.response_format else "structured_outputs"
    if not (functions := callable_functions(conversation)):
        return OutputPlan(given, field)
    is_forced, is_named = conversation.forces_call, conversation.tool_choice == "named"
    if is_forced and given:
        message = f"tool_choice and {field} both constrain the output; send one"
        raise RequestError(message, "tool_choice")
    strict = {name for name, function in functions.items() if function.get("strict")}
    arguments: dict[str, schemas.Schema] = {
        name: schemas.arguments_schema(function.get("parameters") or {})
        if is_forced or name in strict
        else {"type": "object"}
        for name, function in functions.items()
    }
    format_, parallel = model.format, conversation.parallel_tool_calls and not is_named
    # A forced call is plain JSON, but a model with channels can only call in its own way.
    if is_forced and not format_.thought.answer:
        if is_named:
            ((name, schema),) = arguments.items()
            return OutputPlan(StructuredOutputsParams(json=schema), "tools", named_tool=name)
        schema = schemas.array_of_calls(arguments, parallel=parallel)
        return OutputPlan(StructuredOutputsParams(json=schema), "tools", (JSON_ARRAY,))
    allows_prose = not (given or is_forced)
    holds_calls = strict or len(functions) < len(conversation.tools)
    if conversation.structured_outputs or (allows_prose and not holds_calls):
        return OutputPlan(given, field, format_.calls + format_.other_calls)
    forms = format_.exact_calls() if allows_prose else format_.calls
    grammar = CallGrammar(
        forms, format_.thought.layout, arguments, model.control_tokens, parallel=parallel
    )
    field = field if given else "tools"
    try:
        lark = grammar.among_text() if allows_prose else grammar.or_answer(_schema_of(given))
    except ValueError as error:
        raise RequestError(f"{field} holds a schema that cannot be used: {error}", field) from None
    constraint = StructuredOutputsParams(grammar=lark)
    return OutputPlan(constraint, field, forms, allows_prose=allows_prose, writes_markers=True)


def _schema_of(wanted: StructuredOutputsParams | None) -> Any:
    if wanted is None:
        return None
    return {"type": "object"} if wanted.json_object else wanted.json


def _thought_state(
    conversation: Conversation, prompt: str, thought: ThoughtForm
) -> Literal["open", "closed", "undecided"]:
    """Tells whether the prompt leaves the model inside a thought, after one, or free to choose."""
    begun_reply = ""
    if conversation.continue_final_message:
        begun_reply = plain_message(conversation.messages[-1], 0)["content"].rstrip()
    prompt = prompt.rstrip()
    _, opener, since = prompt.rpartition(thought.opener)
    if opener and thought.closer not in since and begun_reply.endswith(since.strip()):
        return "open"
    return "closed" if begun_reply or prompt.endswith(thought.closer) else "undecided"
