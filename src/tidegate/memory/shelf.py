"""The KV pages in one memory, by name, and which of them goes first when room is wanted. Integers only."""

from collections import OrderedDict
from collections.abc import Callable
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from tidegate.memory.slabs import Pages, Slabs

# A conversation of short messages can save three times its KV in windows, and they are worth nothing without it.
WINDOWS_SHARE = 1 / 3


class Kind(IntEnum):
    GLOBAL = 0
    WINDOW = 1


class Name(NamedTuple):
    kind: Kind
    key: bytes  # a digest of the model and of every token up to the page's end


class Shelf:
    """A named page is held, and then safe, or idle. `before_eviction` may copy it elsewhere."""

    def __init__(self, slabs: Slabs, page_bytes: tuple[int, int], before_eviction: Callable[[Name, int], None]) -> None:
        self.pages = [Pages(slabs, nbytes) for nbytes in page_bytes]  # by kind
        self.offsets: dict[Name, int] = {}
        self.capacity_bytes = slabs.kv_bytes
        self._idle: list[OrderedDict[Name, int]] = [OrderedDict() for _ in Kind]  # and since when
        self._clock = count()
        self._before_eviction = before_eviction

    def idle_bytes(self, kind: Kind) -> int:
        return len(self._idle[kind]) * self.pages[kind].page_bytes

    def hold(self, name: Name) -> None:
        self._idle[name.kind].pop(name, None)

    def let_idle(self, name: Name) -> None:
        self.hold(name)
        self._idle[name.kind][name] = next(self._clock)

    def take(self, kind: Kind) -> int | None:
        while (offset := self.pages[kind].take()) is None and self.evict():
            pass
        return offset

    def evict(self) -> bool:
        """Returns False if no page is idle."""
        queues = [queue for queue in self._idle if queue]
        if self.idle_bytes(Kind.WINDOW) > WINDOWS_SHARE * self.capacity_bytes:
            queues = [self._idle[Kind.WINDOW]]
        if not queues:
            return False
        name, _ = min(queues, key=lambda queue: next(iter(queue.values()))).popitem(last=False)
        self._before_eviction(name, self.offsets[name])
        self.pages[name.kind].release(self.offsets.pop(name))
        return True
