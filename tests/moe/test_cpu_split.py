"""The GPU splits a layer's misses between PCIe and the CPU, and follows both as their speeds change."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.support.gpu_helpers import kernels_on
from tidegate.kernels.cuda.dispatch import CACHE_STATE, EXPERT_LOCATION, NOTHING, CacheTables, SlotTable, dispatch
from tidegate.kernels.cuda.matmul import GEMV_TILE
from tidegate.moe.experts import StepRows
from tidegate.moe.offload.cpu_split import CpuSplit, Rates, measure_rates
from tidegate.moe.offload.gpu_cache import initial_state

EXPERTS, EXPERT_BYTES, GB = 20, 50_000_000, 1e9


class Layer:
    """A layer whose experts always miss, since the cache has no slot. Expert `i` is at the host address `i + 1`."""

    def __init__(self, gpu, pcie, cpu, token_cost=0.0, fixed_share=None, unpinned=(), capacity=1000):
        self.gpu, self.ops, self.capacity = gpu, kernels_on(gpu, 2**20), capacity
        locations = np.zeros(EXPERTS, EXPERT_LOCATION)
        locations["host"] = locations["mapped"] = np.arange(EXPERTS) + 1
        locations["slot"], locations["mapped"][list(unpinned)] = NOTHING, 0
        state = initial_state(StepRows(), CpuSplit(None, Rates(pcie * GB, cpu * GB, token_cost, 0), fixed_share))
        no_slots = SlotTable(*[gpu.zeros(torch.int64, 0)] * 2, EXPERT_BYTES)
        arrays = locations.view(np.int64).reshape(1, EXPERTS, -1), state.view(np.int64)
        self.tables = CacheTables(*map(gpu.tensor, arrays), {0: no_slots})

    def on_cpu(self, tokens):
        """Takes each expert's number of tokens, and returns the experts that the CPU gets."""
        ids = self.gpu.tensor(np.repeat(np.arange(len(tokens), dtype=np.int32), tokens)[:, None])
        with self.ops.workspace.scope():
            outputs = self.ops.activations(len(ids), 8)
            misses = dispatch(self.ops, ids, GEMV_TILE, self.tables, 0, outputs, self.capacity).misses
            (count, _), *entries = misses.cpu_assignments.tolist()
        assert all(address - 1 == ids[assignment] for address, assignment in entries[:count])
        return sorted({address - 1 for address, _ in entries[:count]})

    def share_after(self, layers, pcie, cpu):
        """Plays PCIe and the CPU at these GB/s, and returns the CPU's share of the last layer."""
        for _ in range(layers):
            on_cpu = len(self.on_cpu([1] * EXPERTS))
            state = self.tables.state.cpu().numpy().view(CACHE_STATE)
            for side, experts, rate in [("pcie", EXPERTS - on_cpu, pcie), ("cpu", on_cpu, cpu)]:
                meter = state["split"][side]
                meter["bytes"], meter["nanoseconds"] = experts * EXPERT_BYTES, experts * EXPERT_BYTES / rate
            self.gpu.upload(state.view(np.int64), self.tables.state)
        return on_cpu / EXPERTS


def test_the_cpu_takes_the_experts_with_the_fewest_tokens_until_it_would_finish_last(gpu):
    tokens = [30, 1, 2, 20, 9, 40, 3, 50]
    assert Layer(gpu, pcie=40, cpu=40).on_cpu(tokens) == [1, 2, 4, 6]
    assert Layer(gpu, pcie=40, cpu=40, token_cost=0.25).on_cpu(tokens) == [1, 2, 6]
    assert Layer(gpu, pcie=40, cpu=40, capacity=5).on_cpu(tokens) == [1, 2]
    assert Layer(gpu, pcie=40, cpu=40, fixed_share=0, unpinned=[7]).on_cpu(tokens) == [7]


def test_a_lone_miss_crosses_pcie_and_so_do_the_routers_first_choices(gpu):
    on_cpu = [Layer(gpu, pcie=40, cpu=40).on_cpu([1] * misses) for misses in (1, 2, 3, 4)]
    assert on_cpu == [[], [1], [2], [2, 3]]


@pytest.mark.parametrize(("pcie", "cpu"), [(20, 40), (60, 20)])
def test_a_poor_first_reading_of_either_rate_is_corrected(gpu, pcie, cpu):
    assert Layer(gpu, pcie, cpu).share_after(8, pcie=60, cpu=40) == 0.4


def test_a_pcie_bus_that_stalled_keeps_enough_work_to_be_timed_again(gpu):
    layer = Layer(gpu, pcie=40, cpu=40)
    assert layer.share_after(4, pcie=1, cpu=40) == 0.9
    assert layer.share_after(20, pcie=40, cpu=40) == 0.5


def test_the_users_share_is_never_changed(gpu):
    assert Layer(gpu, pcie=40, cpu=40, fixed_share=0.3).share_after(4, pcie=10, cpu=40) == 0.3


def test_a_busy_cpu_is_left_alone_and_drifts_back_to_its_first_rate(gpu):
    layer, estimates = Layer(gpu, pcie=40, cpu=40), []
    for _ in range(2):
        assert layer.share_after(3, pcie=40, cpu=0.2) == 0
        estimates.append(layer.tables.state.cpu().numpy().view(CACHE_STATE)["split"]["cpu"]["ns_per_byte"].item())
    assert estimates[1] < estimates[0]


@pytest.mark.parametrize("stalled_copy", [0, 15, 29])
def test_one_stall_at_start_up_does_not_lower_the_reading_of_pcie(monkeypatch, stalled_copy):
    """The clock is simulated: an expert takes 1 ms to copy, and the CPU takes next to no time."""
    gpu, library = Mock(), Mock()

    def clock():
        return 1e-3 * gpu.copy.call_count + 1e-9 * library.ffn.call_count + 0.02 * (gpu.copy.call_count > stalled_copy)

    monkeypatch.setattr("tidegate.moe.offload.cpu_split.time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr("tidegate.moe.offload.cpu_split._measure_flops", lambda *_: 0)
    layout = SimpleNamespace(nbytes=EXPERT_BYTES, hidden=8)
    store = SimpleNamespace(layouts={0: layout}, host=np.arange(1, EXPERTS + 1)[None])
    assert measure_rates(gpu, library, store, torch.empty(1)).pcie == pytest.approx(50 * GB, rel=1e-3)


@pytest.mark.parametrize(("tflops", "expected"), [(660, [False, False, True]), (60, [False, True, True])])
def test_only_a_long_prompt_streams_every_expert(tflops, expected):
    """The first case is Laguna's on an H100 with 32 GiB. A slower GPU sets the pace sooner, and then hides PCIe."""
    split = CpuSplit(None, Rates(49 * GB, 86 * GB, token_cost=0.12, gpu_flops=tflops * 1e12), None)
    assert [split.prefers_streaming(36 * GB, rows * 10 / 256, rows * 16e9) for rows in (600, 2500, 6000)] == expected
