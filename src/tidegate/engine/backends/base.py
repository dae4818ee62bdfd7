"""The interface that a kind of device offers for loading a model, and its implementation for the CPU."""

import os
from collections.abc import Callable
from typing import Protocol

import psutil
from torch import Tensor

from tidegate.engine.settings import Settings
from tidegate.kernels.cpu.device import CpuDevice
from tidegate.kernels.cpu.kernels import CpuKernels
from tidegate.kernels.cpu.library import CpuLibrary
from tidegate.kernels.device import Device
from tidegate.kernels.reference import Kernels
from tidegate.memory.cgroups import cpu_quota
from tidegate.memory.host import HostMemory
from tidegate.memory.pool import SlabPool
from tidegate.moe.experts import CpuExperts, RoutedExperts
from tidegate.moe.offload.host_store import ExpertStore
from tidegate.planning.footprint import Footprint
from tidegate.planning.plan import Machine, Plan


class Backend(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def ops(self) -> Kernels: ...

    def machine_for(self, footprint: Footprint) -> Machine:
        """Returns the memory that the plan may use. Raises for a model that this back end cannot run."""

    def experts(
        self, plan: Plan, store: ExpertStore, slabs: SlabPool, pool: Tensor, announce: Callable[[str], None]
    ) -> RoutedExperts: ...

    def close(self) -> None: ...


class CpuBackend:
    def __init__(self, settings: Settings) -> None:
        threads = settings.threads or usable_cores()
        self._settings, self._library = settings, CpuLibrary(threads)
        self.device = CpuDevice(f"CPU, {threads} threads, {self._library.instruction_set}", self._library)
        self.ops = CpuKernels(self._library)

    def machine_for(self, footprint: Footprint) -> Machine:
        return Machine(self._settings.host_bytes(HostMemory().available_bytes()), None)

    def experts(
        self, plan: Plan, store: ExpertStore, slabs: SlabPool, pool: Tensor, announce: Callable[[str], None]
    ) -> RoutedExperts:
        return CpuExperts(self.ops, store)

    def close(self) -> None:
        self._library.close()


def usable_cores(spare_cpus: int = 0) -> int:
    """Counts physical cores, since a second thread on a core adds nothing to work that waits for memory.

    A container's quota counts too. Threads beyond it would use it up by spinning, and then all be stopped together.
    `spare_cpus` logical CPUs are left to other work, which costs no core on a processor with SMT.
    """
    allowed = len(os.sched_getaffinity(0))
    if quota := cpu_quota():
        allowed = min(allowed, int(quota))
    return max(min(psutil.cpu_count(logical=False) or allowed, allowed - spare_cpus), 1)
