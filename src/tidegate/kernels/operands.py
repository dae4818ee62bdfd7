"""These are the kernels' arguments, besides plain tensors. `reference` defines the letters in their shapes."""

from dataclasses import dataclass

from torch import Tensor

from tidegate.kernels.layout import FfnLayout, KvLayout
from tidegate.kernels.quant.formats import Format

# A page table's entry has this bit set when every layer writes to the same bytes. The page then lasts for one step.
TRANSIENT = 1
PREFILL_BLOCK_ROWS = 128


@dataclass(frozen=True)
class Matrix:
    """A weight matrix is kept in the bytes of its quantization format."""

    data: Tensor  # bytes
    format: Format
    rows: int
    columns: int


@dataclass(frozen=True)
class Ffn:
    """A SwiGLU feed-forward network is one buffer that holds its gate, up and down projections."""

    data: Tensor  # bytes
    layout: FfnLayout


@dataclass(frozen=True)
class Router:
    """The router scores every expert for each token, and picks the top k."""

    weight: Tensor  # [E, H], fp32
    # The bias, [E], is added after the softmax or sigmoid. It changes which experts are picked, but not their weights.
    bias: Tensor | None
    top_k: int
    is_softmax: bool  # If this is false, each score is a sigmoid.
    softcap: float | None
    scale: float


@dataclass(frozen=True)
class ResidualUpdate:
    """A layer adds scale * (dense + the sum of topk_weights * expert_outputs) to the residual stream."""

    scale: float
    dense: Tensor | None = None  # [T, H]
    expert_outputs: Tensor | None = None  # [T, K, H]
    topk_weights: Tensor | None = None  # [T, K]


@dataclass(frozen=True)
class Rotation:
    """RoPE turns dimension d of a head into x[d] * cos[d] + x[partners[d]] * sin[d]."""

    cos: Tensor  # [T, D]
    sin: Tensor  # [T, D]
    partners: Tensor  # [D]


@dataclass(frozen=True)
class HeadNorms:
    """These are the weights of the RMS norm that each query and key head gets before RoPE (QK-norm)."""

    q: Tensor
    k: Tensor
    eps: float


@dataclass(frozen=True)
class BatchRows:
    """This gives the sequence and position of each row of a batch, like vLLM's attention metadata.

    The first `decode_rows` rows attend one by one, and the rest are prefill rows, which attend in blocks.
    """

    positions: Tensor  # [T]
    sequences: Tensor  # [T], rows of the page table
    decode_rows: int
    # [B, 2]: each block's first row and its length, up to PREFILL_BLOCK_ROWS consecutive positions of one sequence.
    blocks: Tensor | None
    # A graph serves many batches, so its `decode_rows` and B are only limits. This is then the number of decode rows,
    # as a tensor of one element, and the unused blocks have a length of 0.
    actual_decode_rows: Tensor | None = None
    segments: Tensor | None = None  # [G, 4], for layers with recurrent state. `delta_net.py` describes them.


@dataclass(frozen=True)
class KvLayer:
    """This is one layer's view of the paged KV cache."""

    pool: Tensor  # bytes
    table: Tensor  # [sequences, pages]: each page's offset in the pool
    offset: int  # This layer starts this many bytes into each page.
    layout: KvLayout
    window: int | None
