"""The memory plan and the bounds on speed, at Laguna S's real shapes."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import laguna_s
from tests.support.refusals import refused
from tests.support.tiny import write_laguna
from tidegate.checkpoint.open import imply_model, read_model
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.kernels.layout import MAX_GRAPH_ROWS, MAX_SEQUENCES, KvType
from tidegate.memory.pool import PageAllocator, SlabPool
from tidegate.planning import roofline
from tidegate.planning.footprint import Footprint, pages_for
from tidegate.planning.plan import HOST_RESERVE, TORCH_RESERVE, Machine, MemoryConfig
from tidegate.planning.planner import longest_context, make_plan, max_concurrent_sequences
from tidegate.planning.presets import presets
from tidegate.planning.summary import describe
from tidegate.units import GIB, MIB

DEFAULTS = MemoryConfig(None, 32)


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("laguna-s")
    schemes = laguna_s.NVFP4, laguna_s.NVFP4_WITH_BF16_LAYERS, laguna_s.FP8
    return [Footprint(imply_model(laguna_s.write_config(folder, scheme)), KvType.BF16) for scheme in schemes]


@pytest.fixture
def nvfp4(releases):
    return releases[0]


def test_sizes_are_those_of_the_published_files(releases):
    sizes = [(each.non_expert_bytes + each.expert_bytes) / 1e9 for each in releases]
    assert sizes == pytest.approx([71.90, 99.70, 131.29], abs=0.1)  # routers are twice their size on disk


def test_256k_fits_a_32_gib_gpu(nvfp4):
    plan = make_plan(nvfp4, Machine(120 * GIB, 31 * GIB), DEFAULTS)
    assert (plan.context, plan.chunk_tokens) == (262144, 8192)
    assert plan.kv_slabs * plan.slab_bytes >= 12 * GIB
    assert 0.35 < plan.gpu_share < 0.40


def test_a_model_that_fits_the_gpu_has_no_host_copy(nvfp4):
    plan = make_plan(nvfp4, Machine(16 * GIB, 139 * GIB), DEFAULTS)
    assert (plan.host_store_bytes, plan.gpu_share, plan.streams_experts) == (0, 1, False)


def test_short_host_memory_keeps_experts_resident_on_the_gpu(nvfp4):
    ample, short = (make_plan(nvfp4, Machine(gib * GIB, 31 * GIB), DEFAULTS) for gib in (120, 56))
    assert ample.resident_experts == 0 < short.resident_experts
    assert short.host_store_bytes <= 53 * GIB


def test_only_a_context_that_was_not_named_is_shortened(nvfp4):
    machine = Machine(120 * GIB, 16 * GIB)
    assert make_plan(nvfp4, machine, DEFAULTS).context == 131072
    with refused("context of 262,144 the model needs .* VRAM and 16.0 GiB is free; lower -c"):
        make_plan(nvfp4, machine, MemoryConfig(262144, 32))


@pytest.mark.parametrize(
    ("machine", "memory"),
    [
        (Machine(120 * GIB, 8 * GIB), "VRAM"),
        (Machine(4 * GIB, 23 * GIB), "RAM"),
        (Machine(10 * GIB, None), "RAM"),
        (Machine(14 * GIB, 14 * GIB, is_unified=True), "unified memory"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_in_one_line(nvfp4, machine, memory):
    with refused(rf"needs \d+\.\d GiB of {memory} and"):
        make_plan(nvfp4, machine, DEFAULTS)


def test_unified_memory_is_one_budget_with_one_copy(releases):
    settings = Settings(Path(), expert_cache_percent=50, cache_ram_mib=1024)
    machine = settings.machine(115 * GIB, None)
    plan = make_plan(releases[1], machine, settings.memory_config())
    assert (plan.host_store_bytes, plan.host_kv_slabs, plan.chunk_tokens) == (0, 0, 8192)
    larger = make_plan(releases[2], machine, settings.memory_config())  # it would fit in two memories of this size
    assert larger.file_bytes > 0
    assert larger.cache_bytes > 10 * larger.host_store_bytes


def test_what_fits_in_neither_memory_is_left_in_the_file(releases):
    machine = Machine(56 * GIB, 31 * GIB)
    assert make_plan(releases[0], machine, MemoryConfig(262144, 32)).file_bytes == 0
    as_stored = (MemoryConfig(context, 32, may_convert_weights=False) for context in (262144, None))
    named, unnamed = (make_plan(releases[1], machine, memory_config) for memory_config in as_stored)
    assert (named.chunk_tokens, unnamed.context) == (8192, 65536)
    assert named.file_bytes > unnamed.file_bytes > 0
    assert 54.5 * GIB < named.host_bytes <= 55 * GIB
    assert f"disk     {named.file_bytes / GIB:.1f} GiB of experts are read as needed" in "\n".join(describe(named, ""))


def test_experts_cut_by_columns_are_not_left_in_the_file(tmp_path):
    settings = Settings(write_laguna(tmp_path, moe_intermediate_size=256), tensor_parallel_size=2, context=64)
    footprint = settings.footprint(read_model(settings.model))
    with refused("cut for tensor parallelism cannot be left in the file"):
        make_plan(footprint, Machine(HOST_RESERVE + footprint.expert_bytes, None), settings.memory_config())


def test_the_plan_leaves_more_than_the_guard_wants(nvfp4):
    settings = Settings(Path(), memory_floor_mib=4096)
    plan = make_plan(nvfp4, settings.machine(64 * GIB, 31 * GIB), settings.memory_config())
    assert 64 * GIB - plan.host_store_bytes - plan.host_kv_slabs * plan.slab_bytes > 2 * 4096 * MIB


def test_the_longest_context_is_the_last_one_granted(nvfp4):
    machine = Machine(120 * GIB, 16 * GIB)
    longest = longest_context(nvfp4, machine, DEFAULTS)
    assert 131072 < make_plan(nvfp4, machine, MemoryConfig(longest, 32)).context < 262144
    with refused("VRAM"):
        make_plan(nvfp4, machine, MemoryConfig(longest + 4096, 32))


def test_longer_requests_mean_fewer_at_once(nvfp4):
    plan = make_plan(nvfp4, Machine(120 * GIB, 31 * GIB), DEFAULTS)
    assert [max_concurrent_sequences(plan, depth) for depth in (4096, 65536, 262144)] == [32, 6, 1]


@pytest.mark.parametrize(
    ("vram_gib", "context", "expected"),
    [(None, 4096, 32), (11, None, 32), (31, None, 128), (78, 65536, 128), (139, None, 256)],
)
def test_the_default_batch_follows_from_memory_and_costs_only_slabs(nvfp4, vram_gib, context, expected):
    machine = Machine(120 * GIB, vram_gib and vram_gib * GIB)
    plan, base = (make_plan(nvfp4, machine, MemoryConfig(context, count)) for count in (None, 32))
    assert plan.max_sequences == expected and f"up to {expected} requests" in "\n".join(describe(plan, ""))
    assert replace(plan, max_sequences=32, kv_slabs=base.kv_slabs) == base
    assert plan.device_bytes <= max(base.device_bytes, 0.9 * (machine.gpu_bytes or 0))


@pytest.mark.parametrize("context", [2048, 65536, None])
def test_a_roomy_gpu_has_the_kv_cache_for_its_default_batch(nvfp4, context):
    machine = Machine(120 * GIB, 139 * GIB)
    plan, base = (make_plan(nvfp4, machine, MemoryConfig(context, count)) for count in (None, 32))
    assert plan.max_sequences == 256 and plan.pool_bytes > 1.9 * base.pool_bytes
    assert plan.device_bytes <= 0.9 * machine.gpu_bytes


def test_the_default_batch_takes_no_more_of_unified_memory(nvfp4):
    machine = Machine(115 * GIB, 115 * GIB, is_unified=True)
    plan, base = (make_plan(nvfp4, machine, MemoryConfig(None, count)) for count in (None, 32))
    assert plan.max_sequences > 32 and plan.device_bytes <= base.device_bytes


def test_a_named_batch_is_granted_or_refused(nvfp4):
    plan = make_plan(nvfp4, Machine(120 * GIB, None), MemoryConfig(128, MAX_SEQUENCES))
    assert plan.chunk_tokens > plan.max_sequences == MAX_SEQUENCES
    with refused(f"at most {MAX_SEQUENCES} sequences"):
        make_plan(nvfp4, Machine(120 * GIB, 139 * GIB), MemoryConfig(None, MAX_SEQUENCES + 1))
    with refused("lower --max-sequences"):
        make_plan(nvfp4, Machine(120 * GIB, 12 * GIB), MemoryConfig(65536, MAX_SEQUENCES))


def test_a_small_card_gives_up_some_default_context_to_avoid_the_shortest_chunks(nvfp4):
    traded = 0
    for mib in range(10 * 1024, 16 * 1024, 128):
        machine = Machine(120 * GIB, mib * MIB)
        plan = make_plan(nvfp4, machine, DEFAULTS)
        assert plan.chunk_tokens >= 2048
        if plan.context.bit_count() > 1:
            traded += 1
            named = make_plan(nvfp4, machine, MemoryConfig(2 ** plan.context.bit_length(), 32))
            assert named.chunk_tokens == 512 and plan.context >= 0.75 * named.context
    assert traded


def holds_a_full_context(plan):
    slabs, footprint = SlabPool(plan.slab_bytes, plan.kv_slabs, plan.workspace_slabs), plan.footprint
    slabs.set_workspace(plan.borrowed_workspace_bytes(plan.chunk_tokens))
    wanted = [
        (PageAllocator(slabs, footprint.global_page_bytes), pages_for(plan.context)),
        (PageAllocator(slabs, footprint.window_page_bytes), 3 * footprint.window_pages),
    ]
    return all(pages.allocate() is not None for pages, count in wanted for _ in range(count))


def test_no_plan_exceeds_its_machine(releases):
    footprints = [replace(each, kv_type=kv_type) for each in releases for kv_type in (KvType.BF16, KvType.FP8)]
    draw, kinds = random.Random(0), set()
    for _ in range(300):
        footprint, host = draw.choice(footprints), draw.randrange(200 * GIB)
        discrete = Machine(host, draw.randrange(draw.choice([40, 160]) * GIB))
        machine = draw.choice([discrete, discrete, Machine(host, None), Machine(host, host, is_unified=True)])
        memory_config = MemoryConfig(
            context=draw.choice([None, draw.randint(2, 8192), draw.randint(2, 262144)]),
            max_sequences=draw.choice([None, draw.randint(1, 32), draw.randint(1, MAX_SEQUENCES)]),
            expert_cache_percent=draw.choice([100, draw.uniform(0, 100)]),
            host_kv_bytes=draw.choice([None, draw.randrange(200 * GIB)]),
        )
        try:
            plan = make_plan(footprint, machine, memory_config)
        except TidegateError:
            continue
        kinds.add((machine.gpu_bytes is None, machine.is_unified, plan.streams_experts, plan.file_bytes > 0))
        on_device = footprint.non_expert_bytes + plan.resident_bytes + plan.pool_bytes + plan.batch_bytes
        on_host = plan.host_store_bytes + plan.staging_bytes + plan.host_kv_slabs * plan.slab_bytes
        if machine.gpu_bytes is not None:
            on_device += TORCH_RESERVE + footprint.workspace_bytes(MAX_GRAPH_ROWS)
            assert on_device <= machine.gpu_bytes
        assert on_host + on_device * machine.has_one_memory <= max(host - HOST_RESERVE, 0)
        assert plan.context == memory_config.context or memory_config.context is None
        assert holds_a_full_context(plan)
    assert len(kinds) == 7


def test_a_dgx_spark_is_bound_to_27_tokens_a_second(nvfp4):
    bound = roofline.decode_bound(nvfp4, presets()["dgx-spark"].speeds, depth=4096)
    assert bound == roofline.Bound(pytest.approx(27, abs=1), "memory bandwidth")


def test_sliding_layers_read_only_their_window(nvfp4):
    assert roofline.kv_bytes_read(nvfp4, 100) == 48 * 100 * 4096
    assert roofline.kv_bytes_read(nvfp4, 4096) == (12 * 4096 + 36 * 512) * 4096


def test_streams_share_the_experts_that_they_both_choose(nvfp4):
    touched = [roofline.experts_touched(nvfp4.model.config, tokens) for tokens in (1, 8, 8192)]
    assert touched == pytest.approx([10, 69.9, 256], abs=0.05)


def test_each_bound_names_what_sets_it(nvfp4):
    speeds = roofline.Speeds(memory=2e12, arithmetic=2e14, pcie=5e10, host_memory=8e10)
    missing = roofline.decode_bound(nvfp4, speeds, 4096, hit_rate=0.5)
    assert missing == roofline.Bound(pytest.approx(80 / (0.5 * 2.495), rel=0.001), "RAM bandwidth")
    streamed = roofline.prefill_bound(nvfp4, speeds, 4096, 2048, gpu_share=0.25)
    assert streamed == roofline.Bound(pytest.approx(2048 * 50 / (0.75 * 63.87), rel=0.001), "PCIe bandwidth")
    assert roofline.prefill_bound(nvfp4, speeds, 64, 8192).resource == "memory bandwidth"
    assert roofline.prefill_bound(nvfp4, speeds, 8192, 8192).resource == "compute"
    assert roofline.prefill_operations(nvfp4, 1) == pytest.approx(2 * 7.83e9, rel=0.01)
