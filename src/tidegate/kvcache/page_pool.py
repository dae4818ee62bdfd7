"""Counts the references to KV pages, and moves cached pages between the GPU, host memory and disk."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, cast

from torch import Tensor

from tidegate.kernels.device import Device
from tidegate.kvcache.disk_cache import DiskCache
from tidegate.kvcache.tier import CacheTier, PageHash, PageKind
from tidegate.kvcache.write_behind import WriteBehind
from tidegate.memory.guard import discard
from tidegate.memory.pool import SlabPool
from tidegate.planning.plan import Plan

if TYPE_CHECKING:
    from tidegate.kernels.torch_gpu import TorchGpu

# After this many steps, the experts that an idle page displaces have cost about as much as computing it again.
MAX_IDLE_STEPS = 8192
# After this many, they have cost about as much as copying it to host memory and back.
MAX_IDLE_STEPS_WITH_HOST = 128
# Low-priority pages may fill this fraction of a tier, or the smaller one where experts could use the memory.
LOW_PRIORITY_FRACTION, LOW_PRIORITY_FRACTION_BESIDE_EXPERTS = 1 / 3, 1 / 16
# Where experts could use the memory, idle snapshots may fill this fraction of the pool, or be this many if more.
SNAPSHOT_FRACTION_BESIDE_EXPERTS, MIN_SNAPSHOTS_BESIDE_EXPERTS = 1 / 8, 3


class PagePool:
    """Owns the KV pages of every tier. Without a GPU, the "GPU" tier is the pool in the CPU's memory.

    A page on the GPU is free, in use or idle. `allocate` and `acquire` give the caller a reference, which keeps the
    page at its offset until the caller passes it to `free`. A published page becomes idle when its last reference is
    dropped, and any other becomes free. Any call that needs room may evict idle pages, first to host memory and from
    there to disk.

    Copies are queued on the device in order with the steps, so a page may be published before its bytes have arrived.
    Only a snapshot's copy to host memory runs beside the steps, and earlier than its eviction: see `write_behind.py`.
    """

    def __init__(
        self,
        device: Device,
        plan: Plan,
        slabs: SlabPool,
        pool: Tensor,
        host_pool: Tensor,
        disk: DiskCache | None,
        sync_experts: Callable[[], None],
    ) -> None:
        """`sync_experts` moves the experts out of the slabs that pages have just taken."""
        self._device, self._slabs, self._sync_experts = device, slabs, sync_experts
        self._pool, self._host_pool, self._disk = pool, host_pool, disk
        footprint = plan.footprint
        self._page_bytes = footprint.global_page_bytes, footprint.window_page_bytes, footprint.state_page_bytes
        self._displaces_experts = plan.streams_experts and device.is_gpu
        gpu_fraction = LOW_PRIORITY_FRACTION_BESIDE_EXPERTS if self._displaces_experts else LOW_PRIORITY_FRACTION
        snapshot_bytes = math.inf
        if self._displaces_experts and footprint.state_bytes:
            snapshot_bytes = max(
                SNAPSHOT_FRACTION_BESIDE_EXPERTS * slabs.kv_bytes, MIN_SNAPSHOTS_BESIDE_EXPERTS * footprint.state_bytes
            )
        self._gpu = CacheTier(slabs, self._page_bytes, gpu_fraction, self._before_gpu_eviction, snapshot_bytes)
        host_slabs = SlabPool(plan.slab_bytes, plan.host_kv_slabs, workspace_slabs=0)
        self._host = CacheTier(host_slabs, self._page_bytes, LOW_PRIORITY_FRACTION, self._before_host_eviction)
        self._references: Counter[int] = Counter()
        self._hashes: dict[int, PageHash] = {}  # This is the inverse of the GPU tier's `offsets`.
        self._unsaved: dict[PageHash, None] = {}  # These pages wait to be written to disk, with the oldest first.
        self._write_behind = WriteBehind(cast("TorchGpu", device), self._reserve_on_host, self._copy_to_host)

    @property
    def pages_in_use(self) -> int:
        return len(self._references)

    @property
    def device_bytes(self) -> int:
        """Counts idle pages as well as those in use."""
        return self._gpu.nbytes

    @property
    def host_bytes(self) -> int:
        return self._host.nbytes

    @property
    def disk_bytes(self) -> int:
        return self._disk.nbytes if self._disk else 0

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def __contains__(self, page_hash: PageHash) -> bool:
        return self.is_in_memory(page_hash) or bool(self._disk and page_hash in self._disk)

    def is_in_memory(self, page_hash: PageHash) -> bool:
        return page_hash in self._gpu.offsets or page_hash in self._host.offsets

    def reference_count(self, page: int) -> int:
        return self._references[page]

    def is_private(self, page: int) -> bool:
        """Whether the page has one owner and is not cached, so that it may be overwritten."""
        return self._references[page] == 1 and page not in self._hashes

    def allocate(self, kind: PageKind, count: int) -> list[int] | None:
        """Returns the offsets of blank pages, with a reference to each. If not all fit, it returns None.

        Experts may still lie in the pages, so they must not be written before `RoutedExperts.sync_with_pool`.
        """
        pages: list[int] = []
        while len(pages) < count:
            if (page := self._gpu.allocate(kind)) is None:
                self.free(kind, pages)
                return None
            self._references[page] = 1
            pages.append(page)
        return pages

    def free(self, kind: PageKind, pages: list[int]) -> None:
        """Drops a reference to each page. The last is evicted first, since a prefix is useless without its start."""
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            del self._references[page]
            if page in self._hashes:
                self._gpu.mark_idle(self._hashes[page])
            else:
                self._gpu.allocators[kind].free(page)

    def publish(self, page_hash: PageHash, page: int, is_full: bool = True) -> None:
        """Caches a page that the caller holds, and will not write again. Only a full page is saved to disk.

        It does nothing if the hash has a page, or the page has a hash.
        """
        if page_hash not in self._gpu.offsets and page not in self._hashes:
            self._gpu.offsets[page_hash] = page
            self._hashes[page] = page_hash
            if is_full and self._disk and page_hash not in self._disk:
                self._unsaved[page_hash] = None
            if page_hash.kind is PageKind.STATE and self._device.is_gpu and page_hash not in self._host.offsets:
                self._write_behind.queued[page_hash] = None

    def invalidate(self, page_hash: PageHash) -> None:
        """Removes a page from every tier. References to it stay valid."""
        self._unsaved.pop(page_hash, None)
        self._write_behind.finish(page_hash)
        if page_hash in self._gpu.offsets:
            del self._hashes[self._gpu.remove(page_hash)]
        if page_hash in self._host.offsets:
            self._host.remove(page_hash)
        if self._disk and page_hash in self._disk:
            self._disk.remove(page_hash)

    def set_low_priority(self, page_hash: PageHash, is_low: bool) -> None:
        self._gpu.set_low_priority(page_hash, is_low)
        self._host.set_low_priority(page_hash, is_low)

    def set_snapshot_priority(self, hashes: list[PageHash], is_low: bool) -> None:
        """Snapshots are so large that the disk, too, evicts those of low priority first."""
        for page_hash in hashes:
            self.set_low_priority(page_hash, is_low)
            if is_low and self._disk:
                self._disk.demote(page_hash)

    def touch(self, hashes: list[PageHash]) -> None:
        """Marks pages as used without loading them. If the host has a page, its copy in VRAM goes on ageing."""
        for page_hash in hashes:
            (self._host if page_hash in self._host.offsets else self._gpu).touch(page_hash)
        if self._disk:
            self._disk.touch(hashes)

    def acquire(self, hashes: list[PageHash]) -> list[int] | None:
        """Brings cached pages to the GPU, and returns their offsets, with a reference to each.

        If it returns None, for lack of room, or raises DamagedPage, the caller has no new reference.
        """
        # Making room for some of the pages must not evict the others, so all are held or touched first.
        acquired = {page_hash: self._gpu.offsets[page_hash] for page_hash in hashes if page_hash in self._gpu.offsets}
        for page_hash, page in acquired.items():
            self._gpu.hold(page_hash)
            self._references[page] += 1
        on_host = [page_hash for page_hash in hashes if page_hash in self._host.offsets]
        for page_hash in on_host:
            self._host.hold(page_hash)
        if self._disk:
            self._disk.touch(hashes[::-1])
        is_complete = False
        try:
            is_complete = self._load([page_hash for page_hash in hashes if page_hash not in acquired], acquired)
        finally:
            for page_hash in reversed(on_host):
                self._host.mark_idle(page_hash)
            if not is_complete:
                for page_hash, page in reversed(acquired.items()):
                    self.free(page_hash.kind, [page])
        return [acquired[page_hash] for page_hash in hashes] if is_complete else None

    def copy(self, targets: dict[PageHash, int]) -> None:
        """Copies cached pages that are in memory into pages that the caller holds."""
        self._sync_experts()
        for page_hash, page in targets.items():
            cached = self._gpu.offsets.get(page_hash)
            source = self._host_bytes(page_hash) if cached is None else self._gpu_bytes(page_hash.kind, cached)
            self._gpu_bytes(page_hash.kind, page).copy_(source, non_blocking=True)

    def copy_pages(self, kind: PageKind, sources: list[int], targets: list[int]) -> None:
        """Copies between pages that the caller holds."""
        self._sync_experts()
        for source, target in zip(sources, targets, strict=True):
            self._gpu_bytes(kind, target).copy_(self._gpu_bytes(kind, source), non_blocking=True)

    def clear_idle(self) -> None:
        """Evicts every idle page from the GPU."""
        while self._gpu.evict():
            pass

    def release_memory(self) -> None:
        """Evicts the idle pages in host memory, and returns that memory to the system.

        On a GPU the host tier is no longer pinned afterwards, so later copies to and from it are slower.
        """
        if self._device.is_gpu:
            self._device.synchronize()
            while self._host.evict():
                pass
            self._device.unpin_within(self._host_pool)
            discard([(self._host_pool.data_ptr(), self._host_pool.nbytes)])
        else:
            self.clear_idle()
            self._discard_idle_slabs()

    def prepare_for_sleep(self) -> None:
        """Moves a GPU's idle pages to the lower tiers. The CPU keeps its pages, and frees the rest of the pool."""
        self._slabs.set_workspace(0)
        if self._device.is_gpu:
            self.clear_idle()
        else:
            self._discard_idle_slabs()

    def make_room_for_experts(self) -> None:
        """Evicts the GPU's idle pages, if experts can use the room and host memory can keep the pages."""
        if self._displaces_experts and self._host_can_keep_idle_pages():
            while self._gpu.evict(unless=self._write_behind.queued):
                pass

    def count_step(self, rows: int = 1) -> None:
        """Ages the idle pages by one step, and evicts those that have displaced experts for too long."""
        self._gpu.step = self._host.step = self._gpu.step + 1
        steps = MAX_IDLE_STEPS_WITH_HOST if self._host_can_keep_idle_pages() else MAX_IDLE_STEPS
        while self._displaces_experts and self._gpu.evict(steps, unless=self._write_behind.queued):
            pass
        self._write_behind.start_some(rows)

    def save_one(self) -> None:
        """Writes the newest unsaved page, so that a full disk cache evicts a conversation's end before its start."""
        self._save(next(reversed(self._unsaved)))

    def check_invariants(self, references: Collection[tuple[PageKind, int]]) -> None:
        """Raises AssertionError if a page is lost or has two owners. `references` lists all that callers own."""
        assert self._references == Counter(page for _, page in references), "a page's reference count is wrong"
        by_offset = {page: page_hash for page_hash, page in self._gpu.offsets.items()}
        assert self._hashes == by_offset, "a page and its hash disagree"
        assert self._unsaved.keys() <= {*self._gpu.offsets, *self._host.offsets}, "a page was evicted unsaved"
        assert self._write_behind.queued.keys() <= self._gpu.offsets.keys(), "an evicted page waits to be copied"
        self._gpu.check_invariants(held=set(references))
        self._host.check_invariants(held=set())
        if self._disk:
            self._disk.check_invariants()

    def _host_can_keep_idle_pages(self) -> bool:
        return self._gpu.idle_priority_bytes < self._host.capacity_bytes * (1 - LOW_PRIORITY_FRACTION)

    def _discard_idle_slabs(self) -> None:
        size = self._slabs.slab_bytes
        discard((self._pool.data_ptr() + slab * size, size) for slab in self._slabs.idle)

    def _load(self, hashes: list[PageHash], acquired: dict[PageHash, int]) -> bool:
        """Copies pages to the GPU, or returns False. Each new page goes into `acquired`, for the caller to free."""
        for page_hash in hashes:
            if (pages := self.allocate(page_hash.kind, 1)) is None:
                return False
            acquired[page_hash] = pages[0]
        if hashes:
            self._sync_experts()
        for page_hash in hashes:
            target = self._gpu_bytes(page_hash.kind, acquired[page_hash])
            if page_hash in self._host.offsets:
                target.copy_(self._host_bytes(page_hash), non_blocking=True)
            else:
                assert self._disk
                self._device.fill(target, partial(self._disk.read_into, page_hash))
            self.publish(page_hash, acquired[page_hash])
        return True

    def _reserve_on_host(self, page_hash: PageHash) -> bool:
        """Makes a page of the GPU tier the host's most recently used. Returns whether its bytes have to be copied."""
        is_new = page_hash not in self._host.offsets
        if is_new:
            if (offset := self._host.allocate(page_hash.kind)) is None:
                return False
            self._host.offsets[page_hash] = offset
        self._host.set_low_priority(page_hash, page_hash in self._gpu.low_priority)
        self._host.mark_idle(page_hash)
        return is_new

    def _copy_to_host(self, page_hash: PageHash) -> None:
        page = self._gpu.offsets[page_hash]
        self._host_bytes(page_hash).copy_(self._gpu_bytes(page_hash.kind, page), non_blocking=True)

    def _before_gpu_eviction(self, page_hash: PageHash, page: int) -> None:
        # A low-priority snapshot is copied to the host only once. If the host has evicted it since, it is not worth
        # making a step wait for another copy.
        is_low_priority = page_hash.kind is PageKind.STATE and page_hash in self._gpu.low_priority
        was_copied = is_low_priority and self._device.is_gpu and page_hash not in self._write_behind.queued
        self._write_behind.finish(page_hash)
        if not was_copied and self._reserve_on_host(page_hash):
            self._copy_to_host(page_hash)
        elif page_hash not in self._host.offsets and page_hash in self._unsaved:
            self._save(page_hash)
        del self._hashes[page]

    def _before_host_eviction(self, page_hash: PageHash, offset: int) -> None:
        self._write_behind.finish(page_hash)
        if page_hash in self._unsaved:
            self._save(page_hash)

    def _save(self, page_hash: PageHash) -> None:
        assert self._disk
        del self._unsaved[page_hash]
        self._device.synchronize()
        if page_hash in self._host.offsets:
            data = self._host_bytes(page_hash)
        else:
            data = self._gpu_bytes(page_hash.kind, self._gpu.offsets[page_hash])
        self._disk.write(page_hash, data.cpu().numpy())
        is_low = page_hash in self._gpu.low_priority or page_hash in self._host.low_priority
        if is_low and page_hash.kind is not PageKind.WINDOW:  # It is a part of a snapshot.
            self._disk.demote(page_hash)

    def _gpu_bytes(self, kind: PageKind, page: int) -> Tensor:
        return self._pool[page : page + self._page_bytes[kind]]

    def _host_bytes(self, page_hash: PageHash) -> Tensor:
        offset = self._host.offsets[page_hash]
        return self._host_pool[offset : offset + self._page_bytes[page_hash.kind]]
