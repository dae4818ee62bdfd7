"""The KV cache's contract, without a model: a position's bytes in its page are a digest of the tokens up to it."""

import random
from collections import Counter
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from tidegate.kernels.device import Device
from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.kvcache.disk_cache import DiskCache
from tidegate.kvcache.manager import KvCacheManager
from tidegate.kvcache.page_pool import PagePool
from tidegate.kvcache.prefix_cache import hash_pages
from tidegate.kvcache.sequence_pages import SequencePages, window_indices
from tidegate.kvcache.tier import PageKind
from tidegate.memory.pool import SlabPool

PAGE_BYTES = {PageKind.GLOBAL: 2 * PAGE_TOKENS, PageKind.WINDOW: 3 * PAGE_TOKENS}
SLAB_BYTES, GPU_SLABS, HOST_SLABS = 6 * PAGE_TOKENS, 12, 3


class Harness:
    """Plays the scheduler and the model. `computed` has each running sequence's number of computed positions."""

    def __init__(self, folder, window):
        footprint = SimpleNamespace(
            global_page_bytes=2 * PAGE_TOKENS, window_page_bytes=3 * PAGE_TOKENS, state_page_bytes=0, state_bytes=0
        )
        plan = SimpleNamespace(
            footprint=footprint, streams_experts=False, slab_bytes=SLAB_BYTES, host_kv_slabs=HOST_SLABS
        )
        self.memory, host = (torch.zeros(slabs * SLAB_BYTES, dtype=torch.uint8) for slabs in (GPU_SLABS, HOST_SLABS))
        self.slabs = SlabPool(SLAB_BYTES, GPU_SLABS, 0)
        disk = DiskCache(folder, 14000)
        self.pool = PagePool(Device("cpu"), plan, self.slabs, self.memory, host, disk, lambda: None)
        self.manager = KvCacheManager(self.pool, window, [b"model"])
        self.window, self.computed = window, {}

    def admit(self, sequence):
        if (cached := self.manager.admit(sequence)) is None:
            assert not sequence.global_pages and not sequence.window_pages
        else:
            assert cached < len(sequence.tokens)
            self.computed[sequence] = cached
        return cached

    def step(self, sequence, count):
        """Returns whether there was room."""
        start, length = self.computed[sequence], len(sequence.tokens)
        end = min(start + count, length)
        if not self.manager.extend(sequence, start, end, length):
            return False
        assert set(window_indices(self.window, end)) <= sequence.window_pages.keys()
        for actual, expected in self._positions(sequence, start, end):
            actual[:] = expected
        self.computed[sequence] = sequence.confirmed = end
        if end == length:
            sequence.tokens.append(length)
        return True

    def release(self, sequence):
        self.manager.release(sequence, self.computed.pop(sequence))

    def check(self):
        self.manager.check_invariants(self.computed.keys())
        for sequence, computed in self.computed.items():
            for actual, expected in self._positions(sequence, 0, computed):
                assert actual == expected, "a page has another's KV"

    def _positions(self, sequence, start, end):
        """Yields the bytes of these positions in each page, and what they should be."""
        digests = bytes(digest % 251 for digest in accumulate(sequence.tokens, lambda *pair: hash(pair)))
        memory = self.memory.numpy().data
        by_kind = {PageKind.GLOBAL: enumerate(sequence.global_pages), PageKind.WINDOW: sequence.window_pages.items()}
        for kind, pages in by_kind.items():
            for index, page in pages:
                first, width = index * PAGE_TOKENS, PAGE_BYTES[kind] // PAGE_TOKENS
                low, high = max(start, first), min(end, first + PAGE_TOKENS)
                if low < high:
                    yield memory[page : page + PAGE_BYTES[kind] : width][low - first : high - first], digests[low:high]


def random_sequence(rng, earlier):
    """Most start with a part of an earlier sequence."""
    prefix = rng.choice(earlier[-40:]).tokens[: rng.randrange(600)] if earlier and rng.random() < 0.8 else []
    tokens = prefix + [rng.randrange(1000)] * rng.randrange(1, 200)
    checkpoints = tuple(range(130, len(tokens), 130))
    return SequencePages(tokens, len(tokens), checkpoints, rng.random() < 0.9, rng.choice([b"", b"", b"salt"]))


