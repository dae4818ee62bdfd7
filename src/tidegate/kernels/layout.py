"""This module defines how an expert, a KV page and a recurrent state are laid out, and the kernels' limits."""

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
MAX_GEMV_TOKENS_PER_EXPERT = 8  # With more on average, the GEMM is quicker than several GEMV tiles for each expert.
MAX_GRAPH_ROWS = 512  # On a GPU, a step of up to this many rows runs as a captured graph.
# A step of up to this many rows runs as a graph on any device, has logits for every row, and may verify drafts.
MAX_DECODE_GRAPH_ROWS = 32
MAX_SEQUENCES = MAX_GRAPH_ROWS  # At most this many sequences can run at once.
MAX_DRAFTS = 15
CONV_WIDTH = 4  # A gated delta net's convolution reads a token's inputs and those of the three before it.
DELTA_CHUNK_ROWS = 64  # On a GPU, a gated delta net takes a prompt in chunks of this many rows.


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


@dataclass(frozen=True)
class StateLayout:
    """A gated delta net's recurrent state is fp32, and the same on every device.

    Each value head has its matrix S, [key_dim, value_dim], and then the convolution's last inputs, which are
    [CONV_WIDTH - 1, q | k | v] with the oldest first. Value heads that share a key head each keep a copy of its
    inputs, so that no two threads share any of the state.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def head_floats(self) -> int:
        return self.key_dim * self.value_dim + (CONV_WIDTH - 1) * (2 * self.key_dim + self.value_dim)

    @property
    def nbytes(self) -> int:
        return 4 * self.value_heads * self.head_floats

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.output_width

    @property
    def output_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def input_widths(self) -> list[int]:
        """The widths of the layer's projected inputs, which lie side by side: qkv, z, beta and alpha."""
        return [self.conv_channels, self.output_width, self.value_heads, self.value_heads]

    @property
    def input_stride(self) -> int:
        """The width of a row of those inputs, with the padding that keeps each row aligned."""
        return -(-sum(self.input_widths) // 16) * 16

    def workspace_bytes(self, rows: int) -> int:
        """Returns the GPU workspace of a step's projected inputs and of `Kernels.delta_net`, with its output."""
        chunked_rows = -(-rows // DELTA_CHUNK_ROWS) * DELTA_CHUNK_ROWS
        chunked_row_bytes = 2 * self.conv_channels + self.value_heads * (2 * 2 * DELTA_CHUNK_ROWS + 16) + 16
        return 2 * rows * (self.input_stride + self.output_width) + chunked_rows * chunked_row_bytes + 8 * ALIGNMENT
