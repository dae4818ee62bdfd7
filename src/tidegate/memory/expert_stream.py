"""Experts for a prompt. Those not on the card pass through a ring, a group at a time, while earlier groups compute.

The cache is read but left as it is: a long prompt uses every expert, and says little about which will be used next.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tidegate.kernels.device import Download
from tidegate.kernels.gpu import GpuKernels
from tidegate.kernels.gpu_device import Mark
from tidegate.kernels.products import Tiles, wide_tile
from tidegate.memory.cpu_share import CpuShare
from tidegate.memory.expert_store import ExpertStore

Integers = NDArray[np.int64]
# With this many tokens for each expert, nearly all are used, so they are sent before the router has asked for them.
BLIND_TOKENS_PER_EXPERT = 64


@dataclass
class Group:
    layer: int
    experts: Integers
    addresses: Integers  # in the ring
    arrived: Mark | None = None


class Ring:
    """Groups leave in the order in which they were queued. The link runs as far ahead as there is room."""

    def __init__(self, ops: GpuKernels, store: ExpertStore, memory: Tensor) -> None:
        """`memory` has a row for each group."""
        self._gpu, self._store, self._memory = ops.gpu, store, memory
        self._queued = 0
        self._unsent: deque[Group] = deque()
        self._vacancies = deque([self._gpu.mark()] * len(memory))  # each is passed once its row may be overwritten

    def queue(self, layer: int, experts: Integers) -> list[Group]:
        size = self._store.layouts[layer].nbytes
        per_group, groups = max(self._memory.shape[1] // size, 1), []
        for first in range(0, len(experts), per_group):
            members, start = experts[first : first + per_group], self._memory[self._queued % len(self._memory)]
            groups.append(Group(layer, members, start.data_ptr() + size * np.arange(len(members))))
            self._queued += 1
        self._unsent += groups
        return groups

    def send(self) -> None:
        while self._unsent and self._vacancies:
            group = self._unsent.popleft()
            sources, size = self._store.host[group.layer, group.experts], self._store.layouts[group.layer].nbytes
            with self._gpu.lane("link", after=self._vacancies.popleft()):
                for target, source in zip(group.addresses.tolist(), sources.tolist(), strict=True):
                    self._gpu.copy(target, source, size)
                group.arrived = self._gpu.mark()

    def release_oldest(self) -> None:
        self._vacancies.append(self._gpu.mark())
        self.send()


class ExpertStream:
    """Serves one step."""

    def __init__(
        self, ops: GpuKernels, store: ExpertStore, addresses: Integers, ring: Ring, share: CpuShare | None, pairs: int
    ) -> None:
        self._ops, self._store, self._addresses, self._ring, self._share = ops, store, addresses, ring, share
        self._bounds = torch.arange(addresses.shape[1] + 1, dtype=torch.int32, device=ops.gpu.torch_device)
        self._groups: dict[int, list[Group]] = {}
        if pairs >= BLIND_TOKENS_PER_EXPERT * addresses.shape[1]:
            self._groups = {layer: ring.queue(layer, np.flatnonzero(addresses[layer] == 0)) for layer in store.layouts}
            ring.send()

    def __call__(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        ops, gpu, layout = self._ops, self._ops.gpu, self._store.layouts[layer]
        sorted_ids, order = ids.flatten().sort(stable=True)
        pairs = order.int()
        starts = gpu.download(torch.searchsorted(sorted_ids, self._bounds))()  # of each expert's pairs
        counts, addresses = np.diff(starts), self._addresses[layer]
        on_cpu = np.empty(0, np.int64)
        if layer not in self._groups:
            missing = np.flatnonzero((counts > 0) & (addresses == 0))
            missing = missing[np.argsort(counts[missing], kind="stable")]
            on_cpu, by_link = np.split(missing, [self._share.for_prompt(counts[missing]) if self._share else 0])
            self._groups[layer] = self._ring.queue(layer, by_link[::-1])
        for_cpu = (gpu.download(x.view(torch.int16)), gpu.download(order)) if len(on_cpu) else None

        present = np.flatnonzero(addresses)
        groups = [Group(layer, present, addresses[present]), *self._groups[layer]]
        tokens = wide_tile(layout, ids.numel() / len(counts))
        tables = [cut_tiles(group, starts, tokens) for group in groups]
        uploaded = gpu.tensor(np.concatenate(tables)).split([len(table) for table in tables])
        self._ring.send()
        inner, parts = ops.routed_space(layout, ids.numel())
        for group, table in zip(groups, uploaded, strict=True):
            gpu.wait(group.arrived)
            if len(table):
                ops.routed_ffn(x, layout, Tiles(table, pairs, tokens), inner, parts)
            if group is not groups[0]:
                self._ring.release_oldest()
        if for_cpu:
            self._compute_on_cpu(layer, on_cpu, starts, ids.shape[1], *for_cpu, parts)
        return parts.view(*ids.shape, -1)

    def _compute_on_cpu(
        self, layer: int, experts: Integers, starts: Integers, top_k: int, x: Download, order: Download, parts: Tensor
    ) -> None:
        assert self._share
        layout, gpu = self._store.layouts[layer], self._ops.gpu
        pairs = np.concatenate([order()[starts[expert] : starts[expert + 1]] for expert in experts])
        addresses = np.repeat(self._store.host[layer, experts], np.diff(starts)[experts])
        rows, tokens = np.unique(pairs // top_k, return_inverse=True)
        inputs, out = torch.from_numpy(x()[rows]).view(torch.bfloat16).float(), torch.empty(len(pairs), layout.hidden)
        self._share.library.ffn(inputs, layout, torch.from_numpy(addresses), torch.from_numpy(tokens), out)
        parts[gpu.tensor(pairs)] = gpu.tensor(out.numpy()).bfloat16()


def cut_tiles(group: Group, starts: Integers, tokens: int) -> Integers:
    """The table of `Tiles` for the group's experts."""
    begins, ends = starts[group.experts], starts[group.experts + 1]
    per_expert = -(-(ends - begins) // tokens)
    owner = np.repeat(np.arange(len(begins)), per_expert)
    firsts = begins[owner] + tokens * (np.arange(len(owner)) - (np.cumsum(per_expert) - per_expert)[owner])
    return np.stack([group.addresses[owner], firsts | np.minimum(ends[owner] - firsts, tokens) << 32], axis=1)
