"""Recurrent states and their snapshots, without a model: a state page holds a digest of the tokens that it has seen."""

import hashlib
import random
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests.kvcache.test_manager import PAGE_BYTES, SLAB_BYTES, Harness, random_sequence
from tidegate.kernels.device import Device
from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.kvcache.disk_cache import DiskCache, file_name
from tidegate.kvcache.hybrid_manager import HybridCacheManager
from tidegate.kvcache.page_pool import MAX_IDLE_STEPS_WITH_HOST, PagePool
from tidegate.kvcache.sequence_pages import SequencePages
from tidegate.kvcache.snapshot_positions import choose_positions
from tidegate.kvcache.snapshots import hash_snapshot, hash_state_page
from tidegate.kvcache.tier import PageKind
from tidegate.memory.pool import SlabPool
from tidegate.planning.slabs import MAX_PROMPT_SNAPSHOTS

LAYERS, STATE_PAGE_BYTES = 2, SLAB_BYTES // 2  # So a state fills one slab.


class LateGpu(Device):
    """The copies on its second stream happen as late as they may: when something waits for them."""

    is_gpu = True

    def __init__(self):
        super().__init__("late")
        self.copies, self.done = [], 0

    def stream(self, name, after):
        return nullcontext()

    def record_event(self):
        return len(self.copies)

    def wait_event(self, event):
        for target, source in self.copies[self.done : event]:
            target.copy_(source)
        self.done = max(self.done, event)

    def synchronize(self):
        self.wait_event(len(self.copies))


class HybridHarness(Harness):
    def __init__(self, folder, slabs=16, host_slabs=5, disk_bytes=14000, streams_experts=False, fingerprint=b"model"):
        footprint = SimpleNamespace(
            global_page_bytes=PAGE_BYTES[PageKind.GLOBAL],
            window_page_bytes=0,
            state_page_bytes=STATE_PAGE_BYTES,
            state_bytes=LAYERS * STATE_PAGE_BYTES,
        )
        plan = SimpleNamespace(
            footprint=footprint, streams_experts=streams_experts, slab_bytes=SLAB_BYTES, host_kv_slabs=host_slabs
        )
        self.memory, host = (torch.zeros(count * SLAB_BYTES, dtype=torch.uint8) for count in (slabs, host_slabs))
        self.slabs, self.gpu = SlabPool(SLAB_BYTES, slabs, 0), LateGpu()
        disk = DiskCache(folder, disk_bytes) if folder else None
        self.pool = pool = PagePool(self.gpu, plan, self.slabs, self.memory, host, disk, lambda: None)
        pool._write_behind._copy = lambda page_hash: self.gpu.copies.append(
            (pool._host_bytes(page_hash), pool._gpu_bytes(page_hash.kind, pool._gpu.offsets[page_hash]))
        )
        self.manager = HybridCacheManager(pool, LAYERS, 3, [fingerprint])
        self.window, self.computed = None, {}

    def step(self, sequence, count, is_confirmed=True):
        start, confirmed, length = self.computed[sequence], sequence.confirmed, len(sequence.tokens)
        if not super().step(sequence, count):
            return False
        end = min(start + count, length)
        for position, pages, _ in [
            *self.manager.reserve_snapshots(sequence, start, end),
            (end, sequence.state_pages, []),
        ]:
            assert start < position <= end
            for actual, expected in self._state(sequence, position, pages):
                actual[:] = expected
        self.pool.count_step()
        if not is_confirmed or confirmed < start:
            sequence.confirmed = confirmed
        self.manager.publish_snapshots(sequence)
        return True

    def check(self):
        super().check()
        for sequence, computed in self.computed.items():
            for actual, expected in self._state(sequence, computed, sequence.state_pages) if computed else ():
                assert actual == expected, "a sequence has another's state"

    def run(self, tokens, steps=1, checkpoints=(), salt=b""):
        """Returns the sequence's tokens once it has stopped, and how many of them were cached."""
        sequence = SequencePages(list(tokens), len(tokens), checkpoints, cache_salt=salt)
        cached = self.admit(sequence)
        for _ in range(steps):
            self.check()
            assert self.step(sequence, len(tokens))
        self.release(sequence)
        return sequence.tokens, cached

    def save(self):
        while self.pool.has_unsaved:
            self.pool.save_one()

    def _state(self, sequence, position, pages):
        for layer, page in enumerate(pages):
            expected = hashlib.shake_128(repr((layer, sequence.tokens[:position])).encode()).digest(STATE_PAGE_BYTES)
            yield self.memory.numpy().data[page : page + STATE_PAGE_BYTES], expected


