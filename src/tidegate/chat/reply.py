"""One reply as it grows: the engine's events in, pieces out, and the totals that every protocol reports."""

import codecs
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from tidegate.chat.conversation import Call, Message, new_id
from tidegate.chat.loops import watch_answer, watch_reasoning
from tidegate.chat.parser import ReplyParser
from tidegate.chat.pieces import CallArguments, CallEnd, CallStart, Piece, Reasoning, Text
from tidegate.chat.stops import StopStrings
from tidegate.chat.vocabulary import Vocabulary
from tidegate.engine.messages import Finish, Request, Token


class Ending(Enum):
    STOP = "stop"
    TOOL_CALLS = "tool_calls"
    LENGTH = "length"  # also when the model stops in the middle of an argument
    REPETITION = "repetition"

    @property
    def is_cut(self) -> bool:
        return self in (Ending.LENGTH, Ending.REPETITION)


@dataclass
class Draft:
    """A tool call, possibly unfinished."""

    name: str
    id: str = field(default_factory=lambda: new_id("call_"))
    pieces: list[CallArguments] = field(default_factory=list)
    is_finished: bool = False

    @property
    def arguments(self) -> str:
        return "".join(piece.json for piece in self.pieces)

    @property
    def raw(self) -> str:
        return "".join(piece.raw for piece in self.pieces)


class Reply:
    """Give it every token until `ending` is set; that may be before the engine is done."""

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        stop: list[str],
        parser: ReplyParser | None = None,
        stop_loops: bool = False,
        one_call: bool = False,
        on_end: Callable[[Message], None] | None = None,
    ) -> None:
        self.request = request
        self.vocabulary = vocabulary
        self.tokens: list[Token] = []
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.ending: Ending | None = None
        self.started = self.first_token_at = self.last_token_at = time.perf_counter()
        self._pieces: list[Piece] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = parser
        self._stops = StopStrings(stop)
        self._loops = (watch_answer(), watch_reasoning()) if stop_loops else None
        self._one_call = one_call
        self._on_end = on_end
        self.drafts: list[Draft] = []

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self._pieces if isinstance(piece, Reasoning))

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._pieces if isinstance(piece, Text))

    @property
    def calls(self) -> list[Draft]:
        return [draft for draft in self.drafts if draft.is_finished]

    @property
    def message(self) -> Message:
        calls = tuple(Call(call.id, call.name, call.arguments) for call in self.calls)
        return Message("assistant", self.text, self.reasoning, calls)

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def add(self, token: Token) -> list[Piece]:
        self.last_token_at = time.perf_counter()
        if not self.tokens:
            self.first_token_at = self.last_token_at
        self.tokens.append(token)
        parser = self._parser
        in_reasoning = parser is not None and parser.in_reasoning
        self.reasoning_tokens += in_reasoning

        ending = None if token.finish is None else Ending(token.finish.value)
        if self._loops is not None and self._loops[in_reasoning].is_looping(token.id):
            ending = ending or Ending.REPETITION
        is_hidden = token.finish is Finish.STOP or token.id in self.vocabulary.hidden
        text = self._utf8.decode(b"" if is_hidden else self.vocabulary.bytes_of(token.id), final=ending is not None)

        if parser is None:
            pieces: list[Piece] = [Text(text)] if text else []
        else:
            pieces = parser.feed(text)
            ending = Ending.STOP if parser.turn_over else ending
            if ending is not None:
                pieces += parser.finish(stopped=ending is Ending.STOP)
        pieces = self._stops.filter(pieces)
        if self._one_call and CallEnd() in pieces:
            pieces, ending = pieces[: pieces.index(CallEnd()) + 1], Ending.STOP
        elif self._stops.found is not None:
            ending = Ending.STOP
        elif ending is not None:
            pieces += self._stops.flush()

        self._keep(pieces)
        if ending is not None:
            self._end(ending)
        return pieces

    def _keep(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, Text | Reasoning):
                self._pieces.append(piece)
            elif isinstance(piece, CallStart):
                self.drafts.append(Draft(piece.name))
            elif isinstance(piece, CallArguments):
                self.drafts[-1].pieces.append(piece)
            else:
                self.drafts[-1].is_finished = True

    def _end(self, ending: Ending) -> None:
        if ending is Ending.STOP and self.drafts:
            ending = Ending.TOOL_CALLS if self.drafts[-1].is_finished else Ending.LENGTH
        self.ending = ending
        if self._on_end is not None:
            self._on_end(self.message)
