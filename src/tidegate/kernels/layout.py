"""This module defines how an expert and a KV page are laid out in memory, and the limits that the kernels set."""

from dataclasses import dataclass
from enum import Enum

from tidegate.kernels.quant.formats import Format

ALIGNMENT = 256
PAGE_TOKENS = 64
MAX_ATTENTION_SPLITS = 32  # Decode attention splits one row's keys into at most this many parts,
MAX_STEP_SPLITS = 1024  # and those of all of a step's rows into at most this many.
ROUTER_SPLITS = 8  # In a graph, the router's GEMM splits its columns into at most this many parts.
GPU_COLUMN_STEP = 128  # On a GPU, every matrix has a multiple of this many columns.
MAX_GEMV_ROWS = 32  # A GEMV kernel multiplies up to this many tokens in one pass over the weights.
MAX_DENSE_GEMV_ROWS = 64  # For non-expert weights, the passes for this many are still quicker than CUDA's GEMM.
MAX_GRAPH_ROWS = 512  # On a GPU, a step of up to this many rows runs as a captured graph.
# A step of up to this many rows runs as a graph on any device, has logits for every row, and may verify drafts.
MAX_DECODE_GRAPH_ROWS = 32
MAX_ON_DEMAND_ROWS = 4096  # A longer step always streams all of its offloaded experts.
MAX_SEQUENCES = MAX_GRAPH_ROWS  # At most this many sequences can run at once.
MAX_DRAFTS = 15


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class FfnLayout:
    """A feed-forward network is one buffer: gate and up, each [width, hidden], and then down, [hidden, width]."""

    hidden: int
    width: int
    gate: Format
    up: Format
    down: Format

    @property
    def up_offset(self) -> int:
        return aligned(self.gate.nbytes(self.width, self.hidden))

    @property
    def down_offset(self) -> int:
        return self.up_offset + aligned(self.up.nbytes(self.width, self.hidden))

    @property
    def nbytes(self) -> int:
        return self.down_offset + aligned(self.down.nbytes(self.hidden, self.width))


class KvType(Enum):
    BF16 = "bf16"
    FP8 = "fp8"
    INT8 = "int8"
    F32 = "f32"  # Only the CPU's kernels have this one.


@dataclass(frozen=True)
class KvLayout:
    """One layer's part of a page is [2, heads, PAGE_TOKENS, head_dim], with the keys before the values.

    The 8-bit types are followed by an F32 scale for each vector, [2, heads, PAGE_TOKENS].
    """

    heads: int
    head_dim: int
    type: KvType

    @property
    def vectors(self) -> int:
        return 2 * self.heads * PAGE_TOKENS

    @property
    def nbytes(self) -> int:
        unscaled = {KvType.BF16: 2 * self.head_dim, KvType.F32: 4 * self.head_dim}
        return self.vectors * unscaled.get(self.type, self.head_dim + 4)
