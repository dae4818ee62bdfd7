"""Counts the expert cache's misses under several eviction policies, on the routing of the trained Granite model.

    python benchmarks/eviction.py [FILE ...] [--trace FILE.npz] [--cpu-share 0.5] [--streams 1] [--top-k N]

It cuts an agent's conversation out of Markdown, Python and JSON files, by default this repository's. The engine reads
it on one CPU thread, and routes each token as decoding it would. The routing is then replayed against a model of
`dispatch.cu`, with one step for each tool result and one for each token of a reply. The misses of replies and of
prompts are counted apart, from the second turn on. The model finds its victims exactly, where `eviction.cuh`
approximates.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from tidegate.checkpoint.hub.locate import DEFAULT_MODEL
from tidegate.checkpoint.open import read_text
from tidegate.config.parsers import number
from tidegate.engine.load import load_engine
from tidegate.engine.prompt_logits import logits_after_each
from tidegate.engine.settings import Settings
from tidegate.engine.step_inputs import KEPT_PROMPT_TOKENS
from tidegate.startup.resolve import resolve_model

ROOT = Path(__file__).parent.parent
SUFFIXES = PROSE, CODE, JSON = ".md", ".py", ".json"
CACHE_SHARES = (0.15, 0.25, 0.35, 0.5, 0.7)
KEEP_BONUS, EVICT_FIRST, SPARED_HALF_LIVES = 4, 1, 4  # as in dispatch.cu and eviction.cuh
FIRST_TICK, NEVER = 1 << 20, 1 << 60
Ints = NDArray[np.int64]


def conversation(files: list[Path], tokenizer: Tokenizer, turns: int, random: Random) -> list[list[int]]:
    """Returns the tokens of prompts and replies in turn. A reply is some prose, and then code or JSON."""

    def excerpt(suffix: str, shortest: int, longest: int) -> str:
        text = random.choice([file for file in files if file.suffix == suffix]).read_text(encoding="utf-8")
        tokens, length = tokenizer.encode(text).ids, random.randint(shortest, longest)
        return tokenizer.decode(tokens[random.randint(0, max(len(tokens) - length, 0)) :][:length])

    texts = []
    for turn in range(turns):
        role, result = "tool_response" if turn else "user", excerpt(SUFFIXES[turn % 3], 40, 300)
        texts.append(f"<|start_of_role|>{role}<|end_of_role|>{result}<|end_of_text|>\n")
        texts[-1] += "<|start_of_role|>assistant<|end_of_role|>"
        action = f"<|tool_call|>{excerpt(JSON, 30, 90)}" if turn % 2 else f"```python\n{excerpt(CODE, 60, 240)}\n```"
        texts.append(f"{excerpt(PROSE, 30, 150)}\n\n{action}<|end_of_text|>\n")
    return [tokenizer.encode(text).ids for text in texts]


def record(files: list[Path], turns: int, seed: int) -> list[Ints]:
    """Returns the router's choices for each prompt and reply, best first, as [tokens, layers, top-k]."""
    settings = Settings(model=Path(DEFAULT_MODEL), device="cpu", threads=1)
    model = resolve_model(DEFAULT_MODEL, settings, print)
    messages = conversation(files, read_text(model).tokenizer, turns, Random(seed))
    tokens = [token for message in messages for token in message]
    settings = replace(settings, model=model, context=len(tokens) + 1)
    chosen: dict[int, list[Ints]] = {}
    with closing(load_engine(settings, lambda line: None, lambda done, total: None)) as engine:
        compute = engine.experts.for_prefill(len(tokens))

        def recording(layer: int, x: Tensor, ids: Tensor) -> Tensor:
            chosen.setdefault(layer, []).append(ids.numpy().astype(np.int64))
            return compute(layer, x, ids)

        with patch.object(engine.experts, "for_prefill", lambda rows: recording):
            for _ in logits_after_each(engine, tokens):
                pass
    routing = np.stack([np.concatenate(chunks) for chunks in chosen.values()], axis=1)
    return np.split(routing, np.cumsum([len(message) for message in messages[:-1]]))


class Lookup(NamedTuple):
    """What one step asks of one layer. An expert's index is `id * layers + layer`."""

    experts: Ints  # in the order in which the CPU would take them, if they missed
    worth_keeping: Ints  # those of decoding rows and of a prompt's last rows
    is_prompt: bool
    is_counted: bool


def lookups_of(messages: list[Ints], streams: int) -> Iterator[Lookup]:
    """With several streams, that many replies decode together, each for as long as it lasts."""
    prompts, replies = messages[::2], messages[1::2]
    for first in range(0, len(replies), streams):
        for prompt in prompts[first : first + streams]:
            yield from _step(prompt, is_prompt=True, is_counted=first > 0)
        together = replies[first : first + streams]
        for position in range(max(map(len, together))):
            rows = np.stack([reply[position] for reply in together if position < len(reply)])
            yield from _step(rows, is_prompt=False, is_counted=first > 0)