@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, 70), (2, 64), (3, 130)])
def test_random_operations_lose_no_page_and_mix_none_up(tmp_path, caplog, seed, window):
    rng, cache = random.Random(seed), Harness(tmp_path, window)
    sequences, outcomes = [], Counter()
    odds = {"admit": 4, "resume": 1, "step": 14, "release": 3, "invalidate": 0.3, "evict": 2, "save": 2, "damage": 0.3}
    for operation in rng.choices(list(odds), list(odds.values()), k=800):
        running = rng.choice(list(cache.computed)) if cache.computed else None
        stopped = [sequence for sequence in sequences[-12:] if sequence not in cache.computed]
        if operation == "admit":
            sequences.append(random_sequence(rng, sequences))
            cached = cache.admit(sequences[-1])
            outcomes["no room" if cached is None else "miss" if not cached else "hit"] += 1
            outcomes["hit within a page"] += bool(cached and cached % PAGE_TOKENS)
        elif operation == "resume" and stopped:
            cache.admit(rng.choice(stopped))
        elif operation == "step" and running:
            if not cache.step(running, rng.choice([1, 50, 300, 600])):
                cache.check()
                cache.release(running)
        elif operation == "release" and running:
            cache.release(running)
        elif operation == "invalidate" and stopped:
            cache.manager.invalidate(rng.choice(stopped))
        elif operation == "evict":
            rng.choice([cache.pool.clear_idle, cache.pool.count_step])()
        elif operation == "save" and cache.pool.has_unsaved:
            cache.pool.save_one()
        elif operation == "damage":
            for file in tmp_path.iterdir():
                file.write_bytes(b"damaged")
        cache.check()
    assert (+outcomes).keys() == {"no room", "hit", "hit within a page", "miss"} and "damaged" in caplog.text
    for sequence in list(cache.computed):
        cache.release(sequence)
    cache.pool.clear_idle()
    assert len(cache.slabs.idle) == GPU_SLABS


def run(cache, tokens, steps, salt=b""):
    """Returns the sequence, which has stopped, and how many of its tokens were cached."""
    sequence = SequencePages(list(tokens), len(tokens), cache_salt=salt)
    cached = cache.admit(sequence)
    for _ in range(steps):
        assert cache.step(sequence, 600)
        cache.check()
    cache.release(sequence)
    return sequence, cached


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("is_on_host", [False, True])
@pytest.mark.parametrize(
    ("kept", "added", "expected"),
    [(80, 40, 79), (70, 0, 69), (75, 9, 75), (30, 9, 30)],
    ids=["next turn", "retry", "edit in the partial page", "edit in a full page"],
)
def test_a_hit_ends_within_a_page(tmp_path, window, is_on_host, kept, added, expected):
    cache = Harness(tmp_path, window)
    first, _ = run(cache, [7] * 70, steps=10)
    if is_on_host:
        cache.pool.clear_idle()
    prompt = first.tokens[:kept] + [9] * added
    assert run(cache, prompt, steps=3)[1] == expected
    assert run(cache, first.tokens, steps=1)[1] == 79, "the copied page has changed"
    assert run(cache, prompt, steps=1, salt=b"another key")[1] == expected - expected % PAGE_TOKENS


def test_a_partial_page_is_not_saved_and_leaves_with_a_sequence_that_failed_on_it(tmp_path):
    cache = Harness(tmp_path, window=70)
    first, _ = run(cache, [7] * 20, steps=3)
    assert not cache.pool.has_unsaved
    second, cached = run(cache, [*first.tokens, 9], steps=1)
    cache.manager.invalidate(second)
    assert (cached, run(cache, second.tokens, steps=1)[1]) == (22, 0)


def leak_an_idle_page(cache, sequence):
    cache.release(sequence)
    cache.pool._gpu.hold(next(iter(cache.pool._gpu.offsets)))


def miscount_the_disk(cache, sequence):
    cache.pool._disk.nbytes += 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda cache, sequence: sequence.global_pages.pop(), "reference count is wrong"),
        (lambda cache, sequence: cache.pool.free(PageKind.GLOBAL, sequence.global_pages[:1]), "count is wrong"),
        (lambda cache, sequence: cache.pool._gpu.allocate(PageKind.WINDOW), "a page leaked"),
        (lambda cache, sequence: cache.pool._host.allocate(PageKind.GLOBAL), "a page leaked"),
        (lambda cache, sequence: cache.slabs.take_for_kv(), "a slab leaked"),
        (leak_an_idle_page, "eviction queues"),
        (miscount_the_disk, "lost count"),
    ],
)
def test_the_check_finds_a_planted_leak(tmp_path, fault, message):
    cache, sequence = Harness(tmp_path, window=70), SequencePages([7] * 200, 200)
    cache.admit(sequence)
    cache.step(sequence, 200)
    cache.check()
    fault(cache, sequence)
    with pytest.raises(AssertionError, match=message):
        cache.check()


def test_page_hashes_are_those_of_disk_format_1():
    hashes = hash_pages(b"model", list(range(2 * PAGE_TOKENS)), range(2))
    assert [digest.hex() for digest in hashes] == [
        "f5ff2eb2f3e71fce5d327092d90788a4",
        "07cfa458b00f14937c9b28eb530db6a5",
    ]
