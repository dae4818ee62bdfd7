"""Which KV pages each sequence holds."""

from tidegate.engine.sequence import Sequence
from tidegate.kernels.layout import PAGE_TOKENS
from tidegate.memory.footprint import pages_for
from tidegate.memory.slabs import Pages


class Paging:
    def __init__(self, global_pages: Pages, window_pages: Pages, window: int | None) -> None:
        self._global_pages, self._window_pages, self._window = global_pages, window_pages, window

    @property
    def pages_in_use(self) -> int:
        return self._global_pages.in_use + self._window_pages.in_use

    @property
    def bytes_in_use(self) -> int:
        return sum(pages.in_use * pages.page_bytes for pages in (self._global_pages, self._window_pages))

    def window_before(self, position: int) -> range:
        """The pages of earlier positions that a sliding layer reads at this one."""
        if self._window is None:
            return range(0)
        return range(max(position - self._window + 1, 0) // PAGE_TOKENS, pages_for(position))

    def admit(self, sequence: Sequence) -> bool:
        """Takes the whole prompt's global pages at once, so that two prompts cannot starve each other half way."""
        pages = self._global_pages.take(pages_for(sequence.length))
        if pages is None:
            return False
        sequence.pages = pages
        window = self._window_pages.take(len(self.window_before(sequence.length)))
        if window is None:
            self.release(sequence)
            return False
        sequence.window_pages = dict(zip(self.window_before(sequence.length), window, strict=True))
        return True

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Gives the sequence what it needs to compute up to `end`, or returns False.

        Of a long chunk's window pages, only those that the next step reads are kept; the rest are transient.
        """
        pages = self._global_pages.take(pages_for(sequence.length) - len(sequence.pages))
        if pages is None:
            return False
        sequence.pages += pages
        held, needed = sequence.window_pages, self.window_before(sequence.computed)
        self._window_pages.release([held.pop(index) for index in list(held) if index < needed.start])
        wanted = [index for index in self.window_before(end) if index not in held]
        pages = self._window_pages.take(len(wanted))
        if pages is None:
            return False
        held.update(zip(wanted, pages, strict=True))
        return True

    def release(self, sequence: Sequence) -> None:
        self._global_pages.release(sequence.pages)
        self._window_pages.release(list(sequence.window_pages.values()))
        sequence.pages, sequence.window_pages, sequence.computed = [], {}, 0
