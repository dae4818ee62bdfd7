"""The tags of Laguna's chat format, `poolside_v1`."""

THINK, THINK_END = "<think>", "</think>"
TURN, TURN_END = "<assistant>", "</assistant>"
CALL, CALL_END = "<tool_call>", "</tool_call>"
KEY, KEY_END = "<arg_key>", "</arg_key>"
VALUE, VALUE_END = "<arg_value>", "</arg_value>"
MESSAGE_ENDS = frozenset({"</system>", "</user>", "</tool_response>"})  # ordinary text, unlike TURN_END

# Single tokens that occur inside a turn. The model reads and writes these strings in no other way.
INLINE_TOKENS = frozenset({THINK, THINK_END, CALL, CALL_END})


def partial_start(text: str, tags: tuple[str, ...]) -> int:
    """Where the end of `text` could be the beginning of a tag; its length if nowhere."""
    earliest = len(text)
    for tag in tags:
        start = text.find(tag[0], max(0, len(text) - len(tag) + 1))
        while 0 <= start < earliest:
            if tag.startswith(text[start:]):
                earliest = start
            start = text.find(tag[0], start + 1)
    return earliest