def _step(rows: Ints, is_prompt: bool, is_counted: bool) -> Iterator[Lookup]:
    layers, kept_rows = rows.shape[1], rows[-KEPT_PROMPT_TOKENS:] if is_prompt else rows
    for layer in range(layers):
        ids, first_assignment, tokens = np.unique(rows[:, layer], return_index=True, return_counts=True)
        is_kept = np.isin(ids, kept_rows[:, layer])
        experts = ids * layers + layer
        in_cpu_order = experts[np.lexsort((-first_assignment, tokens + KEEP_BONUS * is_kept))]
        yield Lookup(in_cpu_order, experts[is_kept], is_prompt, is_counted)


@dataclass(frozen=True)
class Cache:
    """One cache that all the layers share. Its clock ticks once for each layer."""

    layers: int
    experts: int  # of all the layers
    slots: int
    cpu_share: float


class Lru:
    """Every policy gives each expert an integer key, and the lowest key is evicted. Here it is the time of last use."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.keys = cache, np.full(cache.experts, EVICT_FIRST)

    def use(self, experts: Ints, is_hit: NDArray[np.bool_], now: int) -> None:
        self.keys[experts] = now

    def evict(self, experts: Ints) -> None:
        pass

    def compared(self, keys: Ints, now: int, is_prompt: bool) -> Ints:
        return keys


class CyclicLru(Lru):
    """Counts an expert's age in the visits to its layer that passed it over. Among equals, the farthest layer goes."""

    def compared(self, keys: Ints, now: int, is_prompt: bool) -> Ints:
        visits, ticks_since_visit = np.divmod(now - keys, self.cache.layers)
        return ticks_since_visit - visits * self.cache.layers


class SegmentedLru(Lru):
    """A hit moves an expert into a protected segment, whose least recently used experts drop back out of it."""

    PROTECTED, PROTECTED_SHARE = 1 << 40, 0.8

    def use(self, experts: Ints, is_hit: NDArray[np.bool_], now: int) -> None:
        self.keys[experts] = now + self.PROTECTED * is_hit
        protected = np.flatnonzero(self.keys > self.PROTECTED)
        if (excess := len(protected) - int(self.PROTECTED_SHARE * self.cache.slots)) > 0:
            self.keys[protected[np.argsort(self.keys[protected], kind="stable")[:excess]]] = now

    def evict(self, experts: Ints) -> None:
        self.keys[experts] = EVICT_FIRST


class Lfu(Lru):
    """Counts every use since the start, also while the expert is not cached."""

    def use(self, experts: Ints, is_hit: NDArray[np.bool_], now: int) -> None:
        self.keys[experts] += self.cache.layers


class DecayedFrequency(Lru):
    """Counts uses, each of which loses half of its weight in `half_life` steps.

    All counts decay alike, so a key holds a count's logarithm on the clock's scale, and changes only at a use. The
    offset keeps every key below `now`, since a count never reaches twice the half-life.
    """

    def __init__(self, cache: Cache, half_life: int, forgets_evicted: bool = False) -> None:
        super().__init__(cache)
        self._ticks, self._forgets_evicted = half_life * cache.layers, forgets_evicted
        self._offset = self._ticks * (2 * half_life - 1).bit_length()

    def use(self, experts: Ints, is_hit: NDArray[np.bool_], now: int) -> None:
        base = now - self._offset
        count = np.exp2((self.keys[experts] - base) / self._ticks)
        if self._forgets_evicted:
            count *= is_hit
        self.keys[experts] = base + np.rint(self._ticks * np.log2(count + 1))


class SparingLaterLayers(DecayedFrequency):
    """Is the engine's policy. A prompt is about to use most experts of its later layers, so those count for more."""

    def compared(self, keys: Ints, now: int, is_prompt: bool) -> Ints:
        is_later = np.arange(len(keys)) % self.cache.layers > (now - FIRST_TICK) % self.cache.layers
        return keys + SPARED_HALF_LIVES * self._ticks * (is_prompt & is_later)


POLICIES: dict[str, Callable[[Cache], Lru]] = {
    "LRU": Lru,
    "LRU by whole steps, farthest layer first": CyclicLru,
    "Segmented LRU": SegmentedLru,
    "LFU": Lfu,
    **{f"Decayed frequency, half-life {steps}": partial(DecayedFrequency, half_life=steps) for steps in (4, 8, 16, 64)},
    "Half-life 8, counted only while cached": partial(DecayedFrequency, half_life=8, forgets_evicted=True),
    "Half-life 8, sparing a prompt's later layers": partial(SparingLaterLayers, half_life=8),
}


