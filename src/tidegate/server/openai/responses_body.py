"""A Responses request, read as a conversation. Nothing is stored, so the input is the whole history."""

import base64
import contextlib
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from tidegate.chat.conversation import Call, Conversation, Message, Tool, qualified
from tidegate.chat.frontend import warn_once
from tidegate.chat.options import Fields, Options
from tidegate.chat.wire import (
    Content,
    Effort,
    Json,
    Part,
    ResponseFormat,
    as_text,
    message_of,
    role_of,
    tool_choice_of,
    unwrap,
)
from tidegate.errors import TidegateError

_SEAL = "tidegate:"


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
    type: str = "message"
    role: str = ""
    content: Content = ""
    summary: list[Part] = Field(default=[])
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    action: Any = None  # a hosted tool's arguments
    input: str = ""
    output: Content | Json = ""
    tools: list[Json] = Field(default=[])

    def message(self, where: str) -> Message:
        if self.type == "message":
            return message_of(role_of(self.role, where), self.content)
        if self.type == "reasoning":
            text, summary = (message_of("assistant", parts).content for parts in (self.content, self.summary))
            return Message("assistant", reasoning=text or _unseal(self.encrypted_content) or summary)
        if self.type.endswith("_call"):
            name = qualified(self.namespace, self.name or self.type.removesuffix("_call"))
            arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments or self.action
            return Message("assistant", calls=(Call(self.call_id, name, as_text(arguments)),))
        if self.type.endswith("_output"):
            output = as_text(self.output) if isinstance(self.output, dict) else self.output
            return message_of("tool", output, self.call_id)
        raise TidegateError(f"{where}: items of type {self.type!r} are not supported; send the history in full.")


class _Namespace(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    tools: list[Json]


class _TextFormat(Fields):
    format: ResponseFormat = ResponseFormat()


class Body(Options):
    input: str | list[_Item]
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
        items = [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages = [] if self.instructions is None else [Message("system", self.instructions)]
        for index, item in enumerate(items):
            if item.type != "additional_tools":
                _append(messages, item.message(f"input.{index}"))
        declared = self.tools + [tool for item in items for tool in item.tools]
        return Conversation(
            messages=messages,
            tools=[tool for index, entry in enumerate(declared) for tool in _tools(entry, f"tools.{index}")],
            tool_choice=tool_choice_of(self.tool_choice, self.parallel_tool_calls),
            answer_schema=self.text.format.answer_schema,
            thinking=self.reasoning.thinking,
            template_arguments=self.chat_template_kwargs,
        )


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
