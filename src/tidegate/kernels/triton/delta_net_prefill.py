"""These kernels run a gated delta net over a prompt, a chunk of rows at a time, on the tensor cores.

With g_i the sum of the log decays up to row i of a chunk, D_ij = exp(g_i - g_j) for j <= i, and S the state before it:

    U = (I + A)^-1 diag(beta) (V - diag(exp(g)) K S),  where A_ij = beta_i D_ij (k_i . k_j) for j < i
    O = diag(exp(g)) Q S + (D * Q K^T) U
    S = exp(g_last) S + K^T diag(exp(g_last - g)) U

Only what involves S is sequential. The step's rows are cut into tiles of CHUNK, whatever segments they belong to, and a
chunk is one segment's part of a tile. So the grids depend on the number of rows alone, as a graph needs.

The matmuls take FP16, since keys have unit length and the rest is near the size of v. When a token repeats, every row
of a chunk has the same rounding error, and BF16's would add up to a few percent of the state. For the same reason beta
is not multiplied into the inverse, which would round it again.
"""

import triton
import triton.language as tl

from tidegate.kernels.layout import DELTA_CHUNK_ROWS
from tidegate.kernels.triton.common import pdl_wait
from tidegate.kernels.triton.delta_net_common import (
    COUNT,
    DESTINATION,
    EMPTY,
    FIRST_ROW,
    L2_EPS,
    NOWHERE,
    PAST,
    PREVIOUS,
    SOURCE,
    VARYING,
    chain_end,
    field,
    head_state,
    key_head_of,
    load_state,
    log_decay,
    silu,
)

CONV_ROWS, CONV_WARPS = 32, 4
SOLVE_WARPS = 4
SCAN_WARPS, SCAN_STAGES = 4, 2  # A third stage would need over 99 KB of shared memory.
# A program of the scan keeps this many of S's value columns. wgmma needs 64, and the other matmuls spill with so many.
SCAN_COLUMNS, WGMMA_SCAN_COLUMNS = 32, 64
NORM_ROWS, NORM_WARPS = 32, 4

CHUNK = tl.constexpr(DELTA_CHUNK_ROWS)
LEVELS = tl.constexpr(DELTA_CHUNK_ROWS.bit_length() - 1)
# A row's metadata has the first and last rows of its segment, and the first row and source of its chain.
FIRST, LAST, CHAIN_FIRST, CHAIN_SOURCE, METADATA_FIELDS = map(tl.constexpr, range(5))
PADDING, DECODED = tl.constexpr(-1), tl.constexpr(-2)  # A row that is not chunked has one of these as its FIRST.
FACTORS = tl.constexpr(4)  # A row has three for each head, and they are padded to be read in one load.
# A stronger decay leaves nothing either, and would take the precision of the sums that follow it in its chunk.
MIN_LOG_DECAY = tl.constexpr(-30.0)


@triton.jit(do_not_specialize=VARYING)
def delta_net_metadata(segments, entries, metadata, MAX_DECODED_ROWS: tl.constexpr, PDL: tl.constexpr):
    """Each program writes the metadata of one tile's rows."""
    rows = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    first, last = tl.full([CHUNK], PADDING, tl.int32), rows
    chain_first, source = rows, tl.full([CHUNK], EMPTY, tl.int32)
    begin = 0
    while field(segments, entries, begin, COUNT) > 0:
        end, count = chain_end(segments, entries, begin)
        for index in range(begin, end):
            first_row = field(segments, entries, index, FIRST_ROW)
            last_row = first_row + field(segments, entries, index, COUNT) - 1
            inside = (first_row <= rows) & (rows <= last_row)
            first = tl.where(inside, tl.where(count > MAX_DECODED_ROWS, first_row, DECODED), first)
            last = tl.where(inside, last_row, last)
            chain_first = tl.where(inside, field(segments, entries, begin, FIRST_ROW), chain_first)
            source = tl.where(inside, field(segments, entries, begin, SOURCE), source)
        begin = end
    pdl_wait(PDL)
    for index in tl.static_range(METADATA_FIELDS):
        tl.store(metadata + METADATA_FIELDS * rows + index, (first, last, chain_first, source)[index])


