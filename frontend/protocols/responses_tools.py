"""The tools of Responses that a client runs, as the functions that a model knows.

a function                   itself
a custom tool                a function of one string, `input`
the client's tool search     a function called tool_search
a member of a namespace      either of the first two, called NAMESPACE__NAME
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

from msgspec import Meta

from samebit.frontend.chat.conversation import Tool
from samebit.frontend.protocols.blocks import function_tool, unsupported
from samebit.frontend.protocols.bodies import require

SEARCH = "tool_search"

_KEYS = {key: key for key in ("name", "description", "parameters", "strict")}


class InputFormat(TypedDict):
    type: Literal["text", "grammar"]
    syntax: NotRequired[Literal["lark", "regex"]]
    definition: NotRequired[str]


class MemberTool(TypedDict):
    type: str
    name: NotRequired[Annotated[str, Meta(min_length=1, max_length=1024)]]  # members repeat it
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[bool | None]
    format: NotRequired[InputFormat | None]  # of a custom tool
    defer_loading: NotRequired[bool | None]


class ResponsesTool(MemberTool):
    tools: NotRequired[list[MemberTool]]  # of a namespace
    execution: NotRequired[str | None]  # of a tool search


class Callee(NamedTuple):
    """The client's tool that stands behind a function."""

    kind: str  # function, custom or tool_search
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, tools: Sequence[ResponsesTool]) -> None:
        self.functions: list[Tool] = []
        self._callees: dict[str, Callee] = {}
        can_search = any(tool["type"] == SEARCH for tool in tools)
        for callee, function, is_deferred in _flatten(tools, "tools"):
            if not (is_deferred and can_search):
                self._add(callee, function)

    def load(self, tools: Sequence[ResponsesTool], path: str) -> str:
        """Adds the tools that an item of the history brings, and returns what to tell the model."""
        names = []
        for callee, function, _ in _flatten(tools, path):
            names.append(function["function"]["name"])
            if self._callees.get(names[-1]) != callee:  # two searches may find one tool
                self._add(callee, function)
        return f"These tools can now be called: {', '.join(names)}" if names else "No tool found."

    def callee(self, name: str) -> Callee:
        """Returns the tool behind a name. An unknown name passes, for the client to refuse."""
        return self._callees.get(name) or Callee("function", name)

    def _add(self, callee: Callee, function: Tool) -> None:
        self._callees[function["function"]["name"]] = callee
        self.functions.append(function)


def _flatten(tools: Sequence[ResponsesTool], path: str) -> Iterator[tuple[Callee, Tool, bool]]:
    """Yields each tool with its function, and whether it waits to be found by a search."""
    for index, tool in enumerate(tools):
        place = f"{path}[{index}]"
        if tool["type"] != "namespace":
            yield _as_function(tool, place, None)
            continue
        namespace = require(tool, place, "name")
        for number, member in enumerate(require(tool, place, "tools")):
            # Templates have no place for a group's description, so its first member carries it.
            if number == 0 and (about := tool.get("description")):
                about = f"On all tools of {namespace}: {about}\n\n{member.get('description') or ''}"
                member = member | {"description": about.rstrip()}
            yield _as_function(member, f"{place}.tools[{number}]", namespace)


def _as_function(
    tool: Mapping[str, Any], path: str, namespace: str | None
) -> tuple[Callee, Tool, bool]:
    kind = tool["type"]
    if kind == SEARCH and tool.get("execution") == "client":
        callee = Callee(kind, SEARCH)
    elif kind in ("function", "custom"):
        callee = Callee(kind, require(tool, path, "name"), namespace)
    else:
        advice = "this server runs no tool itself; remove it, or send it as a function"
        if kind == "web_search":
            advice += ' (in Codex, set web_search = "disabled")'
        raise unsupported(path, kind, advice)
    fields = {**tool, "name": function_name(callee.name, callee.namespace)}
    if kind == "custom":
        fields |= {"parameters": _one_string(tool.get("format"), f"{path}.format"), "strict": True}
    return callee, function_tool(fields, _KEYS), bool(tool.get("defer_loading"))


def _one_string(wanted: InputFormat | None, path: str) -> dict[str, Any]:
    """Returns a custom tool's schema: one string. A Lark grammar is only shown to the model."""
    text = {"type": "string"}
    if wanted and wanted["type"] == "grammar":
        definition = require(wanted, path, "definition")
        if require(wanted, path, "syntax") == "regex":
            text["pattern"] = f"^(?:{definition})$"
        else:
            text["description"] = f"Text in this Lark grammar:\n{definition}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}
