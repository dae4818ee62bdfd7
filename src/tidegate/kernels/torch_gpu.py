"""This module drives a GPU through what PyTorch offers on both CUDA and ROCm: streams, events and graphs."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from tidegate.kernels.device import FILL_BYTES, Device, Download, PinRefused
from tidegate.kernels.progress import note_progress

Event = torch.cuda.Event

# Every launch sets this, since Triton's default differs between its versions, and changes both speed and rounding.
FP_FUSION = {"enable_fp_fusion": True}
# These override a kernel's own options. More pipeline stages of attention would not fit in gfx942's 64 KB of LDS.
TRITON_OPTIONS = {"PDL": False, "num_stages": 2, **FP_FUSION}


class TorchGpu(Device):
    """Work is queued on the current stream. An event completes when all that its stream held before it has run."""

    is_gpu = True
    sleeps_while_waiting = False  # Spinning gets a download sooner, but takes a core from the CPU's experts.

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.torch_device)
        super().__init__(properties.name)
        self.multiprocessors = properties.multi_processor_count
        self._set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        self._streams: dict[str, torch.cuda.Stream] = defaultdict(torch.cuda.Stream)
        # PCIe is the bottleneck, so a kernel that copies must not wait behind a matmul's thread blocks.
        self._streams["copy"] = torch.cuda.Stream(priority=-1)
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._pinned: dict[int, Tensor] = {}

    @property
    def has_large_shared_memory(self) -> bool:
        """Whether a thread block may have 227 KB of shared memory, as on an H100, and not only 99 KB or less."""
        return False

    @property
    def uses_wgmma(self) -> bool:
        """Whether matmuls use Hopper's instructions, which four warps run together."""
        return False

    def bind_thread(self) -> None:
        torch.cuda.set_device(self.torch_device)
        self._set_stream(self._stream)

    def describe(self) -> str:
        return f"{self.name}, torch {torch.__version__}, Triton {triton.__version__}"

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def upload(self, array: NDArray[Any], out: Tensor) -> None:
        out.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)

    def download(self, tensor: Tensor) -> Download:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        copied = Event(blocking=self.sleeps_while_waiting)
        copied.record(self._stream)

        def result() -> NDArray[Any]:
            copied.synchronize()
            return host.numpy()

        return result

    def fill(self, target: Tensor, read_into: Callable[[NDArray[Any]], None]) -> None:
        # PyTorch keeps and reuses pinned buffers, so the few large matrices go without one.
        may_pin = len(target) <= FILL_BYTES and not self.refused_pin_bytes
        buffer = torch.empty(len(target), dtype=torch.uint8, pin_memory=may_pin)
        read_into(buffer.numpy())
        target.copy_(buffer)

    def pin(self, memory: Tensor) -> int:
        """The memory stays pinned until `unpin` or `close`."""
        with torch.cuda.device(self.torch_device):  # The weight loader pins from its own threads.
            status = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
        if status:
            raise PinRefused(f"the driver refused to pin {memory.nbytes / 2**20:,.0f} MiB more (error {status})")
        self._pinned[memory.data_ptr()] = memory
        return memory.data_ptr()

    def unpin(self, memory: Tensor) -> None:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))
        del self._pinned[memory.data_ptr()]

    def close(self) -> None:
        self.synchronize()
        for memory in list(self._pinned.values()):
            self.unpin(memory)

    @contextmanager
    def stream(self, name: str, after: Event | None) -> Iterator[None]:
        """Makes the named stream the current one, and has it wait for the event `after`."""
        outer = self._stream
        self._set_stream(self._streams[name])
        self.wait_event(after)
        try:
            yield
        finally:
            self._set_stream(outer)

    def _set_stream(self, stream: torch.cuda.Stream) -> None:
        torch.cuda.set_stream(stream)
        self._stream = stream  # Asking PyTorch for the current stream takes longer than a launch.

    def record_event(self) -> Event:
        event = Event()
        event.record(self._stream)
        return event

    def wait_event(self, event: Event | None) -> None:
        """Makes the current stream wait for the event. The caller does not block."""
        if event is not None:
            event.wait(self._stream)

    def is_complete(self, event: Event) -> bool:
        return bool(event.query())

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        work()  # This warm-up compiles and loads the kernels, which a capture does not allow.
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # Freeing an old graph would invalidate the capture.
        try:
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            work()
            graph.capture_end()
        finally:
            gc.enable()
        return graph.replay

    def run_triton(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        kernel[grid](*arguments, **options | TRITON_OPTIONS)
        note_progress()
