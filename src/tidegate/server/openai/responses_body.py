"""A Responses request, read as a conversation. Nothing is stored, so the input is the whole history."""

import base64
import contextlib
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from tidegate.chat.conversation import Call, Conversation, Message, Tool, qualified
from tidegate.chat.frontend import warn_once
from tidegate.chat.options import Fields, Options
from tidegate.chat.parts import Content, Json, Part, as_text, message_of, note, readable
from tidegate.chat.wire import Effort, ResponseFormat, role_of, tool_choice_of, unwrap
from tidegate.errors import TidegateError

_SEAL = "tidegate:"
_BOOKKEEPING = {"type", "id", "call_id", "status", "name", "namespace", "caller", "execution"}
_RESULTS = ("output", "outputs", "result", "results", "error")  # a hosted tool's call holds its own


def seal(reasoning: str) -> str:
    """For clients that return only `encrypted_content`. It is an encoding, and hides nothing."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def _unseal(sealed: str) -> str:
    """Another provider's ciphertext gives nothing."""
    if sealed.startswith(_SEAL):
        with contextlib.suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return ""


class _Item(Fields):
    role: str = ""
    content: Content = ""
    summary: list[Part] = Field(default=[])
    encrypted_content: str = ""


class _ToolItem(Fields):
    type: str
    id: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    action: Any = None  # a hosted tool's arguments
    input: Any = ""
    output: Any = None

    def call(self, details: Json) -> list[Message]:
        call_id = self.call_id or self.id
        name = qualified(self.namespace, self.name or self.type.removesuffix("_call"))
        results = {key: details[key] for key in _RESULTS if key in details}
        if self.type == "image_generation_call" and "result" in results:
            results["result"] = note("image")
        if self.type == "custom_tool_call":
            arguments = {"input": self.input}
        elif self.type == "function_call":
            arguments = self.arguments
        else:
            rest = {key: value for key, value in details.items() if key not in results}
            arguments = self.arguments or (self.action if isinstance(self.action, dict) else rest)
        made = Message("assistant", calls=(Call(call_id, name, as_text(arguments)),))
        return [made, self.result(results)] if results else [made]

    def result(self, details: Json) -> Message:
        """Output is text or parts; a hosted tool may have fields of its own instead."""
        output = details if self.output is None or "error" in details else self.output
        parts = [Part.read(part, "output") for part in output] if isinstance(output, list) else None
        return message_of("tool", parts or (readable(output) if details else ""), self.call_id or self.id)


class _ToolList(Fields):
    tools: list[Json] = Field(default=[])


class _Namespace(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    tools: list[Json]


class _TextFormat(Fields):
    format: ResponseFormat = ResponseFormat()


class Body(Options):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] = Field(default=[])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _TextFormat = _TextFormat()
    reasoning: Effort = Effort()
    include: list[str] = Field(default=[])
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, an overlong prompt is refused
    chat_template_kwargs: Json = Field(default={})
    metadata: Json = Field(default={})
    stream: bool = False

    def conversation(self) -> Conversation:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        messages = [] if self.instructions is None else [Message("system", self.instructions)]
        declared = list(self.tools)
        for index, item in enumerate(items):
            kind, where = as_text(item.get("type") or "message"), f"input.{index}"
            # The first stands for text that is stored elsewhere; the second asks for what cannot be given.
            if kind == "item_reference" or (kind == "compaction_trigger" and index == len(items) - 1):
                raise TidegateError(f"{where}: items of type {kind!r} are not supported; send the history in full.")
            if kind in ("additional_tools", "tool_search_output"):
                declared += _ToolList.read(item, where).tools
                item = item | {"tools": None}
            if kind != "additional_tools":
                _add_item(messages, kind, item, where)
        return Conversation(
            messages=messages,
            tools=[tool for index, entry in enumerate(declared) for tool in _tools(entry, f"tools.{index}")],
            tool_choice=tool_choice_of(self.tool_choice, self.parallel_tool_calls),
            answer_schema=self.text.format.answer_schema,
            thinking=self.reasoning.thinking,
            template_arguments=self.chat_template_kwargs,
        )


def _add_item(messages: list[Message], kind: str, item: Json, where: str) -> None:
    details = {key: value for key, value in item.items() if key not in _BOOKKEEPING and value is not None}
    if kind == "message":
        said = _Item.read(item, where)
        _append(messages, message_of(role_of(said.role, where), said.content))
    elif kind == "reasoning":
        said = _Item.read(item, where)
        text, summary = (message_of("assistant", parts).content for parts in (said.content, said.summary))
        _append(messages, Message("assistant", reasoning=text or _unseal(said.encrypted_content) or summary))
    elif kind.endswith("_call"):
        for message in _ToolItem.read(item, where).call(details):
            _append(messages, message)
    elif kind.endswith("_output"):
        messages.append(_ToolItem.read(item, where).result(details))
    else:
        # Another server made it, and the client cannot take it out. It must not come between a call and its result.
        in_turn = bool(messages and messages[-1].calls)
        shown = {key: value for key, value in item.items() if key != "id" and value is not None}
        messages.insert(len(messages) - in_turn, Message("user", readable(shown)))


def _append(messages: list[Message], item: Message) -> None:
    """The reasoning, text and calls of one assistant turn arrive as separate items."""
    turn = messages[-1] if messages else None
    if turn is None or not turn.role == item.role == "assistant" or (turn.content and not turn.calls + item.calls):
        messages.append(item)
    else:
        messages[-1] = replace(
            turn,
            reasoning=turn.reasoning + item.reasoning,
            content=turn.content + item.content,
            calls=turn.calls + item.calls,
        )


def _tools(entry: Json, where: str, namespace: str | None = None) -> list[Tool]:
    kind = entry.get("type") or "function"
    if kind == "namespace":
        group = _Namespace.read(entry, where)
        tools = [tool for inner in group.tools for tool in _tools(inner, where, qualified(namespace, group.name))]
        if tools and group.description:  # said once, since there may be a hundred tools
            tools[0] = replace(tools[0], description=f"{group.description}\n\n{tools[0].description or ''}".rstrip())
        return tools
    if kind in ("function", "custom"):
        return [unwrap(entry, where)[1].tool(kind, namespace)]
    # Codex sends OpenAI's own tools with every request, so refusing them would refuse everything.
    warn_once(f"The model is not offered the hosted tool {kind!r}, which only OpenAI can define or run.")
    return []
