"""Text to tokens and back, for a byte-level tokenizer."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from tokenizers import Encoding, Tokenizer

from tidegate.chat.markup import INLINE_TOKENS, MESSAGE_ENDS, TURN
from tidegate.checkpoint.open import TextAssets
from tidegate.errors import TidegateError

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}

# Put inside a token's spelling so that it no longer matches. Valid text never holds half a surrogate pair.
_BREAK = "\udfff"
_REMEMBERED_CHARACTERS = 16 << 20


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _tokens_before(encoding: Encoding, character: int) -> int:
    return bisect_right(
        range(len(encoding)), character, key=lambda token: (encoding.token_to_chars(token) or (0, 0))[1]
    )


class Vocabulary:
    """Safe to use from several threads. Encoding releases the interpreter's lock."""

    def __init__(self, assets: TextAssets, size: int) -> None:
        self.size = size
        self.stop_tokens = assets.stop_tokens
        self._tokenizer = tokenizer = assets.tokenizer
        self._bos = assets.bos
        added = tokenizer.get_added_tokens_decoder()
        self.added = {token.content: index for index, token in added.items()}
        self._bytes = {index: token.content.encode() for index, token in added.items()}
        self._any_added = _any_of(self.added)
        self._any_control = _any_of((self.added.keys() - INLINE_TOKENS) | MESSAGE_ENDS)
        self._any_message_end = _any_of(MESSAGE_ENDS)
        special = {index for index, token in added.items() if token.special and token.content != TURN}
        self.hidden = (special - {self.added.get(tag) for tag in INLINE_TOKENS}) | assets.stop_tokens

        self._plain = Tokenizer(tokenizer.model)  # knows no added tokens
        self._plain.normalizer, self._plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        self._runs: dict[str, tuple[list[int], list[int]]] = {}
        self._run_characters = 0

    def encode(self, text: str, add_bos: bool) -> list[int]:
        """Raw text, in which a special token's spelling is that token. BOS is added only if the model uses one."""
        has_bos = self._bos is not None and text.startswith(self._bos)
        tokens: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_bos and not has_bos)[0].ids
        return tokens

    def quote(self, text: str) -> str:
        """Makes `encode_chat` take the spelling of a control token in this text as ordinary characters."""
        return self._any_control.sub(lambda token: token[0][0] + _BREAK + token[0][1:], text)

    def unquote(self, text: str) -> str:
        return text.replace(_BREAK, "")

    def encode_chat(self, rendered: str) -> tuple[list[int], list[int]]:
        """The tokens of a rendered template, and the positions at which its messages end."""
        tokens: list[int] = []
        marks: list[int] = []
        for index, part in enumerate(self._any_added.split(rendered)):
            if index % 2:
                tokens.append(self.added[part])
                if tokens[-1] in self.stop_tokens and len(tokens) > 1:
                    marks.append(len(tokens))
            elif part:
                run, ends = self._encode_run(part)
                marks += [len(tokens) + end for end in ends]
                tokens += run
        return tokens, marks

    def _encode_run(self, text: str) -> tuple[list[int], list[int]]:
        """An agent resends its whole history every turn, and 256K tokens take a second to encode: so remember."""
        if (known := self._runs.get(text)) is None:
            parts = [self.unquote(part) for part in self._any_message_end.split(text)]
            encoding = self._plain.encode_batch(["".join(parts)])[0]
            ends = list(accumulate(map(len, parts)))[1::2]
            known = encoding.ids, [_tokens_before(encoding, end) for end in ends]
            self._run_characters += len(text)
            if self._run_characters > _REMEMBERED_CHARACTERS:
                self._runs, self._run_characters = {}, len(text)
            self._runs[text] = known
        return known

    def bytes_of(self, token: int) -> bytes:
        """Empty for the rows with which a model pads its vocabulary."""
        if (known := self._bytes.get(token)) is None:
            spelling = self._tokenizer.id_to_token(token) or ""
            known = self._bytes[token] = bytes(_BYTE_OF[character] for character in spelling)
        return known

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def check(self, tokens: Iterable[int], where: str) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise TidegateError(f"Token {token} in {where} is not in the vocabulary; use 0 to {self.size - 1}.")
