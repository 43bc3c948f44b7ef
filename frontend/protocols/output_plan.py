"""From a chat request's tools and constraints: what the model may write, and how to read it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from samebit.frontend.api.params import StructuredOutputsParams
from samebit.frontend.chat import schemas
from samebit.frontend.chat.formats import JSON_ARRAY, CallForm, Format, ThoughtForm
from samebit.frontend.chat.grammar import CallGrammar
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.generation import constraint_of
from samebit.frontend.protocols.requests import ChatRequest, Function

ThoughtState = Literal["open", "closed", "undecided"]


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required", "named"]
    functions: Mapping[str, Function]  # those that may be called
    is_subset: bool = False  # the prompt shows others too

    @classmethod
    def of(cls, request: ChatRequest) -> Self:
        functions = {tool["function"]["name"]: tool["function"] for tool in request.tools or ()}
        if len(functions) < len(request.tools or ()):
            raise ApiError("two tools have the same name", param="tools")
        choice = request.tool_choice
        if choice == "none" or (choice == "auto" and not functions):
            return cls("none", {})
        if not functions:
            message = "tool_choice asks for a call, but there are no tools"
            raise ApiError(message, param="tool_choice")
        if isinstance(choice, str):
            return cls(choice, functions)
        is_list = choice.get("type") == "allowed_tools"
        if (field := "allowed_tools" if is_list else "function") not in choice:
            raise ApiError(f"tool_choice.{field} is required", param=f"tool_choice.{field}")
        listed = [t["function"] for t in choice["allowed_tools"]["tools"]] if is_list else []
        names = [function["name"] for function in listed or [choice["function"]]]
        for name in names:
            if name not in functions:
                message = f"tool_choice names {name!r}, which is not in tools"
                raise ApiError(message, param="tool_choice")
        chosen = {name: functions[name] for name in names}
        mode = choice["allowed_tools"].get("mode", "auto") if is_list else "named"
        return cls(mode, chosen, len(chosen) < len(functions))

    @property
    def is_forced(self) -> bool:
        return self.mode in ("required", "named")

    @property
    def has_strict_tool(self) -> bool:
        return any(function.get("strict") for function in self.functions.values())

    def parameters(self) -> dict[str, schemas.Schema]:
        return {name: f.get("parameters") or {} for name, f in self.functions.items()}

    def argument_schemas(self, *, honours_strict: bool) -> dict[str, schemas.Schema]:
        return {
            name: schemas.arguments_schema(function.get("parameters") or {})
            if self.is_forced or (honours_strict and function.get("strict"))
            else {"type": "object"}
            for name, function in self.functions.items()
        }


@dataclass(frozen=True)
class OutputPlan:
    constraint: StructuredOutputsParams | None
    field: str  # of the request, to blame for the constraint
    calls: tuple[CallForm, ...] = ()
    named_tool: str | None = None  # the whole answer is its arguments
    allows_prose: bool = False  # the constraint holds only the calls
    writes_markers: bool = False  # the constraint has the markers that go before an answer

    def after_reasoning(self, thought: ThoughtForm, state: ThoughtState) -> Self:
        if self.constraint is None or state == "closed":
            return self
        start, end = None if state == "open" else thought.opener, thought.closer
        if thought.answer and not self.writes_markers:
            start, end = None, thought.answer
        constraint = replace(self.constraint, reasoning_start=start, reasoning_end=end)
        return replace(self, constraint=constraint)


def plan_output(
    request: ChatRequest,
    choice: ToolChoice,
    format_: Format,
    control_tokens: Mapping[str, int],
    *,
    honours_strict: bool = True,
) -> OutputPlan:
    field, given = constraint_of(request)
    if choice.mode == "none":
        return OutputPlan(given, field)
    if choice.is_forced and given:
        message = f"tool_choice and {field} both constrain the output; send one"
        raise ApiError(message, param="tool_choice")
    arguments = choice.argument_schemas(honours_strict=honours_strict)
    parallel = request.parallel_tool_calls and choice.mode != "named"
    # A forced call is plain JSON, but a model with channels can only call in its own way.
    if choice.is_forced and not format_.thought.answer:
        if choice.mode == "named":
            ((name, schema),) = arguments.items()
            return OutputPlan(StructuredOutputsParams(json=schema), "tools", named_tool=name)
        schema = schemas.array_of_calls(arguments, parallel=parallel)
        return OutputPlan(StructuredOutputsParams(json=schema), "tools", (JSON_ARRAY,))
    holds_calls = choice.is_subset or (honours_strict and choice.has_strict_tool)
    if request.structured_outputs or not (given or choice.is_forced or holds_calls):
        return OutputPlan(given, field, format_.calls + format_.other_calls)
    allows_prose = not (given or choice.is_forced)
    forms = format_.exact_calls() if allows_prose else format_.calls
    grammar = CallGrammar(
        forms, format_.thought.layout, arguments, control_tokens, parallel=parallel
    )
    field = field if given else "tools"
    try:
        lark = grammar.among_text() if allows_prose else grammar.or_answer(_schema_of(given))
    except ValueError as error:
        raise ApiError(
            f"{field} holds a schema that cannot be used: {error}", param=field
        ) from None
    constraint = StructuredOutputsParams(grammar=lark)
    return OutputPlan(constraint, field, forms, allows_prose=allows_prose, writes_markers=True)


def _schema_of(wanted: StructuredOutputsParams | None) -> Any:
    if wanted is None:
        return None
    return {"type": "object"} if wanted.json_object else wanted.json


def thought_state(prompt: str, begun_reply: str, thought: ThoughtForm) -> ThoughtState:
    """Where the prompt leaves the model. `begun_reply` is the message that it continues."""
    prompt, begun_reply = prompt.rstrip(), begun_reply.rstrip()
    _, opener, since = prompt.rpartition(thought.opener)
    if opener and thought.closer not in since and begun_reply.endswith(since.strip()):
        return "open"
    return "closed" if begun_reply or prompt.endswith(thought.closer) else "undecided"
