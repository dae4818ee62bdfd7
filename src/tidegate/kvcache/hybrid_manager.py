"""Gives each sequence of a hybrid model its recurrent state as well as its KV pages, and takes snapshots of it."""

from collections.abc import Collection

from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.kvcache.disk_cache import DamagedPage
from tidegate.kvcache.manager import KvCacheManager
from tidegate.kvcache.page_pool import PagePool
from tidegate.kvcache.sequence_pages import SequencePages, Snapshot
from tidegate.kvcache.snapshot_positions import choose_positions, priority_positions
from tidegate.kvcache.snapshots import SnapshotCache, SnapshotHit
from tidegate.kvcache.tier import PageKind


class HybridCacheManager(KvCacheManager):
    """A running sequence has a state page for each recurrent layer. Its steps overwrite them, so they are not shared.

    A hit is copied into them. Snapshots within a prompt have pages of their own, which the step writes as it passes
    their positions. When the sequence stops, its own state becomes one more snapshot, without a copy.
    """

    has_recurrent_state = True

    def __init__(self, pool: PagePool, state_layers: int, max_step_snapshots: int, fingerprints: list[bytes]) -> None:
        super().__init__(pool, None, fingerprints)
        self._prefix_cache = self._snapshots = SnapshotCache(pool, state_layers, fingerprints)
        self._state_layers, self._max_unpublished = state_layers, max_step_snapshots
        self._unpublished = 0  # The running sequences have this many `snapshots` in all.

    def admit(self, sequence: SequencePages) -> int | None:
        hit = self._snapshots.find_snapshot(sequence)
        try:
            pages = self.pool.acquire([*hit.global_hashes, *hit.snapshot_hashes])
        except DamagedPage:
            return self.admit(sequence)
        if pages is None:
            return None
        reused = sequence.published = len(hit.global_hashes)
        sequence.global_pages = pages[:reused]
        sequence.confirmed = sequence.resumed_at = hit.position
        has_room = self._resume(sequence, hit)
        self._free(Snapshot(hit.position, pages[reused:][: self._state_layers], pages[reused:][self._state_layers :]))
        if not has_room:
            self.release(sequence, hit.position)
            return None
        if sequence.is_cacheable:
            self._snapshots.update_priorities(sequence, hit.position)
            sequence.snapshot_positions = choose_positions(sequence, hit.position, branch=hit.cached_kv)
        return hit.position

    def reserve_snapshots(self, sequence: SequencePages, start: int, end: int) -> list[Snapshot]:
        """A step can run without its snapshots, so they get only the room that is left, the latest first."""
        due = [position for position in sequence.snapshot_positions if position < end]
        del sequence.snapshot_positions[: len(due)]
        reserved = [snapshot for position in reversed(due) if (snapshot := self._allocate(position))][::-1]
        sequence.snapshots += reserved
        if reserved and reserved[0].position == start:  # The last step ended here, and wrote only the sequence's state.
            self.pool.copy_pages(PageKind.STATE, sequence.state_pages, reserved.pop(0).state_pages)
        return reserved

    def publish_snapshots(self, sequence: SequencePages) -> None:
        while sequence.snapshots and sequence.snapshots[0].position <= sequence.confirmed:
            position, state_pages, kv_pages = snapshot = sequence.snapshots.pop(0)
            self.pool.copy_pages(PageKind.GLOBAL, _partial_page(sequence, position), kv_pages)
            has_priority = position in priority_positions(sequence)
            self._snapshots.publish_snapshot(sequence, position, [*state_pages, *kv_pages], has_priority)
            self._unpublished -= 1
            self._free(snapshot)

    def release(self, sequence: SequencePages, computed: int) -> None:
        """The state is that after `computed` positions, so it is kept only if all of them may be published."""
        if sequence.is_cacheable and sequence.resumed_at < computed == sequence.publishable(computed):
            pages = [*sequence.state_pages, *_partial_page(sequence, computed)]
            self._snapshots.publish_snapshot(sequence, computed, pages, has_priority=True)
        for snapshot in sequence.snapshots:
            self._free(snapshot)
        self._unpublished -= len(sequence.snapshots)
        self.pool.free(PageKind.STATE, sequence.state_pages)
        sequence.state_pages, sequence.snapshots, sequence.snapshot_positions = [], [], []
        super().release(sequence, computed)

    def check_invariants(self, sequences: Collection[SequencePages]) -> None:
        super().check_invariants(sequences)
        assert self._unpublished == sum(len(sequence.snapshots) for sequence in sequences), "a snapshot leaked"
        for sequence in sequences:
            assert len(sequence.state_pages) == self._state_layers, "a sequence has no state"
            for page in (page for kind, page in sequence.references() if kind is PageKind.STATE):
                assert self.pool.is_private(page), "a state that is still being written is shared or cached"

    def _resume(self, sequence: SequencePages, hit: SnapshotHit) -> bool:
        """Allocates the sequence's other pages, and copies the snapshot into them. Returns whether there was room."""
        self._make_room_for_prefill(len(sequence.tokens) - hit.position)
        if not self._allocate_global_pages(sequence, len(sequence.tokens)):
            return False
        sequence.state_pages = self.pool.allocate(PageKind.STATE, self._state_layers) or []
        if sequence.state_pages and hit.position:
            targets = [*sequence.state_pages, *_partial_page(sequence, hit.position)]
            self.pool.copy(dict(zip(hit.snapshot_hashes, targets, strict=True)))
            sequence.snapshot_hashes += self._snapshots.own_hashes(sequence, hit.position)
        return bool(sequence.state_pages)

    def _allocate(self, position: int) -> Snapshot | None:
        if self._unpublished == self._max_unpublished:
            return None
        if (state_pages := self.pool.allocate(PageKind.STATE, self._state_layers)) is None:
            return None
        if (kv_pages := self.pool.allocate(PageKind.GLOBAL, 1 if position % PAGE_TOKENS else 0)) is None:
            self.pool.free(PageKind.STATE, state_pages)
            return None
        self._unpublished += 1
        return Snapshot(position, state_pages, kv_pages)

    def _free(self, snapshot: Snapshot) -> None:
        self.pool.free(PageKind.STATE, snapshot.state_pages)
        self.pool.free(PageKind.GLOBAL, snapshot.kv_pages)


def _partial_page(sequence: SequencePages, position: int) -> list[int]:
    """Returns the KV page in which a prefix of this length ends, or none if its pages are all full."""
    return [sequence.global_pages[position // PAGE_TOKENS]] if position % PAGE_TOKENS else []
