"""Prompts of an exact length, as token ids. Each starts afresh, so that no prefix cache can help."""

import random
import sysconfig
from collections.abc import Callable
from pathlib import Path

from tidegate.client.endpoint import Endpoint, ServerError

Prompts = Callable[[Endpoint, int, int], list[int]]  # from a length and a seed

ORDINARY_IDS = range(1000, 31000)  # in every usual vocabulary, and clear of control tokens at either end
CHARACTERS_PER_TOKEN = 6  # more than source code has, nearly always


def code_prompt(endpoint: Endpoint, length: int, seed: int) -> list[int]:
    """Modules of Python's own library: real text that every machine has. Gibberish would route unlike real work."""
    chance = random.Random(seed)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = f"#{chance.getrandbits(32)}\n"
    tokens: list[int] = []
    while len(tokens) < length:
        wanted = len(text) + CHARACTERS_PER_TOKEN * (length - len(tokens))
        while len(text) < wanted:
            source = chance.choice(modules).read_text(encoding="utf-8")
            text += source[chance.randint(0, len(source)) :]
        text = text[:wanted]
        try:
            tokens = endpoint.tokenize(text, add_bos=True)
        except ServerError as error:
            raise ServerError(f"{error} (--prompts ids needs no /tokenize)") from None
        if not tokens:
            raise ServerError(f"{endpoint.label} made no tokens of a text; use --prompts ids")
    return tokens[:length]


def id_prompt(endpoint: Endpoint, length: int, seed: int) -> list[int]:
    """One random id, then a rising run of them. The same for every server, and needs no tokenizer."""
    first, start = random.Random(seed).choices(ORDINARY_IDS, k=2)
    return [first, *(ORDINARY_IDS[(start + step) % len(ORDINARY_IDS)] for step in range(length - 1))]


PROMPTS: dict[str, Prompts] = {"code": code_prompt, "ids": id_prompt}
