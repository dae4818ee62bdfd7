"""What a protocol must provide to put a reply on the wire."""

import json
import time
from abc import ABC, abstractmethod
from typing import Any

from tidegate.chat.pieces import Piece
from tidegate.chat.reply import Reply
from tidegate.engine.messages import Token
from tidegate.server.errors import Refusal

Json = dict[str, Any]
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def event(data: Json) -> str:
    """ASCII only, since some clients split lines at Unicode's separators too."""
    return f"data: {_encode(data)}\n\n"


def named_event(data: Json) -> str:
    return f"event: {data['type']}\n{event(data)}"


class Writer(ABC):
    """Unless it streams, only `whole` is called. The other methods return server-sent events."""

    def __init__(self, reply: Reply, model: str, streams: bool) -> None:
        self.reply = reply
        self.model = model
        self.streams = streams
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def heartbeat(self) -> str:
        """A real event that says nothing: some clients' timeouts ignore comments."""

    @abstractmethod
    def delta(self, token: Token, pieces: list[Piece]) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: Refusal) -> str: ...
