"""Fits a model into a machine's memory for one context length and one prefill chunk size.

The non-expert weights, the KV cache of one full context and the workspace of one chunk must fit on the device. The
experts get what is left, and those that do not fit are offloaded: first to RAM, and then to the model's files on disk.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace

from tidegate.kernels.layout import MAX_GRAPH_ROWS, aligned
from tidegate.planning.footprint import Footprint
from tidegate.planning.plan import BASE_SEQUENCES, TORCH_RESERVE, Machine, MemoryConfig, Plan
from tidegate.planning.slabs import CACHED_SNAPSHOTS, ceil_div, kv_slabs_for, slab_bytes_for
from tidegate.units import GIB

UNIFIED_RESERVE = 3 * GIB  # Unified memory needs more, since loading and compiling follow the GPU's allocation.
RING_GROUP_BYTES_PER_TOKEN = 16 * 1024  # Prefill keeps copying experts during attention, which grows with the chunk.
TYPICAL_SEQUENCE_TOKENS = 8192
# A batch that nobody asked for leaves this fraction of VRAM alone, for NCCL's later buffers and for other programs.
DEFAULT_BATCH_HEADROOM = 0.1


@dataclass(frozen=True)
class Shortfall:
    """Says which memory is too small for a plan, and by how much."""

    memory: str
    needed_bytes: int
    free_bytes: int
    note: str = ""


@dataclass(frozen=True)
class _Budget:
    """Tracks how much of one memory the plan can still use."""

    memory: str
    free_bytes: int
    remaining_bytes: int

    def minus(self, nbytes: int) -> "_Budget":
        return replace(self, remaining_bytes=self.remaining_bytes - nbytes)

    def shortfall(self, nbytes: int, note: str = "") -> Shortfall:
        """Reports that `nbytes` more do not fit."""
        used_bytes = self.free_bytes - self.remaining_bytes
        return Shortfall(self.memory, used_bytes + nbytes, self.free_bytes, note)


def fit(
    footprint: Footprint, machine: Machine, memory_config: MemoryConfig, context: int, chunk_tokens: int
) -> Plan | Shortfall:
    """Returns the fastest placement of the experts that fits, or else what is missing."""
    minimal = _minimal_plan(footprint, machine, context, chunk_tokens, memory_config.max_sequences or BASE_SEQUENCES)
    device = _device_budget(footprint, machine, memory_config).minus(footprint.non_expert_bytes + minimal.batch_bytes)
    experts = footprint.model.config.experts

    all_experts_fit = footprint.expert_bytes + minimal.pool_bytes <= device.remaining_bytes
    if all_experts_fit and (_max_gpu_experts(footprint, memory_config) == experts or machine.has_one_memory):
        return _grow_pool(replace(minimal, resident_experts=experts), device)
    if machine.gpu_bytes is None:
        return _offload_to_disk(minimal, device.minus(minimal.pool_bytes))
    if machine.is_unified:
        return _offload_from_unified_memory(_with_prefill_ring(minimal), device)
    return _offload_to_ram(_with_prefill_ring(minimal), device, memory_config)


def with_sequences(plan: Plan, memory_config: MemoryConfig, sequences: int) -> Plan:
    """Resizes only the pool for a larger batch. It pays for the sequences' buffers, and grows into spare VRAM.

    On unified memory it never grows, since the rest of the machine can use what the plan leaves.
    """
    larger = replace(plan, max_sequences=sequences)
    kv_slabs = plan.kv_slabs - ceil_div(larger.batch_bytes - plan.batch_bytes, plan.slab_bytes)
    if not plan.machine.has_one_memory:
        vram = _device_budget(plan.footprint, plan.machine, memory_config)
        headroom = int(DEFAULT_BATCH_HEADROOM * vram.free_bytes)
        grown = _grow_pool(larger, vram.minus(plan.footprint.non_expert_bytes + larger.batch_bytes + headroom))
        kv_slabs = max(kv_slabs, grown.kv_slabs)
    return replace(larger, kv_slabs=kv_slabs)


def _host_budget(machine: Machine, memory_config: MemoryConfig) -> _Budget:
    return _Budget("RAM", machine.host_bytes, machine.host_bytes - memory_config.host_reserve)


def _device_budget(footprint: Footprint, machine: Machine, memory_config: MemoryConfig) -> _Budget:
    """Returns the memory of the device that runs the model, less its reserves."""
    if machine.gpu_bytes is None:
        return _host_budget(machine, memory_config)
    remaining_bytes = machine.gpu_bytes - TORCH_RESERVE - footprint.workspace_bytes(MAX_GRAPH_ROWS)
    if machine.is_unified:
        host_reserve = memory_config.host_reserve + UNIFIED_RESERVE
        return _Budget("unified memory", machine.gpu_bytes, remaining_bytes - host_reserve)
    return _Budget("VRAM", machine.gpu_bytes, remaining_bytes)


def _minimal_plan(footprint: Footprint, machine: Machine, context: int, chunk_tokens: int, sequences: int) -> Plan:
    """Returns a plan with no experts on the device, and a pool that just holds one context and one chunk."""
    slab_bytes = slab_bytes_for(footprint)
    plan = Plan(
        footprint,
        machine,
        context,
        chunk_tokens,
        sequences,
        resident_experts=0,
        cache_limit=0,
        slab_bytes=slab_bytes,
        kv_slabs=kv_slabs_for(footprint, slab_bytes, context, sequences=1),
        workspace_slabs=0,
        ring_group_bytes=0,
    )
    return _with_workspace(plan)


def _with_workspace(plan: Plan) -> Plan:
    return replace(plan, workspace_slabs=ceil_div(plan.borrowed_workspace_bytes(plan.chunk_tokens), plan.slab_bytes))


def _max_gpu_experts(footprint: Footprint, memory_config: MemoryConfig) -> int:
    """Returns how many experts of each layer --expert-cache-percent allows on the GPU."""
    return int(footprint.model.config.experts * memory_config.expert_cache_percent / 100)


def _with_prefill_ring(plan: Plan) -> Plan:
    """Adds to the workspace the ring buffer through which prefill streams offloaded experts to the GPU."""
    footprint = plan.footprint
    expert_bytes = max(footprint.expert_sizes)
    layer_bytes = footprint.model.config.experts * expert_bytes
    group_bytes = aligned(min(max(plan.chunk_tokens * RING_GROUP_BYTES_PER_TOKEN, expert_bytes), layer_bytes))
    return _with_workspace(replace(plan, ring_group_bytes=group_bytes))


def _grow_pool(plan: Plan, device: _Budget) -> Plan:
    """Gives the pool the rest of the device's memory, up to what the KV cache and the expert cache can use."""
    sequences = plan.max_sequences
    kv_tokens = max(2 * plan.context, sequences * min(plan.context, TYPICAL_SEQUENCE_TOKENS))
    # An eighth more covers the end of each slab, where no whole expert fits.
    expert_cache_bytes = plan.cache_limit * plan.footprint.expert_bytes_across_layers * 9 // 8
    useful_slabs = kv_slabs_for(plan.footprint, plan.slab_bytes, kv_tokens, sequences, CACHED_SNAPSHOTS)
    useful_slabs += ceil_div(expert_cache_bytes, plan.slab_bytes)
    available_slabs = (device.remaining_bytes - plan.resident_bytes) // plan.slab_bytes - plan.workspace_slabs
    return replace(plan, kv_slabs=min(available_slabs, useful_slabs))


