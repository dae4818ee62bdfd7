"""Captures work as graphs, one for each size of step."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Generic, TypeVar

from tidegate.kernels.device import Device

MAX_UNPADDED_ROWS = 8  # In so small a step, each row of padding would read experts of its own.

Key = TypeVar("Key", bound=Hashable)


def graph_rows(device: Device, rows: int) -> int:
    """Returns the size of the graph that runs so many rows. On a GPU, larger steps are padded to a power of two."""
    return 1 << (rows - 1).bit_length() if device.is_gpu and rows > MAX_UNPADDED_ROWS else rows


class Graphs(Generic[Key]):
    """`graphs[key]` is a function that does `work(key)`. It is captured at the first look-up, which may run it once."""

    def __init__(self, device: Device, work: Callable[[Key], None], is_enabled: bool) -> None:
        self._device, self._work, self._is_enabled = device, work, is_enabled
        self._graphs: dict[Key, Callable[[], None]] = {}

    def __getitem__(self, key: Key) -> Callable[[], None]:
        graph = self._graphs.get(key)
        if graph is None:
            work = partial(self._work, key)
            graph = self._graphs[key] = self._device.capture(work) if self._is_enabled else work
        return graph
