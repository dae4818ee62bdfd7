"""The expert cache: the routed experts that are kept in VRAM, in the pool's idle slabs.

An expert's priority is the count of its uses, each of which loses half of its weight in eight steps. The experts with
the lowest are evicted, in two places:
- During a step, the GPU evicts one for each miss that it fetches over PCIe. That code is in `dispatch.cu` and
  `eviction.cuh` in `kernels/cuda/csrc`, so that the step never waits for the host. The experts that a prompt fetches
  are the next to go, except those of its last tokens, so a prompt reuses a few slots and leaves the rest alone.
- Between steps, when KV pages or the prefill workspace take slabs, `ExpertCache._evict_to_fit` here evicts as many
  as no longer fit.

Eviction copies nothing back, since the `ExpertStore` has every expert in host memory or in the model's files.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tidegate.kernels.cuda.device import CudaDevice
from tidegate.kernels.cuda.dispatch import CACHE_STATE, EXPERT_LOCATION, NEVER, NOTHING, SLOT, CacheTables, SlotTable
from tidegate.moe.experts import StepRows
from tidegate.moe.offload.cpu_split import CpuSplit
from tidegate.moe.offload.host_store import ExpertStore
from tidegate.planning.plan import Plan

# These priorities are below that of any expert that has been used, so such slots are reused first.
EMPTY, PRELOADED = 0, 1  # The second is `eviction.cuh`'s EVICT_FIRST.
FIRST_TICK = 2**20  # The clock starts so late that an unused expert's count has decayed to nothing.


@dataclass(frozen=True)
class SizeClass:
    """The slots for experts of one size. A slot has a fixed address, and is usable only while its slab is idle."""

    expert_bytes: int
    layers: list[int]
    slab_of_slot: NDArray[np.int64]
    max_slots: int  # `--expert-cache-percent` may allow fewer slots than the slabs have.
    table: SlotTable

    def usable_slots(self, idle_slabs: Collection[int]) -> NDArray[np.intp]:
        """The highest come first, because KV pages take the lowest slabs."""
        return np.flatnonzero(np.isin(self.slab_of_slot, list(idle_slabs)))[::-1][: self.max_slots]


@dataclass(frozen=True)
class HostTables:
    """The host's copy of the GPU's tables for one size class. An expert's index is `layer * experts + id`."""

    locations: NDArray[np.void]  # Every expert of the model has an EXPERT_LOCATION.
    slots: NDArray[np.void]  # Each SLOT has an address, and the index of the expert that owns it.
    priorities: NDArray[np.int64]  # Each slot has a priority, which is NEVER while it is not usable.


