"""This kernel fuses a gated delta net's convolution, gates, recurrence and gated norm, for a few rows of each sequence.

A program keeps one value head's whole state in registers, so it reads and writes the state once, and shares none of it.
"""

import triton
import triton.language as tl

from tidegate.kernels.triton.common import pdl_wait
from tidegate.kernels.triton.delta_net_common import (
    COUNT,
    DESTINATION,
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

WARPS = 8
MAX_STEP_ROWS = 32  # A step of up to this many rows runs in this kernel alone.
MAX_CHAIN_ROWS = 8  # In a larger step, it leaves longer chains to the chunked kernels.
PROGRAMS_PER_SM = 2  # A larger step has this many, which take the chains in turn.


@triton.jit
def load_taps(conv, channels):
    taps = conv + 4 * channels
    return tl.load(taps), tl.load(taps + 1), tl.load(taps + 2), tl.load(taps + 3)


@triton.jit
def delta_rule(s, qk, v, beta, decay, DK: tl.constexpr):
    """Returns the next S and the output. `qk` is q and then k, not yet of unit length.

    The output comes from the old S, as S^T q + u (k . q), so that both products with S share one sum across warps.
    """
    qk = tl.trans(tl.reshape(qk, 2, DK))
    qk *= tl.rsqrt(tl.sum(qk * qk, 0) + L2_EPS)[None, :]
    q, k = tl.split(qk)
    s *= decay
    from_q, from_k = tl.split(tl.sum(tl.join(s * q[:, None], s * k[:, None]), 0))
    u = beta * (v - from_k)
    return s + k[:, None] * u[None, :], (from_q + u * tl.sum(q * k)) * DK**-0.5


@triton.jit
def run_chain(
    inputs, qk_channels, v_channels, weights, eps, out, segments, entries, begin, end, pool, table, table_stride,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    IS_CHUNKED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Runs the segments from `begin` up to `end`. For a chunked chain it only saves the convolution's last inputs."""
    head, qk_dims, v_dims = tl.program_id(0), tl.arange(0, 2 * DK), tl.arange(0, DV)
    qk_taps, v_taps, rate, bias, gain = weights
    s_offsets = tl.arange(0, DK)[:, None] * DV + v_dims[None, :]
    qk_past, v_past = DK * DV + qk_dims, DK * DV + 2 * DK + v_dims
    WIDTH: tl.constexpr = 2 * DK + DV
    BETA: tl.constexpr = 2 * KEY_HEADS * DK + 2 * HEADS * DV

    source = field(segments, entries, begin, SOURCE)
    state = head_state(pool, table, table_stride, source, head, DK, DV)
    qk0, v0 = load_state(state + qk_past, source), load_state(state + v_past, source)
    qk1, v1 = load_state(state + WIDTH + qk_past, source), load_state(state + WIDTH + v_past, source)
    qk2, v2 = load_state(state + 2 * WIDTH + qk_past, source), load_state(state + 2 * WIDTH + v_past, source)
    if not IS_CHUNKED:
        s = load_state(state + s_offsets, source)
    pdl_wait(PDL)

    for index in range(begin, end):
        first, count = field(segments, entries, index, FIRST_ROW), field(segments, entries, index, COUNT)
        destination = field(segments, entries, index, DESTINATION)
        saved = head_state(pool, table, table_stride, destination, head, DK, DV)
        for row in range(first + (tl.maximum(count - PAST, 0) if IS_CHUNKED else 0), first + count):
            x = inputs + tl.cast(row, tl.int64) * STRIDE
            qk3, v3 = tl.load(x + qk_channels).to(tl.float32), tl.load(x + v_channels).to(tl.float32)
            if not IS_CHUNKED:
                z = tl.load(x + HEADS * DV + v_channels).to(tl.float32)
                beta, alpha = tl.load(x + BETA + head).to(tl.float32), tl.load(x + BETA + HEADS + head)
                qk = silu(qk0 * qk_taps[0] + qk1 * qk_taps[1] + qk2 * qk_taps[2] + qk3 * qk_taps[3])
                v = silu(v0 * v_taps[0] + v1 * v_taps[1] + v2 * v_taps[2] + v3 * v_taps[3])
                s, o = delta_rule(s, qk, v, tl.sigmoid(beta), tl.exp(log_decay(alpha, rate, bias)), DK)
                o *= tl.rsqrt(tl.sum(o * o) / DV + eps) * gain * silu(z)
                tl.store(out + (tl.cast(row, tl.int64) * HEADS + head) * DV + v_dims, o.to(tl.bfloat16))
            qk0, qk1, qk2, v0, v1, v2 = qk1, qk2, qk3, v1, v2, v3
        if destination != NOWHERE:
            tl.debug_barrier()  # Several warps may read the same past input, and the destination may be the source.
            if not IS_CHUNKED:
                tl.store(saved + s_offsets, s)
            for lag in tl.static_range(PAST):
                tl.store(saved + lag * WIDTH + qk_past, (qk0, qk1, qk2)[lag])
                tl.store(saved + lag * WIDTH + v_past, (v0, v1, v2)[lag])


@triton.jit(do_not_specialize=VARYING)
def delta_net_decode(
    inputs, conv, decay, dt_bias, norm, eps, out, segments, entries, pool, table, table_stride,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TILED: tl.constexpr, MAX_ROWS: tl.constexpr, IS_ALONE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one value head of some of the chains, which have up to MAX_ROWS rows unless they are chunked.

    When this kernel runs alone, the grid has a program for each row, which also zeroes that row if it is padding.
    """
    head, index = tl.program_id(0), tl.program_id(1)
    qk_dims, v_dims = tl.arange(0, 2 * DK), tl.arange(0, DV)
    qk_channels = (qk_dims // DK * KEY_HEADS + key_head_of(head, KEY_HEADS, HEADS, TILED)) * DK + qk_dims % DK
    v_channels = 2 * KEY_HEADS * DK + head * DV + v_dims
    # Loading S takes three dependent loads (segment, table, state), so the weights' loads start before them.
    qk_taps, v_taps = load_taps(conv, qk_channels), load_taps(conv, v_channels)
    weights = qk_taps, v_taps, tl.load(decay + head), tl.load(dt_bias + head), tl.load(norm + v_dims)
    while field(segments, entries, index, COUNT) > 0:
        if field(segments, entries, index, SOURCE) != PREVIOUS:
            end, count = chain_end(segments, entries, index)
            if IS_ALONE or count <= MAX_ROWS:
                run_chain(
                    inputs, qk_channels, v_channels, weights, eps, out, segments, entries, index, end, pool, table,
                    table_stride, STRIDE, KEY_HEADS, HEADS, DK, DV, False, PDL,
                )  # fmt: skip
            else:
                run_chain(
                    inputs, qk_channels, v_channels, weights, eps, out, segments, entries, index, end, pool, table,
                    table_stride, STRIDE, KEY_HEADS, HEADS, DK, DV, True, PDL,
                )  # fmt: skip
        index += tl.num_programs(1)
    pdl_wait(PDL)
    if IS_ALONE:
        row, used = tl.program_id(1), tl.arange(0, MAX_ROWS)
        firsts, counts = field(segments, entries, used, FIRST_ROW), field(segments, entries, used, COUNT)
        if tl.sum(((firsts <= row) & (row < firsts + counts)).to(tl.int32)) == 0:
            tl.store(out + (row * HEADS + head) * DV + v_dims, tl.zeros([DV], tl.float32))
