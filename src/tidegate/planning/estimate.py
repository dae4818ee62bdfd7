"""Estimates a plan's decode speed. Unlike `roofline.py`, it counts latency, cache misses and disk reads.

The constants are fitted to decode speeds measured on an H100. docs/hardware.md shows how near they come.
"""

from dataclasses import dataclass

from tidegate.checkpoint.transforms.shard import ParallelConfig
from tidegate.planning.footprint import pages_for
from tidegate.planning.plan import Plan
from tidegate.planning.roofline import ONE_GPU, Speeds, collectives_per_step, decode_bytes, expert_bytes_read

VRAM_EFFICIENCY, PCIE_EFFICIENCY = 0.9, 0.8  # Kernels reach these fractions of the nominal bandwidth.
LAYER_SECONDS = 30e-6  # A layer's small kernels take this long, whatever the bandwidth.
OFFLOAD_SECONDS = 20e-6  # An expert cache adds this to each layer, even without misses.
LOCALITY = 5  # Tokens reuse recent experts, so a cache of a fifth of them misses 40% of the time, not 80%.
CPU_BESIDE_GPU, CPU_ALONE = 30e9, 85e9  # The CPU multiplies this many bytes of weights per second.
PAGE_CACHE = 6.6e9  # Reading through the page cache is limited to this many bytes per second, on any disk.
# These two are assumed: the machine that was measured has RAM bandwidth to spare, and one GPU.
RAM_EFFICIENCY = 0.6
COLLECTIVE_SECONDS = 10e-6


@dataclass(frozen=True)
class Estimate:
    seconds: dict[str, float]  # This splits the time of one token by what it is spent on.

    @property
    def tokens_per_s(self) -> float:
        return 1 / sum(self.seconds.values())


def estimate_decode(plan: Plan, speeds: Speeds, depth: int, split: ParallelConfig = ONE_GPU) -> Estimate:
    """Estimates one stream that has `depth` tokens of context, without drafting."""
    footprint, ram = plan.footprint, RAM_EFFICIENCY * speeds.host_memory
    all_bytes, expert_bytes = decode_bytes(footprint, depth, split=split), expert_bytes_read(footprint, 1, split)
    if plan.machine.gpu_bytes is None:
        seconds = {"on the CPU": all_bytes / min(CPU_ALONE, ram)}
    else:
        latency = (
            len(footprint.model.layers) * LAYER_SECONDS + collectives_per_step(footprint, split) * COLLECTIVE_SECONDS
        )
        seconds = {"on the GPU": all_bytes / (VRAM_EFFICIENCY * speeds.memory) + latency}
    if plan.streams_experts and not plan.machine.has_one_memory:
        # PCIe and the CPU share the misses, and both read them from RAM.
        rate = min(PCIE_EFFICIENCY * speeds.pcie + CPU_BESIDE_GPU, ram)
        missed = expert_bytes * _miss_rate(_share_in_vram(plan, depth))
        seconds["for experts in RAM"] = missed / rate + footprint.expert_sizes.total() * OFFLOAD_SECONDS
    if on_disk := bytes_on_disk(plan):
        missed = expert_bytes * _miss_rate(1 - on_disk / footprint.expert_bytes)
        seconds["for disk reads"] = missed / min(speeds.disk, PAGE_CACHE)
    return Estimate(seconds)


def bytes_on_disk(plan: Plan) -> int:
    """Returns the size of the experts that are only on disk. In unified memory, the host store holds only copies."""
    if plan.machine.is_unified and plan.streams_experts:
        return max(plan.footprint.expert_bytes - plan.cache_bytes, 0)
    return plan.file_bytes


def _share_in_vram(plan: Plan, depth: int) -> float:
    """Returns the fraction of the experts in VRAM once a request's KV and state have taken their room."""
    request_bytes = pages_for(depth) * plan.footprint.global_page_bytes + plan.footprint.state_bytes
    cached = min(plan.cache_bytes, max(plan.pool_bytes - request_bytes, 0))
    return min((plan.resident_bytes + cached) / plan.footprint.expert_bytes, 1)


def _miss_rate(cached_share: float) -> float:
    return (1 - cached_share) / (1 + LOCALITY * cached_share)
