"""JSON from outside, read so that the rest of the program can trust its strings and its depth."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 128
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def read_json(text: str | bytes) -> Any:
    """Raises ValueError. Half a surrogate pair, which JavaScript leaves when it cuts a string, becomes U+FFFD."""
    try:
        return map_strings(
            json.loads(text, strict=False, parse_float=_finite, parse_constant=_finite), well_formed, MAX_DEPTH
        )
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def well_formed(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def map_strings(value: Any, change: Callable[[str], str], depth_left: int = 2 * MAX_DEPTH) -> Any:
    """A copy of a JSON value, with every string and key changed."""
    if isinstance(value, str):
        return change(value)
    if not isinstance(value, list | dict):
        return value
    if not depth_left:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, list):
        return [item if type(item) is int else map_strings(item, change, depth_left - 1) for item in value]
    return {change(key): map_strings(item, change, depth_left - 1) for key, item in value.items()}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
