"""The llguidance grammar of an answer that must be a tool call, or JSON of some schema."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from tidegate.chat.arguments import argument_types
from tidegate.chat.conversation import Conversation, Tool
from tidegate.chat.markup import CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END
from tidegate.errors import TidegateError

_COUNTED_KEYS = 64  # a rule's parameter has this many bits, one for each key that has been written
# Unlimited whitespace would let a model that wants to say something else write spaces for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,40}", "coerce_one_of": True}


def answer_grammar(conversation: Conversation, added: Mapping[str, int]) -> str | None:
    """None when the answer is free. A call that nobody forced is never steered."""
    choice, schema = conversation.tool_choice, conversation.answer_schema
    tools = [tool for tool in conversation.tools if choice.names is None or tool.full_name in choice.names]
    if choice.mode == "none":
        tools = []
    if choice.mode == "required":
        rules = ["start: gap calls"]
    elif schema is not None:
        if problem := _problem(answer := _json(schema)):
            raise TidegateError(f"The JSON schema of the response format cannot be enforced: {problem}")
        rules = ["start: gap (answer | calls)" if tools else "start: gap answer", f"answer: {answer}"]
    elif tools and choice.names is not None:
        rules = ["start: /(?s:.+)/? calls?"]
    else:
        return None
    if tools:
        opening, closing = (f"<[{added[tag]}]>" if tag in added else _literal(tag) for tag in (CALL, CALL_END))
        rules += [
            f"calls: (call gap){'+' if choice.parallel else ''}",
            f"call: {opening} ({' | '.join(f'tool{index}' for index in range(len(tools)))}) {closing}",
            f"text[lazy]: /(?s:.*)/ {_literal(VALUE_END)}",
            *(rule for index, tool in enumerate(tools) for rule in _tool_rules(f"tool{index}", tool)),
        ]
    return "\n".join([*rules, r'gap: "\n"?'])


def _tool_rules(rule: str, tool: Tool) -> list[str]:
    """The keys come in any order, each at most once, and the call cannot close until the required ones are there."""
    parameters = tool.parameters or {}
    properties = given if isinstance(given := parameters.get("properties"), dict) else {}
    listed = given if isinstance(given := parameters.get("required"), list) else []
    required = list(dict.fromkeys(key for key in listed if isinstance(key, str)))
    keys = required + [key for key in properties if key not in required]

    ways = [f'"" %if is_ones([0:{min(len(required), _COUNTED_KEYS)}])' if required else '""']
    values = []
    for bit, key in enumerate(keys):
        argument = f"{_literal(KEY + key + KEY_END)} gap {_literal(VALUE)} {rule}_value{bit} gap {rule}_rest"
        ways.append(f"{argument}::set_bit({bit}) %if bit_clear({bit})" if bit < _COUNTED_KEYS else f"{argument}::_")
        values.append(f"{rule}_value{bit}: {_value(parameters, key, properties.get(key))}")
    if keys:
        rest = f"{rule}_rest::_: " + "\n  | ".join(ways)
        return [f"{rule}: {_literal(tool.full_name)} gap {rule}_rest::0", rest, *values]
    is_open = "properties" not in parameters and parameters.keys() - {"type"}
    free = f"({_literal(KEY)} /[^<]+/ {_literal(KEY_END)} gap {_literal(VALUE)} text gap)*" if is_open else ""
    return [f"{rule}: {_literal(tool.full_name)} gap {free}"]


def _value(parameters: dict[str, Any], key: str, schema: Any) -> str:
    types = argument_types(parameters, key)
    schema = schema if isinstance(schema, dict) else {}
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(choices, list) and choices:
        spellings = (item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in choices)
        return " | ".join(_literal(spelling + VALUE_END) for spelling in spellings)
    if types is None or "string" in types:
        return "text"
    definitions = {word: parameters[word] for word in ("$defs", "definitions") if word in parameters}
    # One tool with a schema that llguidance cannot follow must not fail every request: it is held to its types.
    for candidate in (definitions | schema, {"type": sorted(types)}):
        if not _problem(value := _json(candidate)):
            return f"{value} {_literal(VALUE_END)}"
    return "text"


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _problem(expression: str) -> str:
    lines = LLMatcher.validate_grammar(f"start: {expression}").splitlines()
    return lines[0] if lines else ""
