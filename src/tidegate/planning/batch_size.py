"""Chooses how many sequences may run at once, when the user has not."""

from tidegate.planning.fit import with_sequences
from tidegate.planning.footprint import pages_for
from tidegate.planning.plan import MemoryConfig, Plan
from tidegate.planning.slabs import kv_slabs_for

LARGER_DEFAULTS = 256, 128, 64
SHORT_REQUEST_TOKENS = 256  # The limit should not hold back even such requests. Longer ones wait for KV pages instead.
# A sequence's buffers take VRAM from the experts even while one user is alone, so they get only this share of it.
MAX_SHARE_OF_EXPERT_CACHE = 0.01


def with_default_sequences(plan: Plan, memory_config: MemoryConfig) -> Plan:
    """Raises the plan's limit as far as the KV cache can hold short requests. Only the pool's size changes with it.

    So the default never costs context, or a resident expert. The CPU keeps the lowest, since it is bound by arithmetic.
    """
    if plan.machine.gpu_bytes is None:
        return plan
    for count in LARGER_DEFAULTS:
        larger = with_sequences(plan, memory_config, count)
        added_bytes = larger.batch_bytes - plan.batch_bytes
        starves_experts = plan.streams_experts and added_bytes > MAX_SHARE_OF_EXPERT_CACHE * plan.pool_bytes
        if _has_room(larger) and not starves_experts:
            return larger
    return plan


def _has_room(plan: Plan) -> bool:
    footprint = plan.footprint
    pages = pages_for(min(SHORT_REQUEST_TOKENS, plan.context))
    request_bytes = (
        pages * footprint.global_page_bytes + min(pages, footprint.window_pages) * footprint.window_page_bytes
    )
    holds_requests = plan.max_sequences * (request_bytes + footprint.state_bytes) <= plan.kv_slabs * plan.slab_bytes
    holds_context = kv_slabs_for(footprint, plan.slab_bytes, plan.context, sequences=1) <= plan.kv_slabs
    return holds_requests and holds_context and 2 * plan.max_sequences <= plan.chunk_tokens
