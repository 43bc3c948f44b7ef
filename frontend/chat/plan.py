"""Plans what the model may write under a conversation's tools, and how to read it."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any, Literal

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.params import StructuredOutputsParams
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat import schemas
from samebit.frontend.chat.control_tokens import write_chat
from samebit.frontend.chat.conversation import ChatModel, Conversation, Function
from samebit.frontend.chat.formats import JSON_ARRAY, CallForm, ThoughtForm
from samebit.frontend.chat.grammar import CallGrammar
from samebit.frontend.chat.harmony import HarmonyGrammar, Place
from samebit.frontend.chat.messages import plain_message
from samebit.frontend.chat.reader import ReadingPlan

ThoughtState = Literal["open", "closed", "undecided"]


@dataclass(frozen=True)
class OutputPlan:
    constraint: StructuredOutputsParams | None
    field: str  # of the request, to blame for the constraint
    calls: tuple[CallForm, ...] = ()
    named_tool: str | None = None  # the whole answer is its arguments
    has_thoughts: bool = False  # the constraint itself lets the model think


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
    if conversation.tools or conversation.response_format or conversation.structured_outputs:
        return await asyncio.to_thread(_plan_output, model, conversation, prompt)
    return _plan_output(model, conversation, prompt)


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
    # A model may open a thought of its own, whatever the template was told.
    if budget is None and conversation.reasoning_effort == "none" and model.format.may_think:
        budget = 0
    if budget is None and not (has_stops and _splits_reasoning(model, conversation)):
        return {}
    thought, no_thought = model.format.thought, {"thinking_token_budget": -1}
    may_think = model.format.may_think or thought.closer in model.control_tokens
    if not may_think or not _leaves_room_for_thought(conversation, plan):
        return no_thought
    if (state := await asyncio.to_thread(_state_after, model, conversation, prompt)) == "closed":
        return no_thought
    start = None if state == "open" else thought.opener
    return dict(thinking_token_budget=budget, reasoning_start=start, reasoning_end=thought.closer)


def forbidden_openers(model: ChatModel, conversation: Conversation, plan: OutputPlan) -> list[int]:
    """Returns the tokens that would open a call, for a model that sees tools and may call none."""
    if not conversation.tools or conversation.tool_choice != "none" or plan.constraint:
        return []
    openers = {form.opener for form in model.format.calls} & model.control_tokens.keys()
    return sorted(model.control_tokens[opener] for opener in openers)


def _leaves_room_for_thought(conversation: Conversation, plan: OutputPlan) -> bool:
    """Returns whether the model can still think under the plan's constraint."""
    given = conversation.structured_outputs
    may_spell_thought = given and given.json is None and not given.json_object
    if plan.constraint is None or plan.has_thoughts:
        return True
    return bool(plan.constraint.reasoning_end or may_spell_thought)


def _splits_reasoning(model: ChatModel, conversation: Conversation) -> bool:
    """Returns whether thoughts are split off. Harmony's always are, as its headers are no text."""
    return conversation.splits_reasoning or model.format.thought.is_harmony


def plan_reading(
    model: ChatModel, conversation: Conversation, plan: OutputPlan, prompt: str
) -> ReadingPlan | None:
    """Returns None if the answer is all text, as no thought or call is to be found in it."""
    functions = callable_functions(conversation)
    if not functions and not _splits_reasoning(model, conversation):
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


