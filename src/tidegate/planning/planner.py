"""Chooses the context length, the prefill chunk size and any conversion to 8 bits. `fit.py` places the experts.

Planning is pure arithmetic, so it needs neither a GPU nor the weights.
"""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace

from tidegate.checkpoint.transforms.eight_bit import (
    drafter_in_eight_bits,
    experts_in_eight_bits,
    has_sixteen_bit_experts,
)
from tidegate.errors import TidegateError
from tidegate.kernels.layout import MAX_SEQUENCES, PAGE_TOKENS, KvType
from tidegate.planning.batch_size import with_default_sequences
from tidegate.planning.fit import Shortfall, fit
from tidegate.planning.footprint import Footprint, pages_for
from tidegate.planning.plan import BASE_SEQUENCES, Machine, MemoryConfig, Plan
from tidegate.planning.slabs import CACHED_SNAPSHOTS, kv_slabs_for
from tidegate.units import GIB

DEFAULT_CONTEXT, SMALLEST_CONTEXT = 262144, 4096
USEFUL_CONTEXT = 65536  # Without -c, the context is not shortened below this just to keep experts off the disk.
GPU_CHUNKS, CPU_CHUNKS = (8192, 2048, 512), (256,)
USEFUL_CHUNK = 2048  # Without -c, a GPU gives up some context for chunks of this size.


def make_plan(footprint: Footprint, machine: Machine, memory_config: MemoryConfig) -> Plan:
    """Returns the plan for this machine. It may convert weights to 8 bits, so load the model in the plan's footprint.

    A drafter is converted on a GPU, or where it would push experts to disk. That halves it, and changes no reply.
    BF16 experts are converted if that ends the reads from disk, which cost far more speed than rounding costs quality.
    """
    if machine.is_amd or not memory_config.may_convert_weights:  # An AMD GPU has no kernel for Q8_0.
        return _make_plan(footprint, machine, memory_config)
    is_gpu = machine.gpu_bytes is not None
    if footprint.model.drafter and (is_gpu or _make_plan(footprint, machine, memory_config).disk_experts):
        footprint = replace(footprint, model=drafter_in_eight_bits(footprint.model))
    plan = _make_plan(footprint, machine, memory_config)
    if plan.disk_experts and has_sixteen_bit_experts(footprint.model):
        with suppress(TidegateError):  # converted experts cannot be read from the file, so they fit or are refused
            converted = _make_plan(
                replace(footprint, model=experts_in_eight_bits(footprint.model)), machine, memory_config
            )
            if converted.context >= plan.context:
                return replace(converted, unconverted=footprint.model)
    return plan


def _make_plan(footprint: Footprint, machine: Machine, memory_config: MemoryConfig) -> Plan:
    _check_limits(footprint, memory_config)
    if footprint.kv_type is KvType.F32 and machine.gpu_bytes is not None:
        raise TidegateError("only the CPU has an f32 KV cache; pass --device cpu, or --kv-cache-dtype bf16")
    plan = _fit_longest_context(footprint, machine, memory_config)
    if not memory_config.context and machine.gpu_bytes is not None and plan.chunk_tokens < USEFUL_CHUNK:
        plan = _trade_context_for_chunk(plan, memory_config)
    if memory_config.max_sequences is None:
        plan = with_default_sequences(plan, memory_config)
    return _with_host_kv_cache(plan, memory_config)


