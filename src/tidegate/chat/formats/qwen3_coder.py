"""The chat format of Qwen3-Coder, which Qwen3.5 builds on. Only Qwen3.5 has the reasoning. A reply looks like this:

REASONING
</think>

TEXT

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

from tidegate.chat.conversation import Tool
from tidegate.chat.formats.qwen3 import CALL, CALL_END, Qwen3Format
from tidegate.chat.parsing.tagged_calls import TaggedCallParser
from tidegate.chat.structured_output.lark import literal
from tidegate.chat.structured_output.tagged_arguments import ArgumentTags, tagged_argument_rules

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"


class Qwen3CoderParser(TaggedCallParser):
    # The template puts these newlines between the text and a call. Qwen3-Coder often leaves out the outer tag.
    call_markers = tuple(newlines + tag for tag in (CALL, FUNCTION) for newlines in ("\n\n", "\n", ""))
    value_ends = (f"\n{PARAMETER_END}", PARAMETER_END)
    after_value = (PARAMETER, FUNCTION_END, CALL_END, CALL)

    def _possible_call(self) -> bool:
        """Prose may mention the tags too, so a call begins only once a name and the next tag have followed them."""
        has_outer_tag = self._marker.endswith(CALL)
        if has_outer_tag and not (following := self._following(len(self._marker), (FUNCTION,))):
            return following is not None and self._marker_is_text()
        name_start = self._pending.index(FUNCTION) + len(FUNCTION)
        name, bracket, _ = self._pending[name_start:].partition(">")
        if not self._may_be_name(name):
            return self._marker_is_text()
        if not bracket:
            return self._stopped and self._marker_is_text()
        tag_end = name_start + len(name) + len(bracket)
        following = self._following(tag_end, (PARAMETER, FUNCTION_END, CALL_END))
        if following is None:
            return False
        if not (following and name and (has_outer_tag or name in self._tools)):
            return self._marker_is_text()
        self._pending = self._pending[tag_end:].lstrip()
        self._begin_call(name)
        return True

    def _next_argument(self) -> bool:
        if self._pending.startswith(PARAMETER):
            self._state = self._key
        else:
            # A model that goes on to the next call, or stops, has only forgotten the closing tags.
            self._pending = self._pending.removeprefix(FUNCTION_END)
            self._end_call()
            self._state = self._outer_tag_end
        return True

    def _key(self) -> bool:
        """Waits for the character after the tag, since one newline there is not part of the value."""
        tag, _, value = self._pending.partition(">")
        if not value:
            return False
        self._pending = value.removeprefix("\n")
        self._begin_value(tag.removeprefix(PARAMETER).strip())
        return True

    def _outer_tag_end(self) -> bool:
        if (following := self._following(0, (CALL_END,))) is None:
            return False
        self._skip(following)
        self._state = self._after_call
        return True


class Qwen3CoderFormat(Qwen3Format):
    """The reasoning and the tokens around a call are Qwen3's. Only what is inside a call differs."""

    name = "qwen3_coder"
    answer_parser = Qwen3CoderParser

    @classmethod
    def matches(cls, template: str) -> bool:
        return FUNCTION in template and PARAMETER in template

    def call_rules(self, tools: list[Tool], parallel: bool) -> list[str]:
        tags = ArgumentTags(PARAMETER, ">", r'"\n"', f"\n{PARAMETER_END}")
        headers = (literal(f"{FUNCTION}{tool.full_name}>\n") for tool in tools)
        functions = (f"{header} arguments{index}" for index, header in enumerate(headers))
        return [
            r'calls: call ("\n" call)*' if parallel else "calls: call",
            rf'call: call_start "\n" ({" | ".join(functions)}) {literal(FUNCTION_END)} "\n" call_end',
            *tagged_argument_rules(tools, tags),
        ]
