"""The type of a tool call's argument. Strings are written without quotes, so only the schema tells `3` from "3"."""

import ast
import json
import re
from typing import Any

from tidegate.chat.json_text import read_json, well_formed

Types = frozenset[str] | None  # JSON Schema's names; None when the schema does not say

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# Longer than any keyword, and not starting as a number, a quoted string or a container does.
_PLAIN_TEXT = re.compile(r"""\s*+[^\s\d"'\[{(+.-].{4}\s*+\S""", re.DOTALL)


def argument_types(parameters: dict[str, Any], key: str) -> Types:
    return _Schema(parameters).of_property(parameters, key)


def is_string(types: Types, start: str) -> bool:
    """Whether a value that begins like this is a string however it goes on, so that it can be streamed."""
    return types == frozenset({"string"}) or _PLAIN_TEXT.match(start) is not None


def argument_json(types: Types, text: str) -> str:
    """Text that does not read as a type which the schema allows stays text, for the client to judge."""
    if not is_string(types, text):
        for read in (read_json, ast.literal_eval):
            try:
                value = read(text.strip())
                encoded = well_formed(json.dumps(value, ensure_ascii=False, allow_nan=False))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if types is None or "string" not in types or _type_of(json.loads(encoded)) in types - {"string"}:
                return encoded
    return json.dumps(text, ensure_ascii=False)


def _type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


class _Schema:
    """Schemas come from anywhere, so a part that makes no sense says nothing, and a cycle ends."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._visits_left = 200

    def of_property(self, schema: Any, key: str) -> Types:
        if not self._visit(schema):
            return None
        properties = schema.get("properties")
        if isinstance(properties, dict) and key in properties:
            return self.of_value(properties[key])
        parts = [self._target(schema), *(part for word in ("allOf", "anyOf", "oneOf") for part in _list(schema, word))]
        if found := [types for part in parts if (types := self.of_property(part, key))]:
            return frozenset().union(*found)
        return self.of_value(schema.get("additionalProperties"))

    def of_value(self, schema: Any) -> Types:
        if not self._visit(schema):
            return None
        declared = [schema["type"]] if isinstance(schema.get("type"), str) else _list(schema, "type")
        names = {name for name in declared if isinstance(name, str)}
        values = [schema["const"]] if "const" in schema else _list(schema, "enum")
        limits = [
            frozenset(names | {"integer"} if "number" in names else names),
            frozenset(map(_type_of, values)),
            *(self.of_value(part) for part in (self._target(schema), *_list(schema, "allOf"))),
        ]
        for word in ("anyOf", "oneOf"):
            choices = [self.of_value(part) for part in _list(schema, word)]
            if all(choices):
                limits.append(frozenset().union(*filter(None, choices)))
        if not (known := [limit for limit in limits if limit]):
            return None
        types = frozenset.intersection(*known)
        return (types | {"null"} if schema.get("nullable") is True else types) or None

    def _visit(self, schema: Any) -> bool:
        self._visits_left -= isinstance(schema, dict)
        return isinstance(schema, dict) and self._visits_left >= 0

    def _target(self, schema: dict[str, Any]) -> Any:
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target: Any = self._root
        for step in reference.split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


def _list(schema: dict[str, Any], word: str) -> list[Any]:
    return value if isinstance(value := schema.get(word), list) else []
