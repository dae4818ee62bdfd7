"""The memory plan, which says what goes where, and the inputs from which `planner.py` makes it."""

from dataclasses import dataclass

from tidegate.checkpoint.stored import StoredModel
from tidegate.kernels.layout import MAX_DECODE_GRAPH_ROWS, MAX_GRAPH_ROWS
from tidegate.planning.footprint import Footprint
from tidegate.planning.slabs import MAX_PROMPT_SNAPSHOTS
from tidegate.units import GIB, MIB

TORCH_RESERVE = 640 * MIB  # VRAM outside the pool, for kernel code, CUDA graphs, page tables and sampling
BASE_SEQUENCES = 32  # The reserves cover the logits and tables of this many, and the default is never fewer.
PROGRAM_BYTES = 2 * GIB  # RAM that the server and engine processes use for themselves
HOST_RESERVE = PROGRAM_BYTES + GIB  # The extra GiB is left for the operating system.
WAKE_UP_RESERVE = GIB  # RAM through which the weights pass on their way back to the device, after sleep
AMPLE_HOST_BYTES = 2**50  # Plan with this much RAM to see what the GPU alone allows.
# Prefill streams offloaded experts in groups. The ring buffer in VRAM and the staging buffer in RAM hold this many.
RING_GROUPS, STAGING_GROUPS = 4, 2


@dataclass(frozen=True)
class Machine:
    """The memory that tidegate may use. `gpu_bytes` is None when it runs on the CPU."""

    host_bytes: int
    gpu_bytes: int | None
    is_unified: bool = False  # The GPU uses the host's RAM, so there is one budget and one copy of each weight.
    is_amd: bool = False  # `rocm_limits.py` says what such a GPU cannot run.

    @property
    def has_one_memory(self) -> bool:
        """Whether there is no separate VRAM, as on the CPU or with unified memory."""
        return self.gpu_bytes is None or self.is_unified

    @property
    def max_graph_rows(self) -> int:
        """On the CPU, a larger step computes for so long that a graph would save nothing."""
        return MAX_DECODE_GRAPH_ROWS if self.gpu_bytes is None else MAX_GRAPH_ROWS


@dataclass(frozen=True)
class MemoryConfig:
    """The user's settings that affect the plan. The planner chooses any that are None."""

    context: int | None
    max_sequences: int | None
    expert_cache_percent: float = 100.0
    host_kv_bytes: int | None = None
    host_reserve: int = HOST_RESERVE
    may_convert_weights: bool = True  # The plan may convert a drafter, or BF16 experts, to 8 bits.


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    machine: Machine
    context: int
    chunk_tokens: int
    max_sequences: int
    resident_experts: int  # This many experts of each layer stay on the device, and have no copy in RAM.
    cache_limit: int  # The GPU caches at most this many of the other experts, per layer on average.
    slab_bytes: int
    kv_slabs: int  # The pool's first slabs may hold KV pages. Any slab that is idle caches experts.
    workspace_slabs: int  # The pool's last slabs may hold the activations of a prefill chunk.
    ring_group_bytes: int  # Prefill copies offloaded experts to the GPU in groups of this size.
    disk_experts: int = 0  # About this many experts of each layer do not fit in RAM, which then caches the files.
    host_kv_slabs: int = 0  # This much pinned RAM holds the KV pages that are evicted from VRAM.
    unconverted: StoredModel | None = None  # This is the model as stored, if the plan converts its experts to 8 bits.

    @property
    def streams_experts(self) -> bool:
        """Whether any experts are offloaded, and so must be brought to the device when they are needed."""
        return self.resident_experts < self.footprint.model.config.experts

    @property
    def max_step_snapshots(self) -> int:
        """A step of a hybrid model writes at most this many snapshots of recurrent states."""
        return self.max_sequences + MAX_PROMPT_SNAPSHOTS

    @property
    def pool_bytes(self) -> int:
        return (self.kv_slabs + self.workspace_slabs) * self.slab_bytes

    @property
    def graph_workspace_bytes(self) -> int:
        """The size of the graphs' workspace, which follows the pool. A larger step extends it into the pool's slabs."""
        return self.footprint.workspace_bytes(self.machine.max_graph_rows)

    def borrowed_workspace_bytes(self, rows: int) -> int:
        """Returns how much of the pool a step without a graph takes, for its activations and the ring buffer."""
        activations = max(self.footprint.workspace_bytes(rows) - self.graph_workspace_bytes, 0)
        return activations + RING_GROUPS * self.ring_group_bytes

    @property
    def batch_bytes(self) -> int:
        """The size of the logits, sampling state, page tables and kept inputs that the reserves do not cover."""
        sequences = max(self.max_sequences - BASE_SEQUENCES, 0)
        return sequences * self.footprint.sequence_bytes(self.context) + self.footprint.kept_inputs_bytes

    @property
    def resident_bytes(self) -> int:
        return self.resident_experts * self.footprint.expert_bytes_across_layers

    def host_experts(self, size: int) -> int:
        """Returns the slots in RAM for each layer whose experts have this size. Together they hold a whole layer."""
        offloaded = self.footprint.model.config.experts - self.resident_experts
        return max(offloaded - self.disk_experts, -(-offloaded // self.footprint.expert_sizes[size]))

    @property
    def host_store_bytes(self) -> int:
        return sum(self.host_experts(size) * size * layers for size, layers in self.footprint.expert_sizes.items())

    @property
    def file_bytes(self) -> int:
        """The size of the experts that are neither resident nor in RAM, and so are read from disk."""
        return self.footprint.expert_bytes - self.resident_bytes - self.host_store_bytes

    @property
    def staging_bytes(self) -> int:
        """The size of the pinned buffer through which prefill copies experts from disk to the GPU."""
        return STAGING_GROUPS * self.ring_group_bytes if self.disk_experts else 0

    @property
    def device_bytes(self) -> int:
        """The total use of the device's memory, including a GPU's reserve."""
        reserved = 0 if self.machine.gpu_bytes is None else TORCH_RESERVE + self.graph_workspace_bytes
        return self.footprint.non_expert_bytes + self.resident_bytes + self.pool_bytes + self.batch_bytes + reserved

    @property
    def host_bytes(self) -> int:
        """The peak use of RAM, including the processes themselves."""
        held = self.host_store_bytes + self.staging_bytes + self.host_kv_slabs * self.slab_bytes
        return PROGRAM_BYTES + held + (self.device_bytes if self.machine.has_one_memory else 0)

    @property
    def cache_bytes(self) -> int:
        """The size of the GPU's expert cache while no request is running."""
        return min(self.pool_bytes, self.cache_limit * self.footprint.expert_bytes_across_layers)

    @property
    def gpu_share(self) -> float:
        """The fraction of the experts' bytes that is on the device while no request is running."""
        if not self.streams_experts:
            return 1.0
        return min((self.resident_bytes + self.cache_bytes) / self.footprint.expert_bytes, 1)
