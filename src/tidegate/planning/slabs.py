"""Sizes the slabs of the memory pool. A slab holds KV pages, experts or prefill workspace, one kind at a time."""

from tidegate.kernels.layout import aligned
from tidegate.planning.footprint import Footprint, pages_for

MAX_PROMPT_SNAPSHOTS = 8  # A hybrid model's prompt gets at most this many snapshots of its recurrent state.
CACHED_SNAPSHOTS = 16  # The pool and the prefix cache in RAM each get room for this many, if memory allows.


def slab_bytes_for(footprint: Footprint) -> int:
    """Returns the slab size that wastes least on experts, among sizes of 8 to 12 times the largest page or expert."""
    page_sizes = footprint.global_page_bytes, footprint.window_page_bytes, footprint.state_page_bytes
    item_sizes = [*filter(None, page_sizes), *footprint.expert_sizes]
    targets = [multiple * max(item_sizes) for multiple in range(8, 13)]
    candidates = {aligned(ceil_div(target, size) * size) for size in item_sizes for target in targets}

    def wasted_bytes(slab_bytes: int) -> float:
        return sum(slab_bytes % size / slab_bytes * size * layers for size, layers in footprint.expert_sizes.items())

    return min(sorted(candidates), key=wasted_bytes)


def kv_slabs_for(footprint: Footprint, slab_bytes: int, tokens: int, sequences: int, snapshots: int = 2) -> int:
    """Returns how many slabs hold the KV cache of `sequences` sequences that have `tokens` tokens in total.

    A hybrid model also needs their recurrent states, and room for `snapshots`, each of which has a KV page too.
    """
    # A sequence in prefill holds up to three sliding windows: before its chunk, after its chunk, and at its end.
    window_pages = (sequences + 2) * footprint.window_pages
    kinds = (
        (pages_for(tokens) + (snapshots if footprint.state_bytes else 0), footprint.global_page_bytes),
        (window_pages, footprint.window_page_bytes),
        ((sequences + snapshots) * len(footprint.state_layouts), footprint.state_page_bytes),
    )
    return sum(ceil_div(pages, slab_bytes // page_bytes) for pages, page_bytes in kinds if page_bytes)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
