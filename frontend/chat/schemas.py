"""What a tool's JSON schema says, and the schemas that hold a call to it."""

from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_ADD_PROPERTIES = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}


def json_type(value: object) -> str:
    return _JSON_TYPES[type(value)]


def types_of(schema: object, root: Schema) -> set[str]:
    """Returns the types that a value may have, with integers as numbers; none if not stated."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        part = pending.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        declared, values = part.get("type"), part.get("enum")
        if declared:
            names = declared if isinstance(declared, list) else [declared]
            types |= {"number" if name == "integer" else str(name) for name in names}
        elif "const" in part or isinstance(values, list):
            types |= set(map(json_type, values if isinstance(values, list) else [part["const"]]))
        else:
            pending.append(follow(part, root) if "$ref" in part else None)
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += part[keyword] if isinstance(part.get(keyword), list) else []
    return types


def follow(schema: Schema, root: Schema) -> Schema:
    """Returns what the schema's reference leads to, or else the schema itself."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return schema
    target: object = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else schema


def property_types(parameters: Schema, key: str) -> set[str]:
    properties = follow(parameters, parameters).get("properties")
    return types_of(properties.get(key), parameters) if isinstance(properties, dict) else set()


def arguments_schema(parameters: Schema) -> Schema:
    """Returns the schema to enforce. An object takes no unlisted keys, unless it says so.

    JSON Schema would allow any, and a model that is held to a schema then invents them for ever.
    """
    schema = {"type": "object", **(parameters or {"properties": {}})}
    if schema.get("properties") == {} and _lists_all_properties(schema):
        schema.setdefault("additionalProperties", False)
    closed: Schema = _closed(schema, in_definitions="allOf" not in repr(schema))
    return closed


def _lists_all_properties(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not schema.keys() & _ADD_PROPERTIES
    )


def _closed(schema: Any, *, in_definitions: bool) -> Any:
    """Forbids unlisted keys, except under `allOf`, where each part would forbid the others'."""
    if isinstance(schema, list):
        return [_closed(item, in_definitions=in_definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    branches = () if "properties" in schema else ("anyOf", "oneOf")
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", *branches}:
        closed[key] = _closed(schema[key], in_definitions=in_definitions)
    for key in _BY_NAME if in_definitions else _BY_NAME[:2]:
        if isinstance(named := schema.get(key), dict):
            closed[key] = {
                name: _closed(part, in_definitions=in_definitions) for name, part in named.items()
            }
    if schema.get("properties") and _lists_all_properties(schema):
        closed.setdefault("additionalProperties", False)
    return closed


def moved(schema: Any, home: str) -> Any:
    """Returns the schema with its references rewritten for a root that now lies at `home`."""
    if isinstance(schema, list):
        return [moved(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result: Schema = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: moved(part, home) for name, part in value.items()}
        elif key == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            result[key] = home + value[1:]
        elif key not in ("$id", "$schema"):
            result[key] = value if key in _DATA else moved(value, home)
    return result


def call_schemas(arguments: Mapping[str, Schema], key: str) -> tuple[list[Schema], Schema]:
    """Returns a schema for a JSON call of each tool, and the `$defs` that they need."""
    calls, definitions = [], {}
    for index, (name, schema) in enumerate(arguments.items()):
        home = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = moved(schema, home)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": name}, key: {"$ref": home}},
                "required": ["name", key],
                "additionalProperties": False,
            }
        )
    return calls, definitions


def array_of_calls(arguments: Mapping[str, Schema], *, parallel: bool) -> Schema:
    calls, definitions = call_schemas(arguments, "arguments")
    schema = {"$defs": definitions, "type": "array", "items": {"anyOf": calls}, "minItems": 1}
    return schema if parallel else {**schema, "maxItems": 1}
