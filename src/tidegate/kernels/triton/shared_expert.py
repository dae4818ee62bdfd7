"""This kernel scales the shared expert's output by its sigmoid gate."""

import triton
import triton.language as tl

from tidegate.kernels.triton.common import pdl_wait


@triton.jit
def gate_rows(y, x, gate, H: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Each program takes one token."""
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < H, tl.program_id(0).to(tl.int64) * H + columns
    weights = tl.load(gate + columns, inside, 0.0)
    pdl_wait(PDL)
    row = tl.load(y + offsets, inside, 0.0).to(tl.float32)
    logit = tl.sum(weights * tl.load(x + offsets, inside, 0.0).to(tl.float32))
    tl.store(y + offsets, (row * tl.sigmoid(logit)).to(tl.bfloat16), inside)
