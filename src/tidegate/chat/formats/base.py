"""What the rest of the package asks of a chat format."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tidegate.chat.conversation import Tool
from tidegate.chat.long_text import Decode
from tidegate.chat.parsing.answer_parser import AnswerParser
from tidegate.chat.parsing.reply_parser import Phase, ReasoningMarkers

TemplateMessage = dict[str, Any]  # a message in the shape that chat templates read


class ChatFormat:
    """How a model writes its reasoning and its tool calls. An instance describes the format under one template.

    This class itself stands for an unknown format, in which a reply is only text.
    """

    name: ClassVar[str] = "unknown"
    reasoning: ClassVar[ReasoningMarkers | None] = None
    answer_parser: ClassVar[type[AnswerParser]] = AnswerParser

    # These markers may be single tokens. Each key is the name of a grammar rule, and "call_start" opens a call.
    call_tokens: ClassVar[dict[str, str]] = {}
    # If a call can start as ordinary text, no logit bias or grammar can forbid it.
    calls_start_with_token: ClassVar[bool] = True
    # The model reads these only as single tokens, so they stay tokens in a client's text. Other added tokens do not.
    inline_tokens: ClassVar[frozenset[str]] = frozenset()
    # Special tokens are left out of a reply's text, except for these, the inline tokens and the call tokens.
    visible_tokens: ClassVar[frozenset[str]] = frozenset()
    # These end a message without being stop tokens. The prefix cache keeps a checkpoint after each.
    message_ends: ClassVar[frozenset[str]] = frozenset()
    # Whether a raw completion's prompt gets checkpoints too, since its client may have rendered a chat itself.
    has_checkpoints_in_completions: ClassVar[bool] = False
    # This Lark expression is the whitespace that a grammar allows before an answer and between calls.
    gap: ClassVar[str] = r'"\n"?'

    def __init__(self, template: str) -> None:
        self.supports_tools = self.matches(template)

    @classmethod
    def matches(cls, template: str) -> bool:
        """Returns whether the template's source asks for tool calls in this format."""
        return False

    def first_phase(self, prompt: str) -> Phase:
        """Returns the phase in which the reply to a rendered prompt starts, for a template that has reasoning."""
        return Phase.ANSWER

    def template_messages(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """Adapts the messages, so that the template renders earlier turns as the model wrote them."""
        return messages

    def finish_prompt(self, rendered: str) -> str:
        """Takes the template's output, and completes what `template_messages` could not say to the template."""
        return rendered

    def checkpoints(self, tokens: list[int], message_ends: Sequence[int], decode: Decode) -> tuple[int, ...]:
        """Returns those ends of a prompt's messages at which the prefix cache should be able to resume."""
        return tuple(message_ends)

    def call_rules(self, tools: list[Tool], parallel: bool) -> list[str]:
        """Returns the Lark rules of a forced call. They define `calls`, and may use `gap` and the call tokens."""
        raise NotImplementedError(f"the {self.name} chat format has no tool calls")
