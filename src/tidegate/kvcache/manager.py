"""Gives each sequence the KV pages that it needs, and takes them back."""

from collections.abc import Collection

from tidegate.kernels.layout import MAX_GRAPH_ROWS, PAGE_TOKENS
from tidegate.kvcache.disk_cache import DamagedPage
from tidegate.kvcache.page_pool import PagePool
from tidegate.kvcache.prefix_cache import PrefixCache
from tidegate.kvcache.sequence_pages import SequencePages, Snapshot, window_indices
from tidegate.kvcache.tier import PageHash, PageKind
from tidegate.planning.footprint import pages_for


class KvCacheManager:
    """The scheduler calls `admit`, then `extend` before each of the sequence's steps, and at last `release`.

    Between `admit` and `release`, the sequence owns one reference to each page in its `SequencePages`, and such a
    page is never moved or evicted. Sequences share only full pages, which nobody writes again. A released sequence
    owns nothing, and may be admitted again.
    """

    has_recurrent_state = False

    def __init__(self, pool: PagePool, window: int | None, fingerprints: list[bytes]) -> None:
        self.pool, self._window = pool, window
        self._prefix_cache = PrefixCache(pool, window, fingerprints)

    def admit(self, sequence: SequencePages) -> int | None:
        """Gives the sequence its longest cached prefix, and returns the prefix's length in tokens.

        It also allocates the global pages of all the other tokens, so that two prompts cannot starve each other half
        way. If there is no room, it returns None, and the sequence owns nothing.
        """
        hit = self._prefix_cache.find_longest_prefix(sequence)
        try:
            pages = self.pool.acquire([*hit.global_hashes, *hit.window_hashes.values()])
        except DamagedPage:  # The page has left the cache, so the next look-up does not find it.
            return self.admit(sequence)
        if pages is None:
            return None
        reused = len(hit.global_hashes)
        sequence.global_pages = pages[:reused]
        sequence.window_pages = dict(zip(hit.window_hashes, pages[reused:], strict=True))
        sequence.published, cached_tokens = reused, reused * PAGE_TOKENS
        if sequence.is_cacheable:
            self._prefix_cache.set_checkpoints(sequence)
        self._make_room_for_prefill(len(sequence.tokens) - cached_tokens)
        if not self._allocate_global_pages(sequence, len(sequence.tokens)):
            self.release(sequence, cached_tokens)
            return None
        sequence.confirmed = cached_tokens + self._copy_partial_page(sequence)
        return sequence.confirmed

    def extend(self, sequence: SequencePages, start: int, end: int, length: int) -> bool:
        """Gives a sequence of `length` tokens the pages for a step that computes the positions `start` to `end`.

        First it publishes the pages that earlier steps have filled, and frees those that the window has passed. If
        there is no room, it returns False; the sequence keeps the pages that it got, and the call may be repeated.

        Of a long chunk's window pages, only those that the next step or a checkpoint needs are allocated. The runner
        puts the others in the step's workspace.
        """
        if sequence.ready.start <= start and max(end, length) <= sequence.ready.stop:
            return True
        self._prefix_cache.publish(sequence, sequence.publishable(start))
        held = sequence.window_pages
        first_needed = window_indices(self._window, start).start
        if passed := [index for index in held if index < first_needed]:
            self._free_window_pages(sequence, passed)
        self._make_room_for_prefill(length - start)
        if not self._allocate_global_pages(sequence, max(end, length)):
            return False
        if missing := [index for index in window_indices(self._window, end) if index not in held]:
            if (pages := self.pool.allocate(PageKind.WINDOW, len(missing))) is None:
                return False
            held.update(zip(missing, pages, strict=True))
        # The step can run without its checkpoints, so they get only the room that is left, the latest first.
        for index in reversed(range(start // PAGE_TOKENS, pages_for(end))):
            is_wanted = index in sequence.checkpoint_indices and index not in held
            if is_wanted and (pages := self.pool.allocate(PageKind.WINDOW, 1)):
                held[index] = pages[0]
        if sequence.published == start // PAGE_TOKENS or not sequence.is_cacheable:
            sequence.ready = range(start, pages_for(start + 1) * PAGE_TOKENS)
        return True

    def reserve_snapshots(self, sequence: SequencePages, start: int, end: int) -> list[Snapshot]:
        """Returns the snapshots that the step from `start` to `end` must write. Only a hybrid model has any."""
        return []

    def publish_snapshots(self, sequence: SequencePages) -> None:
        """Enters those of the sequence's snapshots that are confirmed in the prefix cache."""

    def release(self, sequence: SequencePages, computed: int) -> None:
        """Publishes what is confirmed of the first `computed` positions, and drops all of the sequence's references."""
        self._prefix_cache.publish_last(sequence, sequence.publishable(computed))
        self._free_window_pages(sequence, list(sequence.window_pages))
        self.pool.free(PageKind.GLOBAL, sequence.global_pages)
        sequence.global_pages, sequence.ready = [], range(0)

    def invalidate(self, sequence: SequencePages) -> None:
        """Removes a released sequence's pages from the prefix cache. Others that use them keep them until they end."""
        self._prefix_cache.invalidate(sequence)

    def check_invariants(self, sequences: Collection[SequencePages]) -> None:
        """Raises AssertionError unless these sequences own exactly the pages that are in use."""
        self.pool.check_invariants([reference for sequence in sequences for reference in sequence.references()])
        for sequence in sequences:
            for index, page in [*enumerate(sequence.global_pages), *sequence.window_pages.items()]:
                is_shared = self.pool.reference_count(page) > 1
                assert index < sequence.published or not is_shared, "a page that is still being written is shared"

    def _copy_partial_page(self, sequence: SequencePages) -> int:
        """Fills the sequence's first page of its own from the cache, and returns how many of its tokens that covers."""
        if (found := self._prefix_cache.find_partial_page(sequence)) is None:
            return 0
        count, digest = found
        index = sequence.published
        copies = {PageHash(PageKind.GLOBAL, digest): sequence.global_pages[index]}
        if self._window:
            if (pages := self.pool.allocate(PageKind.WINDOW, 1)) is None:
                return 0
            copies[PageHash(PageKind.WINDOW, digest)] = sequence.window_pages[index] = pages[0]
        if not all(map(self.pool.is_in_memory, copies)):  # The allocation has evicted one.
            return 0
        self.pool.copy(copies)
        sequence.partial_hashes.append(digest)
        return count

    def _make_room_for_prefill(self, tokens: int) -> None:
        """A long prompt takes many slabs from the experts. A short one would only wait for the pages to be copied."""
        if tokens > MAX_GRAPH_ROWS:
            self.pool.make_room_for_experts()

    def _allocate_global_pages(self, sequence: SequencePages, end: int) -> bool:
        pages = self.pool.allocate(PageKind.GLOBAL, pages_for(end) - len(sequence.global_pages))
        sequence.global_pages += pages or []
        return pages is not None

    def _free_window_pages(self, sequence: SequencePages, indices: list[int]) -> None:
        pages = [sequence.window_pages.pop(index) for index in sorted(indices, reverse=True)]
        self.pool.free(PageKind.WINDOW, pages)
