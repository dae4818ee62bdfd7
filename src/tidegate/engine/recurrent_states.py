"""Tells a hybrid model's recurrent layers which state each row of a step continues, and where to write it.

The kernels know a state by its row in a table. A sequence's state has the number of its slot, and the snapshots that a
step writes have the numbers after the slots.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tidegate.engine.sequence import Batch
from tidegate.kernels.delta_net import EMPTY, NOWHERE, PREVIOUS, StateLayer
from tidegate.kernels.device import Device
from tidegate.kernels.layout import MAX_DECODE_GRAPH_ROWS
from tidegate.kvcache.page_tables import PageTable
from tidegate.planning.plan import Plan

Segment = tuple[int, int, int, int]  # This has the first row, the number of rows, the source and the destination.


class GraphSegments:
    """The segments that one graph reads. There are none until the first `write`, so its capture changes no state."""

    def __init__(self, device: Device, capacity: int) -> None:
        self._device = device
        self._written: list[Segment] = []
        self.tensor = device.zeros(torch.int64, capacity, 4)

    def write(self, segments: list[Segment]) -> None:
        if segments != self._written:  # Consecutive decode steps have the same ones.
            self._written = segments
            self._device.upload(_as_array(segments, len(self.tensor)), self.tensor)


class RecurrentStates:
    def __init__(self, device: Device, plan: Plan, pool: Tensor) -> None:
        self._device, self._first_snapshot = device, plan.max_sequences
        footprint, states = plan.footprint, plan.max_sequences + plan.max_step_snapshots
        self._table = PageTable(device, states, len(footprint.state_layouts))
        self.layers: dict[int, StateLayer] = {}  # by the layer's index in the model
        for column, (index, layout) in enumerate(footprint.state_layouts.items()):
            self.layers[index] = StateLayer(pool, self._table.tensor[:, column], layout)
            if footprint.verifies_drafts:
                dtype = torch.bfloat16 if device.is_gpu else torch.float32
                kept_inputs = device.zeros(dtype, MAX_DECODE_GRAPH_ROWS, layout.input_stride)
                self.layers[index] = replace(self.layers[index], kept_inputs=kept_inputs)
        # A segment has at least one row. Each ends at a state, except for drafts, which only small steps have.
        capacity = max(states, MAX_DECODE_GRAPH_ROWS)
        self.graph_segments = cache(lambda rows: GraphSegments(device, min(rows, capacity)))
        self.accepted_segments = GraphSegments(device, MAX_DECODE_GRAPH_ROWS)

    def prepare_graph(self, batch: Batch, rows: int) -> None:
        """The rows that pad the graph lie in no segment, and so touch no state."""
        self.graph_segments(rows).write(self._prepare(batch))

    def prepare_prefill(self, batch: Batch) -> Tensor:
        segments = self._prepare(batch)
        return self._device.tensor(_as_array(segments, len(segments)))

    def prepare_accepted(self, batch: Batch, accepted: list[int]) -> None:
        """Takes the number of accepted drafts of each span in the batch that has just run."""
        segments, row = [], 0
        for span, count in zip(batch.spans, accepted, strict=True):
            row += span.count
            if count:
                segments.append((row - span.drafts, count, span.slot, span.slot))
        self.accepted_segments.write(segments)

    def _prepare(self, batch: Batch) -> list[Segment]:
        """Enters the batch's new states in the table, and returns its segments."""
        for sequence in batch.admitted:
            assert sequence.slot is not None
            self._table.write(sequence.slot, 0, sequence.kv.state_pages)
        segments: list[Segment] = []
        row, number = 0, self._first_snapshot
        for span in batch.spans:
            ends = []
            for snapshot in span.snapshots:
                self._table.write(number, 0, snapshot.state_pages)
                ends.append((snapshot.position, number))
                number += 1
            ends.append((span.end - span.drafts, span.slot))
            if span.drafts:  # They may be rejected, and a state cannot be rolled back.
                ends.append((span.end, NOWHERE))
            position, source = span.start, span.slot if span.start else EMPTY
            for end, destination in ends:
                segments.append((row, end - position, source, destination))
                row, position, source = row + end - position, end, PREVIOUS
        return segments


def _as_array(segments: list[Segment], capacity: int) -> NDArray[np.int64]:
    array = np.zeros((capacity, 4), np.int64)
    array[: len(segments)] = np.array(segments, np.int64).reshape(-1, 4)
    return array
