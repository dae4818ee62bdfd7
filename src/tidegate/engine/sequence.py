"""A request's progress through the engine, and a step's work."""

from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING

from tidegate.engine.messages import Request
from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.kvcache.sequence_pages import SequencePages, Snapshot

if TYPE_CHECKING:
    from tidegate.engine.sampling.constraints import TokenMatcher


@dataclass(eq=False)
class Sequence:
    """A request while the engine works on it. The scheduler plans a step ahead of the tokens that the host has read."""

    request: Request
    matcher: "TokenMatcher | None" = None
    parent: "Sequence | None" = None  # This is the sequence of `request.parent`, unless that had ended already.
    tokens: list[int] = field(init=False)  # These are the prompt and as much of the reply as the host has read.
    kv: SequencePages = field(init=False)
    pending: int = 0  # The device has been told to sample this many tokens that the host has not read yet.
    computed: int = 0  # The KV of this many positions is written, or will be by the steps in flight.
    cached: int = 0  # This many tokens of the prompt came from the prefix cache.
    slot: int | None = None  # While the sequence runs, this is its row in the device's tables.
    unscored: range = range(0)  # The logits at these positions are still needed to score the prompt.
    is_finished: bool = False
    _random: Random = field(init=False)
    _uniforms: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        request = self.request
        self.tokens = list(request.prompt)
        self.kv = SequencePages(
            self.tokens, len(request.prompt), request.checkpoints, request.is_cacheable, request.cache_salt
        )
        self._random = Random(request.sampling.seed)
        if request.prompt_logprobs is not None:
            self.unscored = range(len(request.prompt) - 1)

    @property
    def length(self) -> int:
        """Counts the pending tokens too."""
        return len(self.tokens) + self.pending

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) + self.pending - self.computed

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def tokens_left(self) -> int:
        """Returns how many more tokens may be sampled."""
        return self.request.max_tokens - self.output_length - self.pending

    @property
    def awaits_parent(self) -> bool:
        """Whether the parent has yet to score the prompt, or to publish the pages that this sequence could share."""
        parent = self.parent
        if parent is None or parent.is_finished:
            return False
        shared_pages = (len(self.request.prompt) - 1) // PAGE_TOKENS if self.request.is_cacheable else 0
        has_snapshots_to_come = bool(parent.kv.snapshot_positions or parent.kv.snapshots)
        return bool(parent.unscored) or parent.kv.published < shared_pages or has_snapshots_to_come

    def take_unscored(self, end: int) -> range:
        """Returns the positions that a step up to `end` must score. They count as scored from now on."""
        count = max(end - self.unscored.start, 0)
        taken, self.unscored = self.unscored[:count], self.unscored[count:]
        return taken

    def confirm(self, start: int, end: int) -> None:
        """Lets the positions of a step that ended well enter the prefix cache.

        Positions that follow those of a failed step were computed from its KV, and so stay unconfirmed.
        """
        if self.kv.confirmed >= start:
            self.kv.confirmed = end

    def uniform(self, position: int) -> float:
        """Returns the random number that draws the token after this position.

        Each position has its own, so that a seed gives the same reply however much of it was drafted.
        """
        index = position + 1 - len(self.request.prompt)
        while len(self._uniforms) <= index:
            self._uniforms.append(self._random.random())
        return self._uniforms[index]


@dataclass(slots=True)  # Each step makes hundreds, and a frozen one takes several times as long.
class Span:
    """The consecutive positions of one sequence that a step computes, each in a row of the batch."""

    sequence: Sequence
    slot: int
    start: int
    count: int
    samples: bool  # This is true if the span reaches the sequence's end, and so yields a token.
    drafts: int = 0  # This many of its last rows are draft tokens, which count as computed only once accepted.
    scored: range = range(0)  # The logits at these positions score the prompt's next tokens.
    snapshots: tuple[Snapshot, ...] = ()  # The step writes the recurrent state to these as it passes their positions.

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def is_prefill(self) -> bool:
        return self.count - self.drafts > 1 or self.start < len(self.sequence.request.prompt)

    @property
    def sampled_positions(self) -> range:
        """Returns the positions whose logits are needed: the sequence's last token, and each draft token."""
        end = self.start + self.count
        return range(end - self.drafts - self.samples, end)


@dataclass(frozen=True)
class Batch:
    """The work of one step."""

    spans: list[Span]  # The shortest come first, so the decode rows precede the prefill rows.
    admitted: list[Sequence]  # These have their first step in their slots, so their tables must be written.

    @cached_property
    def rows(self) -> int:
        return sum(span.count for span in self.spans)

    @cached_property
    def has_prefill_chunk(self) -> bool:
        return any(span.count - span.drafts > 1 for span in self.spans)

    @cached_property
    def has_drafts(self) -> bool:
        return any(span.drafts for span in self.spans)

    @cached_property
    def scores_prompts(self) -> bool:
        return any(span.scored for span in self.spans)

    @cached_property
    def sampling(self) -> list[Span]:
        """Returns the spans that yield a token."""
        return [span for span in self.spans if span.samples]
