"""The grammars of `chat.grammar`, as `engine.guide` enforces them."""

import json
import random

import numpy as np
import pytest

from serving import TOOLS, call, frontend_of, user, write_chat_model
from tidegate.chat.options import Options
from tidegate.chat.wire import Chat
from tidegate.engine.guide import Guides
from tidegate.engine.messages import Finish, Request, Steering, Token
from tidegate.errors import TidegateError
from tiny_tokenizer import END_OF_TURN_ID

PLAN = {
    "type": "object",
    "properties": {
        "level": {"enum": ["low", "high", 3]},
        "steps": {"type": "array", "items": {"$ref": "#/$defs/step"}, "maxItems": 2},
        "odd": {"type": "array", "items": {"type": "string", "pattern": "(?!x)y"}},
        'quo"te': {"type": "boolean"},
    },
    "required": ["steps", "level"],
    "$defs": {"step": {"type": "boolean"}},
}
ALL = [*TOOLS, *({"function": function} for function in ({"name": "plan", "parameters": PLAN}, {"name": "now"}))]
REQUIRED = {"tools": ALL, "tool_choice": "required"}
NAMED = {"tools": ALL, "tool_choice": {"type": "function", "function": {"name": "now"}}}
ALLOWED = {"tools": ALL, "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}}


@pytest.fixture(scope="module")
def guided(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("chat"))
    frontend = frontend_of(folder)
    guides = Guides(folder, frontend.vocabulary.size)

    def start(**fields):
        reply = frontend.chat(Chat.read({"messages": [user("Go.")], **fields}).conversation(), Options.read(fields))
        return reply, guides.start(reply.request)

    return start


def allowed(guide):
    mask = guide.allowed()
    return None if mask is None else np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize(
    ("fields", "output", "is_allowed"),
    [
        (REQUIRED, f"Any words.</think>{call('grep', depth=-1, pattern='a<b</arg')}\n{call('now')}", True),
        (REQUIRED, "</think><tool_call>grep\n<arg_key>pattern</arg_key>\n<arg_value></arg_value>\n</tool_call>", True),
        (REQUIRED, "</think>" + call("plan", level=3, odd='["z"]', steps="[true, false]", **{'quo"te': "true"}), True),
        (REQUIRED, "Never closed.", False),
        (REQUIRED, "</think>", False),
        (REQUIRED, "</think>No call.", False),
        (REQUIRED, f"</think>{call('sed')}", False),
        (REQUIRED, f"</think>{call('grep', depth=1)}", False),
        (REQUIRED, f"</think>{call('grep', pattern='a', depth='deep')}", False),
        (REQUIRED, f"</think>{call('grep', pattern='a', colour='red')}", False),
        (REQUIRED, f"</think>{call('plan', level='middle', steps='[]')}", False),
        (REQUIRED, f"</think>{call('plan', level='low', steps='[1]')}", False),
        (REQUIRED | {"parallel_tool_calls": False}, f"</think>{call('now') * 2}", False),
        (NAMED, f"</think>{call('now')}", True),
        (NAMED, f"</think>{call('grep', pattern='a')}", False),
        (ALLOWED, "</think>Only words.", True),
        (ALLOWED, f"</think>Look:{call('grep', pattern='a')}", True),
        (ALLOWED, f"</think>{call('now')}", False),
        (JSON, 'Not JSON yet.</think>{\n  "ok": true\n}', True),
        (JSON, '</think>{"ok": 1}', False),
        (JSON, "</think>{" + " " * 200 + '"ok": true}', False),
        (JSON | {"enable_thinking": False}, '{"ok":false}', True),
        (JSON | {"tools": ALL}, f"</think>{call('now')}", True),
        ({"response_format": {"type": "json_object"}}, '</think>{"a": [1]}', True),
        ({"response_format": {"type": "json_object"}}, "</think>[1]", False),
    ],
)
def test_a_constraint_applies_after_the_reasoning(guided, fields, output, is_allowed):
    reply, guide = guided(**fields)
    verdicts = []
    for token in [*reply.vocabulary.encode(output, add_bos=False), END_OF_TURN_ID]:
        verdicts.append(token in allowed(guide))
        if not verdicts[-1]:
            break
        guide.advance(token)
    assert all(verdicts) == is_allowed


@pytest.mark.parametrize("seed", range(5))
def test_any_walk_through_a_forced_call_parses_to_its_schema(guided, seed):
    parameters = PLAN | {"properties": {key: PLAN["properties"][key] for key in ("level", "steps", 'quo"te')}}
    tools = [{"function": {"name": "plan", "parameters": parameters}}]
    reply, guide = guided(tools=tools, tool_choice="required", parallel_tool_calls=False, thinking_budget=3)
    choose = random.Random(seed).choice
    while reply.ending is None:
        guide.advance(token := choose(allowed(guide)))
        reply.add(Token(0, token, Finish.STOP if token in reply.request.stop_tokens else None))
    arguments = json.loads(reply.calls[0].text)
    assert reply.reasoning_tokens <= 4
    assert arguments["level"] in ("low", "high", 3)
    assert all(isinstance(step, bool) for step in arguments["steps"])


def test_a_budget_forces_the_end_of_reasoning_and_nothing_else(guided):
    reply, guide = guided(thinking_budget=2)
    seen = []
    for token in (100, 101, reply.vocabulary.added["</think>"], 102):
        seen.append(allowed(guide))
        guide.advance(token)
    assert seen == [None, None, [reply.vocabulary.added["</think>"]], None]


def test_a_broken_grammar_is_refused(tmp_path):
    request = Request(0, [1], 1, steering=Steering(grammar="start: missing"))
    with pytest.raises(TidegateError, match="missing"):
        Guides(write_chat_model(tmp_path), 512).start(request)
