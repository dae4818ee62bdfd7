"""From the moments at which tokens arrived to the figures that a benchmark reports."""

import itertools
import statistics
from dataclasses import dataclass

import numpy as np

GAP_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Case:
    depth: int  # tokens of each prompt
    streams: int  # requests sent at once


@dataclass(frozen=True)
class Timed:
    """One completion. Times are in seconds."""

    prompt_tokens: int
    new_tokens: int
    sent: float
    arrivals: list[float]  # of each piece of text, which may be more than one token
    ended: float


@dataclass(frozen=True)
class Figure:
    """Over the repeats."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: list[float]) -> "Figure":
        return cls(statistics.median(values), min(values), max(values))

    @property
    def spread(self) -> float:
        """Half the range, as a share of the median."""
        return (self.most - self.least) / 2 / self.median


@dataclass(frozen=True)
class Figures:
    """Rates are in tokens a second."""

    first_token_s: Figure
    prefill: Figure  # all the prompts, over the time until each has its first token
    decode: Figure | None  # of one stream, from its first token to its last; None for replies of one token
    total: Figure  # all the new tokens, over the whole time, prefill included
    gaps_ms: dict[int, float]  # between pieces of text, by percentile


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


def summarize(rounds: list[list[Timed]]) -> Figures:
    """A round is the completions that were sent at once."""
    everything = list(itertools.chain(*rounds))
    gaps = [later - earlier for timed in everything for earlier, later in itertools.pairwise(timed.arrivals)]
    return Figures(
        first_token_s=Figure.of([_first_token_s(streams) for streams in rounds]),
        prefill=Figure.of([_prefill(streams) for streams in rounds]),
        decode=Figure.of([_decode(streams) for streams in rounds]) if everything[0].new_tokens > 1 else None,
        total=Figure.of([_total(streams) for streams in rounds]),
        gaps_ms={rank: 1000 * float(np.percentile(gaps, rank)) for rank in GAP_PERCENTILES} if gaps else {},
    )


def _first_token_s(streams: list[Timed]) -> float:
    return statistics.median(timed.arrivals[0] - timed.sent for timed in streams)


def _prefill(streams: list[Timed]) -> float:
    seconds = max(timed.arrivals[0] for timed in streams) - min(timed.sent for timed in streams)
    return sum(timed.prompt_tokens for timed in streams) / seconds


def _decode(streams: list[Timed]) -> float:
    return statistics.median((timed.new_tokens - 1) / (timed.ended - timed.arrivals[0]) for timed in streams)


def _total(streams: list[Timed]) -> float:
    seconds = max(timed.ended for timed in streams) - min(timed.sent for timed in streams)
    return sum(timed.new_tokens for timed in streams) / seconds
