"""What a JSON schema allows, once `$ref`, `allOf`, `anyOf` and `oneOf` have been followed.

Schemas come from anywhere, so a part that makes no sense says nothing, and a cycle ends.
"""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
Variant = tuple[Schema, ...]  # one way to meet a schema: by the plain keywords of all of these
Types = frozenset[str] | None  # JSON Schema's names; None when the schema does not say

COMBINERS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_MOST_VISITS = _MOST_VARIANTS = 200
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def object_variants(root: Schema) -> list[Variant]:
    found = _variants(root, root, iter(range(_MOST_VISITS)))
    return [variant for variant in found if (types := types_of(variant)) is None or "object" in types] or [(root,)]


def property_variants(root: Schema, owner: Variant, key: str) -> list[Variant]:
    declared = [properties[key] for part in owner if key in (properties := _properties(part))]
    schemas = declared or [part.get("additionalProperties") for part in owner]
    return _variants(root, {"allOf": schemas}, iter(range(_MOST_VISITS)))


def keys_of(variant: Variant) -> tuple[list[str], list[str]]:
    """The required keys, and the others."""
    required = dict.fromkeys(key for part in variant for key in _list(part, "required") if isinstance(key, str))
    declared = dict.fromkeys(key for part in variant for key in _properties(part))
    return list(required), [key for key in declared if key not in required]


def choices_of(variant: Variant) -> list[Any] | None:
    """None when the values are not listed."""
    if not (enums := [values for part in variant if (values := _enum(part))]):
        return None
    return [value for value in enums[0] if all(value in other for other in enums[1:])]


def types_of(variant: Variant) -> Types:
    limits = []
    for part in variant:
        declared = [part["type"]] if isinstance(part.get("type"), str) else _list(part, "type")
        names = {name for name in declared if isinstance(name, str)}
        limits += [frozenset(names | {"integer"} if "number" in names else names), frozenset(map(type_of, _enum(part)))]
    known = [limit for limit in limits if limit]
    return frozenset.intersection(*known) if known else None


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _variants(root: Schema, schema: Any, visits: Iterator[int]) -> list[Variant]:
    if not isinstance(schema, dict) or next(visits, None) is None:
        return [()]
    found: list[Variant] = [(schema,)]
    musts = [[part] for part in (_target(root, schema), *_list(schema, "allOf"))]
    for alternatives in (*musts, _list(schema, "anyOf"), _list(schema, "oneOf")):
        ways = [way for part in alternatives for way in _variants(root, part, visits)]
        if 0 < len(found) * len(ways) <= _MOST_VARIANTS:
            found = [variant + way for variant in found for way in ways]
    if schema.get("nullable") is True and all(types_of(variant) is not None for variant in found):
        found.append(({"type": "null"},))
    return found


def _target(root: Schema, schema: Schema) -> Any:
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _enum(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema, "enum")


def _properties(schema: Schema) -> Schema:
    return value if isinstance(value := schema.get("properties"), dict) else {}


def _list(schema: Schema, word: str) -> list[Any]:
    return value if isinstance(value := schema.get(word), list) else []
