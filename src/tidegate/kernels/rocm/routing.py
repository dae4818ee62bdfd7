"""These Triton kernels pick the top-k experts and sort the assignments by expert, on a GPU that cannot run CUDA."""

import triton
import triton.language as tl

from tidegate.kernels.triton.common import pdl_wait


@triton.jit
def topk(
    logits, bias, ids, topk_weights,
    SPLITS: tl.constexpr, E: tl.constexpr, K: tl.constexpr, SOFTMAX: tl.constexpr, SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one token."""
    pdl_wait(PDL)
    token = tl.program_id(0)
    experts, ranks = tl.arange(0, triton.next_power_of_2(E)), tl.arange(0, triton.next_power_of_2(K))
    splits = token * SPLITS + tl.arange(0, SPLITS)[:, None]
    scores = tl.sum(tl.load(logits + splits * E + experts[None, :], experts[None, :] < E, -1e30), 0)
    if SOFTCAP is not None:
        scores = tl.where(experts < E, SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1), scores)  # tanh
    scores = tl.softmax(scores) if SOFTMAX else tl.sigmoid(scores)
    keys = tl.where(experts < E, scores, -float("inf"))
    if bias is not None:
        keys += tl.load(bias + experts, experts < E, 0.0)
    keys = tl.where(keys == keys, keys, -1e30)  # A graph's padding rows may hold NaN, and still need valid ids.
    best, chosen = tl.zeros_like(ranks), tl.zeros(ranks.shape, tl.float32)
    for rank in tl.static_range(K):
        expert = tl.argmax(keys, 0)
        best = tl.where(ranks == rank, expert, best)
        chosen = tl.where(ranks == rank, tl.sum(tl.where(experts == expert, scores, 0.0)), chosen)
        keys = tl.where(experts == expert, -float("inf"), keys)
    tl.store(ids + token * K + ranks, best, ranks < K)
    tl.store(topk_weights + token * K + ranks, SCALE * chosen / tl.sum(chosen), ranks < K)


@triton.jit
def groups_of(ids, indices, count):
    """Group 0 holds the skipped assignments, and group e + 1 those of expert e."""
    return tl.maximum(tl.load(ids + indices, indices < count, 2**30) + 1, 0)


@triton.jit(do_not_specialize=["count"])
def sort_by_expert(ids, count, assignments, ranges, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Each program lists one group's assignments after those of the earlier groups, and writes their range."""
    pdl_wait(PDL)
    group, start = tl.program_id(0), 0
    for first in range(0, count, BLOCK):
        start += tl.sum((groups_of(ids, first + tl.arange(0, BLOCK), count) < group).to(tl.int32))
    end = start
    for first in range(0, count, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        is_own = groups_of(ids, indices, count) == group
        tl.store(assignments + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, indices, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(ranges + 2 * group, start)
    tl.store(ranges + 2 * group + 1, end - start)
