"""The expert cache's tables stay sound while the GPU looks experts up and the host resizes the cache."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support.engines import engine_for
from tests.support.tiny import write_laguna
from tidegate.kernels.cuda.dispatch import CACHE_STATE, EXPERT_LOCATION, NEVER, NOTHING, SLOT, Prefetch, dispatch, fetch
from tidegate.kernels.cuda.handoff import Handoff
from tidegate.kernels.cuda.matmul import GEMV_TILE
from tidegate.moe.experts import StepRows
from tidegate.moe.offload.gpu_cache import PRELOADED
from tidegate.moe.offload.host_store import ABSENT

EXPERTS, TOP_K, LAYERS = 16, 3, (1, 2, 3)
HALF_LIFE = 8 * len(LAYERS)  # in look-ups


@pytest.fixture
def engine(gpu, tmp_path):
    engine = engine_for(write_laguna(tmp_path, num_experts=EXPERTS), gpu, expert_cache_percent=25, cpu_share=0)
    engine.experts._ops.workspace.move_to(gpu.empty(torch.uint8, 2**20))
    return engine


@pytest.fixture
def experts(engine):
    return engine.experts


def look_up(experts, layer, ids, prefetch=None):
    ops, tables = experts._ops, experts._cache.tables
    with ops.workspace.scope():
        ids = ops.gpu.tensor(np.array(ids, np.int32))
        misses = dispatch(ops, ids, GEMV_TILE, tables, layer, ops.activations(ids.numel(), 8), 0, prefetch).misses
        fetch(ops, misses.copies, tables, layer)
        if prefetch:
            fetch(ops, prefetch.copies, tables, layer, is_timed=False)


def let_a_step_pass(experts):
    for layer in LAYERS:
        look_up(experts, layer, [[-1] * TOP_K])


def slot_priority(experts, layer, expert):
    tables = experts._cache.tables
    slot = tables.locations[layer, expert].cpu().numpy().view(EXPERT_LOCATION)["slot"][0]
    return None if slot == NOTHING else int(tables.slot_tables[layer].priorities[slot])


def cached_experts(experts, pool):
    """Checks that each cached expert has its own bytes, in a slab of the cache's."""
    model, found = experts._plan.footprint.model, set()
    for (layer, expert), address in np.ndenumerate(experts._cache.addresses()):
        if address:
            stored, offset = model.layers[layer].experts[expert], address - pool.data_ptr()
            expected = np.empty(stored.layout.nbytes, np.uint8)
            stored.read_into(expected)
            assert np.array_equal(pool[offset : offset + len(expected)].cpu().numpy(), expected)
            assert offset // experts._slabs.slab_bytes in experts._slabs.idle
            found.add((layer, expert))
    return found


def test_it_keeps_the_most_used_experts_while_kv_pages_and_the_workspace_take_slabs(engine):
    experts, pool = engine.experts, engine.runner._pool
    rng, counts, slabs, kv_slabs = random.Random(0), Counter(), experts._slabs, []
    slots_per_slab = slabs.slab_bytes // experts._store.layouts[1].nbytes
    workspace_slabs, evictions = engine.plan.workspace_slabs, 0
    present, passing = cached_experts(experts, pool), set()
    for _ in range(60):
        before = present
        if rng.random() < 0.4:
            while kv_slabs:
                slabs.release_from_kv(kv_slabs.pop())
            kv_slabs = [slabs.take_for_kv() for _ in range(engine.plan.kv_slabs - rng.choice([0, 0, 1]))]
            slabs.set_workspace((workspace_slabs - rng.choice([0, 1, 1, workspace_slabs])) * slabs.slab_bytes)
            experts.sync_with_pool()
            for slab in set(range(slabs.count)) - set(slabs.idle):
                pool[slab * slabs.slab_bytes : (slab + 1) * slabs.slab_bytes].fill_(255)
            present = cached_experts(experts, pool)
            assert len(present) == min(len(before), len(slabs.idle) * slots_per_slab)
            evictions += len(before - present)
            used = set()
        else:
            layer, ids = rng.choice(LAYERS), rng.sample(range(EXPERTS), TOP_K)
            let_a_step_pass(experts)
            look_up(experts, layer, [ids, ids[::-1]])
            used = {(layer, expert) for expert in ids}
            counts = Counter({key: count * 0.5 ** ((len(LAYERS) + 1) / HALF_LIFE) for key, count in counts.items()})
            counts.update(used)
            present = cached_experts(experts, pool)
            assert used <= present or not slabs.idle
            # An expert that does not clearly lead the one that it displaces is only passing through.
            passing = passing - used | {key for key in used - before if slot_priority(experts, *key) == PRELOADED}
        experts._cache.check_invariants(slabs.idle)
        assert len(present) <= len(LAYERS) * EXPERTS // 4
        most_used_evicted = max((counts[key] for key in before - present - passing), default=0)
        assert all(counts[key] >= 0.95 * most_used_evicted for key in present - used)  # Priorities are rounded.
    assert evictions


