"""Describes a memory plan in the lines that `serve` and `plan` print."""

from dataclasses import replace

from tidegate.planning.estimate import bytes_on_disk
from tidegate.planning.footprint import pages_for
from tidegate.planning.plan import TORCH_RESERVE, Plan
from tidegate.units import GIB, MIB


def describe(plan: Plan, device_name: str) -> list[str]:
    footprint = plan.footprint
    rows = {
        "device": device_name,
        "weights": f"{_gib(footprint.non_expert_bytes)} of non-expert weights, always in {_device_memory(plan)}",
        "experts": f"{_gib(footprint.expert_bytes)}: {_expert_placement(plan)}",
        "pool": _pool(plan),
        "context": _context(plan),
        "batch": f"up to {plan.max_sequences} requests at once, as far as the KV cache holds them (--max-sequences)",
    }
    if footprint.state_bytes:
        rows["state"] = (
            f"{footprint.state_bytes / MIB:,.0f} MiB of recurrent state in the pool, for each running request and each "
            "snapshot in the prompt cache"
        )
    if drafter := footprint.model.drafter:
        rows["drafter"] = f"{_gib(footprint.drafter_bytes)} in {drafter.fc.format.name}, counted under weights"
    if skipped := footprint.model.skipped:
        rows["skipped"] = f"{' and '.join(skipped)} in the checkpoint, which tidegate does not use"
    if plan.unconverted:
        saved_bytes = replace(footprint, model=plan.unconverted).expert_bytes - footprint.expert_bytes
        rows["quantize"] = (
            f"BF16 experts are converted to Q8_0 on loading, which saves {_gib(saved_bytes)} and keeps them off the "
            "disk; --no-eight-bit keeps them as stored"
        )
    if plan.file_bytes:
        rows["disk"] = _disk_reads(plan)
    if plan.host_kv_slabs:
        rows["cache"] = f"{_gib(plan.host_kv_slabs * plan.slab_bytes)} of RAM for the prompt cache (--cache-ram)"
    rows["total"] = _total(plan)
    return [f"{label:<8} {text}" for label, text in rows.items()]


def _device_memory(plan: Plan) -> str:
    if plan.machine.gpu_bytes is None:
        return "RAM"
    return "unified memory" if plan.machine.is_unified else "VRAM"


def _expert_placement(plan: Plan) -> str:
    if not plan.streams_experts:
        return f"all resident in {_device_memory(plan)}"
    if plan.machine.gpu_bytes is None:
        return f"{_gib(plan.host_store_bytes)} cached in RAM"
    return f"{plan.gpu_share:.0%} on the GPU, {_gib(plan.host_store_bytes)} in pinned RAM"


def _pool(plan: Plan) -> str:
    text = f"{_gib(plan.pool_bytes)} of {_device_memory(plan)} for the KV cache and compute buffers"
    if plan.streams_experts and plan.machine.gpu_bytes is not None:
        text += "; what they leave free caches experts"
    return text


def _context(plan: Plan) -> str:
    kv_bytes = pages_for(plan.context) * plan.footprint.global_page_bytes
    return (
        f"{plan.context:,} tokens, {_gib(kv_bytes)} of {plan.footprint.kv_type.value} KV cache when full; "
        f"prefill in chunks of {plan.chunk_tokens:,} tokens"
    )


def _disk_reads(plan: Plan) -> str:
    config, disk_bytes = plan.footprint.model.config, bytes_on_disk(plan)
    return (
        f"{_gib(disk_bytes)} of experts are read as needed: about that much for each chunk of a long prompt, "
        f"and {disk_bytes * config.top_k / config.experts / 1e6:,.0f} MB per generated token if routing is random"
    )


def _total(plan: Plan) -> str:
    if plan.machine.has_one_memory:
        return f"{_gib(plan.host_bytes)} of {_device_memory(plan)}"
    reserve = f"{TORCH_RESERVE // MIB} MiB for kernels and graphs"
    return f"{_gib(plan.host_bytes)} of RAM; {_gib(plan.device_bytes)} of VRAM, including {reserve}"


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.1f} GiB"
