"""Puts a client's messages into the one shape in which the templates lose nothing.

Oddities are repaired rather than refused: the client replays them on every turn, and cannot take them out.
"""

import contextlib
import itertools
from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from tidegate.chat.conversation import Message, Tool
from tidegate.chat.json_text import read_json
from tidegate.chat.markup import THINK, THINK_END
from tidegate.errors import TidegateError


def repair(messages: list[Message]) -> list[Message]:
    _refuse_new_attachment(messages)
    repaired: list[Message] = []
    unanswered: list[str] = []
    for is_result, run in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            results, unanswered = _in_call_order(list(run), unanswered)
            repaired += results
        else:
            for message in run:
                repaired.append(_with_reasoning_apart(message))
                if message.role == "assistant":
                    unanswered = [call.id for call in message.calls]
    return repaired


def _in_call_order(results: list[Message], call_ids: list[str]) -> tuple[list[Message], list[str]]:
    """The template shows no ids, so order alone ties a result to its call. Also gives the calls that still wait.

    Ids may repeat, and a result that names no call answers the first one that has no result of its own.
    """
    known = set(call_ids)
    queues: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for index, result in enumerate(results):
        queues[result.call_id if result.call_id in known else None].append(index)
    order, unanswered = [], []
    for call_id in call_ids:
        if queue := queues[call_id] or queues[None]:
            order.append(queue.popleft())
        else:
            unanswered.append(call_id)
    order += sorted(itertools.chain(*queues.values()))
    return [results[index] for index in order], unanswered


def _refuse_new_attachment(messages: list[Message]) -> None:
    """Only the user's newest message can still be taken back. One that follows a tool's result carries that result."""
    *earlier, last = [message for message in messages if message.role != "system"] or messages
    if last.role == "user" and last.attachments and not (earlier and earlier[-1].role == "tool"):
        raise TidegateError(f"This model reads only text; remove the {last.attachments[0]} part of the last message.")


def _with_reasoning_apart(message: Message) -> Message:
    """Some clients return reasoning inside the content, in its tags."""
    content = message.content.lstrip()
    if message.role != "assistant" or not content.startswith(THINK) or THINK_END not in content:
        return message
    reasoning, _, content = content.removeprefix(THINK).partition(THINK_END)
    return replace(message, content=content, reasoning=message.reasoning or reasoning)


def argument_object(arguments: str) -> dict[str, Any]:
    """As much as can be read of a replayed call: it may be cut off, or encoded twice."""
    value: Any = arguments if arguments.strip() else {}
    for read in (read_json, read_json, _read_cut_json):
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = read(value)
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"arguments": value}


def _read_cut_json(text: str) -> Any:
    return from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)


def template_message(message: Message) -> dict[str, Any]:
    shown: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        shown["reasoning"] = shown["reasoning_content"] = message.reasoning
    if message.calls:
        shown["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": argument_object(call.arguments)}}
            for call in message.calls
        ]
    return shown


def template_tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.full_name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