def test_an_expert_in_frequent_use_outlasts_newer_ones(engine):
    """LRU would evict the first three, since the others fill the cache after their last use."""
    experts = engine.experts
    for ids in [[0, 1, 2]] * 6 + [[first, first + 1, first + 2] for first in range(3, 15, 3)]:
        look_up(experts, 1, [ids])
        let_a_step_pass(experts)
    assert {(1, 0), (1, 1), (1, 2)} <= cached_experts(experts, engine.runner._pool)


def test_the_checks_find_a_planted_leak(experts):
    cache, idle = experts._cache, experts._slabs.idle
    slots = cache.tables.slot_tables[1].slots.view(-1, len(SLOT))
    filled = int((slots[:, 1] != NOTHING).nonzero()[0])
    owner = int(slots[filled, 1])
    for table, index, wrong, message in [
        (slots, (filled, 1), NOTHING, "a slot leaked"),
        (cache.tables.locations.view(-1, len(EXPERT_LOCATION)), (owner, 0), 0, "an expert and its slot disagree"),
        (cache.tables.slot_tables[1].priorities, filled, NEVER, "usable slots"),
    ]:
        cache.check_invariants(idle)
        right, table[index] = int(table[index]), wrong
        with pytest.raises(AssertionError, match=message):
            cache.check_invariants(idle)
        table[index] = right
    with pytest.raises(AssertionError, match="usable slots"):
        cache.check_invariants([])  # The slabs have been taken, and the cache has not been told.

    experts._store.check_invariants()
    experts._store._experts["slot"][1, -1] = ABSENT
    with pytest.raises(AssertionError, match="a host slot leaked"):
        experts._store.check_invariants()


def test_a_prompt_borrows_a_few_slots_and_leaves_its_last_tokens_experts(engine):
    experts, pool = engine.experts, engine.runner._pool
    for layer in LAYERS:
        look_up(experts, layer, [[0, 1, 0]])
    let_a_step_pass(experts)
    experts.begin_step(StepRows(real=3, prompt_begin=0, prompt_end=2))
    for layer in LAYERS:
        look_up(experts, layer, [[0, 8, 9], [10, 9, 8], [15, 15, 15], [12, 13, 14]])
        experts._cache.check_invariants(experts._slabs.idle)
    present = cached_experts(experts, pool)
    assert {(layer, expert) for layer in LAYERS for expert in (0, 1, 15)} <= present
    assert not {expert for _, expert in present} & {12, 13, 14}  # These belong to the graph's padding.


