"""Launches `decode_attention.cu`, which fuses RoPE and the write to the KV cache with a short step's attention."""

from collections.abc import Sequence

from torch import Tensor

from tidegate.kernels.cuda.compiler import Constants
from tidegate.kernels.cuda.device import CudaDevice
from tidegate.kernels.layout import PAGE_TOKENS, KvType
from tidegate.kernels.operands import TRANSIENT, BatchRows, HeadNorms, KvLayer, Rotation
from tidegate.kernels.triton.kernels import LOG2_E, pages_of

MAX_ROWS = 16  # With more, repeating RoPE in every split costs more than a launch.
HEAD_SIZES = 64, 128, 256
BLOCKS_PER_SM = 2  # The kernel's registers allow no more at once.
MIN_GLOBAL_SPLITS = 6  # A global layer always gets several, since one row may be very long.
MAX_GROUP = 16  # The query heads of one KV head are the rows of one MMA.


def can_fuse(heads: int, rows: BatchRows, kv: KvLayer) -> bool:
    layout, is_short = kv.layout, rows.blocks is None and rows.decode_rows <= MAX_ROWS
    return (
        is_short and layout.type is KvType.BF16 and layout.head_dim in HEAD_SIZES and heads <= MAX_GROUP * layout.heads
    )


def fused_splits(gpu: CudaDevice, rows: int, kv: KvLayer) -> int:
    """Returns the splits that fill whole waves of thread blocks, since a last wave takes as long however small it is.

    One split has the step's own keys, and the others share the pages.
    """
    per_wave = max(BLOCKS_PER_SM * gpu.multiprocessors // (rows * kv.layout.heads), 2)
    if kv.window:
        return min(per_wave, kv.window // PAGE_TOKENS + 2)
    return per_wave * -(-MIN_GLOBAL_SPLITS // per_wave)


def decode_attention(
    gpu: CudaDevice,
    qkv: Sequence[Tensor],
    norms: HeadNorms | None,
    rotation: Rotation,
    scale: float,
    rows: BatchRows,
    kv: KvLayer,
    splits: tuple[Tensor, Tensor],
) -> None:
    """Writes `splits`: the outputs [T, N, S, D] and the log-sum-exps [T, N, S] of S splits of each row's keys."""
    assert len({part.stride() for part in qkv}) == 1
    count, heads, split_count, head_dim = splits[0].shape
    parts, key_tiles = min(head_dim // 64, 2), PAGE_TOKENS // 16
    # This is an upper bound for the struct `Shared`, in which this step's keys and values make way for the outputs.
    new_rows, outputs = 4 * MAX_ROWS * head_dim, 4 * key_tiles * heads // kv.layout.heads * (head_dim + 4)
    shared = 2 * MAX_GROUP * head_dim + max(new_rows, outputs) + 2048
    constants: Constants = {
        "MAX_ROWS": MAX_ROWS,
        "HEADS": heads,
        "KV_HEADS": kv.layout.heads,
        "D": head_dim,
        "PARTS": parts,
        "PAGE": PAGE_TOKENS,
        "TRANSIENT": TRANSIENT,
        "WINDOW": kv.window or 0,
        "STRIDE": qkv[0].stride(0),
        "HAS_NORM": norms is not None,
        "EPS": norms.eps if norms else 0.0,
        "SCALE": scale * LOG2_E,
        "SHARED_BYTES": shared,
    }
    rope = *((norms.q, norms.k) if norms else (None, None)), rotation.cos, rotation.sin, rotation.partners
    arguments = *qkv, *rope, rows.positions, rows.sequences, *pages_of(kv), *splits
    grid = kv.layout.heads * split_count, count
    gpu.run_cuda("decode_attention", constants, grid, 32 * key_tiles * parts, *arguments, shared=shared)