@pytest.mark.parametrize(("seed", "streams_experts"), [(0, False), (1, True), (2, True)])
def test_random_operations_lose_no_state_and_mix_none_up(tmp_path, caplog, seed, streams_experts):
    rng, cache = random.Random(seed), HybridHarness(tmp_path, streams_experts=streams_experts)
    sequences, outcomes = [], Counter()
    odds = {"admit": 3, "resume": 2, "step": 14, "fail": 0.5, "release": 4, "invalidate": 0.3, "evict": 1, "save": 3}
    for index, operation in enumerate(rng.choices(list(odds), list(odds.values()), k=400)):
        running = rng.choice(list(cache.computed)) if cache.computed else None
        stopped = [sequence for sequence in sequences[-12:] if sequence not in cache.computed]
        if operation == "admit" or (operation == "resume" and stopped):
            if operation == "admit":
                sequences.append(random_sequence(rng, sequences))
            cached = cache.admit(sequences[-1] if operation == "admit" else rng.choice(stopped))
            outcomes["no room" if cached is None else "miss" if not cached else "hit"] += 1
            outcomes["hit within a page"] += bool(cached and cached % PAGE_TOKENS)
        elif operation == "step" and running:
            if not cache.step(running, rng.choice([1, 65, 130, 600])):
                cache.release(running)
        elif operation == "fail" and running:
            if cache.step(running, 200, is_confirmed=False):
                for page in running.state_pages:
                    cache.memory[page] += 1
            cache.release(running)
        elif operation == "release" and running:
            cache.release(running)
        elif operation == "invalidate" and stopped:
            cache.manager.invalidate(rng.choice(stopped))
        elif operation == "evict":
            rng.choice([cache.pool.clear_idle, cache.pool.make_room_for_experts])()
        elif operation == "save" and cache.pool.has_unsaved:
            cache.pool.save_one()
        if index % 150 == 0:
            for file in tmp_path.iterdir():
                file.write_bytes(b"damaged")
        cache.check()
    assert (+outcomes).keys() == {"no room", "hit", "hit within a page", "miss"} and "damaged" in caplog.text
    assert cache.gpu.done > 0
    for sequence in list(cache.computed):
        cache.release(sequence)
    cache.pool.clear_idle()
    assert len(cache.slabs.idle) == cache.slabs.count


@pytest.mark.parametrize(
    ("length", "checkpoints", "start", "branch", "expected"),
    [
        (500, (), 0, 0, [499]),
        (500, (), 499, 448, []),
        (500, (100, 300, 495), 0, 0, [100, 300, 495]),
        (500, (10, 100, 130, 495), 0, 0, [100, 495]),
        (500, (100, 300, 495), 470, 448, [495]),
        (500, (100,), 0, 0, [100, 499]),
        (500, (), 100, 320, [320, 499]),
        (20000, (), 0, 0, [8192, 16384, 19999]),
        (1, (), 0, 0, []),
    ],
)
def test_where_a_prompt_gets_snapshots(length, checkpoints, start, branch, expected):
    assert choose_positions(SequencePages([], length, checkpoints), start, branch) == expected


@pytest.mark.parametrize("step", [70, 1000, 30000])
@pytest.mark.parametrize("branch", [0, 6400])
def test_a_long_conversation_gets_few_snapshots_and_those_that_matter(step, branch):
    checkpoints = (*range(3000, 199000, step), 199995)
    positions = choose_positions(SequencePages([], 200000, checkpoints), 0, branch)
    assert {3000, *checkpoints[-2:]} < set(positions) and len(positions) <= MAX_PROMPT_SNAPSHOTS


def test_requests_that_share_a_prefix_get_a_snapshot_where_they_part():
    cache = HybridHarness(None, slabs=40)
    assert [cache.run([7] * 200 + [ending] * 99)[1] for ending in (1, 2, 3)] == [0, 0, 192]


def test_a_conversation_of_many_turns_spares_the_snapshots_that_will_be_needed():
    """They are those of another conversation, of the system prompt, and of the user's last message."""
    cache = HybridHarness(None, slabs=18, host_slabs=0)
    other, _ = cache.run([5] * 30, steps=2)
    tokens, _ = cache.run([7] * 145, steps=2, checkpoints=(70, 140))
    for _ in range(12):
        before = len(tokens)
        tokens, cached = cache.run([*tokens, *[8] * 9], steps=2, checkpoints=(70, 140, len(tokens) + 5))
        assert cached == before - 1
    assert [cache.run(prompt)[1] for prompt in (other, [7] * 140 + [9], [7] * 70 + [9])] == [31, 140, 70]


