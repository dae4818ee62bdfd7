"""Measures PCIe and the CPU at start-up, and predicts how long a prompt's cache misses will take.

The GPU splits each layer's misses between the two, and keeps timing both: see `kernels/cuda/csrc/cpu_split.cuh`.
"""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tidegate.kernels.cpu.library import CpuLibrary
from tidegate.kernels.cuda.device import CudaDevice
from tidegate.moe.offload.host_store import ExpertStore

TRIALS = 3  # The best trial of PCIe counts, since the first copies are slow, and one stall can spoil a trial.
TRIAL_BYTES = 2**29  # Each trial copies at most this much.
TRIAL_TOKENS = 16  # A prompt of a few hundred tokens gives the CPU about this many for each expert.
PREFILL_EFFICIENCY = 0.45  # A whole prefill reaches about this fraction of the rate of a large BF16 matmul.
EXPOSED_GPU_SHARE = 0.3  # Even with prefetching, this much of the GPU's time adds to that of on-demand misses.
MIN_LAYER_SECONDS = 3e-4  # However few its rows, a layer's kernels and its hand-off to the CPU take about this long.
# A layer may also attend to a long history, or wait for the CPU. A prefetch that outlasts it costs little, since a long
# prompt needs nearly all of those experts anyway.
PREFETCH_MARGIN = 1.5


@dataclass(frozen=True)
class Rates:
    """The two bandwidths are in bytes of experts a second, and are measured together, since both read the same RAM."""

    pcie: float
    cpu: float  # This holds when each expert has one token.
    token_cost: float  # Each further token adds this fraction of the first token's time.
    gpu_flops: float

    @property
    def balanced_share(self) -> float:
        """Returns the CPU's share of a decode step's misses at which it finishes together with PCIe."""
        return self.cpu / (self.cpu + self.pcie)


@dataclass(frozen=True)
class CpuSplit:
    library: CpuLibrary
    rates: Rates
    fixed_share: float | None  # The user may fix the CPU's share of the misses.

    def prefetch_seconds(self, layer_flops: float) -> float:
        """Returns how long PCIe would be idle while the GPU does one layer's work, in which no miss is known."""
        return MIN_LAYER_SECONDS + PREFETCH_MARGIN * layer_flops / (PREFILL_EFFICIENCY * self.rates.gpu_flops)

    def prefers_streaming(self, missing_bytes: float, tokens_per_expert: float, flops: float) -> bool:
        """Predicts whether a prompt is quicker with every missing expert streamed, than with only the routed ones.

        Streaming needs no router, so PCIe runs ahead of the GPU's work. On-demand fetching hides only part of that
        work, but skips the unused experts, and leaves to the CPU those with the fewest tokens, about half of the mean.
        """
        rates = self.rates
        gpu_seconds = flops / (PREFILL_EFFICIENCY * rates.gpu_flops)
        cpu = 0.0 if self.fixed_share == 0 else rates.cpu / (1 + rates.token_cost * max(tokens_per_expert / 2 - 1, 0))
        used_bytes = missing_bytes * (1 - math.exp(-tokens_per_expert))
        on_demand_seconds = max(used_bytes / (rates.pcie + cpu) + EXPOSED_GPU_SHARE * gpu_seconds, gpu_seconds)
        return max(missing_bytes / rates.pcie, gpu_seconds) <= on_demand_seconds


def measure_rates(gpu: CudaDevice, library: CpuLibrary, store: ExpertStore, scratch: Tensor) -> Rates:
    """Times the CPU and PCIe on the model's own experts. It overwrites the start of `scratch`, in VRAM."""
    layout = min(store.layouts.values(), key=lambda layout: layout.nbytes)
    host_addresses = store.host[[index for index, other in store.layouts.items() if other == layout]]
    host_addresses = np.random.default_rng(0).permutation(host_addresses[host_addresses != 0])
    x, out = torch.randn(TRIAL_TOKENS, layout.hidden), torch.empty(2 * TRIAL_TOKENS, layout.hidden)
    expert_pairs = iter(torch.from_numpy(np.resize(host_addresses[::-1], (2**16, 2))))

    def cpu_seconds(tokens: int) -> float:
        """Returns the time for one expert. It runs two, since a decode step gives the CPU one to three at a time."""
        addresses, rows = next(expert_pairs).repeat_interleave(tokens), torch.arange(tokens).repeat(2)
        began = time.perf_counter()
        library.ffn(x, layout, addresses, rows, out[: 2 * tokens])
        return (time.perf_counter() - began) / 2

    def pcie_and_cpu_rates() -> tuple[float, float]:
        copied = host_addresses[: TRIAL_BYTES // layout.nbytes].tolist()
        gpu.synchronize()
        began = time.perf_counter()
        for source in copied:
            gpu.copy(scratch.data_ptr(), source, layout.nbytes)
        done, beside_pcie = gpu.record_event(), [cpu_seconds(1)]
        while not gpu.is_complete(done):
            beside_pcie.append(cpu_seconds(1))
        seconds = time.perf_counter() - began
        return len(copied) * layout.nbytes / seconds, layout.nbytes / float(np.median(beside_pcie))

    with_one, with_many = (np.median([cpu_seconds(tokens) for _ in range(9)]) for tokens in (1, TRIAL_TOKENS))
    token_cost = max(float(with_many / with_one) - 1, 0) / (TRIAL_TOKENS - 1)
    pcie, cpu = max(pcie_and_cpu_rates() for _ in range(TRIALS))
    return Rates(pcie, cpu, token_cost, _measure_flops(gpu, scratch, layout.hidden))


def _measure_flops(gpu: CudaDevice, scratch: Tensor, size: int) -> float:
    """Times the product of two square BF16 matrices. The first run, which loads cuBLAS, does not count."""
    size = min(size, math.isqrt(len(scratch) // 4) // 16 * 16)
    matrix, product = scratch[: 4 * size * size].view(torch.bfloat16).view(2, size, size)
    matrix.fill_(1)
    for repeats in (1, 8):
        gpu.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            torch.mm(matrix, matrix.T, out=product)
    gpu.synchronize()
    return repeats * 2 * size**3 / (time.perf_counter() - began)
