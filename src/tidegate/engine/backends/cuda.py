"""The `Backend` of an NVIDIA GPU. It imports Triton and the CUDA bindings, which only PyTorch's GPU builds bring."""

from collections.abc import Callable

from torch import Tensor

from tidegate.engine.backends.base import usable_cores
from tidegate.engine.backends.diagnostics import MORE_PINNED_MEMORY
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.kernels.cpu.library import MAILBOX_ASSIGNMENTS, CpuLibrary
from tidegate.kernels.cuda.device import CudaDevice
from tidegate.kernels.cuda.dispatch import MAX_EXPERTS
from tidegate.kernels.cuda.driver import is_wsl
from tidegate.kernels.cuda.kernels import CudaKernels
from tidegate.kernels.layout import GPU_COLUMN_STEP, MAX_GRAPH_ROWS
from tidegate.memory.host import HostMemory
from tidegate.memory.pool import SlabPool
from tidegate.moe.experts import RoutedExperts
from tidegate.moe.gpu_experts import GpuExperts
from tidegate.moe.offload.cpu_split import CpuSplit, measure_rates
from tidegate.moe.offload.host_store import ExpertStore
from tidegate.planning.footprint import Footprint
from tidegate.planning.plan import Machine, Plan
from tidegate.units import GIB

SPARE_CPUS = 1  # the engine's own thread and the server share this logical CPU, since both mostly sleep
MAX_TOP_K = MAILBOX_ASSIGNMENTS // MAX_GRAPH_ROWS  # the CPU's mailbox must hold every assignment of the largest graph


class CudaBackend:
    def __init__(self, settings: Settings, gpu: CudaDevice, *, is_unified: bool = False) -> None:
        self._settings, self.device, self.ops = settings, gpu, CudaKernels(gpu)
        self._is_unified = is_unified
        self._library: CpuLibrary | None = None

    def machine_for(self, footprint: Footprint) -> Machine:
        model = footprint.model
        config, layers = model.config, model.all_layers
        networks = [network for layer in layers for network in (layer.ffn, *layer.experts[:1]) if network]
        widths = {
            config.hidden,
            *(layer.attention.output.columns for layer in layers),
            *(n.gate.rows for n in networks),
        }
        if any(width % GPU_COLUMN_STEP for width in widths) or config.top_k > MAX_TOP_K or config.experts > MAX_EXPERTS:
            raise TidegateError(
                f"on a GPU a model's widths must be multiples of {GPU_COLUMN_STEP}, and it may choose at most "
                f"{MAX_TOP_K} of {MAX_EXPERTS} experts for a token; run this one with --device cpu"
            )
        # On unified memory the driver counts page cache as used, so its figure is of no use after a download.
        gpu_bytes = None if self._is_unified else self.device.free_bytes()
        return self._settings.machine(HostMemory().available_bytes(), gpu_bytes)

    def experts(
        self, plan: Plan, store: ExpertStore, slabs: SlabPool, pool: Tensor, announce: Callable[[str], None]
    ) -> RoutedExperts:
        self._announce_unpinned(announce)
        return GpuExperts(self.ops, plan, store, slabs, pool, self._cpu_split(plan, store, pool, announce))

    def _announce_unpinned(self, announce: Callable[[str], None]) -> None:
        if refused_bytes := sum(self.device.refused_pin_bytes):
            announce(
                f"pinning  refused for {refused_bytes / GIB:.1f} GiB, which crosses PCIe several times slower; "
                "in decoding, the CPU computes every miss among the experts there"
            )
            if is_wsl():
                announce(f"         {MORE_PINNED_MEMORY}")

    def _cpu_split(
        self, plan: Plan, store: ExpertStore, pool: Tensor, announce: Callable[[str], None]
    ) -> CpuSplit | None:
        """Measures PCIe and the CPU, to split the cache's misses between them. Returns None if the CPU takes none."""
        # On unified memory the CPU takes no share, since that would only keep experts out of the one large cache.
        requested_share = 0.0 if self._is_unified else self._settings.cpu_share
        needs_cpu = requested_share != 0 or store.host_cache or not store.is_pinned
        if not (plan.streams_experts and needs_cpu):
            return None
        threads = self._settings.threads or usable_cores(SPARE_CPUS)
        self._library = CpuLibrary(threads)
        self.device.sleeps_while_waiting = True
        rates = measure_rates(self.device, self._library, store, pool)
        share = rates.balanced_share if requested_share is None else requested_share
        announce(
            f"misses   PCIe {rates.pcie / 1e9:.0f} GB/s, CPU {rates.cpu / 1e9:.0f} GB/s on {threads} threads: "
            f"the CPU takes {share:.0%}"
        )
        return CpuSplit(self._library, rates, requested_share)

    def close(self) -> None:
        self.device.synchronize()  # a step in flight may still need the CPU
        if self._library:
            self._library.close()
        self.device.close()
