"""Computes a benchmark's figures from the times at which tokens arrived."""

import itertools
import statistics
from dataclasses import dataclass, field

import numpy as np

GAP_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Case:
    depth: int  # the length of each prompt, in tokens
    streams: int  # the number of concurrent requests


@dataclass(frozen=True)
class Timed:
    """One completion. Times are in seconds."""

    prompt_tokens: int
    new_tokens: int
    sent: float
    arrivals: list[float]  # when each chunk of text arrived; a chunk may hold several tokens
    ended: float
    cached_tokens: int | None = None  # None if the server does not say
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # the reply's, if the server sent them

    @property
    def wait_s(self) -> float:
        return self.arrivals[0] - self.sent


@dataclass(frozen=True)
class Figure:
    """One measurement's median and range over the repeats."""

    median: float
    minimum: float
    maximum: float

    @classmethod
    def of(cls, values: list[float]) -> "Figure":
        return cls(statistics.median(values), min(values), max(values))

    @property
    def spread(self) -> float:
        """Half the range, as a share of the median."""
        return (self.maximum - self.minimum) / 2 / self.median


@dataclass(frozen=True)
class Figures:
    """The measurements of one case. Rates are in tokens per second."""

    first_token_s: Figure
    prefill: Figure  # all prompt tokens, divided by the time until every request has its first token
    decode: Figure | None  # the rate of one request after its first token; None for replies of one token
    total: Figure  # all generated tokens, divided by the whole time including prefill
    gaps_ms: dict[int, float]  # inter-token latency (ITL) between chunks, by percentile


@dataclass(frozen=True)
class Ceiling:
    """The upper bounds on the `Figures` of the same names."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class Result:
    server: str
    case: Case
    figures: Figures | None = None
    error: str | None = None  # why there are no figures
    ceiling: Ceiling | None = None


@dataclass(frozen=True)
class Turn:
    """The measurements of one turn of an agent's task."""

    added_tokens: int  # the first prompt, or a tool result
    depth: int  # the whole prompt, with the conversation so far
    cached_tokens: int | None  # the fewest of the repeats; None if the server does not say
    first_token_s: Figure


@dataclass(frozen=True)
class TaskFigures:
    turns: list[Turn]
    waits_s: Figure  # the sum of the times to the first token after the tool results, so without the first turn's
    total_s: Figure  # the sum of all the turns, each from its request to its last token


@dataclass(frozen=True)
class TaskResult:
    server: str
    replies: str  # what stood for each reply in the later prompts
    figures: TaskFigures | None = None
    error: str | None = None  # why there are no figures


def summarize(rounds: list[list[Timed]]) -> Figures:
    """Summarizes the repeats of a case. Each round holds the completions that were sent together."""
    everything = list(itertools.chain(*rounds))
    gaps = [later - earlier for timed in everything for earlier, later in itertools.pairwise(timed.arrivals)]
    return Figures(
        first_token_s=Figure.of([_first_token_s(streams) for streams in rounds]),
        prefill=Figure.of([_prefill(streams) for streams in rounds]),
        decode=Figure.of([_decode(streams) for streams in rounds]) if everything[0].new_tokens > 1 else None,
        total=Figure.of([_total(streams) for streams in rounds]),
        gaps_ms={percentile: 1000 * float(np.percentile(gaps, percentile)) for percentile in GAP_PERCENTILES}
        if gaps
        else {},
    )


def summarize_task(rounds: list[list[Timed]]) -> TaskFigures:
    """Summarizes the repeats of a task. Each round holds its turns in order."""
    turns, earlier_tokens = [], 0
    for repeats in zip(*rounds, strict=True):
        depth = repeats[0].prompt_tokens
        cached = min((timed.cached_tokens for timed in repeats if timed.cached_tokens is not None), default=None)
        turns.append(Turn(depth - earlier_tokens, depth, cached, Figure.of([timed.wait_s for timed in repeats])))
        earlier_tokens = depth + repeats[0].new_tokens
    return TaskFigures(
        turns,
        waits_s=Figure.of([sum(timed.wait_s for timed in task[1:]) for task in rounds]),
        total_s=Figure.of([sum(timed.ended - timed.sent for timed in task) for task in rounds]),
    )


def _first_token_s(streams: list[Timed]) -> float:
    return statistics.median(timed.wait_s for timed in streams)


def _prefill(streams: list[Timed]) -> float:
    seconds = max(timed.arrivals[0] for timed in streams) - min(timed.sent for timed in streams)
    return sum(timed.prompt_tokens for timed in streams) / seconds


def _decode(streams: list[Timed]) -> float:
    return statistics.median((timed.new_tokens - 1) / (timed.ended - timed.arrivals[0]) for timed in streams)


def _total(streams: list[Timed]) -> float:
    seconds = max(timed.ended for timed in streams) - min(timed.sent for timed in streams)
    return sum(timed.new_tokens for timed in streams) / seconds
