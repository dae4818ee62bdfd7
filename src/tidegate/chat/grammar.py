"""The llguidance grammar of an answer that must be a tool call, or JSON of some schema."""

import json
from collections.abc import Mapping

from llguidance import LLMatcher

from tidegate.chat.conversation import Conversation, Tool
from tidegate.chat.markup import CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END
from tidegate.chat.parts import as_text
from tidegate.chat.schema import (
    COMBINERS,
    Schema,
    Variant,
    choices_of,
    keys_of,
    object_variants,
    property_variants,
    types_of,
)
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
        if problem := _problem(f"start: {(answer := _json(schema))}"):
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
    grammar = "\n".join([*rules, r'gap: "\n"?'])
    if tools and (problem := _problem(grammar)):
        raise TidegateError(f"The schemas of the tools cannot be enforced; simplify them: {problem}")
    return grammar


def _tool_rules(rule: str, tool: Tool) -> list[str]:
    root = tool.parameters or {}
    variants = {f"{rule}_way{index}": variant for index, variant in enumerate(object_variants(root))}
    return [
        f"{rule}: {_literal(tool.full_name)} gap ({' | '.join(variants)})",
        *(line for name, variant in variants.items() for line in _argument_rules(name, root, variant)),
    ]


def _argument_rules(rule: str, root: Schema, owner: Variant) -> list[str]:
    """The keys come in any order, each at most once, and the call cannot close until the required ones are there."""
    required, optional = keys_of(owner)
    ways = [f'"" %if is_ones([0:{min(len(required), _COUNTED_KEYS)}])' if required else '""']
    values = []
    for bit, key in enumerate(required + optional):
        argument = f"{_literal(KEY + key + KEY_END)} gap {_literal(VALUE)} {rule}_value{bit} gap {rule}_rest"
        ways.append(f"{argument}::set_bit({bit}) %if bit_clear({bit})" if bit < _COUNTED_KEYS else f"{argument}::_")
        values.append(f"{rule}_value{bit}: {_value(root, property_variants(root, owner, key))}")
    if values:
        return [f"{rule}: {rule}_rest::0", f"{rule}_rest::_: " + "\n  | ".join(ways), *values]
    words = {word for part in owner for word in part}
    free = f"({_literal(KEY)} /[^<]+/ {_literal(KEY_END)} gap {_literal(VALUE)} text gap)*"
    return [f"{rule}: " + (free if "properties" not in words and words - {"type"} else '""')]


def _value(root: Schema, variants: list[Variant]) -> str:
    ways = [way for variant in variants for way in _spellings(root, variant)]
    return "text" if not ways or "text" in ways else " | ".join(dict.fromkeys(ways))


def _spellings(root: Schema, variant: Variant) -> list[str]:
    if (choices := choices_of(variant)) is not None:
        return [_literal(as_text(choice) + VALUE_END) for choice in choices]
    if (types := types_of(variant)) is None or "string" in types:
        return ["text"]
    if not types:
        return []
    definitions = {word: root[word] for word in ("$defs", "definitions") if word in root}
    parts = [plain for part in variant if (plain := {word: part[word] for word in part if word not in COMBINERS})]
    # One tool with a schema that llguidance cannot follow must not fail every request: it is held to its types.
    for candidate in (definitions | (parts[0] if len(parts) == 1 else {"allOf": parts}), {"type": sorted(types)}):
        if not _problem(f"start: {(value := _json(candidate))}"):
            return [f"{value} {_literal(VALUE_END)}"]
    return ["text"]


def _json(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}"


def _literal(text: str) -> str:
    """JSON leaves one control character as it is, and llguidance accepts none."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _problem(grammar: str) -> str:
    return LLMatcher.validate_grammar(grammar).partition("\n")[0]
