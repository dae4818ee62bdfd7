"""These kernels compute paged attention with an online softmax (Dao et al., FlashAttention), in base 2.

Prefill rows attend in blocks. A decode row's pages are split among programs and then merged, as in Flash-Decoding. The
page table and the positions are written before a step starts, so they may be read before `pdl_wait`.
"""

import triton
import triton.language as tl

from tidegate.kernels.operands import PREFILL_BLOCK_ROWS
from tidegate.kernels.triton.common import PAGE, dot, load_vectors, page_start, pdl_wait

BLOCK_ROWS = tl.constexpr(PREFILL_BLOCK_ROWS)
MASKED_SCORE = tl.constexpr(-1e30)  # With -inf, a row that sees nothing on a page would compute -inf - -inf.


@triton.jit
def attend_to_pages(
    q, positions, last, scale, row_max, row_sum, acc, first_page, end_page, pool, pages, layer_offset, kv_head,
    KV_HEADS: tl.constexpr, D: tl.constexpr, KV_TYPE: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    """Folds pages, KEYS positions at a time, into the online softmax of the rows q.

    The rows stand at `positions`, none of them past `last`.
    """
    parts: tl.constexpr = PAGE // KEYS
    for index in range(first_page * parts, end_page * parts):
        page = page_start(pool, tl.load(pages + index // parts), layer_offset)
        key_positions = index * KEYS + tl.arange(0, KEYS)
        slots = tl.arange(0, KEYS) if parts == 1 else key_positions - index // parts * PAGE
        written = key_positions <= last if MASKED else tl.full([KEYS], True, tl.int1)
        keys = load_vectors(page, kv_head * PAGE + slots, written, KV_HEADS, D, KV_TYPE)
        values = load_vectors(page, (KV_HEADS + kv_head) * PAGE + slots, written, KV_HEADS, D, KV_TYPE)
        scores = dot(q, tl.trans(keys)) * scale
        if MASKED:
            distance = positions[:, None] - key_positions[None, :]
            visible = distance >= 0
            if WINDOW is not None:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, 2 * MASKED_SCORE)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        acc = acc * rescale[:, None] + dot(weights.to(tl.bfloat16), values)
        row_max = new_max
    return row_max, row_sum, acc


@triton.jit
def first_visible_page(position, WINDOW: tl.constexpr):
    if WINDOW is None:
        return position * 0
    else:
        return tl.maximum(position - WINDOW + 1, 0) // PAGE


@triton.jit
def is_past(row, actual_rows):
    if actual_rows is None:
        return row < 0
    else:
        return row >= tl.load(actual_rows)


@triton.jit
def apply_gate(x, gate_rows, head, dims, D: tl.constexpr, GATE: tl.constexpr, SIGMOID: tl.constexpr):
    z = tl.load(gate_rows + (head * D + dims if GATE == "element" else head)).to(tl.float32)
    return x * (tl.sigmoid(z) if SIGMOID else tl.maximum(z, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(z))))


@triton.jit(do_not_specialize=["layer_offset", "table_stride"])
def prefill_attention(
    q, gate, out, scale, blocks, positions, sequences, pool, table, table_stride, layer_offset,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, KV_TYPE: tl.constexpr, WINDOW: tl.constexpr,
    GATE: tl.constexpr, GATE_STRIDE: tl.constexpr, SIGMOID: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one head of BLOCK rows of a prefill block. The later ones, which have more keys, go first."""
    head, part = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    block, skipped = part // (BLOCK_ROWS // BLOCK), part % (BLOCK_ROWS // BLOCK) * BLOCK
    first_row, count = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1).to(tl.int32)
    start = tl.load(positions + first_row).to(tl.int32) + skipped
    pages = table + tl.load(sequences + first_row) * table_stride
    first_row, count = first_row + skipped, tl.minimum(count - skipped, BLOCK)
    pdl_wait(PDL)
    if count <= 0:
        return
    offsets, dims = tl.minimum(tl.arange(0, BLOCK), count - 1), tl.arange(0, D)[None, :]
    rows = (first_row + offsets)[:, None]
    queries = tl.load(q + (rows * HEADS + head) * D + dims)
    row_max = tl.full([BLOCK], MASKED_SCORE, tl.float32)
    row_sum, acc = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, D], tl.float32)
    last, kv_head = start + count - 1, head // (HEADS // KV_HEADS)
    masked_from = first_visible_page(start, WINDOW)
    if WINDOW is None:
        masked_from = start // PAGE
        row_max, row_sum, acc = attend_to_pages(
            queries, start + offsets, last, scale, row_max, row_sum, acc, 0, masked_from,
            pool, pages, layer_offset, kv_head, KV_HEADS, D, KV_TYPE, WINDOW, KEYS, False,
        )  # fmt: skip
    row_max, row_sum, acc = attend_to_pages(
        queries, start + offsets, last, scale, row_max, row_sum, acc, masked_from, last // PAGE + 1,
        pool, pages, layer_offset, kv_head, KV_HEADS, D, KV_TYPE, WINDOW, KEYS, True,
    )  # fmt: skip
    acc /= row_sum[:, None]
    inside = tl.arange(0, BLOCK)[:, None] < count
    if GATE is not None:
        acc = apply_gate(acc, gate + rows * GATE_STRIDE, head, dims, D, GATE, SIGMOID)
    tl.store(out + (rows * HEADS + head) * D + dims, acc.to(tl.bfloat16), inside)


@triton.jit(do_not_specialize=["layer_offset", "table_stride"])
def decode_attention(
    q, partial, lse, scale, actual_rows, positions, sequences, pool, table, table_stride, layer_offset,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, KV_TYPE: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A decode row's pages are split among programs, each of which serves all the query heads of one KV head."""
    kv_head, split, row, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    position = tl.load(positions + row).to(tl.int32)
    pages = table + tl.load(sequences + row) * table_stride
    first_page, end_page = first_visible_page(position, WINDOW), position // PAGE + 1
    per_split = tl.cdiv(end_page - first_page, splits)
    first_page += split * per_split
    is_unused = is_past(row, actual_rows)
    pdl_wait(PDL)
    if is_unused:
        return
    group_heads, dims = tl.arange(0, BLOCK), tl.arange(0, D)[None, :]
    inside = group_heads < HEADS // KV_HEADS
    heads = row * HEADS + kv_head * (HEADS // KV_HEADS) + group_heads
    queries = tl.load(q + heads[:, None] * D + dims, inside[:, None], 0.0)
    row_max, row_sum, acc = attend_to_pages(
        queries, position + group_heads * 0, position, scale,
        tl.full([BLOCK], MASKED_SCORE, tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, D], tl.float32),
        first_page, tl.minimum(first_page + per_split, end_page),
        pool, pages, layer_offset, kv_head, KV_HEADS, D, KV_TYPE, WINDOW, KEYS, True,
    )  # fmt: skip
    row_sum = tl.maximum(row_sum, 1e-30)
    tl.store(partial + (heads[:, None] * splits + split) * D + dims, acc / row_sum[:, None], inside[:, None])
    tl.store(lse + heads * splits + split, row_max + tl.log2(row_sum), inside)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partial, lse, gate, out, splits, actual_rows,
    HEADS: tl.constexpr, D: tl.constexpr, GATE: tl.constexpr, GATE_STRIDE: tl.constexpr, SIGMOID: tl.constexpr,
    BLOCK: tl.constexpr, PROGRAM_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program merges the splits of some heads of one decode row, weighted by their log-sum-exps."""
    first_head, row = tl.program_id(0) * PROGRAM_HEADS, tl.program_id(1)
    is_unused = is_past(row, actual_rows)
    pdl_wait(PDL)
    if is_unused:
        return
    inside, dims = tl.arange(0, BLOCK) < splits, tl.arange(0, D)
    for offset in tl.static_range(PROGRAM_HEADS):
        head = first_head + offset
        entries = (row * HEADS + head) * splits + tl.arange(0, BLOCK)
        split_lse = tl.load(lse + entries, inside, MASKED_SCORE)
        split_outputs = tl.load(partial + entries[:, None] * D + dims[None, :], inside[:, None], 0.0)
        factor = 1.0
        if GATE is not None:
            factor = apply_gate(factor, gate + row * GATE_STRIDE, head, dims, D, GATE, SIGMOID)
        weights = tl.exp2(split_lse - tl.max(split_lse))
        acc = tl.sum(split_outputs * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + (row * HEADS + head) * D + dims, (acc * factor).to(tl.bfloat16))