@triton.jit
def row_field(metadata, rows, FIELD: tl.constexpr):
    return tl.load(metadata + METADATA_FIELDS * rows + FIELD)


@triton.jit
def load_fours(table, rows, mask):
    """Returns the four columns of some rows of a table. With a load for each, every warp would read all of it."""
    pair = tl.arange(0, 2)
    offsets = 4 * rows[:, None, None] + (2 * pair[:, None] + pair[None, :])[None, :, :]
    even, odd = tl.split(tl.load(table + offsets, mask[:, None, None], 0.0))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def convolve(
    inputs, conv, metadata, qkv, pool, table, table_stride, first_channel, head, first_saved,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, IS_VALUE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A chain's first rows read the inputs that the value head `head` has saved, from `first_saved` on in each."""
    dims = tl.arange(0, DV if IS_VALUE else DK)
    taps = load_fours(conv, first_channel + dims, dims >= 0)
    pdl_wait(PDL)
    rows = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_chunked = row_field(metadata, rows, FIRST) >= 0
    depth = rows - row_field(metadata, rows, CHAIN_FIRST)
    columns = (first_channel + dims)[None, :]
    x = inputs + rows.to(tl.int64)[:, None] * STRIDE + columns
    y = tl.load(x, is_chunked[:, None], 0.0).to(tl.float32) * taps[PAST][None, :]
    for lag in tl.static_range(1, PAST + 1):
        earlier = tl.load(x - lag * STRIDE, (is_chunked & (depth >= lag))[:, None], 0.0)
        y += earlier.to(tl.float32) * taps[PAST - lag][None, :]
    if tl.min(tl.where(is_chunked, depth, PAST)) < PAST:
        source = row_field(metadata, rows, CHAIN_SOURCE)
        saved = head_state(pool, table, table_stride, source, head, DK, DV) + DK * DV + first_saved
        for lag in tl.static_range(1, PAST + 1):
            is_saved = is_chunked & (depth < lag) & (source != EMPTY)
            vectors = saved + (PAST - lag + depth) * (2 * DK + DV)
            y += tl.load(vectors[:, None] + dims[None, :], is_saved[:, None], 0.0) * taps[PAST - lag][None, :]
    y = silu(y)
    if not IS_VALUE:
        y *= tl.rsqrt(tl.sum(y * y, 1) + L2_EPS)[:, None]
    tl.store(qkv + rows.to(tl.int64)[:, None] * CHANNELS + columns, y.to(tl.float16))


@triton.jit(do_not_specialize=VARYING)
def delta_net_conv(
    inputs, conv, metadata, qkv, pool, table, table_stride,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TILED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program convolves BLOCK rows of one head of q, k or v. Rows that are not chunked become zeros."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    part = tl.program_id(0)
    if part < 2 * KEY_HEADS:
        head = part % KEY_HEADS * (1 if TILED else HEADS // KEY_HEADS)  # the first value head that has this key head
        convolve(
            inputs, conv, metadata, qkv, pool, table, table_stride, part * DK, head, part // KEY_HEADS * DK,
            STRIDE, CHANNELS, DK, DV, False, BLOCK, PDL,
        )  # fmt: skip
    else:
        head = part - 2 * KEY_HEADS
        convolve(
            inputs, conv, metadata, qkv, pool, table, table_stride, 2 * KEY_HEADS * DK + head * DV, head, 2 * DK,
            STRIDE, CHANNELS, DK, DV, True, BLOCK, PDL,
        )  # fmt: skip


@triton.jit
def invert(a):
    """Returns (I + A)^-1, where A is the part of `a` below the diagonal.

    Each level joins pairs of inverted diagonal blocks. Summing the powers of A would take as many matmuls, but they
    grow huge and cancel when keys are alike.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -a, 0.0)).to(tl.float16)
    negated = (-a).to(tl.float16)
    for level in tl.static_range(1, LEVELS):
        is_joining = (i ^ j) >> level == 1
        half = tl.dot(inverse, tl.where(is_joining, negated, tl.zeros_like(negated))).to(tl.float16)
        inverse += tl.dot(half, inverse).to(tl.float16)
    return inverse


@triton.jit
def delta_net_solve(
    inputs, decay, dt_bias, metadata, qkv, inverses, scores, factors,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TILED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one value head of one tile, and computes all that does not depend on S.

    `inverses` gets (I + A)^-1 and `scores` D * Q K^T, both with a diagonal block for each of the tile's chunks.
    `factors` gets exp(g), exp(g_last - g) and beta for each row.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, first_row, offsets = tl.program_id(0), tl.program_id(1) * CHUNK, tl.arange(0, CHUNK)
    rate, bias, rows = tl.load(decay + head), tl.load(dt_bias + head), first_row.to(tl.int64) + offsets
    pdl_wait(PDL)
    queries = qkv + rows[:, None] * CHANNELS + key_head_of(head, KEY_HEADS, HEADS, TILED) * DK + tl.arange(0, DK)
    q, k = tl.load(queries), tl.load(queries + KEY_HEADS * DK)
    gates, is_chunked = inputs + rows * STRIDE + CHANNELS + HEADS * DV + head, row_field(metadata, rows, FIRST) >= 0
    beta = tl.sigmoid(tl.load(gates, is_chunked, 0.0).to(tl.float32))
    steps = tl.maximum(log_decay(tl.load(gates + HEADS, is_chunked, 0.0), rate, bias), MIN_LOG_DECAY)
    g = tl.cumsum(tl.where(is_chunked, steps, 0.0))
    first = tl.where(is_chunked, tl.maximum(row_field(metadata, rows, FIRST) - first_row, 0), offsets)
    last = tl.minimum(row_field(metadata, rows, LAST) - first_row, CHUNK - 1)
    entries = (tl.program_id(1).to(tl.int64) * HEADS + head) * CHUNK + offsets
    since_start, until_end = tl.exp(g - tl.gather(g - steps, first, 0)), tl.exp(tl.gather(g, last, 0) - g)
    for index in tl.static_range(FACTORS):
        tl.store(factors + FACTORS * entries + index, (since_start, until_end, beta, beta)[index])

    is_visible = (first[:, None] <= offsets[None, :]) & (offsets[None, :] <= offsets[:, None])
    decays = tl.exp(tl.where(is_visible, g[:, None] - g[None, :], -float("inf")))
    square = entries[:, None] * CHUNK + offsets[None, :]
    tl.store(scores + square, (tl.dot(q, tl.trans(k)) * decays).to(tl.float16))
    tl.store(inverses + square, invert(tl.dot(k, tl.trans(k)) * decays * beta[:, None]))


@triton.jit
def scan_segment(
    s, first_row, end_row, qkv, inverses, scores, factors, head, columns,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, TILED: tl.constexpr,
):  # fmt: skip
    """Returns the state after a segment, and writes its rows' outputs over their values.

    Everything is transposed, so that each matmul's left side is the last one's result, and can stay in registers.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    offsets = tl.arange(0, CHUNK)
    queries = offsets[:, None] * CHANNELS + key_head_of(head, KEY_HEADS, HEADS, TILED) * DK + tl.arange(0, DK)[None, :]
    values = offsets[:, None] * CHANNELS + 2 * KEY_HEADS * DK + head * DV + columns[None, :]
    square = offsets[:, None] * CHUNK + offsets[None, :]
    for tile in range(first_row // CHUNK, tl.cdiv(end_row, CHUNK)):
        rows = tile * CHUNK + offsets
        inside = (first_row <= rows) & (rows < end_row)
        x, first = qkv + tl.cast(tile, tl.int64) * (CHUNK * CHANNELS), (tl.cast(tile, tl.int64) * HEADS + head) * CHUNK
        total_decay = tl.load(factors + FACTORS * (first + tl.minimum(end_row - tile * CHUNK, CHUNK) - 1))
        before, k = s.to(tl.float16), tl.load(x + KEY_HEADS * DK + queries)
        since_start, until_end, beta, _ = load_fours(factors + FACTORS * first, offsets, inside)
        v = tl.trans(tl.load(x + values, inside[:, None], 0.0))
        errors = v.to(tl.float32) - tl.dot(before, tl.trans(k)) * since_start[None, :]
        errors = (errors * beta[None, :]).to(tl.float16)
        o = tl.dot(before, tl.trans(tl.load(x + queries))) * since_start[None, :]
        u = tl.dot(errors, tl.trans(tl.load(inverses + first * CHUNK + square)))
        remaining = (u * until_end[None, :]).to(tl.float16)
        o = tl.dot(u.to(tl.float16), tl.trans(tl.load(scores + first * CHUNK + square)), o).to(tl.float16)
        s = tl.dot(remaining, k, s * total_decay)
        tl.store(x + values, tl.trans(o), inside[:, None])
    return s


@triton.jit(do_not_specialize=VARYING)
def delta_net_scan(
    qkv, inverses, scores, factors, segments, entries, pool, table, table_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, TILED: tl.constexpr,
    MAX_DECODED_ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program carries BLOCK value columns of one head's S through some of the chains."""
    head, begin = tl.program_id(0) // (DV // BLOCK), tl.program_id(1)
    columns = tl.program_id(0) % (DV // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    s_offsets = tl.arange(0, DK)[None, :] * DV + columns[:, None]
    while field(segments, entries, begin, COUNT) > 0:
        source = field(segments, entries, begin, SOURCE)
        end, count = chain_end(segments, entries, begin)
        if (source != PREVIOUS) & (count > MAX_DECODED_ROWS):
            s = load_state(head_state(pool, table, table_stride, source, head, DK, DV) + s_offsets, source)
            pdl_wait(PDL)
            for index in range(begin, end):
                first = field(segments, entries, index, FIRST_ROW)
                s = scan_segment(
                    s, first, first + field(segments, entries, index, COUNT), qkv, inverses, scores, factors, head,
                    columns, KEY_HEADS, HEADS, DK, DV, TILED,
                )  # fmt: skip
                destination = field(segments, entries, index, DESTINATION)
                if destination != NOWHERE:
                    tl.store(head_state(pool, table, table_stride, destination, head, DK, DV) + s_offsets, s)
        begin += tl.num_programs(1)
    pdl_wait(PDL)


@triton.jit(do_not_specialize=VARYING)
def delta_net_norm(
    inputs, norm, eps, metadata, qkv, out, rows,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program applies the gated norm to BLOCK rows of one head. Padding comes out as zeros."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    columns = tl.program_id(0) * DV + tl.arange(0, DV)[None, :]
    row = (tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    gain = tl.load(norm + tl.arange(0, DV))[None, :]
    pdl_wait(PDL)
    first = row_field(metadata, row, FIRST)
    o = tl.load(qkv + row * CHANNELS + 2 * KEY_HEADS * DK + columns).to(tl.float32) * DK**-0.5
    z = tl.load(inputs + row * STRIDE + CHANNELS + columns, first >= 0, 0.0).to(tl.float32)
    o *= tl.rsqrt(tl.sum(o * o, 1) / DV + eps)[:, None] * gain * silu(z)
    tl.store(out + row * (HEADS * DV) + columns, o.to(tl.bfloat16), (row < rows) & (first != DECODED))
