"""These kernels compute the router's logits in fp32: a GEMV for decoding, and a GEMM for prefill."""

import triton
import triton.language as tl

from tidegate.kernels.triton.common import pdl_wait


@triton.jit
def decode_logits(x, weight, out, H: tl.constexpr, E: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Each program takes one expert and one token."""
    expert, token = tl.program_id(0), tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    row = tl.load(weight + expert * H + columns, columns < H, 0.0)
    pdl_wait(PDL)
    tl.store(out + token * E + expert, tl.sum(row * tl.load(x + token * H + columns, columns < H, 0.0).to(tl.float32)))


@triton.jit(do_not_specialize=["count"])
def prefill_logits(
    x, weight, out, count,
    H: tl.constexpr, E: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes a tile of experts and tokens, and one split of the columns.

    TF32 rounds the weights less than BF16 has rounded x.
    """
    pdl_wait(PDL)
    experts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    sums = tl.zeros([BLOCK, BLOCK], tl.float32)
    split = tl.program_id(2)
    for start in range(0, H // SPLITS, STEP):
        columns = split * (H // SPLITS) + start + tl.arange(0, STEP)
        inputs = tl.load(x + tokens * H + columns[None, :], tokens < count, 0.0).to(tl.float32)
        sums = tl.dot(inputs, tl.load(weight + experts * H + columns[:, None], experts < E, 0.0), sums)
    tl.store(out + (tokens * SPLITS + split) * E + experts, sums, (tokens < count) & (experts < E))
