"""The gated delta net's kernels share these helpers, for its gates, its segments and its state.

The segments and the table of states are written before a step starts, and a layer's state by an earlier step, so all
three may be read before `pdl_wait`. The two tables are asked to stay in L2, since loading the state waits for both.
"""

import triton
import triton.language as tl

from tidegate.kernels import delta_net, layout

FIRST_ROW, COUNT = tl.constexpr(delta_net.FIRST_ROW), tl.constexpr(delta_net.COUNT)
SOURCE, DESTINATION = tl.constexpr(delta_net.SOURCE), tl.constexpr(delta_net.DESTINATION)
EMPTY, PREVIOUS = tl.constexpr(delta_net.EMPTY), tl.constexpr(delta_net.PREVIOUS)
NOWHERE = tl.constexpr(delta_net.NOWHERE)
PAST = tl.constexpr(layout.CONV_WIDTH - 1)
L2_EPS = tl.constexpr(delta_net.L2_EPS)

# These arguments vary from layer to layer or from step to step, and are not worth a compilation for each alignment.
VARYING = ["rows", "segments", "entries", "table", "table_stride"]


@triton.jit
def field(segments, entries, index, FIELD: tl.constexpr):
    """Reads a field of a segment. An entry past the table's end is all zeros, like an unused one."""
    return tl.load(segments + 4 * index + FIELD, index < entries, 0, eviction_policy="evict_last").to(tl.int32)


@triton.jit
def chain_end(segments, entries, index):
    """Returns the index of the entry after the chain that begins at `index`, and the chain's number of rows."""
    end, count = index + 1, field(segments, entries, index, COUNT)
    while (field(segments, entries, end, SOURCE) == PREVIOUS) & (field(segments, entries, end, COUNT) > 0):
        count += field(segments, entries, end, COUNT)
        end += 1
    return end, count


@triton.jit
def head_state(pool, table, table_stride, number, head, DK: tl.constexpr, DV: tl.constexpr):
    """Returns the address of a value head's part of a state. For EMPTY or NOWHERE, it must not be used."""
    offset = tl.multiple_of(tl.load(table + number * table_stride, number >= 0, 0, eviction_policy="evict_last"), 16)
    return (pool + offset).to(tl.pointer_type(tl.float32)) + head * (DK * DV + PAST * (2 * DK + DV))


@triton.jit
def load_state(pointers, source):
    """Reads part of the state `source`, which is all zeros if that is EMPTY."""
    return tl.load(pointers, tl.full(pointers.shape, source, tl.int32) != EMPTY, 0.0)


@triton.jit
def key_head_of(head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, TILED: tl.constexpr):
    return head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def log_decay(alpha, decay, dt_bias):
    x = alpha.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away most of a tiny rate, which adds up over a long context.
    return decay * (tl.maximum(x, 0.0) + tl.where(small < 1e-2, small - small * small / 2, tl.log(1.0 + small)))
