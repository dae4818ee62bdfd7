"""The prefix cache. `PrefixCache.find_longest_prefix` decides a prefix hit.

A page's hash covers the model, the request's salt, and every token up to the page's end. A request writes only under
its own hashes. It may also read pages that have no salt, or that the model wrote before its experts were converted.

A sliding-window layer's KV cannot be rebuilt from one window of tokens, so a hit can end only at a checkpoint: a
position at which the window's pages were kept too. A sequence leaves one at each position that its request names, at
the end of its prompt, and where it stopped.

A hit is made of full pages, which are shared, and then of the start of one more page, which is copied. That page may
be the partly filled one in which a sequence stopped. Such a page stays in memory, and is never written to disk.
"""

import hashlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.kvcache.page_pool import PagePool
from tidegate.kvcache.partial_pages import ChildIndex, hash_partial_page
from tidegate.kvcache.sequence_pages import SequencePages, window_indices
from tidegate.kvcache.tier import PageHash, PageKind


def hash_pages(previous: bytes, tokens: list[int], indices: range) -> Iterator[bytes]:
    """Yields the hashes of consecutive pages. `previous` is the hash of the page before them, or else a seed.

    The disk cache names its files by these hashes, so a change here would orphan every stored conversation.
    """
    for index in indices:
        page = array("I", tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]).tobytes()
        previous = hashlib.blake2b(previous + page, digest_size=16).digest()
        yield previous


class PrefixHit(NamedTuple):
    global_hashes: list[PageHash]  # These cover the whole prefix.
    window_hashes: dict[int, PageHash]  # These cover the window at its end, by page index.


