"""Copies new snapshots from the GPU to host memory while steps run, so that evicting one later costs no step a copy."""

from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING

from tidegate.kvcache.tier import PageHash

if TYPE_CHECKING:
    from torch.cuda import Event

    from tidegate.kernels.torch_gpu import TorchGpu

# A step's own downloads may queue behind these copies, so each step starts only a few, in proportion to its rows. It
# starts at least a fraction of the queue, so that the queue cannot grow without limit.
MIN_PAGES_PER_STEP, ROWS_PER_PAGE, QUEUE_FRACTION_PER_STEP = 4, 8, 1 / 8


class WriteBehind:
    def __init__(self, gpu: "TorchGpu", reserve: Callable[[PageHash], bool], copy: Callable[[PageHash], None]) -> None:
        """`reserve` gives a page its place on the host, and returns whether `copy` has to fill that."""
        self._gpu, self._reserve, self._copy = gpu, reserve, copy
        self.queued: dict[PageHash, None] = {}  # These pages are cached on the GPU, with the oldest first.
        self._started: dict[PageHash, Event] = {}

    def start_some(self, rows: int) -> None:
        """Queues copies beside a step of so many rows: on a stream of their own, behind the steps before it."""
        if not self.queued:
            return
        count = max(MIN_PAGES_PER_STEP, rows // ROWS_PER_PAGE, int(len(self.queued) * QUEUE_FRACTION_PER_STEP))
        for page_hash in list(islice(self.queued, count)):
            del self.queued[page_hash]
            if self._reserve(page_hash):  # This may evict another page, whose copy the main stream must wait for.
                with self._gpu.stream("snapshots", after=self._gpu.record_event()):
                    self._copy(page_hash)
                    self._started[page_hash] = self._gpu.record_event()

    def finish(self, page_hash: PageHash) -> None:
        """Cancels the page's copy, or makes later work wait for it. Call this before freeing its source or target."""
        self.queued.pop(page_hash, None)
        if page_hash in self._started:
            self._gpu.wait_event(self._started.pop(page_hash))
