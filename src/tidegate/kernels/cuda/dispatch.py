"""Declares the expert cache's tables on the GPU, and launches `dispatch.cu` and `fetch.cu`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tidegate.kernels.cuda.device import Argument
from tidegate.kernels.cuda.kernels import CudaKernels
from tidegate.kernels.cuda.matmul import GEMV_TILE, Tiles

# Each of these is a struct in `cuda/csrc/moe_tables.cuh`, and is held on the GPU as int64.
EXPERT_LOCATION = np.dtype([(name, np.int64) for name in ("device", "mapped", "host", "slot", "priority")])
SLOT = np.dtype([(name, np.int64) for name in ("address", "owner")])
STEP_ROWS = np.dtype([(name, np.int64) for name in ("real", "prompt_begin", "prompt_end")])
METER = np.dtype([("bytes", "f4"), ("nanoseconds", "u4"), ("ns_per_byte", "f4"), ("startup_ns_per_byte", "f4")])
CPU_SPLIT = np.dtype([("pcie", METER), ("cpu", METER), ("token_cost", "f4"), ("fixed_share", "f4")])
COUNTERS = [(name, np.int64) for name in ("clock", "hits", "fetches", "on_cpu", "dispatch_nanoseconds")]
CACHE_STATE = np.dtype([("rows", STEP_ROWS), ("split", CPU_SPLIT), *COUNTERS])
NOTHING = -1  # This is the slot of an expert that has none, and the owner of an empty slot.
NEVER = np.iinfo(np.int64).max  # A slot has this priority while the cache does not hold it.

THREADS = 512
MAX_EXPERTS = THREADS  # A layer's experts each get a thread.


@dataclass(frozen=True)
class SlotTable:
    """These are the cache's slots for experts of one size. The one with the lowest priority is evicted first."""

    slots: Tensor
    priorities: Tensor
    expert_bytes: int


@dataclass(frozen=True)
class CacheTables:
    """These say where the experts of all layers are. An expert's index is `layer * experts + id`."""

    locations: Tensor  # [layers, experts] of EXPERT_LOCATION
    state: Tensor  # CACHE_STATE
    slot_tables: dict[int, SlotTable]  # Each layer whose experts are not all resident has one.

    @property
    def experts(self) -> int:
        return self.locations.shape[1]


@dataclass(frozen=True)
class Misses:
    fetched: Tiles  # These cover the assignments whose experts `copies` brings into VRAM.
    copies: Tensor  # List<Copy>
    cpu_assignments: Tensor  # List<CpuAssignment>


@dataclass(frozen=True)
class Prefetch:
    """Asks for slots for some of the next layer's missing experts, which must be of this layer's size."""

    copies: Tensor  # List<Copy>
    nanoseconds: int  # It gets as many experts as PCIe, at its latest speed, carries in this time.


@dataclass(frozen=True)
class Dispatched:
    hits: Tiles  # These cover the assignments whose experts are in VRAM.
    ranges: Tensor  # [experts, 2], int32: where each expert's entries of `hits.assignments` start, and their count
    misses: Misses | None


def dispatch(
    ops: CudaKernels,
    ids: Tensor,
    tile_tokens: int,
    tables: CacheTables,
    layer: int,
    expert_outputs: Tensor,
    cpu_capacity: int | None = None,
    prefetch: Prefetch | None = None,
) -> Dispatched:
    """Groups a layer's assignments by expert. Those with negative ids are left out, and their outputs are zeroed.

    With a `cpu_capacity`, which is the most assignments that the CPU may get, it also updates the cache and says how
    each miss is served. Without one, it leaves the cache as it is, and the misses to the caller.
    """
    count, experts, take = ids.numel(), tables.experts, ops.workspace.take
    ranges, assignments = (by_expert := take(torch.int32, 2 * experts + count)).split([2 * experts, count])
    tiles = take(torch.int64, 2, min(count, count // tile_tokens + experts), 2)
    misses, expert_bytes = None, 0
    cached: list[Argument] = [None] * 7
    if cpu_capacity is not None:
        table = tables.slot_tables[layer]
        lists = take(torch.int64, 1 + min(count, experts), 2), take(torch.int64, 1 + min(count, cpu_capacity), 2)
        misses, expert_bytes = Misses(Tiles(tiles[1], assignments, tile_tokens), *lists), table.expert_bytes
        prefetched = (prefetch.copies, prefetch.nanoseconds) if prefetch else (None, 0)
        cached = [table.slots, table.priorities, len(table.priorities), *lists, *prefetched]
    constants = {
        "CACHED": misses is not None,
        "THREADS": THREADS,
        "IS_FOR_GEMM": tile_tokens != GEMV_TILE,
        "EXPERTS": experts,
        "TOP_K": ids.shape[1],
        "TILE_TOKENS": tile_tokens,
        "OUTPUT_CHUNKS": expert_outputs.shape[1] * expert_outputs.itemsize // 16,
        "MOE_LAYERS": max(len(tables.slot_tables), 1),
        "EXPERT_BYTES": expert_bytes,
        "CPU_CAPACITY": cpu_capacity or 0,
    }
    clearing_blocks = min((count - 1) // (THREADS // 32), 2 * ops.gpu.multiprocessors)
    arguments = ids, count, layer * experts, tables.locations, tables.state, by_expert, tiles, expert_outputs
    ops.gpu.run_cuda("dispatch", constants, (1 + clearing_blocks, 1), THREADS, *arguments, *cached)
    return Dispatched(Tiles(tiles[0], assignments, tile_tokens), ranges.view(experts, 2), misses)


def fetch(ops: CudaKernels, copies: Tensor, tables: CacheTables, layer: int, is_timed: bool = True) -> None:
    """Copies experts into the slots that `dispatch` gave them."""
    # Eight thread blocks nearly fill PCIe 5. With more than 16, their reads only queue up and delay the mailbox and the
    # experts that are already in VRAM.
    expert_bytes = tables.slot_tables[layer].expert_bytes
    ops.gpu.run_cuda("fetch", {}, (16, 1), THREADS, copies, expert_bytes, tables.state if is_timed else None)
