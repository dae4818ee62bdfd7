"""The interface through which the engine runs the routed experts, and its implementation for the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tidegate.kernels.cpu.kernels import CpuKernels
from tidegate.kernels.cpu.library import SKIPPED
from tidegate.moe.offload.host_store import ExpertStore

# This maps a layer's index, its input [T, H] and the top-k expert ids [T, K] to the experts' outputs [T, K, H].
Compute = Callable[[int, Tensor, Tensor], Tensor]


class StepRows(NamedTuple):
    """Says what a step's rows are. By default, all are real and are treated as decode rows."""

    real: int = 2**31 - 1  # Later rows only pad a graph, and their outputs are undefined.
    # The caches do not keep the experts that only these rows use.
    prompt_begin: int = 0
    prompt_end: int = 0


@dataclass(frozen=True)
class Residency:
    """Says which experts are in the device's memory, and how the experts of decode steps have been served."""

    layers: tuple[bytes, ...]  # Each MoE layer has a byte for each expert, which is 1 if it is present.
    nbytes: int
    host_bytes: int
    disk_bytes: int  # These experts are neither on the device nor in host memory.
    hits: int = 0
    fetches: int = 0
    on_cpu: int = 0

    @classmethod
    def of(cls, store: ExpertStore, is_present: NDArray[np.bool_], *counters: int) -> "Residency":
        def size(is_counted: NDArray[np.bool_]) -> int:
            counts = is_counted.sum(1).tolist()
            return sum(counts[layer] * layout.nbytes for layer, layout in store.layouts.items())

        layers, is_on_host = tuple(is_present[layer].tobytes() for layer in store.layouts), store.host != 0
        return cls(layers, size(is_present), size(is_on_host), size(~is_present & ~is_on_host), *counters)


class RoutedExperts(Protocol):
    """A token-expert assignment with a negative id is skipped at no cost, and its output is zero."""

    def sync_with_pool(self) -> None:
        """Moves experts out of the slabs that KV pages or the workspace have taken. Call it before writing there."""

    def begin_step(self, rows: StepRows) -> None:
        """Describes the rows of the following steps."""

    def on_demand(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        """Returns the experts' outputs. It never waits for the device, so a graph can capture it."""

    def for_prefill(self, rows: int) -> Compute:
        """Returns the function that runs the experts of one step without a graph. It may use the workspace."""

    def warm_up(self) -> None:
        """Compiles the kernels that only a long prompt launches. Call it between steps."""

    def reload_cache(self) -> None:
        """Copies the cached experts into the pool again, after sleep has lost its contents."""

    def check(self) -> None:
        """Raises if a finished step's results cannot be trusted."""

    def residency(self, may_lag: bool = False) -> Residency:
        """With `may_lag`, it does not wait for the queued steps, and may describe the time of the previous call."""


class CpuExperts:
    """Computes every expert on the CPU, and reads those that host memory lacks from the model's files."""

    def __init__(self, ops: CpuKernels, store: ExpertStore) -> None:
        self._ops, self._store = ops, store
        # Negative ids are clamped to -1, and so select the extra last column.
        self._addresses = torch.from_numpy(np.pad(store.resident, [(0, 0), (0, 1)], constant_values=SKIPPED))

    def sync_with_pool(self) -> None:
        pass

    def begin_step(self, rows: StepRows) -> None:
        pass

    def on_demand(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        return self._compute(layer, x, ids, is_prefill=False)

    def for_prefill(self, rows: int) -> Compute:
        return partial(self._compute, is_prefill=True)

    def _compute(self, layer: int, x: Tensor, ids: Tensor, is_prefill: bool) -> Tensor:
        if cache := self._store.host_cache:
            addresses = torch.empty(ids.shape, dtype=torch.int64)
            self._ops.library.locate(cache, layer * self._store.host.shape[1], ids, is_prefill, addresses)
        else:
            addresses = self._addresses[layer][ids.clamp(min=-1)]
        return self._ops.routed_ffn(x, self._store.layouts[layer], addresses)

    def warm_up(self) -> None:
        pass

    def reload_cache(self) -> None:
        pass

    def check(self) -> None:
        pass

    def residency(self, may_lag: bool = False) -> Residency:
        return Residency.of(self._store, (self._store.resident | self._store.host) != 0)