def count_misses(lookups: list[Lookup], cache: Cache, policy: Lru) -> Ints:
    """Returns the misses of the replies, and those of the prompts."""
    owners = np.arange(cache.slots)  # The cache starts full, with an expert from each layer in turn.
    is_cached = np.arange(cache.experts) < cache.slots
    is_first_to_go = np.zeros(cache.experts, bool)
    counted = np.zeros(2, np.int64)
    for now, (experts, worth_keeping, is_prompt, is_counted) in enumerate(lookups, FIRST_TICK):
        policy.use(worth_keeping, is_cached[worth_keeping], now)
        is_first_to_go[worth_keeping] = False
        misses = experts[~is_cached[experts]]
        counted[int(is_prompt)] += is_counted * len(misses)
        fetched = misses[int(cache.cpu_share * len(misses) + 0.45) :][::-1]  # as `cpu_keeps_up` divides them
        if not len(fetched):
            continue
        keys = np.where(is_first_to_go, EVICT_FIRST, policy.keys)
        order = policy.compared(keys, now, is_prompt).copy()
        order[experts] = NEVER
        slots = order[owners].argsort(kind="stable")[: len(fetched)]
        victims = owners[slots]
        # As in `take_slot`, an expert is kept only if its key leads its victim's by more than a step. Otherwise a step
        # that uses more experts than the cache holds would evict each just before its next use.
        was_cold = (keys[victims] <= EVICT_FIRST) | (policy.keys[fetched] - keys[victims] > cache.layers)
        is_kept = (fetched[:, None] == worth_keeping).any(1)
        is_first_to_go[fetched] = ~(is_kept & was_cold)
        is_cached[victims], is_cached[fetched], owners[slots] = False, True, fetched
        policy.evict(victims)
    return counted


def count_optimal_misses(lookups: list[Lookup], cache: Cache) -> int:
    """Belady's rule keeps the experts that replies need soonest. It may pass over any miss, so no policy beats it."""
    lookups = [lookup._replace(is_counted=lookup.is_counted and not lookup.is_prompt) for lookup in lookups]
    next_use, next_uses = np.full(cache.experts, NEVER), []
    for now, (experts, *_, is_counted) in reversed(list(enumerate(lookups))):
        next_uses.append(next_use[experts])
        if is_counted:
            next_use[experts] = now
    is_cached = np.arange(cache.experts) < cache.slots
    counted = 0
    for (experts, *_, is_counted), following in zip(lookups, reversed(next_uses), strict=True):
        counted += is_counted * np.count_nonzero(~is_cached[experts])
        is_cached[experts], next_use[experts] = True, following
        held = np.flatnonzero(is_cached)
        is_cached[held[np.argpartition(next_use[held], cache.slots - 1)[cache.slots :]]] = False
    return counted


def report(messages: list[Ints], options: argparse.Namespace) -> None:
    layers = messages[0].shape[1]
    experts = layers * (1 + max(int(message.max()) for message in messages))
    lookups = list(lookups_of([message[..., : options.top_k] for message in messages], options.streams))
    counted = [lookup for lookup in lookups if lookup.is_counted]
    if not counted:
        raise SystemExit("the first replies only warm the cache; give more --turns than --streams")
    caches = [Cache(layers, experts, int(share * experts), options.cpu_share) for share in CACHE_SHARES]
    misses = {name: [count_misses(lookups, cache, make(cache)) for cache in caches] for name, make in POLICIES.items()}
    in_replies, in_prompts = ({name: [pair[kind] for pair in row] for name, row in misses.items()} for kind in (0, 1))
    in_replies["Belady's optimum"] = [count_optimal_misses(lookups, cache) for cache in caches]
    print(f"{sum(map(len, messages)):,} tokens, and {len(counted) // layers:,} counted steps")
    print_table("replies", in_replies, sum(len(lookup.experts) for lookup in counted if not lookup.is_prompt))
    print_table("prompts", in_prompts, sum(len(lookup.experts) for lookup in counted if lookup.is_prompt))


def print_table(steps: str, misses: dict[str, list[int]], uses: int) -> None:
    print(f"\n| Misses in 100 in {steps}, with a cache of | {' | '.join(f'{share:.0%}' for share in CACHE_SHARES)} |")
    print(f"|---|{'--:|' * len(CACHE_SHARES)}")
    for name, row in misses.items():
        print(f"| {name} | {' | '.join(f'{100 * count / uses:.1f}' for count in row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help=f"the texts, at least one each of {', '.join(SUFFIXES)}")
    add("--turns", type=number(int, 2), default=12, help="the conversation's turns (default: %(default)s)")
    add("--seed", type=int, default=0, help="chooses the excerpts (default: %(default)s)")
    add("--trace", type=Path, metavar="FILE.npz", help="save the routing here, or replay it if the file exists")
    add("--cpu-share", type=number(float, 0, 0.9), default=0.5, help="the misses that the CPU computes (default: 0.5)")
    add("--streams", type=number(int, 1), default=1, help="the replies that decode together (default: %(default)s)")
    add("--top-k", type=number(int, 1), help="replay only each token's best N experts, to imitate a sparser model")
    options = parser.parse_args()

    if options.trace and options.trace.exists():
        messages = list(np.load(options.trace).values())
    else:
        files = options.files or sorted([*ROOT.glob("docs/*"), *ROOT.glob("src/**/*")])
        if missing := set(SUFFIXES) - {file.suffix for file in files}:
            parser.error(f"give at least one file of each kind; there is no {' or '.join(sorted(missing))}")
        messages = record(files, options.turns, options.seed)
        if options.trace:
            with options.trace.open("wb") as file:
                np.savez(file, *messages)
    report(messages, options)


if __name__ == "__main__":
    main()
