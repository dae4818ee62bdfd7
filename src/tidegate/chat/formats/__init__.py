"""The registry of chat formats. To add one, write a subclass of `ChatFormat` in a file of its own, and list it here."""

from collections.abc import Sequence

from tidegate.chat.formats.base import ChatFormat
from tidegate.chat.formats.granite import GraniteFormat
from tidegate.chat.formats.laguna import LagunaFormat
from tidegate.chat.formats.qwen3 import Qwen3Format
from tidegate.chat.formats.qwen3_5 import Qwen35Format
from tidegate.chat.formats.qwen3_coder import Qwen3CoderFormat

FORMATS: tuple[type[ChatFormat], ...] = (
    GraniteFormat,
    LagunaFormat,
    Qwen3Format,
    Qwen3CoderFormat,
    Qwen35Format,
)


def select_format(names: Sequence[str], template: str) -> ChatFormat:
    """Returns the format whose tool calls the template asks for, trying those that the checkpoint names first.

    If there is none, the model still chats in the first format that the checkpoint names, but has no tools.
    """
    named = [candidate for name in names for candidate in FORMATS if candidate.name == name]
    for candidate in (*named, *FORMATS):
        if candidate.matches(template):
            return candidate(template)
    return named[0](template) if named else ChatFormat(template)
