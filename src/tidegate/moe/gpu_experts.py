"""Runs the routed experts on a GPU. While it computes the cache hits, each miss crosses PCIe or runs on the CPU.

Misses are served on demand: the GPU looks each layer's experts up, and fetches the missing ones, without the host's
help. Only a long prompt, which uses nearly all of them, has the host stream them ahead instead (`prefill_stream.py`).
"""

from functools import partial

import torch
from torch import Tensor

from tidegate.kernels.cuda.dispatch import Dispatched, dispatch, fetch
from tidegate.kernels.cuda.handoff import Handoff
from tidegate.kernels.cuda.kernels import CudaKernels, RoutedBuffers
from tidegate.kernels.cuda.matmul import gemm_tile, routed_tile
from tidegate.kernels.layout import MAX_GRAPH_ROWS, MAX_ON_DEMAND_ROWS
from tidegate.memory.pool import SlabPool
from tidegate.moe.experts import Compute, Residency, StepRows
from tidegate.moe.offload.cpu_split import CpuSplit
from tidegate.moe.offload.gpu_cache import ExpertCache
from tidegate.moe.offload.host_store import ExpertStore
from tidegate.moe.offload.prefill_stream import PrefillStream, RingBuffer, StagingBuffer
from tidegate.planning.plan import RING_GROUPS, Plan
from tidegate.planning.roofline import prefill_operations

WARM_UP_BYTES = 2**21  # This is room for one token's outputs, and for the tables of its dispatch.


