"""The GPU's end of the mailbox, through which a running graph hands experts to the CPU: launches of `handoff.cu`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tidegate.kernels.cpu_library import MAILBOX_BYTES, MAILBOX_PAIRS, CpuLibrary
from tidegate.kernels.device import host_memory
from tidegate.kernels.dispatch import THREADS
from tidegate.kernels.gpu_device import Gpu
from tidegate.kernels.layout import FEW_ROWS, FfnLayout

PATIENCE_SECONDS = 10


class Handoff:
    """One job at a time: each `post` is followed by a `collect`."""

    def __init__(self, gpu: Gpu, library: CpuLibrary, layouts: Sequence[FfnLayout], top_k: int) -> None:
        self._gpu, self._layouts = gpu, list(dict.fromkeys(layouts))
        hidden = layouts[0].hidden
        self._constants = {"HIDDEN": hidden, "TOP_K": top_k, "PATIENCE_NS": PATIENCE_SECONDS * 10**9}
        self._ticket = gpu.zeros(torch.int32, 1)
        shared = [host_memory(n) for n in (MAILBOX_BYTES, 2 * FEW_ROWS * hidden, 4 * MAILBOX_PAIRS * hidden, 4)]
        self._mailbox, self._x, self._answers, self._stalled = map(gpu.pin, shared)
        mailbox, x, answers, stalled = shared
        self._stalled_flag = stalled.numpy()
        rows = x.view(torch.bfloat16).view(-1, hidden), answers.view(torch.float32).view(-1, hidden)
        library.serve(mailbox, *rows, self._layouts)

    def post(self, handed: Tensor, layout: FfnLayout, x: Tensor) -> None:
        arguments = handed, len(handed), self._layouts.index(layout), x, self._ticket, self._mailbox, self._x
        self._gpu.run_cuda("handoff:post", self._constants, (1, 1), THREADS, *arguments)

    def collect(self, handed: Tensor, parts: Tensor) -> None:
        arguments = handed, len(handed), self._ticket, self._mailbox, self._answers, parts, self._stalled
        self._gpu.run_cuda("handoff:collect", self._constants, (1, 1), 1024, *arguments)

    def check(self) -> None:
        if self._stalled_flag[0]:
            raise RuntimeError(f"the CPU's workers did not answer the GPU within {PATIENCE_SECONDS} seconds")
