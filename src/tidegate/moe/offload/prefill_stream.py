"""Streams all the experts that VRAM lacks through a ring buffer, for a long prompt, while earlier ones are computed.

The expert caches are read but not changed, because a long prompt uses every expert, and says little about which will
be used next.
"""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tidegate.kernels.cpu.library import CpuLibrary
from tidegate.kernels.cuda.kernels import CudaKernels, RoutedBuffers
from tidegate.kernels.cuda.matmul import Tiles
from tidegate.kernels.torch_gpu import Event
from tidegate.moe.offload.host_store import ExpertStore
from tidegate.planning.plan import STAGING_GROUPS

Integers = NDArray[np.int64]


@dataclass
class ExpertGroup:
    """As many of one layer's experts as fit in a row of the ring buffer."""

    layer: int
    experts: Integers
    addresses: Integers  # These lie in the ring buffer.
    arrived: Event | None = None  # This is recorded after the group's copies, once they are queued.


class StagingBuffer:
    """Pinned memory for disk-backed experts. One row is read from the file while another is copied to the GPU."""

    def __init__(self, library: CpuLibrary, store: ExpertStore) -> None:
        self._library, self._store = library, store
        self._rows = deque(store.staging.view(STAGING_GROUPS, -1))
        self._recent_groups: deque[ExpertGroup] = deque(maxlen=STAGING_GROUPS)

    def read(self, group: ExpertGroup, experts: Integers) -> Integers:
        """Reads these experts from the file. Returns their addresses, which are valid until the group has arrived."""
        assert self._store.host_cache
        if len(self._recent_groups) == STAGING_GROUPS and (oldest_copied := self._recent_groups[0].arrived):
            oldest_copied.synchronize()
        self._recent_groups.append(group)
        self._rows.rotate()
        addresses = self._rows[0].data_ptr() + self._store.layouts[group.layer].nbytes * torch.arange(len(experts))
        first = group.layer * self._store.host.shape[1]
        self._library.read(self._store.host_cache, first, torch.from_numpy(experts), addresses)
        return addresses.numpy()


class RingBuffer:
    """Copies groups to VRAM in the order in which they were queued, as far ahead as there are free rows."""

    def __init__(self, ops: CudaKernels, store: ExpertStore, memory: Tensor, staging: StagingBuffer | None) -> None:
        """`memory` has a row for each group."""
        self._gpu, self._store, self._memory, self._staging = ops.gpu, store, memory, staging
        self._queued = 0
        self._unsent: deque[ExpertGroup] = deque()
        # Each event completes when the GPU has finished with a row, which may then be overwritten.
        self._row_free_events = deque([self._gpu.record_event()] * len(memory))

    def queue(self, layer: int, experts: Integers) -> list[ExpertGroup]:
        """Divides the experts into groups, and assigns each its row. Nothing is copied until `send`."""
        size = self._store.layouts[layer].nbytes
        per_group, groups = self._memory.shape[1] // size, []
        for first in range(0, len(experts), per_group):
            members, start = experts[first : first + per_group], self._memory[self._queued % len(self._memory)]
            groups.append(ExpertGroup(layer, members, start.data_ptr() + size * np.arange(len(members))))
            self._queued += 1
        self._unsent += groups
        return groups

    def send(self) -> None:
        """Starts the copies of as many queued groups as there are free rows."""
        while self._unsent and self._row_free_events:
            group = self._unsent.popleft()
            sources, size = self._store.host[group.layer, group.experts], self._store.layouts[group.layer].nbytes
            if self._staging and not sources.all():
                sources[sources == 0] = self._staging.read(group, group.experts[sources == 0])
            with self._gpu.stream("copy", after=self._row_free_events.popleft()):
                for target, source in zip(group.addresses.tolist(), sources.tolist(), strict=True):
                    self._gpu.copy(target, source, size)
                group.arrived = self._gpu.record_event()

    def release_oldest(self) -> None:
        """Frees the oldest group's row. Call it once the kernels that read the group have been launched."""
        self._row_free_events.append(self._gpu.record_event())
        self.send()


class PrefillStream:
    """Computes the cache misses of one prefill step, layer by layer. `is_missing` is [layers, experts]."""

    def __init__(self, ops: CudaKernels, store: ExpertStore, is_missing: NDArray[np.bool_], ring: RingBuffer) -> None:
        self._ops, self._store, self._ring = ops, store, ring
        # Few rows need the last layer's experts, so those wait for the router.
        *layers, self._last_layer = store.layouts
        self._is_missing_in_last = is_missing[self._last_layer]
        self._groups = {layer: ring.queue(layer, np.flatnonzero(is_missing[layer])) for layer in layers}
        ring.send()

    def compute(self, layer: int, hits: Tiles, ranges: NDArray[np.int32], buffers: RoutedBuffers) -> None:
        """Writes the outputs of the token-expert assignments that `hits` leaves out. `ranges` is from `dispatch`."""
        if layer == self._last_layer:
            self._groups[layer] = self._ring.queue(layer, np.flatnonzero(self._is_missing_in_last & (ranges[:, 1] > 0)))
            self._ring.send()
        gpu, groups = self._ops.gpu, self._groups[layer]
        if not groups:
            return
        tables = [cut_tiles(group, ranges, hits.tokens) for group in groups]
        uploaded = gpu.tensor(np.concatenate(tables)).split([len(table) for table in tables])
        for group, table in zip(groups, uploaded, strict=True):
            gpu.wait_event(group.arrived)
            if len(table):
                self._ops.routed_ffn(self._store.layouts[layer], replace(hits, table=table), buffers)
            self._ring.release_oldest()


def cut_tiles(group: ExpertGroup, ranges: NDArray[np.int32], tokens: int) -> Integers:
    """Cuts each expert's assignments into tiles of at most `tokens`, and returns the table for `Tiles`."""
    begins, lengths = ranges[group.experts].astype(np.int64).T
    ends, tile_counts = begins + lengths, -(-lengths // tokens)
    expert_of_tile = np.repeat(np.arange(len(begins)), tile_counts)
    first_tile = np.cumsum(tile_counts) - tile_counts
    firsts = begins[expert_of_tile] + tokens * (np.arange(len(expert_of_tile)) - first_tile[expert_of_tile])
    counts = np.minimum(ends[expert_of_tile] - firsts, tokens)
    # A tile is its expert's address, followed by its first assignment and its count as two 32-bit integers.
    return np.stack([group.addresses[expert_of_tile], firsts | counts << 32], axis=1)
