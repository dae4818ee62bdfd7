"""The plan and the bounds on speed count recurrent state, at the real shapes of Qwen3.5-122B-A10B."""

from dataclasses import replace

import pytest

from tidegate.kernels.layout import KvType
from tidegate.memory.pool import PageAllocator, SlabPool
from tidegate.planning import roofline
from tidegate.planning.catalogue import catalogue_files
from tidegate.planning.footprint import Footprint, pages_for
from tidegate.planning.plan import Machine, MemoryConfig
from tidegate.planning.planner import make_plan, max_concurrent_sequences
from tidegate.planning.slabs import CACHED_SNAPSHOTS
from tidegate.planning.summary import describe
from tidegate.units import GIB, MIB


@pytest.fixture(scope="module")
def qwen():
    (file,) = (file for file in catalogue_files("qwen3.5-122b-a10b") if file.name.endswith("Q4_K_XL"))
    return Footprint(file.imply_model(), KvType.BF16)


def test_only_the_attention_layers_keep_kv(qwen):
    assert (qwen.global_page_bytes // 64, roofline.kv_bytes_read(qwen, 1000)) == (24576, 24576 * 1000)
    assert qwen.state_bytes == 144 * MIB + 36 * 64 * 3 * 384 * 4


@pytest.mark.parametrize("vram_gib", [11, 15, 23, 31, 76])
def test_the_pool_holds_a_full_context_and_three_states(qwen, vram_gib):
    plan = make_plan(qwen, Machine(120 * GIB, vram_gib * GIB), MemoryConfig(None, None))
    slabs = SlabPool(plan.slab_bytes, plan.kv_slabs, plan.workspace_slabs)
    for size, count in (qwen.global_page_bytes, pages_for(plan.context) + 2), (qwen.state_page_bytes, 3 * 36):
        allocator = PageAllocator(slabs, size)
        assert all(allocator.allocate() is not None for _ in range(count))
    assert plan.device_bytes <= vram_gib * GIB


def test_states_take_nothing_from_the_experts_until_requests_run(qwen):
    machine = Machine(120 * GIB, 31 * GIB)
    one, many = (make_plan(qwen, machine, MemoryConfig(None, count)) for count in (1, 32))
    assert (many.context, many.chunk_tokens, many.gpu_share) == (262144, 8192, one.gpu_share)
    assert many.host_kv_slabs * many.slab_bytes > 6 * GIB + CACHED_SNAPSHOTS * qwen.state_bytes
    assert any(line.startswith("state    154 MiB") for line in describe(many, "a GPU"))


def test_states_limit_the_requests_at_once_where_the_experts_are_resident(qwen):
    plan = make_plan(qwen, Machine(120 * GIB, 80 * GIB), MemoryConfig(65536, 256))
    held = plan.kv_slabs * plan.slab_bytes // qwen.state_bytes
    assert not plan.streams_experts and 0.7 * held < max_concurrent_sequences(plan, 64) < held < 256


def test_the_plan_counts_the_inputs_that_drafts_need(qwen):
    footprints = qwen, replace(qwen, verifies_drafts=True)
    plain, drafting = (make_plan(each, Machine(120 * GIB, 31 * GIB), MemoryConfig(None, 32)) for each in footprints)
    assert drafting.batch_bytes - plain.batch_bytes >= 36 * 32 * 2 * (12288 + 8192)


def test_each_stream_reads_and_writes_its_state(qwen):
    weights = roofline.non_expert_bytes_read(qwen) + roofline.expert_bytes_read(qwen, 8)
    assert roofline.decode_bytes(qwen, depth=0, streams=8) == weights + 8 * 2 * qwen.state_bytes