def _offload_to_ram(minimal: Plan, vram: _Budget, memory_config: MemoryConfig) -> Plan | Shortfall:
    """Plans for a discrete GPU, where some experts are resident in VRAM and the pool caches the others from RAM."""
    if minimal.pool_bytes > vram.remaining_bytes:
        return vram.shortfall(minimal.pool_bytes)
    footprint, ram = minimal.footprint, _host_budget(minimal.machine, memory_config)
    experts, max_on_gpu = footprint.model.config.experts, _max_gpu_experts(footprint, memory_config)

    def experts_within(nbytes: int) -> int:
        return max(nbytes, 0) // footprint.expert_bytes_across_layers

    # All these counts are per layer.
    max_resident = min(experts_within(vram.remaining_bytes - minimal.pool_bytes), max_on_gpu)
    min_resident = experts - experts_within(ram.remaining_bytes)
    preferred = _preferred_resident_experts(experts, min(experts_within(vram.remaining_bytes), max_on_gpu))
    resident = min(max(min_resident, preferred), max_resident)

    plan = replace(minimal, resident_experts=resident, cache_limit=max_on_gpu - resident)
    plan = _grow_pool(plan, vram)
    return plan if resident >= min_resident else _offload_to_disk(plan, ram)


def _preferred_resident_experts(experts: int, on_gpu: int) -> int:
    """Returns how many of the `on_gpu` experts that VRAM has room for should stay there for good.

    A resident expert needs no copy in RAM, which saves RAM and loading time. That costs few cache hits as long as the
    cache still holds three in five of the other experts.
    """
    cached = (experts - on_gpu) * 3 // 2
    return max(on_gpu - cached, 0)


def _offload_from_unified_memory(minimal: Plan, memory: _Budget) -> Plan | Shortfall:
    """Plans for unified memory, where the pool caches experts from disk.

    The host's store only passes experts from the file to the pool, so it is kept as small as possible.
    """
    experts = minimal.footprint.model.config.experts
    plan = replace(minimal, cache_limit=experts, disk_experts=experts)
    if isinstance(outcome := _offload_to_disk(plan, memory.minus(plan.pool_bytes)), Shortfall):
        return outcome
    return _grow_pool(plan, memory.minus(plan.host_store_bytes + plan.staging_bytes))


def _offload_to_disk(plan: Plan, ram: _Budget) -> Plan | Shortfall:
    """Leaves just enough experts on disk for the others to fit in `ram`, and no fewer than `plan` already leaves."""

    def ram_needed(disk_experts: int) -> int:
        candidate = replace(plan, disk_experts=disk_experts)
        return candidate.host_store_bytes + candidate.staging_bytes

    model = plan.footprint.model
    if not all(layer.experts[0].can_stay_on_disk for layer in model.layers if layer.experts):
        note = ", and experts that are converted to 8 bits or cut for tensor parallelism cannot be left in the file"
        return ram.shortfall(ram_needed(0), note)
    experts = model.config.experts
    if ram_needed(experts) > ram.remaining_bytes:
        return ram.shortfall(min(ram_needed(0), ram_needed(experts)))
    counts = range(max(plan.disk_experts, 1), experts + 1)
    first_that_fits = bisect_left(counts, True, key=lambda count: ram_needed(count) <= ram.remaining_bytes)
    return replace(plan, disk_experts=counts[first_that_fits])
