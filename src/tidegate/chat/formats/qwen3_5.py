"""The chat format of Qwen3.5 and Qwen3.6. A reply starts inside its reasoning, and has Qwen3-Coder's calls.

Their templates accept only one system message, at the start. Their recurrent state is large, so the prefix cache can
keep it only at a few of the messages' ends.
"""

from collections.abc import Sequence
from itertools import pairwise, takewhile

from tidegate.chat.formats.base import TemplateMessage
from tidegate.chat.formats.qwen3_coder import Qwen3CoderFormat
from tidegate.chat.long_text import Decode

START, END = "<|im_start|>", "<|im_end|>"
RESULT, RESULT_END = "<tool_response>", "</tool_response>"
# A late system message passes through the template between these, which valid text never holds.
_LATE, _LATE_END = f"{RESULT}\udffe", f"\udffe{RESULT_END}"
_EDGE_TOKENS = 32  # A message's header, or its closing tags, fit in this many tokens, even of one byte each.


class Qwen35Format(Qwen3CoderFormat):
    name = "qwen3_5"
    has_checkpoints_in_completions = True

    def template_messages(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """Joins the leading system messages, and disguises later ones, which a template would refuse or drop.

        Moving a late one to the start would miss the whole prefix cache. As a user's message, it would make the
        template drop the reasoning before it. A user's message that looks like a tool's result does neither.
        """
        leading = list(takewhile(lambda message: message["role"] == "system", messages))
        rest = [_disguised(message) if message["role"] == "system" else message for message in messages[len(leading) :]]
        if not any(message["role"] == "user" for message in messages):
            rest.insert(0, {"role": "user", "content": ""})  # The templates refuse a conversation that has none.
        system = "\n\n".join(filter(None, (message["content"] for message in leading)))
        return super().template_messages([{"role": "system", "content": system}, *rest] if leading else rest)

    def finish_prompt(self, rendered: str) -> str:
        """Gives each late system message a turn of its own, as Qwen3's template does."""
        return rendered.replace(f"{START}user\n{_LATE}", f"{START}system\n").replace(_LATE, "").replace(_LATE_END, "")

    def checkpoints(self, tokens: list[int], message_ends: Sequence[int], decode: Decode) -> tuple[int, ...]:
        """Returns the ends of the system prompt, of the user's messages, and of the last message.

        Other conversations start from the first. A template drops the reasoning after a user's message when the next
        one comes, so a new turn resumes there. A retry resumes from the last. The message before the user's latest
        one has a checkpoint too, for an edit.
        """
        roles = [_role(tokens[start:end], decode) for start, end in pairwise((0, *message_ends))]
        queries = [index for index, role in enumerate(roles) if role == "user"]
        chosen = {len(roles) - 1, *queries, *(index - 1 for index in queries[-1:])}
        for index, (before, role) in enumerate(pairwise(["start", *roles])):
            if role == "system" and before in ("start", "user"):
                chosen.add(index)
        return tuple(end for index, end in enumerate(message_ends) if index in chosen)


def _disguised(message: TemplateMessage) -> TemplateMessage:
    return {"role": "user", "content": _LATE + message["content"].strip() + _LATE_END}


def _role(message: list[int], decode: Decode) -> str:
    if decode(message[-_EDGE_TOKENS:]).endswith(RESULT_END + END):
        return "tool"
    return decode(message[:_EDGE_TOKENS]).partition(START)[2].partition("\n")[0]
