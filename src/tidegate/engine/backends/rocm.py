"""The `Backend` of an AMD GPU, on which every expert is resident."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from tidegate.engine.settings import Settings
from tidegate.kernels.rocm.kernels import RocmKernels
from tidegate.kernels.torch_gpu import TorchGpu
from tidegate.memory.host import HostMemory
from tidegate.memory.pool import SlabPool
from tidegate.moe.experts import Compute, Residency, RoutedExperts, StepRows
from tidegate.moe.offload.host_store import ExpertStore
from tidegate.planning.footprint import Footprint
from tidegate.planning.plan import Machine, Plan
from tidegate.planning.rocm_limits import check_rocm_limits


class RocmBackend:
    def __init__(self, settings: Settings, gpu: TorchGpu) -> None:
        self._settings, self.device, self.ops = settings, gpu, RocmKernels(gpu)

    def machine_for(self, footprint: Footprint) -> Machine:
        machine = replace(self._settings.machine(HostMemory().available_bytes(), self.device.free_bytes()), is_amd=True)
        check_rocm_limits(footprint, machine, self._settings.memory_config())
        return machine

    def experts(
        self, plan: Plan, store: ExpertStore, slabs: SlabPool, pool: Tensor, announce: Callable[[str], None]
    ) -> RoutedExperts:
        # The limits are checked again, because a rank's plan may have less memory than the rank found.
        check_rocm_limits(plan.footprint, plan.machine, self._settings.memory_config())
        return ResidentExperts(self.ops, store)

    def close(self) -> None:
        self.device.close()


class ResidentExperts:
    def __init__(self, ops: RocmKernels, store: ExpertStore) -> None:
        self._ops, self._store = ops, store
        self._addresses = ops.gpu.tensor(store.resident)

    def sync_with_pool(self) -> None:
        pass

    def begin_step(self, rows: StepRows) -> None:
        pass

    def on_demand(self, layer: int, x: Tensor, ids: Tensor) -> Tensor:
        return self._ops.routed_ffn(x, self._store.layouts[layer], self._addresses[layer], ids)

    def for_prefill(self, rows: int) -> Compute:
        return self.on_demand

    def warm_up(self) -> None:
        pass

    def reload_cache(self) -> None:
        pass

    def check(self) -> None:
        pass

    def residency(self, may_lag: bool = False) -> Residency:
        return Residency.of(self._store, self._store.resident != 0)
