"""Decides what each step computes: continuous batching, chunked prefill and preemption. It holds no tensors."""

from collections import deque

from tidegate.engine.sequence import Batch, Sequence, Span
from tidegate.kvcache.manager import KvCacheManager

OLDEST_PROMPT_FRACTION = 0.25  # The oldest prompt gets at least this much of what a step's decode rows leave.


class Scheduler:
    """A step computes up to `chunk_tokens` tokens. Each decoding sequence gets one, and prompts share the rest."""

    def __init__(self, kv_cache: KvCacheManager, max_sequences: int, chunk_tokens: int) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # The oldest comes first.
        self.stopping: list[Sequence] = []  # These have ended, but keep their pages until the step in flight has too.
        self.preemptions = 0
        self._kv_cache, self._max_sequences, self._chunk_tokens = kv_cache, max_sequences, chunk_tokens
        self._free_slots = list(reversed(range(max_sequences)))
        self._unstarted: set[Sequence] = set()  # These are admitted, but have not been in a batch yet.
        self._is_short_of_pages = False  # While this is set, nothing is admitted until a sequence ends.

    @property
    def has_prefill_work(self) -> bool:
        return self._next_to_admit is not None or any(sequence.uncomputed > 1 for sequence in self.running)

    @property
    def _next_to_admit(self) -> Sequence | None:
        """A sequence that awaits its parent lets others pass. A preempted one resumes once its last token is read."""
        if not self._free_slots or (self._is_short_of_pages and self.running):
            return None
        sequence = next((sequence for sequence in self.waiting if not sequence.awaits_parent), None)
        return None if sequence is None or sequence.pending else sequence

    def plan(self, drafts: dict[Sequence, int]) -> Batch:
        """Returns the next step's batch, with its KV pages allocated. `drafts` has each sequence's draft tokens.

        The batch's work counts as done at once, so that the step after it can be planned while it runs.
        """
        self._admit()
        counts = self._divide_token_budget()
        for sequence in drafts.keys() & counts.keys():
            counts[sequence] += drafts[sequence]
        if not self._allocate_pages(counts):
            return Batch([], [])
        spans = [self._advance(sequence, count) for sequence, count in counts.items() if sequence.slot is not None]
        if spans:
            self._kv_cache.pool.count_step(sum(counts.values()))
        admitted = [span.sequence for span in spans if span.sequence in self._unstarted]
        self._unstarted.difference_update(admitted)
        return Batch(sorted(spans, key=lambda span: span.count), admitted)

    def remove(self, sequence: Sequence) -> None:
        """Ends a waiting or running sequence, and frees its slot and its pages.

        A step in flight has already advanced a recurrent state, which can be cached only once that step is confirmed.
        Such a sequence keeps its pages until `release_stopping`.
        """
        sequence.is_finished = True
        self._is_short_of_pages = False
        is_in_flight = sequence.computed > sequence.kv.confirmed
        if sequence.slot is None:
            self.waiting.remove(sequence)
        elif self._kv_cache.has_recurrent_state and sequence.kv.is_cacheable and is_in_flight:
            self._free_slot(sequence)
            self.stopping.append(sequence)
        else:
            self._release(sequence)

    def confirm(self, sequence: Sequence, start: int, end: int) -> None:
        """Lets the positions and the snapshots of a step that ended well enter the prefix cache."""
        sequence.confirm(start, end)
        if sequence.kv.snapshots:
            self._kv_cache.publish_snapshots(sequence.kv)

    def release_stopping(self) -> None:
        while self.stopping:
            self._free_pages(self.stopping.pop())
            self._is_short_of_pages = False

    def invalidate_pages(self, sequence: Sequence) -> None:
        """Takes the pages of a removed sequence out of the prefix cache, because its KV cannot be trusted."""
        if sequence in self.stopping:
            self.stopping.remove(sequence)
            self._free_pages(sequence)
        self._kv_cache.invalidate(sequence.kv)

    def check_invariants(self) -> None:
        """Raises AssertionError if a slot or a KV page has leaked, or has two owners."""
        slots = [*self._free_slots, *(sequence.slot for sequence in self.running)]
        assert len(slots) == self._max_sequences and set(slots) == set(range(len(slots))), "a slot leaked or is shared"
        self._kv_cache.check_invariants([sequence.kv for sequence in (*self.running, *self.stopping)])

    def _admit(self) -> None:
        while sequence := self._next_to_admit:
            sequence.kv.reads_cache = not sequence.unscored  # The cache has no logits.
            if (cached := self._kv_cache.admit(sequence.kv)) is None:
                self._handle_page_shortage()
                break
            sequence.slot, sequence.computed = self._free_slots.pop(), cached
            if not sequence.output_length:
                sequence.cached = cached
            self.waiting.remove(sequence)
            self.running.append(sequence)
            self._unstarted.add(sequence)

    def _divide_token_budget(self) -> dict[Sequence, int]:
        """Returns each sequence's tokens in this step. The shortest go first, so that none waits for a long prompt.

        They leave a share to the oldest prompt, which a steady stream of shorter ones would otherwise starve.
        """
        counts, left = {}, self._chunk_tokens
        wanted = {sequence: sequence.uncomputed for sequence in self.running if sequence.tokens_left}
        prompts = [sequence for sequence, count in wanted.items() if count > 1]
        prompt_tokens = max(left - (len(wanted) - len(prompts)), 0)
        reserved = min(wanted[prompts[0]], int(OLDEST_PROMPT_FRACTION * prompt_tokens)) if prompts else 0
        for sequence in sorted(wanted, key=wanted.__getitem__):
            if reserved and sequence is prompts[0]:
                reserved = 0
            if left > reserved:
                counts[sequence] = count = min(wanted[sequence], left - reserved)
                left -= count
        return counts

    def _allocate_pages(self, counts: dict[Sequence, int]) -> bool:
        """Preempts the newest sequences until the others' pages fit, so the oldest always finishes.

        It returns False if it must wait for the step in flight to end, since a recurrent state that is preempted during
        a step cannot be cached.
        """
        for sequence in list(self.running):
            while sequence.slot is not None and sequence in counts:
                start = sequence.computed
                if self._kv_cache.extend(sequence.kv, start, start + counts[sequence], sequence.length):
                    break
                if self._kv_cache.has_recurrent_state and any(other.pending for other in self.running):
                    return False
                self._preempt(self.running[-1])
        return True

    def _advance(self, sequence: Sequence, count: int) -> Span:
        assert sequence.slot is not None
        past_end = count - sequence.uncomputed
        span = Span(sequence, sequence.slot, sequence.computed, count, past_end >= 0, max(past_end, 0))
        if sequence.unscored:
            span.scored = sequence.take_unscored(span.end)
        if sequence.kv.snapshot_positions:
            span.snapshots = tuple(self._kv_cache.reserve_snapshots(sequence.kv, span.start, span.end - span.drafts))
        sequence.computed += count - span.drafts
        sequence.pending += span.samples
        return span

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        self._handle_page_shortage()

    def _handle_page_shortage(self) -> None:
        self._is_short_of_pages = bool(self.running)
        # Any one sequence fits in the pool, unless its cached pages lie scattered over too many slabs.
        if not self.running:
            self._kv_cache.pool.clear_idle()

    def _release(self, sequence: Sequence) -> None:
        self._free_pages(sequence)
        self._free_slot(sequence)

    def _free_pages(self, sequence: Sequence) -> None:
        self._kv_cache.release(sequence.kv, sequence.computed)
        sequence.computed = 0

    def _free_slot(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self._unstarted.discard(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None