def _plan_output(model: ChatModel, conversation: Conversation, prompt: ChatPrompt) -> OutputPlan:
    given = conversation.response_format or conversation.structured_outputs
    field = "response_format" if conversation.response_format else "structured_outputs"
    arguments = _argument_schemas(conversation)
    if conversation.forces_call and given:
        message = f"tool_choice and {field} both constrain the output; send one"
        raise RequestError(message, "tool_choice")
    format_, field = model.format, field if given else "tools"
    plan = OutputPlan(given, field, format_.calls + format_.other_calls if arguments else ())
    if not given and not _holds_calls(conversation):
        return plan
    # Where thoughts stay in the text, one would spoil a text that has to be JSON.
    thinks = conversation.splits_reasoning or not (given or conversation.forces_call)
    arguments = {} if conversation.structured_outputs else arguments  # it holds calls too
    state: ThoughtState = "closed"
    if thinks and format_.may_think:
        state = _state_after(model, conversation, prompt)
    try:
        if format_.thought.is_harmony and (arguments or thinks):
            lark = _harmony_grammar(model, conversation, arguments, state, thinks=thinks)
            constraint = StructuredOutputsParams(grammar=lark)
            return replace(plan, constraint=constraint, has_thoughts=thinks)
        if arguments:
            plan = _plan_calls(model, conversation, arguments, field)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{field} holds a schema that cannot be used: {error}", field) from None
    if plan.constraint is None or state == "closed":
        return plan
    start, end = None if state == "open" else format_.thought.opener, format_.thought.closer
    constraint = replace(plan.constraint, reasoning_start=start, reasoning_end=end)
    return replace(plan, constraint=constraint)


def _holds_calls(conversation: Conversation) -> bool:
    functions = callable_functions(conversation).values()
    is_strict = any(function.get("strict") for function in functions)
    return conversation.forces_call or is_strict or 0 < len(functions) < len(conversation.tools)


def _argument_schemas(conversation: Conversation) -> dict[str, schemas.Schema]:
    return {
        name: schemas.arguments_schema(function.get("parameters") or {})
        if conversation.forces_call or function.get("strict")
        else {"type": "object"}
        for name, function in callable_functions(conversation).items()
    }


def _plan_calls(
    model: ChatModel, conversation: Conversation, arguments: dict[str, schemas.Schema], field: str
) -> OutputPlan:
    """Constrains the calls: a forced one to plain JSON, and others to the model's own form."""
    format_, parallel = model.format, conversation.parallel_tool_calls
    if conversation.tool_choice == "named":
        ((name, schema),) = arguments.items()
        return OutputPlan(StructuredOutputsParams(json=schema), field, named_tool=name)
    if conversation.forces_call:
        schema = schemas.array_of_calls(arguments, parallel=parallel)
        return OutputPlan(StructuredOutputsParams(json=schema), field, (JSON_ARRAY,))
    wanted = conversation.response_format
    forms = format_.calls if wanted else format_.exact_calls()
    grammar = CallGrammar(
        forms, format_.thought.layout, arguments, model.control_tokens, parallel=parallel
    )
    lark = grammar.or_answer(_schema_of(wanted)) if wanted else grammar.among_text()
    return OutputPlan(StructuredOutputsParams(grammar=lark), field, forms)


def _harmony_grammar(
    model: ChatModel,
    conversation: Conversation,
    arguments: dict[str, schemas.Schema],
    state: ThoughtState,
    *,
    thinks: bool,
) -> str:
    """Returns the grammar of Harmony's messages, whose headers mark the calls and the answer."""
    place: Place = "text" if conversation.continue_final_message else "header"
    place = "thought" if state == "open" else place
    given = conversation.response_format or conversation.structured_outputs
    grammar = HarmonyGrammar(arguments, model.control_tokens)
    return grammar.messages(
        None if conversation.forces_call else given or "text", place, thinks=thinks
    )


def _schema_of(wanted: StructuredOutputsParams) -> Any:
    return {"type": "object"} if wanted.json_object else wanted.json


def _state_after(model: ChatModel, conversation: Conversation, prompt: ChatPrompt) -> ThoughtState:
    text = write_chat(model.codec, prompt).text
    return _thought_state(conversation, text, model.format.thought)


def _thought_state(conversation: Conversation, prompt: str, thought: ThoughtForm) -> ThoughtState:
    """Tells whether the prompt leaves the model inside a thought, after one, or free to choose."""
    begun_reply = ""
    if conversation.continue_final_message:
        begun_reply = plain_message(conversation.messages[-1], 0)["content"].rstrip()
    prompt = prompt.rstrip()
    _, opener, since = prompt.rpartition(thought.opener)
    if opener and thought.closer not in since and begun_reply.endswith(since.strip()):
        return "open"
    return "closed" if begun_reply or prompt.endswith(thought.closer) else "undecided"