class ExpertCache:
    """Owns the tables that say where each expert is, but no memory: it borrows the slabs that `resize` last gave it.

    The tables live on the GPU. Kernels change them during a step, and the host only between steps. A cached
    expert owns one slot. Resident experts lie outside the pool, and are never evicted.
    """

    def __init__(self, gpu: CudaDevice, plan: Plan, store: ExpertStore, pool: Tensor, split: CpuSplit | None) -> None:
        """The cache has no usable slot until the first `resize`."""
        self._gpu, self._store = gpu, store
        self._shape = store.resident.shape
        locations = np.zeros(store.resident.size, EXPERT_LOCATION)
        locations["device"], locations["slot"] = store.resident.ravel(), NOTHING
        locations["host"], locations["mapped"] = store.host.ravel(), store.mapped.ravel()
        self._step_rows = StepRows()
        self._classes = [self._size_class(plan, pool, size, slabs) for size, slabs in assign_slabs(plan).items()]
        self.tables = CacheTables(
            gpu.tensor(locations.view(np.int64).reshape(*self._shape, -1)),
            gpu.tensor(initial_state(self._step_rows, split).view(np.int64)),
            {layer: size_class.table for size_class in self._classes for layer in size_class.layers},
        )

    def addresses(self) -> NDArray[np.int64]:
        """Waits for the GPU, and returns each expert's address in VRAM, or 0, as [layers, experts].

        The addresses are valid until the next step or `resize`.
        """
        return self._download_locations()["device"].reshape(self._shape)

    def counters(self) -> np.void:
        """Waits for the GPU, and returns the CACHE_STATE, which counts the hits and misses of decode steps."""
        return self._gpu.download(self.tables.state)().view(CACHE_STATE)[0]

    def snapshot(self) -> Callable[[], tuple[NDArray[np.int64], np.void]]:
        """Queues the download of `addresses` and `counters`. Calling the result waits for it, and returns both."""
        locations, state = self._gpu.download(self.tables.locations), self._gpu.download(self.tables.state)
        shape = self._shape
        return lambda: (locations().view(EXPERT_LOCATION)["device"].reshape(shape), state().view(CACHE_STATE)[0])

    def set_step_rows(self, rows: StepRows) -> None:
        """Says what the rows of the following steps are."""
        if rows != self._step_rows:
            self._step_rows = rows
            self._gpu.upload(np.array(rows, np.int64), self.tables.state[: len(rows)])

    def resize(self, idle_slabs: Collection[int], preload: bool = False) -> None:
        """Moves the cache into these slabs. Work that is queued after this call may overwrite all the others.

        It waits for the GPU. With `preload`, it also fills the empty slots from host memory.
        """
        locations = self._download_locations()
        for size_class in self._classes:
            tables = self._download_tables(size_class, locations)
            usable = size_class.usable_slots(idle_slabs)
            self._evict_to_fit(tables, len(usable))
            self._move_into(usable, tables, size_class.expert_bytes)
            if preload:
                self._preload(size_class, tables)
            self._gpu.upload(tables.slots.view(np.int64), size_class.table.slots)
            self._gpu.upload(tables.priorities, size_class.table.priorities)
        self._gpu.upload(locations.view(np.int64), self.tables.locations.view(-1))

    def reload(self) -> None:
        """Queues a copy of each cached expert into its slot again, and evicts those that host memory does not have."""
        locations, host = self._download_locations(), self._store.host.ravel()
        for size_class in self._classes:
            tables = self._download_tables(size_class, locations)
            owners = tables.slots["owner"]
            filled = np.flatnonzero(owners != NOTHING)
            is_on_host = host[owners[filled]] != 0
            kept, lost = filled[is_on_host], filled[~is_on_host]
            locations["device"][owners[lost]], locations["slot"][owners[lost]] = 0, NOTHING
            owners[lost], tables.priorities[lost] = NOTHING, EMPTY
            self._copy_in(owners[kept], host[owners[kept]], kept, tables, size_class.expert_bytes)
            self._gpu.upload(tables.slots.view(np.int64), size_class.table.slots)
            self._gpu.upload(tables.priorities, size_class.table.priorities)
        self._gpu.upload(locations.view(np.int64), self.tables.locations.view(-1))

    def check_invariants(self, idle_slabs: Collection[int]) -> None:
        """Raises AssertionError unless experts and slots match one to one, within these slabs. It waits for the GPU."""
        locations, clock = self._download_locations(), self.counters()["clock"]
        expected = self._store.resident.ravel().copy()
        expected_slots = np.full(len(locations), NOTHING)
        for size_class in self._classes:
            tables = self._download_tables(size_class, locations)
            usable = set(size_class.usable_slots(idle_slabs))
            assert set(np.flatnonzero(tables.priorities <= clock)) == usable, "the usable slots are not the idle slabs'"
            filled = np.flatnonzero(tables.slots["owner"] != NOTHING)
            assert set(filled) == usable - set(np.flatnonzero(tables.priorities == EMPTY)), "a slot leaked"
            experts = tables.slots["owner"][filled]
            assert np.isin(experts // self._shape[1], size_class.layers).all(), "an expert is in a slot of another size"
            assert len(set(experts)) == len(experts) and not expected[experts].any(), "an expert is in VRAM twice"
            expected[experts], expected_slots[experts] = tables.slots["address"][filled], filled
        is_consistent = (locations["device"] == expected) & (locations["slot"] == expected_slots)
        assert is_consistent.all(), "an expert and its slot disagree"

    def _evict_to_fit(self, tables: HostTables, slot_count: int) -> None:
        """Evicts the experts of the lowest priority, from whichever slabs, until at most `slot_count` remain."""
        owners = tables.slots["owner"]
        filled = np.flatnonzero(owners != NOTHING)
        highest_first = filled[np.argsort(-tables.priorities[filled], kind="stable")]
        evicted = highest_first[slot_count:]
        tables.locations["device"][owners[evicted]] = 0
        tables.locations["slot"][owners[evicted]] = NOTHING
        owners[evicted] = NOTHING

    def _move_into(self, usable: NDArray[np.intp], tables: HostTables, expert_bytes: int) -> None:
        """Makes these the usable slots, and moves the experts that lie in other slots into the vacant ones."""
        owners, priorities = tables.slots["owner"], tables.priorities
        filled = np.flatnonzero(owners != NOTHING)
        sources, vacant = np.setdiff1d(filled, usable), np.setdiff1d(usable, filled)
        targets = vacant[: len(sources)]
        experts, moved_priorities = owners[sources], priorities[sources]
        owners[sources] = NOTHING
        priorities[owners == NOTHING] = NEVER
        priorities[vacant] = EMPTY
        priorities[targets] = moved_priorities
        self._copy_in(experts, tables.slots["address"][sources], targets, tables, expert_bytes)

    def _preload(self, size_class: SizeClass, tables: HostTables) -> None:
        """Fills the empty slots from host memory, taking an expert from each layer in turn."""
        candidates = np.arange(len(tables.locations)).reshape(self._shape)[size_class.layers].T.ravel()
        empty = np.flatnonzero(tables.priorities == EMPTY)
        host = self._store.host.ravel()
        is_only_on_host = (tables.locations["device"][candidates] == 0) & (host[candidates] != 0)
        experts = candidates[is_only_on_host][: len(empty)]
        targets = empty[: len(experts)]
        tables.priorities[targets] = PRELOADED
        self._copy_in(experts, host[experts], targets, tables, size_class.expert_bytes)

    def _copy_in(
        self,
        experts: NDArray[np.int64],
        source_addresses: NDArray[np.int64],
        target_slots: NDArray[np.intp],
        tables: HostTables,
        expert_bytes: int,
    ) -> None:
        addresses = tables.slots["address"][target_slots]
        for target, source in zip(addresses.tolist(), source_addresses.tolist(), strict=True):
            self._gpu.copy(target, source, expert_bytes)
        tables.slots["owner"][target_slots] = experts
        tables.locations["device"][experts] = addresses
        tables.locations["slot"][experts] = target_slots

    def _size_class(self, plan: Plan, pool: Tensor, expert_bytes: int, slabs: list[int]) -> SizeClass:
        per_slab = plan.slab_bytes // expert_bytes
        slab_of_slot = np.repeat(np.array(slabs, np.int64), per_slab)
        slots = np.zeros(len(slab_of_slot), SLOT)
        offsets_in_slab = np.arange(len(slots)) % per_slab * expert_bytes
        slots["address"] = pool.data_ptr() + slab_of_slot * plan.slab_bytes + offsets_in_slab
        slots["owner"] = NOTHING
        priorities = np.full(len(slots), NEVER)
        table = SlotTable(self._gpu.tensor(slots.view(np.int64)), self._gpu.tensor(priorities), expert_bytes)
        layers = [index for index, layout in self._store.layouts.items() if layout.nbytes == expert_bytes]
        return SizeClass(expert_bytes, layers, slab_of_slot, plan.cache_limit * len(layers), table)

    def _download_locations(self) -> NDArray[np.void]:
        return self._gpu.download(self.tables.locations.view(-1))().view(EXPERT_LOCATION)

    def _download_tables(self, size_class: SizeClass, locations: NDArray[np.void]) -> HostTables:
        table = size_class.table
        return HostTables(
            locations, self._gpu.download(table.slots)().view(SLOT), self._gpu.download(table.priorities)()
        )


def initial_state(rows: StepRows, split: CpuSplit | None) -> NDArray[np.void]:
    """Returns the CACHE_STATE before the first step. Without a `split`, the CPU's share is fixed at 0."""
    state = np.zeros(1, CACHE_STATE)
    state["rows"], state["clock"] = tuple(rows), FIRST_TICK
    if split:
        pcie, cpu = ((0, 0, 1e9 / rate, 1e9 / rate) for rate in (split.rates.pcie, split.rates.cpu))
        state["split"] = pcie, cpu, split.rates.token_cost, -1 if split.fixed_share is None else split.fixed_share
    return state


def assign_slabs(plan: Plan) -> dict[int, list[int]]:
    """Returns the slabs for each size of expert, interleaved so that any part of the pool serves all layers alike."""
    if not plan.streams_experts:
        return {}
    layer_counts = plan.footprint.expert_sizes
    slabs: dict[int, list[int]] = {size: [] for size in layer_counts}

    def slots_per_layer(size: int) -> float:
        return len(slabs[size]) * (plan.slab_bytes // size) / layer_counts[size]

    for slab in reversed(range(plan.kv_slabs + plan.workspace_slabs)):
        slabs[min(slabs, key=slots_per_layer)].insert(0, slab)
    return slabs