def _fit_longest_context(footprint: Footprint, machine: Machine, memory_config: MemoryConfig) -> Plan:
    """When memory is short, this shortens the chunk first, then the context, and only then leaves experts on disk."""
    may_shorten = not memory_config.context
    context = memory_config.context or min(footprint.model.config.max_context, DEFAULT_CONTEXT)
    while True:
        outcome = _fit_longest_chunk(footprint, machine, memory_config, context)
        if isinstance(outcome, Shortfall):
            if not may_shorten or context <= SMALLEST_CONTEXT:
                raise _out_of_memory(outcome, footprint, memory_config, context)
        elif not outcome.disk_experts or not may_shorten or context <= USEFUL_CONTEXT:
            return outcome
        context = max(context // 2, SMALLEST_CONTEXT)


def _trade_context_for_chunk(plan: Plan, memory_config: MemoryConfig) -> Plan:
    """Gives up to half of the context for a longer chunk. Each chunk streams the offloaded experts over PCIe again."""
    for context in range(plan.context - SMALLEST_CONTEXT, plan.context // 2 - 1, -SMALLEST_CONTEXT):
        other = _fit_longest_chunk(plan.footprint, plan.machine, memory_config, context)
        if isinstance(other, Plan) and other.chunk_tokens >= USEFUL_CHUNK:
            return other
    return plan


def _check_limits(footprint: Footprint, memory_config: MemoryConfig) -> None:
    if (memory_config.max_sequences or 0) > MAX_SEQUENCES:
        raise TidegateError(
            f"at most {MAX_SEQUENCES} sequences can run at once, and others wait; lower --max-sequences"
        )
    longest = footprint.model.config.max_context
    if memory_config.context and memory_config.context > longest:
        raise TidegateError(
            f"this model's context is at most {longest:,} tokens; pass -c {longest} or less, or raise --rope-scale"
        )


def _fit_longest_chunk(
    footprint: Footprint, machine: Machine, memory_config: MemoryConfig, context: int
) -> Plan | Shortfall:
    """Prefers the longest chunk that leaves no experts on disk. If none fits, returns the shortest one's shortfall."""
    chunks = _chunk_sizes(machine, memory_config, context)
    outcomes = [fit(footprint, machine, memory_config, context, chunk) for chunk in chunks]
    plans = [outcome for outcome in outcomes if isinstance(outcome, Plan)]
    return min(plans, key=lambda plan: plan.disk_experts > 0) if plans else outcomes[-1]


def _chunk_sizes(machine: Machine, memory_config: MemoryConfig, context: int) -> list[int]:
    """Returns the prefill chunk sizes to try, longest first. Decoding sequences take at most half of a step's rows."""
    shortest = 2 * max(memory_config.max_sequences or 0, BASE_SEQUENCES)
    return [max(min(chunk, context), shortest) for chunk in (CPU_CHUNKS if machine.gpu_bytes is None else GPU_CHUNKS)]


def _out_of_memory(
    shortfall: Shortfall, footprint: Footprint, memory_config: MemoryConfig, context: int
) -> TidegateError:
    smaller_kv = "pass --kv-cache-dtype fp8, " if footprint.kv_type is KvType.BF16 else ""
    fixes = f"lower -c, {smaller_kv}" if memory_config.context else ""
    if (memory_config.max_sequences or 0) > BASE_SEQUENCES:
        fixes += "lower --max-sequences, "
    return TidegateError(
        f"with a context of {context:,} the model needs {shortfall.needed_bytes / GIB:.1f} GiB of {shortfall.memory} "
        f"and {shortfall.free_bytes / GIB:.1f} GiB is free{shortfall.note}; {fixes}free some memory, or use a smaller "
        "quantization of the model"
    )


def _with_host_kv_cache(plan: Plan, memory_config: MemoryConfig) -> Plan:
    """Sets RAM aside for the KV pages that are evicted from VRAM.

    By default that is one full context with its checkpoints or snapshots, but at most a quarter of the spare RAM.
    """
    if plan.machine.has_one_memory:
        return plan
    used_bytes = memory_config.host_reserve + plan.host_store_bytes + plan.staging_bytes
    spare_bytes = max(plan.machine.host_bytes - used_bytes, 0)
    if (wanted_bytes := memory_config.host_kv_bytes) is None:
        kv_bytes = pages_for(plan.context) * plan.footprint.global_page_bytes * 3 // 2
        wanted_bytes = min(kv_bytes + CACHED_SNAPSHOTS * plan.footprint.state_bytes, spare_bytes // 4)
    return replace(plan, host_kv_slabs=min(wanted_bytes, spare_bytes) // plan.slab_bytes)


def longest_context(footprint: Footprint, machine: Machine, memory_config: MemoryConfig) -> int:
    """Returns the longest context that fits, in steps of 4,096 tokens. `memory_config` itself must fit."""

    def is_refused(context: int) -> bool:
        shortest_chunk = _chunk_sizes(machine, memory_config, context)[-1]
        return isinstance(fit(footprint, machine, memory_config, context, shortest_chunk), Shortfall)

    longest = footprint.model.config.max_context
    granted = make_plan(footprint, machine, memory_config).context
    next_step = granted - granted % SMALLEST_CONTEXT + SMALLEST_CONTEXT
    contexts = [granted, *range(next_step, longest, SMALLEST_CONTEXT), longest]
    return contexts[bisect_left(contexts, True, key=is_refused) - 1]


def max_concurrent_sequences(plan: Plan, depth: int) -> int:
    """Returns how many sequences of `depth` tokens the KV cache holds at once, up to the plan's limit."""
    tokens = pages_for(depth) * PAGE_TOKENS
    counts = range(1, plan.max_sequences + 1)
    return sum(
        kv_slabs_for(plan.footprint, plan.slab_bytes, count * tokens, count) <= plan.kv_slabs for count in counts
    )
