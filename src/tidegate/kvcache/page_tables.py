"""The tables through which attention finds a sequence's pages. vLLM calls them block tables."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tidegate.kernels.device import Device
from tidegate.kernels.operands import KvLayer
from tidegate.planning.footprint import pages_for
from tidegate.planning.plan import Plan


class PageTable:
    """Has a row of page offsets for each sequence or state. A copy on the host lets it skip needless uploads."""

    def __init__(self, device: Device, sequences: int, pages: int) -> None:
        self._device = device
        self._host = np.zeros((sequences, pages), np.int64)
        self.tensor = device.zeros(torch.int64, sequences, pages)

    def write(self, row: int, first: int, entries: Sequence[int]) -> None:
        host_entries = self._host[row, first : first + len(entries)]
        if host_entries.tolist() != entries:
            host_entries[:] = entries
            self._device.upload(host_entries, self.tensor[row, first : first + len(entries)])


class PageTables:
    """Holds the table of each kind of page, and tells each layer where its KV lies within a page."""

    def __init__(self, device: Device, plan: Plan, pool: Tensor, sequences: int) -> None:
        self.global_table = PageTable(device, sequences, pages_for(plan.context))
        self.window_table = PageTable(device, sequences, pages_for(plan.context))
        footprint, layout = plan.footprint, plan.footprint.kv_layout
        layers: list[KvLayer] = []
        for config in footprint.kv_layers:
            table = (self.window_table if config.window else self.global_table).tensor
            layers_before = sum(layer.table is table for layer in layers)
            layers.append(KvLayer(pool, table, layers_before * layout.nbytes, layout, config.window))
        depth = len(footprint.model.layers) - len(footprint.state_layouts)
        self.layers, self.drafter_layers = layers[:depth], layers[depth:]
