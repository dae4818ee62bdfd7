"""Every kernel is written here in plain PyTorch, as the specification that the fast ones are tested against.

In shapes, T is the number of tokens, H the hidden width, N the number of query heads, G that of KV heads, D the head
size, E the number of experts, and K the number that each token is routed to.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from tidegate.kernels.delta_net import DeltaNetWeights, StateLayer, gated_delta_net
from tidegate.kernels.layout import PAGE_TOKENS, KvType
from tidegate.kernels.operands import (
    TRANSIENT,
    BatchRows,
    Ffn,
    HeadNorms,
    KvLayer,
    Matrix,
    ResidualUpdate,
    Rotation,
    Router,
)
from tidegate.kernels.quant.dequantize import dequantize
from tidegate.kernels.workspace import Workspace

# Each 8-bit KV type has a dtype and a largest value.
KV_FLOATS = {KvType.BF16: torch.bfloat16, KvType.F32: torch.float32}
KV_CODES = {KvType.FP8: (torch.float8_e4m3fn, 448.0), KvType.INT8: (torch.int8, 127.0)}


class Kernels:
    """A back end overrides what it does faster. A result may lie in `workspace`, and is valid until its scope ends."""

    def __init__(self) -> None:
        self.workspace = Workspace()

    def activations(self, count: int, width: int) -> Tensor:
        """Returns an uninitialised [count, width] tensor of the dtype that this back end's matmuls read."""
        return torch.empty(count, width)

    def side_stream(self) -> AbstractContextManager[None]:
        """Work in this context may overlap all that follows this call, until `add_norm` or `join_side_stream`."""
        return nullcontext()

    def join_side_stream(self) -> None:
        pass

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """Returns the tokens' embeddings, [T, H] in fp32."""
        return dequantized(table)[tokens]

    def add_norm(
        self, residual: Tensor, update: ResidualUpdate | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        """Adds to the residual stream in place, and writes its RMS norm to `out`."""
        if update and update.dense is not None:
            residual.add_(update.dense, alpha=update.scale)
        if update and update.expert_outputs is not None and update.topk_weights is not None:
            residual.add_((update.topk_weights[:, None] @ update.expert_outputs.float())[:, 0], alpha=update.scale)
        out.copy_(rms_norm(residual, weight, eps))

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Returns the RMS norm of x, which may be the residual stream or activations."""
        out = self.activations(*x.shape)
        self.add_norm(x, None, weight, eps, out)
        return out

    def linear(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor | None = None) -> Tensor:
        """Multiplies x by each transposed matrix, and returns the results side by side, in `out` if it is given."""
        result = torch.cat([x.float() @ dequantized(matrix).T for matrix in matrices], dim=1)
        return result if out is None else out.copy_(result)

    def logits(self, x: Tensor, head: Matrix, out: Tensor) -> None:
        """Multiplies at most MAX_GEMV_ROWS rows by the output head, and writes the logits to `out` in fp32."""
        out.copy_(self.linear(x, [head]))

    def ffn(self, x: Tensor, network: Ffn) -> Tensor:
        layout, data = network.layout, network.data
        gate = self.linear(x, [Matrix(data, layout.gate, layout.width, layout.hidden)])
        up = self.linear(x, [Matrix(data[layout.up_offset :], layout.up, layout.width, layout.hidden)])
        down = Matrix(data[layout.down_offset :], layout.down, layout.hidden, layout.width)
        return self.linear(F.silu(gate) * up, [down])

    def gate_rows(self, y: Tensor, x: Tensor, gate: Tensor) -> None:
        """Multiplies each row of y, in place, by the sigmoid of that row of x times `gate`, which is [H] in fp32."""
        y.mul_(torch.sigmoid(x.float() @ gate)[:, None])

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Returns each token's top-k experts, best first, and their weights. Both are [T, K]."""
        logits = x.float() @ router.weight.T
        if router.softcap:
            logits = router.softcap * torch.tanh(logits / router.softcap)
        scores = logits.softmax(1) if router.is_softmax else logits.sigmoid()
        ids = (scores if router.bias is None else scores + router.bias).topk(router.top_k).indices
        chosen = scores.gather(1, ids)
        return ids, router.scale * chosen / chosen.sum(1, keepdim=True)

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None, rotation: Rotation, rows: BatchRows, kv: KvLayer
    ) -> Tensor:
        """Applies QK-norm and RoPE to q and k, writes k and v to their KV pages, and returns q as [T, N, D]."""
        q, k, v = (x.float().unflatten(1, (-1, kv.layout.head_dim)) for x in (q, k, v))
        if norms:
            q, k = rms_norm(q, norms.q, norms.eps), rms_norm(k, norms.k, norms.eps)
        q, k = (x * rotation.cos[:, None] + x[..., rotation.partners] * rotation.sin[:, None] for x in (q, k))
        vectors = torch.stack([k, v]).transpose(1, 2)  # [2, G, T, D]
        entries = kv.table[rows.sequences, rows.positions // PAGE_TOKENS]
        for entry in entries.unique().tolist():
            on_page = entries == entry
            write_page(kv, entry, rows.positions[on_page] % PAGE_TOKENS, vectors[:, :, on_page])
        return q

    def attend(
        self, q: Tensor, gate: Tensor | None, scale: float, rows: BatchRows, kv: KvLayer, is_sigmoid: bool = False
    ) -> Tensor:
        """Returns causal attention times the gate's softplus or sigmoid, [T, N * D].

        The gate has a column for each head or element.
        """
        out = torch.empty(q.shape, device=q.device)
        for first, count in blocks_of(rows):
            positions = rows.positions[first : first + count, None]
            start = max(int(positions[0]) - kv.window + 1, 0) if kv.window else 0
            end = int(positions[-1]) + 1
            keys, values = read_positions(kv, int(rows.sequences[first]), start, end)  # each [G, end - start, D]
            distance = positions - torch.arange(start, end, device=q.device)
            visible = (distance >= 0) & (distance < (kv.window or end))
            queries = q[first : first + count].float().transpose(0, 1)
            attended = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
            out[first : first + count] = attended.transpose(0, 1)
        if gate is not None:
            out *= (gate.float().sigmoid() if is_sigmoid else F.softplus(gate.float())).unflatten(1, (q.shape[1], -1))
        return out.flatten(1)

    def rope_and_attend(
        self,
        qkv: Sequence[Tensor],
        gate: Tensor | None,
        norms: HeadNorms | None,
        rotation: Rotation,
        scale: float,
        rows: BatchRows,
        kv: KvLayer,
        is_sigmoid: bool = False,
    ) -> Tensor:
        """Is `rope_and_cache` and then `attend`, which a back end may fuse."""
        q, k, v = qkv
        return self.attend(self.rope_and_cache(q, k, v, norms, rotation, rows, kv), gate, scale, rows, kv, is_sigmoid)

    def delta_net(self, inputs: Tensor, weights: DeltaNetWeights, segments: Tensor, states: StateLayer) -> Tensor:
        """Runs a gated delta net between its projections, and writes the states that the segments name.

        `inputs` are as in `StateLayout.input_widths`, and the result is [T, output_width].
        """
        return gated_delta_net(inputs, weights, segments, states)


def dequantized(matrix: Matrix) -> Tensor:
    data = matrix.data[: matrix.format.nbytes(matrix.rows, matrix.columns)]
    return dequantize(data.cpu(), matrix.format, matrix.rows, matrix.columns).to(data.device)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def blocks_of(rows: BatchRows) -> Iterator[tuple[int, int]]:
    """Yields the first row and the length of each block. A decode row is a block of its own."""
    yield from ((row, 1) for row in range(rows.decode_rows))
    if rows.blocks is not None:
        yield from rows.blocks.tolist()


def page_views(kv: KvLayer, entry: int) -> tuple[Tensor, Tensor | None]:
    """Returns a page's stored values, [2, G, PAGE_TOKENS, D], and their scales if they have any."""
    layout = kv.layout
    start = entry - TRANSIENT if entry & TRANSIENT else entry + kv.offset
    data = kv.pool[start : start + layout.nbytes]
    shape = (2, layout.heads, PAGE_TOKENS, -1)
    if layout.type in KV_FLOATS:
        return data.view(KV_FLOATS[layout.type]).view(shape), None
    codes, scales = data.tensor_split([layout.vectors * layout.head_dim])
    return codes.view(shape), scales.view(torch.float32).view(shape)


def write_page(kv: KvLayer, entry: int, slots: Tensor, vectors: Tensor) -> None:
    codes, scales = page_views(kv, entry)
    if scales is None:
        codes[:, :, slots] = vectors.to(codes.dtype)
        return
    dtype, largest = KV_CODES[kv.layout.type]
    scales[:, :, slots] = scale = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-20) / largest
    scaled = vectors / scale
    codes[:, :, slots] = (scaled if dtype.is_floating_point else scaled.round()).to(dtype).view(torch.uint8)


def read_positions(kv: KvLayer, sequence: int, start: int, end: int) -> Tensor:
    """Returns a sequence's keys and values, [2, G, end - start, D] in fp32."""
    pages = []
    for entry in kv.table[sequence, start // PAGE_TOKENS : -(-end // PAGE_TOKENS)].tolist():
        codes, scales = page_views(kv, entry)
        pages.append(codes.float() if scales is None else codes.view(KV_CODES[kv.layout.type][0]).float() * scales)
    return torch.cat(pages, dim=2).narrow(2, start % PAGE_TOKENS, end - start)