class GpuExperts:
    """Implements `RoutedExperts`. Without a `CpuSplit`, every miss is fetched over PCIe."""

    def __init__(
        self, ops: CudaKernels, plan: Plan, store: ExpertStore, slabs: SlabPool, pool: Tensor, split: CpuSplit | None
    ) -> None:
        self._ops, self._plan, self._store, self._slabs, self._split = ops, plan, store, slabs, split
        self._config = plan.footprint.model.config
        self._cache = ExpertCache(ops.gpu, plan, store, pool, split)
        self._cache.resize(slabs.idle, preload=True)
        self._seen_pool_changes = slabs.changes
        self._snapshot = self._cache.snapshot()
        self._handoff = None
        if split:
            sizes = list(store.layouts.values()), self._config.top_k, MAX_ON_DEMAND_ROWS
            self._handoff = Handoff(ops.gpu, split.library, self._cache.tables, *sizes, store.host_cache)

    def sync_with_pool(self) -> None:
        if self._plan.streams_experts and self._seen_pool_changes != self._slabs.changes:
            # The GPU cannot fetch from memory that is not pinned, so such experts must be copied in here.
            self._cache.resize(self._slabs.idle, preload=not self._store.is_pinned)
            self._seen_pool_changes = self._slabs.changes

    def begin_step(self, rows: StepRows) -> None:
        self._cache.set_step_rows(rows)

    def on_demand(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        ops, gpu, handoff, layout = self._ops, self._ops.gpu, self._handoff, self._store.layouts[layer]
        if handoff and self._store.host_cache:
            handoff.locate(ids, layer)
        cpu_capacity = (handoff.capacity if handoff else 0) if self._plan.streams_experts else None
        work, buffers = self._dispatch(layer, x, ids, cpu_capacity)
        if (misses := work.misses) is None:
            ops.routed_ffn(layout, work.hits, buffers)
            return buffers.outputs.view(*ids.shape, -1)
        # The misses start first, so that PCIe and the CPU work while the GPU computes the hits.
        with gpu.stream("copy", after=gpu.record_event()):
            fetch(ops, misses, self._cache.tables, layer)
            if has_two_parts := len(misses.parts) == 2:
                first_part_arrived = gpu.record_event()
                fetch(ops, misses, self._cache.tables, layer, part=1)
            ops.routed_ffn(layout, misses.parts[-1], buffers)
            fetched = gpu.record_event()
        if handoff:
            handoff.post(misses.cpu_assignments, layout, x)
        ops.routed_ffn(layout, work.hits, buffers)
        if has_two_parts:
            gpu.wait_event(first_part_arrived)
            ops.routed_ffn(layout, misses.parts[0], buffers)
        if handoff:
            handoff.collect(misses.cpu_assignments, buffers.outputs)
        gpu.wait_event(fetched)
        return buffers.outputs.view(*ids.shape, -1)

    def for_prefill(self, rows: int) -> Compute:
        if not self._plan.streams_experts or not self._should_stream(rows):
            return self.on_demand
        memory = self._ops.workspace.take(torch.uint8, RING_GROUPS, self._plan.ring_group_bytes)
        # This also waits for the queued steps, so that none of them changes the host cache during the prefill.
        is_missing = self._cache.addresses() == 0
        staging = None
        if self._split and self._store.host_cache:
            staging = StagingBuffer(self._split.library, self._store)
        ring = RingBuffer(self._ops, self._store, memory, staging)
        return partial(self._streamed, PrefillStream(self._ops, self._store, is_missing, ring))

    def warm_up(self) -> None:
        """A streamed prompt has a dispatch kernel of its own. Running such a prompt would take seconds."""
        if not self._plan.streams_experts:
            return
        ops, top_k = self._ops, self._config.top_k
        ops.workspace.move_to(ops.gpu.empty(torch.uint8, WARM_UP_BYTES))
        skipped = ops.gpu.zeros(torch.int32, 1, top_k).fill_(-1)
        for layer, layout in self._store.layouts.items():
            with ops.workspace.scope():
                tile = gemm_tile(ops.gpu, layout.gate, layout.up, layout.down)
                dispatch(ops, skipped, tile, self._cache.tables, layer, ops.activations(top_k, layout.hidden))

    def reload_cache(self) -> None:
        self._cache.reload()

    def check(self) -> None:
        if self._handoff:
            self._handoff.check()

    def residency(self, may_lag: bool = False) -> Residency:
        previous, self._snapshot = self._snapshot, self._cache.snapshot()
        addresses, counters = (previous if may_lag else self._snapshot)()
        counts = (int(counters[name]) for name in ("hits", "fetches", "on_cpu"))
        return Residency.of(self._store, addresses != 0, *counts)

    def _should_stream(self, rows: int) -> bool:
        """Only streaming overlaps reads from disk with PCIe, and can copy from memory that is not pinned."""
        if rows <= MAX_GRAPH_ROWS:
            return False
        if rows > MAX_ON_DEMAND_ROWS or not self._split or self._store.host_cache or not self._store.is_pinned:
            return True
        footprint = self._plan.footprint
        missing_bytes = footprint.expert_bytes * (1 - self._plan.gpu_share)
        tokens_per_expert = rows * self._config.top_k / self._config.experts
        return self._split.prefers_streaming(missing_bytes, tokens_per_expert, prefill_operations(footprint, rows))

    def _streamed(self, stream: PrefillStream, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        work, buffers = self._dispatch(layer, x, ids, cpu_capacity=None)
        ranges = self._ops.gpu.download(work.ranges)
        self._ops.routed_ffn(self._store.layouts[layer], work.hits, buffers)
        stream.compute(layer, work.hits, ranges(), buffers)
        return buffers.outputs.view(*ids.shape, -1)

    def _dispatch(
        self, layer: int, x: Tensor, ids: Tensor, cpu_capacity: int | None
    ) -> tuple[Dispatched, RoutedBuffers]:
        ops, layout = self._ops, self._store.layouts[layer]
        tile = routed_tile(ops.gpu, layout, len(x), ids.numel() / self._config.experts)
        buffers = ops.routed_buffers(x, layout, ids.shape[1], tile)
        return dispatch(ops, ids, tile, self._cache.tables, layer, buffers.outputs, cpu_capacity), buffers
