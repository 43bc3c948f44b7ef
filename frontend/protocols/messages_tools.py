"""The tools of Messages that a client runs, as the functions that a model knows.

Anthropic defines a shell, an editor and a memory, which a request names by their type alone. Its
own models know their parameters by heart. Other models have to be told.
"""

from collections.abc import Container, Sequence
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

from samebit.frontend.chat.conversation import Tool
from samebit.frontend.protocols.blocks import function_tool, unsupported


class ClientTool(TypedDict):
    name: Annotated[str, Meta(min_length=1)]
    type: NotRequired[str | None]
    description: NotRequired[str | None]
    input_schema: NotRequired[dict[str, Any]]
    strict: NotRequired[bool | None]
    eager_input_streaming: NotRequired[bool | None]
    defer_loading: NotRequired[bool | None]


def _defined(description: str, **properties: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties}
    return {"description": description, "input_schema": schema}


def _editor(purpose: str, inserted: str, *more_commands: str, **more: Any) -> dict[str, Any]:
    return _defined(
        f"{purpose} view lists a folder or shows a file, or the lines in view_range. create writes "
        "file_text. str_replace puts new_str for old_str, which must occur once. "
        f"insert puts {inserted} after insert_line.",
        command={"enum": ["view", "create", "str_replace", "insert", *more_commands]},
        **dict.fromkeys(("path", "file_text", "old_str", "new_str", inserted), _STRING),
        insert_line={"type": "integer"},
        view_range={"type": "array", "items": {"type": "integer"}},
        **more,
    )


_STRING = {"type": "string"}
_EDITS, _REMEMBERS = "Reads and edits files.", "Keeps your notes, as files under /memories."
_DEFINED = {
    "custom": {},
    "bash_20250124": _defined(
        "Runs a command in a lasting shell.", command=_STRING, restart={"type": "boolean"}
    ),
    "text_editor_20250124": _editor(_EDITS, "new_str", "undo_edit"),
    "text_editor_20250429": _editor(_EDITS, "new_str"),
    "text_editor_20250728": _editor(_EDITS, "insert_text"),
    "memory_20250818": _editor(
        _REMEMBERS, "insert_text", "delete", "rename", old_path=_STRING, new_path=_STRING
    ),
}
_KEYS = {
    "name": "name",
    "description": "description",
    "input_schema": "parameters",
    "strict": "strict",
    "input_examples": "input_examples",
}


def read_tools(tools: Sequence[ClientTool], loaded: Container[str]) -> list[Tool]:
    """A deferred tool stays out of the prompt until its name is among the `loaded`."""
    functions = []
    for index, tool in enumerate(tools):
        kind = tool.get("type") or "custom"
        if kind not in _DEFINED:
            advice = f"the supported types are {', '.join(_DEFINED)}"
            raise unsupported(f"tools[{index}]", kind, advice)
        if not tool.get("defer_loading") or tool["name"] in loaded:
            functions.append(function_tool({**tool, **_DEFINED[kind]}, _KEYS))
    return functions
