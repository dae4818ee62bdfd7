"""Runs the routed experts on a GPU. While it computes the cache hits, each miss crosses PCIe or runs on the CPU.

Misses are served on demand: the GPU looks each layer's experts up, and fetches the missing ones, without the host's
help. In a prompt, PCIe also prefetches some of the next layer's, while it would otherwise wait for the router. Only a
long prompt, of which the CPU could compute little, has the host stream all of them instead (`prefill_stream.py`).
"""

from functools import lru_cache, partial

import torch
from torch import Tensor

from tidegate.kernels.cuda.dispatch import Dispatched, Prefetch, dispatch, fetch
from tidegate.kernels.cuda.handoff import Handoff
from tidegate.kernels.cuda.kernels import CudaKernels, RoutedBuffers
from tidegate.kernels.cuda.matmul import GEMV_TILE, MAX_GEMV_IDS, ResidentChoices, gemm_tile, routed_tile
from tidegate.kernels.layout import MAX_DECODE_GRAPH_ROWS, MAX_GRAPH_ROWS
from tidegate.kernels.torch_gpu import Event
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
        self._prefill_flops = lru_cache(1)(partial(prefill_operations, plan.footprint))  # Every layer asks.
        self._cache = ExpertCache(ops.gpu, plan, store, pool, split)
        self._cache.resize(slabs.idle, preload=True)
        self._seen_pool_changes = slabs.changes
        self._snapshot = self._cache.snapshot()
        # A prefetch outlasts its layer's workspace, and may still be running when the next layer writes its own list.
        self._prefetch_lists = ops.gpu.zeros(torch.int64, 2, 1 + self._config.experts, 2)
        self._prefetched: Event | None = None
        self._handoff = None
        if split:
            sizes = list(store.layouts.values()), self._config.top_k
            self._handoff = Handoff(ops.gpu, split.library, self._cache.tables, *sizes, store.host_cache)

    def sync_with_pool(self) -> None:
        if self._plan.streams_experts and self._seen_pool_changes != self._slabs.changes:
            # The GPU cannot fetch from memory that is not pinned, so such experts must be copied in here.
            self._cache.resize(self._slabs.idle, preload=not self._store.is_pinned)
            self._seen_pool_changes = self._slabs.changes

    def begin_step(self, rows: StepRows) -> None:
        self._cache.set_step_rows(rows)

    def on_demand(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        outputs = self._cached(layer, x, ids) if self._plan.streams_experts else self._resident(layer, x, ids)
        return outputs.view(*ids.shape, -1)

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

    def _resident(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        ops, layout = self._ops, self._store.layouts[layer]
        if len(ids) <= GEMV_TILE and ids.numel() <= MAX_GEMV_IDS:
            buffers = ops.routed_buffers(x, layout, ids.shape[1], GEMV_TILE)
            ops.routed_ffn(layout, ResidentChoices(ids, int(self._store.resident[layer, 0]), layout.nbytes), buffers)
        else:
            work, buffers = self._dispatch(layer, x, ids)
            ops.routed_ffn(layout, work.hits, buffers)
        return buffers.outputs

    def _cached(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        ops, gpu, handoff, layout = self._ops, self._ops.gpu, self._handoff, self._store.layouts[layer]
        if handoff and self._store.host_cache:
            handoff.locate(ids, layer)
        prefetch, hits_arrived = self._prefetch_after(layer, len(x)), self._prefetched
        work, buffers = self._dispatch(layer, x, ids, handoff.capacity if handoff else 0, prefetch)
        misses = work.misses
        assert misses
        # The misses start first, so that PCIe and the CPU work while the GPU computes the hits.
        with gpu.stream("copy", after=gpu.record_event()):
            fetch(ops, misses.copies, self._cache.tables, layer)
            arrived, self._prefetched = gpu.record_event(), None
            if prefetch:
                fetch(ops, prefetch.copies, self._cache.tables, layer, is_timed=False)
                self._prefetched = gpu.record_event()
        with gpu.stream("fetched" if prefetch else "copy", after=arrived):
            ops.routed_ffn(layout, misses.fetched, buffers)
            computed = gpu.record_event()
        if handoff:
            handoff.post(misses.cpu_assignments, layout, x)
        gpu.wait_event(hits_arrived)
        ops.routed_ffn(layout, work.hits, buffers)
        if handoff:
            handoff.collect(misses.cpu_assignments, buffers.outputs)
        gpu.wait_event(computed)
        return buffers.outputs

    def _prefetch_after(self, layer: int, rows: int) -> Prefetch | None:
        """Keeps PCIe busy until the next layer's router has run. Few rows of a prompt need the last layer's experts."""
        tables, layouts = self._cache.tables.slot_tables, self._store.layouts
        if not self._split or self._store.host_cache or rows <= MAX_DECODE_GRAPH_ROWS:
            return None
        if tables.get(layer + 1) is not tables[layer] or layer + 1 == max(layouts):
            return None
        layer_flops = self._prefill_flops(rows) / len(self._config.layers)
        return Prefetch(self._prefetch_lists[layer % 2], round(1e9 * self._split.prefetch_seconds(layer_flops)))

    def _should_stream(self, rows: int) -> bool:
        """Only streaming overlaps reads from disk with PCIe, and can copy from memory that is not pinned."""
        if rows <= MAX_GRAPH_ROWS:
            return False
        if not self._split or self._store.host_cache or not self._store.is_pinned:
            return True
        footprint = self._plan.footprint
        missing_bytes = footprint.expert_bytes * (1 - self._plan.gpu_share)
        tokens_per_expert = rows * self._config.top_k / self._config.experts
        return self._split.prefers_streaming(missing_bytes, tokens_per_expert, self._prefill_flops(rows))

    def _streamed(self, stream: PrefillStream, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        work, buffers = self._dispatch(layer, x, ids)
        ranges = self._ops.gpu.download(work.ranges)
        self._ops.routed_ffn(self._store.layouts[layer], work.hits, buffers)
        stream.compute(layer, work.hits, ranges(), buffers)
        return buffers.outputs.view(*ids.shape, -1)

    def _dispatch(
        self, layer: int, x: Tensor, ids: Tensor, cpu_capacity: int | None = None, prefetch: Prefetch | None = None
    ) -> tuple[Dispatched, RoutedBuffers]:
        ops, layout = self._ops, self._store.layouts[layer]
        tile = routed_tile(ops.gpu, layout, len(x), ids.numel() / self._config.experts)
        buffers = ops.routed_buffers(x, layout, ids.shape[1], tile)
        return dispatch(ops, ids, tile, self._cache.tables, layer, buffers.outputs, cpu_capacity, prefetch), buffers
