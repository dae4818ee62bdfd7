"""What the KV cache knows of one sequence."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.kvcache.tier import PageHash, PageKind
from tidegate.planning.footprint import pages_for


class Snapshot(NamedTuple):
    """The pages that hold a hybrid model's recurrent state after `position` tokens."""

    position: int
    state_pages: list[int]  # There is one for each recurrent layer.
    kv_pages: list[int]  # This is a copy of the KV page in which the position lies, unless it lies between two.


@dataclass(eq=False)
class SequencePages:
    """A sequence's pages, and its place in the prefix cache.

    The engine changes `tokens`, `reads_cache` and `confirmed`, and only the KV cache changes the rest. A page is given
    as its offset in the pool, and page index `i` covers the `PAGE_TOKENS` positions from `i * PAGE_TOKENS` on.
    """

    tokens: list[int]  # This is the sequence's own list, not a copy.
    prompt_length: int
    checkpoints: tuple[int, ...] = ()  # Later requests are likely to branch off at these positions of the prompt.
    is_cacheable: bool = True
    cache_salt: bytes = b""
    reads_cache: bool = True  # If not, it gets no prefix hit, but still leaves its own pages in the cache.
    confirmed: int = 0  # The steps that computed this many positions have ended without a failure.

    global_pages: list[int] = field(default_factory=list)  # The full-attention layers have a page for every index.
    window_pages: dict[int, int] = field(default_factory=dict)  # The sliding-window layers have one for some indices.
    hashes: list[bytes] = field(default_factory=list)  # Each full page has one, if the sequence is cacheable.
    partial_hashes: list[bytes] = field(default_factory=list)  # It copied these pages, or left them partly filled.
    published: int = 0  # This many of the global pages have been offered to the prefix cache.
    ready: range = range(0)  # A step within these positions has all of its pages, and none to publish or to free.
    checkpoint_indices: set[int] = field(default_factory=set)  # The prefix cache is to keep these window pages.
    priority_indices: set[int] = field(default_factory=set)  # Of those, a next turn or a retry starts from these.

    # Only a hybrid model's sequences have the rest.
    state_pages: list[int] = field(default_factory=list)  # Each recurrent layer has one.
    resumed_at: int = 0  # Its state began as a copy of the snapshot at this position, or empty at 0.
    snapshot_positions: list[int] = field(default_factory=list)  # Its next steps are to take snapshots here.
    snapshots: list[Snapshot] = field(default_factory=list)  # These wait for their steps to be confirmed.
    snapshot_hashes: list[PageHash] = field(default_factory=list)  # It copied these pages, or published them.

    def references(self) -> list[tuple[PageKind, int]]:
        """Returns every page to which the sequence owns a reference."""
        states = [*self.state_pages, *(page for snapshot in self.snapshots for page in snapshot.state_pages)]
        kv = [*self.global_pages, *(page for snapshot in self.snapshots for page in snapshot.kv_pages)]
        by_kind = {PageKind.GLOBAL: kv, PageKind.WINDOW: list(self.window_pages.values()), PageKind.STATE: states}
        return [(kind, page) for kind, pages in by_kind.items() for page in pages]

    def publishable(self, computed: int) -> int:
        """Returns how many positions may enter the prefix cache: those whose KV is sound and whose token is known."""
        return min(computed, self.confirmed, len(self.tokens))


def window_indices(window: int | None, position: int) -> range:
    """Returns the pages that a sliding-window layer needs to go on from `position`, or from the start of its page."""
    if window is None:
        return range(0)
    page_start = position - position % PAGE_TOKENS
    return range(max(page_start - window + 1, 0) // PAGE_TOKENS, pages_for(position))
