"""The paged KV cache and the prefix cache. A page is what vLLM calls a block.

`manager.py` gives sequences their pages, and is the place to start. `prefix_cache.py` decides a prefix hit, and
`partial_pages.py` lets one end within a page.
`page_pool.py` counts references to pages, and moves them between the GPU, host memory and `disk_cache.py`.
`tier.py` chooses the page to evict.

A hybrid model also has recurrent state, which lies in pages too. `hybrid_manager.py` gives it to sequences,
`snapshots.py` caches it at the positions that `snapshot_positions.py` chooses, and `write_behind.py` copies it to the
host.
"""
