"""One tier of the prefix cache, in GPU or host memory, and its eviction order. It holds offsets, and no tensors."""

import math
from collections import OrderedDict
from collections.abc import Callable, Container, Sequence, Set
from enum import IntEnum
from typing import NamedTuple

from tidegate.memory.pool import PageAllocator, SlabPool


class PageKind(IntEnum):
    """The disk cache writes these names into its file names."""

    GLOBAL = 0  # The page holds the KV of all the full-attention layers.
    WINDOW = 1  # The page holds the KV of all the sliding-window layers.
    STATE = 2  # The page holds the recurrent state of one layer, for one sequence or snapshot.


class PageHash(NamedTuple):
    kind: PageKind
    digest: bytes  # It covers the model and every token up to the page's end.


class CacheTier:
    """A cached page is either held, and safe from eviction, or idle. Idle pages are evicted in LRU order.

    The window pages in the middle of a conversation have low priority, because they serve only a request that edits
    it. With short messages they take three times the memory of the other pages, so once they fill more than
    `low_priority_fraction` of the tier, they are evicted first. So are a hybrid model's low-priority snapshots.
    """

    def __init__(
        self,
        slabs: SlabPool,
        page_bytes: Sequence[int],
        low_priority_fraction: float,
        before_eviction: Callable[[PageHash, int], None],
        max_idle_state_bytes: float = math.inf,
    ) -> None:
        """`before_eviction` gets a page's hash and offset while its bytes can still be read."""
        self.allocators = [PageAllocator(slabs, nbytes) for nbytes in page_bytes]  # There is one for each PageKind.
        self.offsets: dict[PageHash, int] = {}
        self.low_priority: set[PageHash] = set()
        self.capacity_bytes = slabs.kv_bytes
        self.step = 0
        self._slabs = slabs
        self._low_priority_limit_bytes = low_priority_fraction * slabs.kv_bytes
        self._low_priority_page_bytes = max(page_bytes[PageKind.WINDOW], page_bytes[PageKind.STATE])
        self._max_idle_state_bytes = max_idle_state_bytes
        # These queues map each idle page to the step at which it became idle, with the oldest first.
        self._idle_low_priority: OrderedDict[PageHash, int] = OrderedDict()
        self._idle: list[OrderedDict[PageHash, int]] = [OrderedDict() for _ in PageKind]
        self._before_eviction = before_eviction

    @property
    def nbytes(self) -> int:
        return sum(allocator.in_use * allocator.page_bytes for allocator in self.allocators)

    @property
    def idle_priority_bytes(self) -> int:
        """The size of the idle pages that have priority. Window pages are left out, since few of them have it."""
        return self._idle_bytes(PageKind.GLOBAL) + self._idle_bytes(PageKind.STATE)

    def hold(self, page_hash: PageHash) -> None:
        """Keeps a cached page from eviction until `mark_idle`."""
        self._queue_of(page_hash).pop(page_hash, None)

    def mark_idle(self, page_hash: PageHash) -> None:
        """Makes a cached page the most recently used of those that may be evicted."""
        self.hold(page_hash)
        self._queue_of(page_hash)[page_hash] = self.step

    def touch(self, page_hash: PageHash) -> None:
        """Makes a page the most recently used, if it is idle in this tier."""
        if page_hash in self._queue_of(page_hash):
            self.mark_idle(page_hash)

    def set_low_priority(self, page_hash: PageHash, is_low: bool) -> None:
        """Does nothing if the page is not in this tier."""
        if page_hash in self.offsets and is_low != (page_hash in self.low_priority):
            was_idle = self._queue_of(page_hash).pop(page_hash, None) is not None
            self.low_priority ^= {page_hash}
            if was_idle:
                self.mark_idle(page_hash)

    def allocate(self, kind: PageKind) -> int | None:
        """Returns a blank page, which the caller owns, or None if evicting every idle page made no room."""
        while (offset := self.allocators[kind].allocate()) is None and self.evict():
            pass
        return offset

    def evict(self, min_idle_steps: int = 0, unless: Container[PageHash] = ()) -> bool:
        """Evicts one page, and returns whether there was one. It evicts none if the next to go is in `unless`.

        Low-priority pages and snapshots over their limits go at any age. Any other must have been idle for
        `min_idle_steps`.
        """
        if (queue := self._queue_over_limit()) is None:
            # Among pages of one age, a snapshot goes first, since it is useless without the KV before it.
            queue = min(self._idle_low_priority, self._idle[PageKind.STATE], *self._idle, key=self._oldest_step)
            if self._oldest_step(queue) > self.step - min_idle_steps:
                return False
        if next(iter(queue)) in unless:
            return False
        page_hash, _ = queue.popitem(last=False)
        self._before_eviction(page_hash, self.offsets[page_hash])
        self.low_priority.discard(page_hash)
        self.allocators[page_hash.kind].free(self.offsets.pop(page_hash))
        return True

    def remove(self, page_hash: PageHash) -> int:
        """Uncaches a page, and returns its offset. An idle page is freed here, and a held one by its holder."""
        offset = self.offsets.pop(page_hash)
        if self._queue_of(page_hash).pop(page_hash, None) is not None:
            self.allocators[page_hash.kind].free(offset)
        self.low_priority.discard(page_hash)
        return offset

    def check_invariants(self, held: Set[tuple[PageKind, int]]) -> None:
        """Raises AssertionError unless every allocated page is either in `held`, by kind and offset, or idle."""
        cached = {(page_hash.kind, offset) for page_hash, offset in self.offsets.items()}
        assert len(cached) == len(self.offsets), "a page is cached under two hashes"
        idle = [page_hash for queue in (self._idle_low_priority, *self._idle) for page_hash in queue]
        unheld = [page_hash for page_hash, offset in self.offsets.items() if (page_hash.kind, offset) not in held]
        assert sorted(idle) == sorted(unheld), "the eviction queues are not the cached pages that nobody holds"
        assert all(page_hash in self._queue_of(page_hash) for page_hash in idle), "a page is in the wrong queue"
        assert self.low_priority <= self.offsets.keys(), "an evicted page still has a priority"
        for kind, allocator in zip(PageKind, self.allocators, strict=True):
            allocator.check_invariants([offset for its_kind, offset in cached | held if its_kind is kind])
        self._slabs.check_invariants(self.allocators)

    def _queue_over_limit(self) -> OrderedDict[PageHash, int] | None:
        low_priority_bytes = len(self._idle_low_priority) * self._low_priority_page_bytes
        if low_priority_bytes > self._low_priority_limit_bytes:
            return self._idle_low_priority
        if low_priority_bytes + self._idle_bytes(PageKind.STATE) > self._max_idle_state_bytes:
            return self._idle_low_priority or self._idle[PageKind.STATE]
        return None

    def _idle_bytes(self, kind: PageKind) -> int:
        return len(self._idle[kind]) * self.allocators[kind].page_bytes

    def _queue_of(self, page_hash: PageHash) -> OrderedDict[PageHash, int]:
        return self._idle_low_priority if page_hash in self.low_priority else self._idle[page_hash.kind]

    def _oldest_step(self, queue: OrderedDict[PageHash, int]) -> int:
        """An empty queue gives a step in the future, so that it is never chosen."""
        return next(iter(queue.values()), self.step + 1)