@pytest.mark.parametrize(("prompt_rows", "evicted_layer"), [(0, 3), (1, 1)])
def test_a_prompt_evicts_from_the_layers_that_it_has_passed(engine, prompt_rows, evicted_layer):
    """Layers 3 and 1 fill the 12 slots, in that order. So a decode step evicts from layer 3, whose uses are older."""
    experts, pool = engine.experts, engine.runner._pool
    for layer in (3, 1):
        look_up(experts, layer, [[4, 5, 6], [7, 8, 9]])
        let_a_step_pass(experts)
    before = cached_experts(experts, pool)
    assert Counter(layer for layer, _ in before) == {1: 6, 3: 6}
    experts.begin_step(StepRows(1, 0, prompt_rows))
    look_up(experts, 2, [[13, 14, 15]])
    assert [layer for layer, _ in before - cached_experts(experts, pool)] == [evicted_layer] * TOP_K


@pytest.mark.parametrize(("prompt_rows", "ns_per_byte", "arriving"), [(0, 1, 0), (1, 1, 4), (1, 2, 2), (1, 0.25, 9)])
def test_only_a_prompt_prefetches_as_much_as_pcie_carries_and_never_over_the_experts_in_use(
    engine, prompt_rows, ns_per_byte, arriving
):
    """The cache has 12 slots, and the layer uses three. There is time for four experts at a byte a nanosecond."""
    experts, pool = engine.experts, engine.runner._pool
    before, tables = cached_experts(experts, pool), experts._cache.tables
    state = tables.state.cpu().numpy().view(CACHE_STATE)
    state["split"]["pcie"]["ns_per_byte"] = ns_per_byte
    experts._ops.gpu.upload(state.view(np.int64), tables.state)
    experts.begin_step(StepRows(1, 0, prompt_rows))
    look_up(experts, 1, [[13, 14, 15]], Prefetch(experts._prefetch_lists[0], 4 * tables.slot_tables[1].expert_bytes))
    experts._cache.check_invariants(experts._slabs.idle)
    new = cached_experts(experts, pool) - before
    assert Counter(layer for layer, _ in new) == Counter({1: TOP_K, 2: arriving})


def test_a_batch_that_needs_more_than_the_cache_holds_still_hits(experts):
    """Plain LRU would evict each of these 18 experts from the 12 slots just before its next use."""
    hits = []
    for _ in range(4):
        for layer in LAYERS:
            look_up(experts, layer, [[10, 11, 12], [13, 14, 15]])
        hits.append(experts.residency().hits)
    assert min(np.diff(hits)) >= 6


def test_the_pcie_fetch_reports_the_bytes_and_the_time_of_its_copies(experts):
    absent = np.flatnonzero(experts._cache.addresses()[1] == 0)[:TOP_K].tolist()
    for copies in (TOP_K, 0):  # The second look-up hits.
        look_up(experts, 1, [absent])
        meter = experts._cache.counters()["split"]["pcie"]
        assert (meter["bytes"], meter["nanoseconds"] > 0) == (copies * experts._store.layouts[1].nbytes, copies > 0)


@pytest.mark.parametrize("on_wsl", [False, True])
def test_a_cpu_that_never_answers_is_an_error_and_not_a_hang(experts, monkeypatch, on_wsl):
    class Silent:
        def serve(self, *arguments):
            pass

        check_mailbox = serve

    monkeypatch.setattr("tidegate.kernels.cuda.handoff.TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("tidegate.kernels.cuda.handoff.WSL_LAUNCH_SECONDS", 0.01)
    monkeypatch.setattr("tidegate.kernels.cuda.handoff.is_wsl", lambda: on_wsl)
    ops, layout = experts._ops, experts._store.layouts[1]
    handoff = Handoff(ops.gpu, Silent(), experts._cache.tables, [layout], TOP_K)
    one_assignment = ops.gpu.tensor(np.array([[1, 0], [experts._store.host[1, 0], 0]]))
    handoff.post(one_assignment, layout, ops.activations(1, layout.hidden))
    handoff.check()
    handoff.collect(one_assignment, ops.activations(TOP_K, layout.hidden))
    ops.gpu.synchronize()
    with pytest.raises(RuntimeError, match="did not answer"):
        handoff.check()
