"""The routed experts on a GPU. A miss takes the link or the CPU, while the GPU computes the hits."""

from functools import partial

import torch
from torch import Tensor

from tidegate.kernels.dispatch import dispatch, group
from tidegate.kernels.gpu import GpuKernels
from tidegate.kernels.handoff import Handoff
from tidegate.kernels.link import Link
from tidegate.memory.cpu_share import CpuShare
from tidegate.memory.expert_cache import ExpertCache
from tidegate.memory.expert_store import ExpertStore
from tidegate.memory.expert_stream import ExpertStream, Ring, Staging
from tidegate.memory.experts import Compute, Residency
from tidegate.memory.plan import RING_GROUPS, Plan
from tidegate.memory.slabs import Slabs


class GpuExperts:
    def __init__(
        self, ops: GpuKernels, plan: Plan, store: ExpertStore, slabs: Slabs, pool: Tensor, share: CpuShare | None
    ) -> None:
        self._ops, self._plan, self._store, self._slabs, self._share = ops, plan, store, slabs, share
        self._config = plan.footprint.model.config
        self._cache = ExpertCache(ops.gpu, plan, store, pool)
        self._cache.occupy(slabs.idle, prime=True)
        self._settled_at = slabs.changes
        self._link, self._handoff = Link(ops.gpu), None
        if share:
            layouts = list(store.layouts.values())
            self._handoff = Handoff(ops.gpu, share.library, layouts, self._config.top_k, store.host_cache)
            self._cache.set_cpu_share(share.value)

    def settle(self) -> None:
        if self._plan.streams_experts and self._settled_at != self._slabs.changes:
            self._cache.occupy(self._slabs.idle, prime=not self._store.is_pinned)  # no step can fetch unpinned ones
            self._settled_at = self._slabs.changes
        if self._share and self._share.review(self._link.take_rate):
            self._cache.set_cpu_share(self._share.value)

    def for_few_rows(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        ops, gpu, cache, layout = self._ops, self._ops.gpu, self._cache, self._store.layouts[layer]
        inner, parts = ops.routed_space(layout, ids.numel())
        first_place = layer * self._config.experts
        if self._handoff and self._store.host_cache:
            self._handoff.locate(ids, first_place, cache.places)
        hits, misses = dispatch(ops, ids, first_place, cache.places, cache.state, cache.tables.get(layer), parts)
        if misses:
            with gpu.lane("link", after=gpu.mark()):
                self._link.fetch(misses, layout.nbytes)
                ops.routed_ffn(x, layout, misses.tiles, inner, parts)
                fetched = gpu.mark()
            if self._handoff:
                self._handoff.post(misses.handed, layout, x)
        ops.routed_ffn(x, layout, hits, inner, parts)
        if misses:
            if self._handoff:
                self._handoff.collect(misses.handed, parts)
            gpu.wait(fetched)
        return parts.view(*ids.shape, -1)

    def for_prompt(self, rows: int) -> Compute:
        stream = None
        if self._plan.streams_experts:
            memory = self._ops.workspace.take(torch.uint8, RING_GROUPS, self._plan.ring_group_bytes)
            absent = self._cache.addresses() == 0  # which also waits until no step can change the host's cache
            staging = Staging(self._share.library, self._store) if self._share and self._store.host_cache else None
            ring = Ring(self._ops, self._store, memory, staging)
            stream = ExpertStream(self._ops, self._store, absent, ring, self._share, rows * self._config.top_k)
        return partial(self._for_many_rows, stream)

    def _for_many_rows(self, stream: ExpertStream | None, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        ops, layout = self._ops, self._store.layouts[layer]
        inner, parts = ops.routed_space(layout, ids.numel())
        present, starts = group(ops, ids, layout, self._cache.places_by_layer[layer], parts)
        pending = ops.gpu.download(starts) if stream else None
        ops.routed_ffn(x, layout, present, inner, parts)
        if stream and pending:
            stream.compute(layer, x, present, pending, inner, parts)
        return parts.view(*ids.shape, -1)

    def check(self) -> None:
        if self._handoff:
            self._handoff.check()

    def residency(self) -> Residency:
        counters = self._cache.counters()
        counts = (int(counters[name]) for name in ("hits", "fetches", "on_cpu"))
        return Residency.of(self._store, self._cache.addresses() != 0, *counts)
