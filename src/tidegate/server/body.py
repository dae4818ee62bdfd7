"""A request's body, within the stated limits."""

from typing import Any

from starlette.requests import Request

from tidegate.chat.json_text import read_json
from tidegate.errors import TidegateError
from tidegate.server.errors import Refusal

MAX_BODY_MIB = 32  # a million tokens of text take about 5

# Other servers' options that would change the reply, with the values at which they do nothing.
_UNSUPPORTED: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "prompt_logprobs": None,
    "min_tokens": 0,
    "use_beam_search": False,
    "truncate_prompt_tokens": None,
    "bad_words": [],
    "allowed_token_ids": None,
    "include_stop_str_in_output": False,
    "typical_p": 1,
    "mirostat": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "grammar": "",
    "json_schema": None,
    "guided_json": None,
    "guided_regex": None,
    "guided_choice": None,
    "guided_grammar": None,
    "structured_outputs": None,
    "chat_template": None,
    "functions": [],
    "modalities": ["text"],
    "audio": None,
    "previous_response_id": "",
    "conversation": None,
    "background": False,
    "mcp_servers": [],
}


async def receive_body(request: Request) -> bytes:
    chunks, length = [], 0
    _check_length(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        chunks.append(chunk)
        _check_length(length := length + len(chunk))
    return b"".join(chunks)


def parse_body(data: bytes) -> dict[str, Any]:
    try:
        body = read_json(data)
    except ValueError as error:
        raise TidegateError(f"The body is not usable JSON: {error}.") from None
    if not isinstance(body, dict):
        raise TidegateError("The body must be a JSON object.")
    for name, neutral in _UNSUPPORTED.items():
        if body.get(name) not in (None, neutral):
            raise TidegateError(f"The field {name!r} is not supported with this value; leave it out.")
    return body


def _check_length(length: int) -> None:
    if length > MAX_BODY_MIB << 20:
        raise Refusal(413, f"The body is larger than the limit of {MAX_BODY_MIB} MiB; send less.")
