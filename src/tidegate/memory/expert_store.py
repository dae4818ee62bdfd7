"""Every expert's home: fixed on the device, or in pinned host memory, from where the cache fetches it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from tidegate.checkpoint.stored import Bytes, StoredFfn
from tidegate.kernels.device import FILL_BYTES, Device, host_memory
from tidegate.memory.loader import Loader
from tidegate.memory.plan import Plan


class ExpertStore:
    """Its tables are [layers, experts], and hold 0 where an expert has no such address."""

    def __init__(self, device: Device, plan: Plan, loader: Loader) -> None:
        self._model, self._fixed_count = plan.footprint.model, plan.fixed_experts
        self.layouts = {i: layer.experts[0].layout for i, layer in enumerate(self._model.layers) if layer.experts}
        shape = len(self._model.layers), self._model.config.experts
        self.fixed = np.zeros(shape, np.int64)
        self.host = np.zeros(shape, np.int64)
        self.mapped = np.zeros(shape, np.int64)  # the host's copy, as kernels address it
        self._memory = rest = device.empty(torch.uint8, plan.fixed_bytes)
        for index, layout in self.layouts.items():
            experts, size = self._model.layers[index].experts[: self._fixed_count], layout.nbytes
            memory, rest = rest.tensor_split([len(experts) * size])
            self.fixed[index, : len(experts)] = memory.data_ptr() + size * np.arange(len(experts))
            per_batch = max(FILL_BYTES // size, 1)
            for first in range(0, len(experts), per_batch):
                batch = experts[first : first + per_batch]
                loader.fill(memory[first * size : (first + len(batch)) * size], partial(read_experts, batch))
            if plan.streams_experts:
                nbytes = (shape[1] - self._fixed_count) * size
                loader.add_job(nbytes, partial(self._pin_layer, device, index, nbytes))

    def _pin_layer(self, device: Device, index: int, nbytes: int) -> None:
        experts = self._model.layers[index].experts[self._fixed_count :]
        memory = host_memory(nbytes)
        read_experts(experts, memory.numpy())  # before pinning, which is slow on untouched pages
        offsets = self.layouts[index].nbytes * np.arange(len(experts))
        self.host[index, self._fixed_count :] = memory.data_ptr() + offsets
        self.mapped[index, self._fixed_count :] = device.pin(memory) + offsets


def read_experts(experts: Sequence[StoredFfn], target: Bytes) -> None:
    for expert, place in zip(experts, target.reshape(len(experts), -1), strict=True):
        expert.read_into(place)
