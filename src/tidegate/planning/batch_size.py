"""Chooses how many sequences may run at once, when the user has not."""

from dataclasses import replace

from tidegate.planning.footprint import pages_for
from tidegate.planning.plan import Plan
from tidegate.planning.slabs import ceil_div, kv_slabs_for

LARGER_DEFAULTS = 256, 128, 64
SHORT_REQUEST_TOKENS = 256  # The limit should not hold back even such requests. Longer ones wait for KV pages instead.
# A sequence's buffers take VRAM from the experts even while one user is alone, so they get only this share of it.
MAX_SHARE_OF_EXPERT_CACHE = 0.01


def with_default_sequences(plan: Plan) -> Plan:
    """Raises the plan's limit as far as its KV cache holds short requests. Their buffers come out of the pool.

    So the default never costs context, or a resident expert. The CPU keeps the lowest, since it is bound by arithmetic.
    """
    if plan.machine.gpu_bytes is None:
        return plan
    for count in LARGER_DEFAULTS:
        larger = replace(plan, max_sequences=count)
        added_bytes = larger.batch_bytes - plan.batch_bytes
        larger = replace(larger, kv_slabs=plan.kv_slabs - ceil_div(added_bytes, plan.slab_bytes))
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
