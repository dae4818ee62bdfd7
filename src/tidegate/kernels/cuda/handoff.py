"""Launches `handoff.cu`, through which a running CUDA graph has the CPU compute some of its experts.

The two sides talk through the mailbox, a request queue of one entry in pinned host memory, which both poll.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tidegate.kernels.cpu.host_cache import HostCache
from tidegate.kernels.cpu.library import MAILBOX_BYTES, MAILBOX_FAILED, CpuLibrary
from tidegate.kernels.cuda.device import CudaDevice
from tidegate.kernels.cuda.dispatch import THREADS, CacheTables
from tidegate.kernels.cuda.driver import is_wsl
from tidegate.kernels.layout import MAX_GRAPH_ROWS, FfnLayout

TIMEOUT_SECONDS = 10
DISK_TIMEOUT_SECONDS = 60  # A job may then read from disk, and a layer of BF16 experts is 4.8 GB.
# Windows resets a GPU that it cannot take back from a kernel within 2 s, so on WSL2 a wait is several short kernels.
# A kernel may start while the one before it still runs, so two of them must fit in that time. Each launch is paid for
# in every step, even when the CPU answers at once, which is why they add up to a shorter timeout.
WSL_LAUNCH_SECONDS = 0.8
WSL_LAUNCHES, WSL_DISK_LAUNCHES = 5, 20
# One thread block cannot fill PCIe, so the rows of a large step are sent, and its results read, by several.
ROWS_PER_BLOCK, MAX_BLOCKS = 8, 8


class Handoff:
    """The mailbox holds one job at a time, so each `post` must be followed by a `collect`."""

    def __init__(
        self,
        gpu: CudaDevice,
        library: CpuLibrary,
        tables: CacheTables,
        layouts: Sequence[FfnLayout],
        top_k: int,
        cache: HostCache | None = None,
    ) -> None:
        seconds: float = DISK_TIMEOUT_SECONDS if cache else TIMEOUT_SECONDS
        launches = 1
        if is_wsl():
            seconds, launches = WSL_LAUNCH_SECONDS, WSL_DISK_LAUNCHES if cache else WSL_LAUNCHES
        self._timeout_seconds = seconds * launches
        self._gpu, self._library, self._tables, self._layouts = gpu, library, tables, list(dict.fromkeys(layouts))
        hidden = layouts[0].hidden
        constants = {"HIDDEN": hidden, "EXPERTS": tables.experts, "TOP_K": top_k, "TIMEOUT_NS": int(seconds * 10**9)}
        self._wait_launches = [
            constants | {"FIRST": launch == 0, "LAST": launch == launches - 1} for launch in range(launches)
        ]
        # Experts that are not pinned can only go to the CPU, so a job has room for all of a graph's assignments.
        self.capacity = MAX_GRAPH_ROWS * top_k
        self._tickets = gpu.zeros(torch.int32, 2)
        self._mailbox = gpu.mapped_zeros(torch.uint8, MAILBOX_BYTES)
        self._x = gpu.mapped_zeros(torch.bfloat16, self.capacity, hidden)
        self._answers = gpu.mapped_zeros(torch.float32, self.capacity, hidden)
        self._failed = self._mailbox.numpy()[MAILBOX_FAILED:]
        library.serve(self._mailbox, self._x, self._answers, self._layouts, cache)

    def locate(self, ids: Tensor, layer: int) -> None:
        """Has the CPU read the experts that VRAM lacks into host memory. Their addresses last until the next call."""
        tables = self._tables
        wanted = ids, ids.numel(), layer * tables.experts, tables.locations, tables.state
        for constants in self._wait_launches:
            self._gpu.run_cuda(
                "handoff:locate", constants, (1, 1), THREADS, *wanted, self._tickets, self._mailbox, self._answers
            )

    def post(self, cpu_assignments: Tensor, layout: FfnLayout, x: Tensor) -> None:
        arguments = cpu_assignments, self._layouts.index(layout), x, len(x), self._tickets, self._mailbox, self._x
        blocks = min(-(-len(x) // ROWS_PER_BLOCK), MAX_BLOCKS)
        self._gpu.run_cuda("handoff:post", self._wait_launches[0], (blocks, 1), THREADS, *arguments)

    def collect(self, cpu_assignments: Tensor, expert_outputs: Tensor) -> None:
        arguments = cpu_assignments, self._tickets, self._mailbox, self._answers, expert_outputs, self._tables.state
        blocks = min(len(expert_outputs), MAX_BLOCKS)
        for constants in self._wait_launches:
            self._gpu.run_cuda("handoff:collect", constants, (blocks, 1), 1024, *arguments)

    def check(self) -> None:
        """Raises if either side gave up on a job, in which case the step's results are wrong."""
        if self._failed[0]:
            self._library.check_mailbox()  # This raises the CPU's own error if it gave up first.
            raise RuntimeError(f"the CPU's workers did not answer the GPU within {self._timeout_seconds:g} seconds")