class PrefixCache:
    """Finds pages by their tokens, and enters new ones. It holds no page itself: the `PagePool` has them all."""

    def __init__(self, pool: PagePool, window: int | None, fingerprints: list[bytes]) -> None:
        """A fingerprint stands for all that decides a page's bytes, except the tokens. The first is this model's."""
        self._pool, self._window, self._fingerprints = pool, window, fingerprints
        self._kinds = [PageKind.GLOBAL, PageKind.WINDOW] if window else [PageKind.GLOBAL]
        self._children = ChildIndex()

    def find_longest_prefix(self, sequence: SequencePages) -> PrefixHit:
        """Returns the longest prefix of full pages that is cached in any tier. It is empty if there is none.

        This takes no reference, so the result is valid only until the pool next allocates or evicts a page.
        """
        self._extend_hashes(sequence, len(sequence.tokens))
        if not sequence.reads_cache:
            return PrefixHit([], {})
        # The last token is always computed, because its logits are needed.
        most_pages = min((len(sequence.tokens) - 1) // PAGE_TOKENS, len(sequence.hashes))
        chains = [sequence.hashes, *self._other_chains(sequence, most_pages)]

        global_hashes: list[PageHash] = []
        while len(global_hashes) < most_pages and (found := self._find(chains, PageKind.GLOBAL, len(global_hashes))):
            global_hashes.append(found)
        # The hit is cut back to its last checkpoint. The empty prefix needs no window, so this loop ends.
        while (window_hashes := self._find_window(chains, len(global_hashes) * PAGE_TOKENS)) is None:
            global_hashes.pop()
        return PrefixHit(global_hashes, window_hashes)

    def find_partial_page(self, sequence: SequencePages) -> tuple[int, bytes] | None:
        """Returns the page in memory that best continues the sequence's full pages: its usable tokens, and its hash."""
        if not (sequence.is_cacheable and sequence.reads_cache):
            return None
        start = sequence.published * PAGE_TOKENS
        tokens = sequence.tokens[start : start + PAGE_TOKENS][:-1]
        for count, digest in self._children.matches(self._parent(sequence, sequence.published), tokens):
            if all(self._pool.is_in_memory(PageHash(kind, digest)) for kind in self._kinds):
                return count, digest
        return None

    def set_checkpoints(self, sequence: SequencePages) -> None:
        """Chooses the window pages that a newly admitted sequence will leave in the cache."""
        # The first checkpoint ends the system prompt, from which other conversations start too.
        sequence.priority_indices = self._checkpoint_indices(*sequence.checkpoints[:1], sequence.prompt_length - 1)
        sequence.checkpoint_indices = sequence.priority_indices | self._checkpoint_indices(*sequence.checkpoints)
        # The ends of earlier turns are now in the middle of the conversation, and lose their priority.
        for index in range(sequence.published):
            page_hash = PageHash(PageKind.WINDOW, sequence.hashes[index])
            self._pool.set_low_priority(page_hash, index not in sequence.priority_indices)

    def publish_last(self, sequence: SequencePages, end: int) -> None:
        """Enters all positions before `end` of a sequence that stops, with a checkpoint there for its next turn."""
        indices = self._checkpoint_indices(end)
        sequence.checkpoint_indices |= indices
        sequence.priority_indices |= indices
        self.publish(sequence, end)
        self._publish_checkpoints(sequence)
        index = sequence.published
        if sequence.is_cacheable and (tokens := sequence.tokens[index * PAGE_TOKENS : end]):
            parent = self._parent(sequence, index)
            digest = hash_partial_page(parent, tokens)
            self._children.add(parent, digest, tokens)
            sequence.partial_hashes.append(digest)
            self._pool.publish(PageHash(PageKind.GLOBAL, digest), sequence.global_pages[index], is_full=False)
            if index in sequence.window_pages:
                self._pool.publish(PageHash(PageKind.WINDOW, digest), sequence.window_pages[index], is_full=False)

    def publish(self, sequence: SequencePages, end: int) -> None:
        """Enters the sequence's full pages before position `end`. The sequence keeps its references to them."""
        if end // PAGE_TOKENS <= sequence.published or not sequence.is_cacheable:
            return
        self._extend_hashes(sequence, end)
        for index in range(sequence.published, end // PAGE_TOKENS):
            digest, tokens = sequence.hashes[index], sequence.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
            self._pool.publish(PageHash(PageKind.GLOBAL, digest), sequence.global_pages[index])
            self._children.add(self._parent(sequence, index), digest, tokens)
        sequence.published = end // PAGE_TOKENS
        self._publish_checkpoints(sequence)

    def invalidate(self, sequence: SequencePages) -> None:
        """Removes every page under the sequence's own hashes from all tiers, even those that it only reused."""
        for digest in [*sequence.hashes, *sequence.partial_hashes]:
            for kind in self._kinds:
                self._pool.invalidate(PageHash(kind, digest))

    def _publish_checkpoints(self, sequence: SequencePages) -> None:
        for index, page in sequence.window_pages.items():
            if index in sequence.checkpoint_indices and index < sequence.published:
                page_hash = PageHash(PageKind.WINDOW, sequence.hashes[index])
                self._pool.publish(page_hash, page)
                self._pool.set_low_priority(page_hash, index not in sequence.priority_indices)

    def _find(self, chains: list[list[bytes]], kind: PageKind, index: int) -> PageHash | None:
        for hashes in chains:
            if (page_hash := PageHash(kind, hashes[index])) in self._pool:
                return page_hash
        return None

    def _find_window(self, chains: list[list[bytes]], position: int) -> dict[int, PageHash] | None:
        """Returns the window pages that end at `position`, or None unless all of them are cached."""
        window_hashes = {}
        for index in window_indices(self._window, position):
            if (found := self._find(chains, PageKind.WINDOW, index)) is None:
                return None
            window_hashes[index] = found
        return window_hashes

    def _other_chains(self, sequence: SequencePages, count: int) -> Iterator[list[bytes]]:
        """Yields `count` hashes for each other seed that the request may read, if its first page is cached."""
        for seed in self._seeds(sequence)[1:]:
            hashes = hash_pages(seed, sequence.tokens, range(count))
            if (first := next(hashes, None)) and PageHash(PageKind.GLOBAL, first) in self._pool:
                yield [first, *hashes]

    def _seeds(self, sequence: SequencePages) -> list[bytes]:
        """Returns what the request's chains of hashes start from, with its own seed first."""
        salts = dict.fromkeys((sequence.cache_salt, b""))
        return [fingerprint + salt for salt in salts for fingerprint in self._fingerprints]

    def _parent(self, sequence: SequencePages, index: int) -> bytes:
        return sequence.hashes[index - 1] if index else self._seeds(sequence)[0]

    def _extend_hashes(self, sequence: SequencePages, end: int) -> None:
        hashes = sequence.hashes
        if sequence.is_cacheable and (indices := range(len(hashes), end // PAGE_TOKENS)):
            hashes += hash_pages(self._parent(sequence, len(hashes)), sequence.tokens, indices)

    def _checkpoint_indices(self, *positions: int) -> set[int]:
        """Returns the window pages that a hit needs in order to reach each position."""
        return {index for position in positions for index in window_indices(self._window, position)}
