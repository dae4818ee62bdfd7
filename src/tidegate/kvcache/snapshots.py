"""The prefix cache of a hybrid model, whose hits must end at a snapshot of the recurrent state.

A recurrent state cannot be run backwards, so a prefix can be resumed only at the very position where its state was
kept. A snapshot is a state page for each recurrent layer, and a copy of the KV page in which its position lies. Their
hashes follow from the snapshot's digest, which covers all that a page hash covers. So they move through the tiers as
any other pages do, and a snapshot can be used if all of them are cached.
"""

import hashlib
from array import array
from typing import NamedTuple

from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.kvcache.page_pool import PagePool
from tidegate.kvcache.prefix_cache import PrefixCache
from tidegate.kvcache.sequence_pages import SequencePages
from tidegate.kvcache.snapshot_positions import priority_positions
from tidegate.kvcache.tier import PageHash, PageKind

MAX_TRACKED = 256  # A request can demote any of this many of the latest snapshots that have priority.


def hash_snapshot(parent: bytes, tokens: list[int]) -> bytes:
    """Returns a snapshot's digest. `parent` is the hash of the last full page, or a seed, and `tokens` follow it.

    The disk cache names its files by this function and the next, so a change would orphan every stored snapshot.
    """
    content = bytes([len(tokens)]) + parent + array("I", tokens).tobytes()
    return hashlib.blake2b(content, digest_size=16, person=b"snapshot").digest()


def hash_state_page(snapshot: bytes, index: int) -> PageHash:
    digest = hashlib.blake2b(snapshot + index.to_bytes(4, "little"), digest_size=16, person=b"state").digest()
    return PageHash(PageKind.STATE, digest)


class SnapshotHit(NamedTuple):
    position: int
    global_hashes: list[PageHash]  # These are the full pages before the position.
    snapshot_hashes: list[PageHash]  # These are the state pages, and then the KV page, unless that would be empty.
    cached_kv: int  # The KV of this many tokens is cached, so an earlier request had them too.


class SnapshotCache(PrefixCache):
    def __init__(self, pool: PagePool, state_layers: int, fingerprints: list[bytes]) -> None:
        super().__init__(pool, None, fingerprints)
        self._state_layers = state_layers
        self._with_priority: dict[bytes, int] = {}  # This has each such snapshot's position, by its digest.

    def find_snapshot(self, sequence: SequencePages) -> SnapshotHit:
        """Returns the latest snapshot that is cached in any tier, together with all of the KV before it.

        It tries every position, so the disk needs no index. A try costs two hashes, which is far less than a token.
        """
        global_hashes = self.find_longest_prefix(sequence).global_hashes
        cached_kv = len(global_hashes) * PAGE_TOKENS
        if sequence.is_cacheable and sequence.reads_cache:
            own = [self._seeds(sequence)[0], *sequence.hashes]
            others = [[own[0], *hashes] for hashes in self._other_chains(sequence, len(global_hashes) or 1)]
            for position in range(min(cached_kv + PAGE_TOKENS, len(sequence.tokens)) - 1, 0, -1):
                index, tokens = position // PAGE_TOKENS, _tokens_in_page(sequence, position)
                for parents in (own, *others):
                    if hashes := self._cached_hashes(hash_snapshot(parents[index], tokens), position):
                        return SnapshotHit(position, global_hashes[:index], hashes, cached_kv)
        return SnapshotHit(0, [], [], cached_kv)

    def update_priorities(self, sequence: SequencePages, start: int) -> None:
        """Refreshes the snapshots up to `start` that the sequence's conversation will need, and demotes the others."""
        needed = priority_positions(sequence)
        resumed = {self._digest(sequence, start): start} if start else {}  # It may be from before a restart.
        for digest, position in (self._with_priority | resumed).items():
            if position <= start and position not in needed and digest == self._digest(sequence, position):
                self._set_priority(digest, position, has_priority=False)
        for position in needed:
            if position <= start and (hashes := self._cached_hashes(self._digest(sequence, position), position)):
                self._set_priority(self._digest(sequence, position), position, has_priority=True)
                self._pool.touch(hashes)

    def publish_snapshot(self, sequence: SequencePages, position: int, pages: list[int], has_priority: bool) -> None:
        """Enters a snapshot, and the full pages before it. The caller holds `pages`, and will not write them again."""
        self.publish(sequence, position)
        digest = self._digest(sequence, position)
        hashes = self._hashes_of(digest, position)
        for page_hash, page in zip(hashes, pages, strict=True):
            self._pool.publish(page_hash, page)
        sequence.snapshot_hashes += hashes
        self._set_priority(digest, position, has_priority)

    def publish_last(self, sequence: SequencePages, end: int) -> None:
        """A partly filled page is of no use without a snapshot, which has its own."""
        self.publish(sequence, end)

    def invalidate(self, sequence: SequencePages) -> None:
        super().invalidate(sequence)
        for page_hash in sequence.snapshot_hashes:
            self._pool.invalidate(page_hash)

    def own_hashes(self, sequence: SequencePages, position: int) -> list[PageHash]:
        """Returns the hashes under which the sequence itself would publish a snapshot at this position."""
        return self._hashes_of(self._digest(sequence, position), position)

    def _set_priority(self, digest: bytes, position: int, has_priority: bool) -> None:
        self._with_priority.pop(digest, None)
        if has_priority:
            self._with_priority[digest] = position
            if len(self._with_priority) > MAX_TRACKED:
                del self._with_priority[next(iter(self._with_priority))]
        self._pool.set_snapshot_priority(self._hashes_of(digest, position), is_low=not has_priority)

    def _digest(self, sequence: SequencePages, position: int) -> bytes:
        return hash_snapshot(self._parent(sequence, position // PAGE_TOKENS), _tokens_in_page(sequence, position))

    def _hashes_of(self, digest: bytes, position: int) -> list[PageHash]:
        states = [hash_state_page(digest, index) for index in range(self._state_layers)]
        return [*states, PageHash(PageKind.GLOBAL, digest)] if position % PAGE_TOKENS else states

    def _cached_hashes(self, digest: bytes, position: int) -> list[PageHash] | None:
        """Returns the snapshot's hashes, or None unless all of its pages are cached."""
        if hash_state_page(digest, 0) not in self._pool:
            return None
        hashes = self._hashes_of(digest, position)
        return hashes if all(page_hash in self._pool for page_hash in hashes) else None


def _tokens_in_page(sequence: SequencePages, position: int) -> list[int]:
    return sequence.tokens[position - position % PAGE_TOKENS : position]
