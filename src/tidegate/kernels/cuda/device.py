"""Adds what only NVIDIA's driver API offers: launching CUDA kernels, PDL, and host memory that kernels can read."""

import ctypes
import os
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from tidegate.errors import TidegateError
from tidegate.kernels.cuda.compiler import Constants, compile_cuda
from tidegate.kernels.cuda.driver import OLDEST_CAPABILITY
from tidegate.kernels.cuda.status import checked
from tidegate.kernels.cuda.virtual_memory import VirtualBuffer, has_virtual_memory
from tidegate.kernels.device import PinRefused
from tidegate.kernels.progress import note_progress
from tidegate.kernels.releasable import ReleasableBuffer
from tidegate.kernels.torch_gpu import FP_FUSION, TorchGpu

Argument = Tensor | int | None
# Developers set this to 1 to run on an H100 the kernels that RTX 30 and 40 cards run, which use neither wgmma nor PDL.
RTX_KERNELS_VARIABLE = "TIDEGATE_RTX_KERNELS"


class CudaDevice(TorchGpu):
    forces_rtx_kernels = False

    def __init__(self) -> None:
        super().__init__()
        major, minor = torch.cuda.get_device_capability(self.torch_device)
        self.architecture = 10 * major + minor
        if (major, minor) < OLDEST_CAPABILITY:
            raise TidegateError(f"{self.name} is not an NVIDIA GPU of the RTX 30 series or later; use --device cpu")
        if os.environ.get(RTX_KERNELS_VARIABLE) == "1":
            self.forces_rtx_kernels = True
            os.environ["DISABLE_MMA_V3"] = "1"  # This is Triton's own switch for wgmma.
        self._functions: dict[tuple[object, ...], driver.CUfunction] = {}
        self.synchronize()  # This makes the context current.
        self._context = checked(driver.cuCtxGetCurrent())
        self._launch = launch_config(self.uses_pdl)
        self._virtual_buffers: list[VirtualBuffer] = []

    @property
    def uses_pdl(self) -> bool:
        """Whether a kernel can start before the previous one ends, by programmatic dependent launch (PDL)."""
        return self.architecture >= 90 and not self.forces_rtx_kernels

    @property
    def uses_wgmma(self) -> bool:
        return self.architecture == 90 and not self.forces_rtx_kernels

    @property
    def has_large_shared_memory(self) -> bool:
        return self.architecture in (90, 100) and not self.forces_rtx_kernels

    @property
    def target(self) -> str:
        """The architecture to compile for. Only sm_90a has Hopper's own instructions, such as wgmma."""
        return f"sm_{self.architecture}{'a' if self.uses_wgmma else ''}"

    def bind_thread(self) -> None:
        super().bind_thread()
        checked(driver.cuCtxSetCurrent(self._context))

    def describe(self) -> str:
        return f"{super().describe()}, sm_{self.architecture}, driver API {checked(driver.cuDriverGetVersion())}"

    @property
    def has_releasable_buffers(self) -> bool:
        return has_virtual_memory(self.torch_device)

    def releasable(self, nbytes: int) -> ReleasableBuffer:
        """The buffer lasts until `close`."""
        self._virtual_buffers.append(VirtualBuffer(self.torch_device, nbytes))
        return self._virtual_buffers[-1]

    def close(self) -> None:
        super().close()
        while self._virtual_buffers:
            self._virtual_buffers.pop().close()

    def pin(self, memory: Tensor) -> int:
        checked(driver.cuCtxSetCurrent(self._context))  # The weight loader pins from its own threads.
        # This uses the driver API, because the runtime API would report a refusal again at PyTorch's next launch.
        (status,) = driver.cuMemHostRegister(memory.data_ptr(), memory.nbytes, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise PinRefused(f"the driver refused to pin {memory.nbytes / 2**20:,.0f} MiB more ({status.name})")
        self._pinned[memory.data_ptr()] = memory
        return int(checked(driver.cuMemHostGetDevicePointer(memory.data_ptr(), 0)))

    def unpin(self, memory: Tensor) -> None:
        checked(driver.cuMemHostUnregister(memory.data_ptr()))
        del self._pinned[memory.data_ptr()]

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queues a copy between addresses in VRAM or in pinned memory."""
        checked(driver.cuMemcpyAsync(target, source, nbytes, self._stream.cuda_stream))
        note_progress()

    def run_triton(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        kernel[grid](*arguments, **options | FP_FUSION, PDL=self.uses_pdl, launch_pdl=self.uses_pdl)
        note_progress()

    def run_cuda(
        self,
        name: str,
        constants: Constants,
        grid: tuple[int, int],
        threads: int,
        *arguments: Argument,
        shared: int = 0,
    ) -> None:
        """Launches `file:function` of `cuda/csrc`, whose parameters are all 64 bits wide."""
        config = self._launch
        config.gridDimX, config.gridDimY, config.blockDimX = *grid, threads
        config.sharedMemBytes, config.hStream = shared, self._stream.cuda_stream
        parameters = tuple(map(as_integer, arguments)), (ctypes.c_uint64,) * len(arguments)
        checked(driver.cuLaunchKernelEx(config, self._function(name, constants, shared), parameters, 0))
        note_progress()

    def _function(self, name: str, constants: Constants, shared: int) -> driver.CUfunction:
        key = (name, *constants.values())
        if key not in self._functions:
            file, _, entry = name.partition(":")
            module = checked(driver.cuModuleLoadData(compile_cuda(file, constants, self.target)))
            function = self._functions[key] = checked(driver.cuModuleGetFunction(module, (entry or file).encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, shared))
        return self._functions[key]


def launch_config(uses_pdl: bool) -> driver.CUlaunchConfig:
    config = driver.CUlaunchConfig()
    config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    if uses_pdl:
        pdl = driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [pdl], 1
    return config


def as_integer(argument: Argument) -> int:
    return argument.data_ptr() if isinstance(argument, Tensor) else int(argument or 0)