def test_a_full_disk_drops_outdated_snapshots_before_another_conversation(tmp_path):
    other, tokens = None, [7] * 20
    for _ in range(3):
        cache = HybridHarness(tmp_path, disk_bytes=5000)
        other = other or cache.run([5] * 30, steps=2)[0]
        for _ in range(8):
            tokens, _ = cache.run([*tokens, 8], steps=2)
            cache.save()
    cache = HybridHarness(tmp_path, disk_bytes=5000)
    assert [cache.run(prompt)[1] for prompt in (other, tokens)] == [31, len(tokens) - 1]


def test_snapshots_keep_to_their_share_of_memory_that_experts_could_use():
    cache = HybridHarness(None, slabs=40, host_slabs=0, streams_experts=True)
    for token in range(20):
        cache.run([token] * PAGE_TOKENS, steps=3)
    cache.pool.count_step()
    cache.pool.count_step()
    assert cache.pool._gpu.allocators[PageKind.STATE].in_use == 40 // 8 * LAYERS


def copies_that_steps_wait_for(cache):
    """Returns a set that collects the kinds of their pages."""
    kinds, copy = set(), cache.pool._copy_to_host
    cache.pool._copy_to_host = lambda page_hash: (kinds.add(page_hash.kind), copy(page_hash))
    return kinds


def test_no_step_waits_for_an_outdated_snapshot_that_a_small_host_tier_has_dropped():
    cache, tokens = HybridHarness(None, slabs=16, host_slabs=4), [7]
    copied = copies_that_steps_wait_for(cache)
    for _ in range(12):
        tokens, _ = cache.run([*tokens, 8], steps=3)
    assert copied == {PageKind.GLOBAL}


def test_a_snapshot_gives_way_to_experts_without_a_copy_that_a_step_waits_for():
    cache, tokens = HybridHarness(None, slabs=40, host_slabs=40, streams_experts=True), [7]
    copied = copies_that_steps_wait_for(cache)
    cache.check = lambda: None  # It would take most of this test's time.
    for added in (700, 30, 600):  # A long prompt clears the idle pages away at once.
        tokens, cached = cache.run(tokens + [8] * added, steps=MAX_IDLE_STEPS_WITH_HOST + 2)
    assert cached > 900 and cache.gpu.done >= 4 * LAYERS and copied == {PageKind.GLOBAL}


def test_salts_and_fingerprints_apply_to_snapshots(tmp_path):
    cache, short, long = HybridHarness(tmp_path, slabs=40), [5] * 20, [7] * 100
    assert [cache.run(short, salt=salt)[1] for salt in (b"a", b"b", b"a", b"")] == [0, 0, 19, 0]
    assert [cache.run(long, salt=salt)[1] for salt in (b"a", b"", b"b")] == [0, 0, 99]
    cache.save()
    assert [HybridHarness(tmp_path, fingerprint=each).run(long)[1] for each in (b"other", b"model")] == [0, 99]


def share_a_state(cache, sequence):
    cache.pool.publish(hash_state_page(b"", 0), sequence.state_pages[0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda cache, sequence: sequence.state_pages.pop(), "reference count is wrong"),
        (lambda cache, sequence: sequence.snapshots.pop(), "reference count is wrong"),
        (lambda cache, sequence: cache.manager._free(sequence.snapshots.pop()), "a snapshot leaked"),
        (lambda cache, sequence: cache.pool._gpu.allocate(PageKind.STATE), "a page leaked"),
        (share_a_state, "shared or cached"),
    ],
)
def test_the_check_finds_a_planted_leak(fault, message):
    cache, sequence = HybridHarness(None), SequencePages([7] * 200, 200)
    cache.admit(sequence)
    cache.step(sequence, 200, is_confirmed=False)
    cache.check()
    fault(cache, sequence)
    with pytest.raises(AssertionError, match=message):
        cache.check()


def test_snapshots_have_the_names_of_disk_format_1():
    digest = hash_snapshot(b"model", [1, 2, 3])
    assert digest.hex() == "adfa56fe78dad4845fbd6320f0d430be"
    assert file_name(hash_state_page(digest, 5)) == "v1-state-1737f1c31038f6e5f25bb307540565b1.kv"
