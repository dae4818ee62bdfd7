"""An NVIDIA GPU runs the matmuls, the top-k and a short step's attention in CUDA, and the rest in Triton."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tidegate.kernels.cuda.attention import can_fuse, decode_attention, fused_splits
from tidegate.kernels.cuda.compiler import Constants
from tidegate.kernels.cuda.device import CudaDevice
from tidegate.kernels.cuda.matmul import (
    GEMV_TILE,
    MatmulShape,
    ResidentChoices,
    Tiles,
    ffn_shapes,
    get_rows,
    matmul,
    routed_matmul,
    to_mma_order,
)
from tidegate.kernels.layout import MAX_DENSE_GEMV_ROWS, FfnLayout
from tidegate.kernels.operands import BatchRows, Ffn, HeadNorms, KvLayer, Matrix, Rotation, Router
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.triton.kernels import BF16, F32, TritonKernels


@dataclass(frozen=True)
class RoutedBuffers:
    """These are the activations of one layer's routed experts."""

    x: Tensor  # [T, H], in the column order that the tiles' kernel reads
    inner: Tensor  # [T * K, the experts' width]
    outputs: Tensor  # [T * K, H]


class CudaKernels(TritonKernels):
    gpu: CudaDevice

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        out = self.workspace.take(F32, len(tokens), table.columns)
        get_rows(self.gpu, table, tokens, out)
        return out

    def linear(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor | None = None) -> Tensor:
        widths = [matrix.rows for matrix in matrices]
        if out is None:
            out = self.workspace.take(BF16, len(x), -(-sum(widths) // 16) * 16)[:, : sum(widths)]
        for matrix, part in zip(matrices, out.split(widths, dim=1), strict=True):
            if len(x) <= MAX_DENSE_GEMV_ROWS:
                matmul(self.gpu, MatmulShape(matrix.rows, matrix.columns, matrix.format), matrix.data, x, part)
            else:
                with self.workspace.scope():
                    torch.mm(x, self._in_bf16(matrix).T, out=part)
        return out

    def _in_bf16(self, matrix: Matrix) -> Tensor:
        if matrix.format is Format.BF16:
            return matrix.data.view(BF16).view(matrix.rows, matrix.columns)
        weights = self.workspace.take(BF16, matrix.rows, matrix.columns)
        get_rows(self.gpu, matrix, None, weights)
        return weights

    def logits(self, x: Tensor, head: Matrix, out: Tensor) -> None:
        matmul(self.gpu, MatmulShape(head.rows, head.columns, head.format), head.data, x, out)

    def ffn(self, x: Tensor, network: Ffn) -> Tensor:
        if len(x) > MAX_DENSE_GEMV_ROWS:
            x = to_mma_order(x, self.activations(*x.shape))
        for shape in ffn_shapes(network.layout):
            out = self.workspace.take(BF16, len(x), shape.rows)
            matmul(self.gpu, shape, network.data, x, out)
            x = out
        return x

    def routed_buffers(self, x: Tensor, layout: FfnLayout, top_k: int, tile_tokens: int) -> RoutedBuffers:
        if tile_tokens != GEMV_TILE:
            x = to_mma_order(x, self.activations(*x.shape))
        inner, outputs = (self.activations(len(x) * top_k, width) for width in (layout.width, layout.hidden))
        return RoutedBuffers(x, inner, outputs)

    def routed_ffn(self, layout: FfnLayout, work: Tiles | ResidentChoices, buffers: RoutedBuffers) -> None:
        """Runs the experts for the assignments that `work` covers, and writes no other rows of the outputs."""
        gate_and_up, down = ffn_shapes(layout)
        routed_matmul(self.gpu, gate_and_up, work, buffers.x, buffers.inner)
        routed_matmul(self.gpu, down, work, buffers.inner, buffers.outputs)

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        logits = self.router_logits(x, router)
        count, splits, experts = logits.shape
        ids, topk_weights = (self.workspace.take(dtype, count, router.top_k) for dtype in (torch.int32, F32))
        constants: Constants = {
            "EXPERTS": experts,
            "SPLITS": splits,
            "TOP_K": router.top_k,
            "SOFTMAX": router.is_softmax,
            "SOFTCAP": float(router.softcap or 0),
            "SCALE": float(router.scale),
        }
        self.gpu.run_cuda("topk", constants, (count, 1), -(-experts // 32) * 32, logits, router.bias, ids, topk_weights)
        return ids, topk_weights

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
        count, heads = len(qkv[0]), qkv[0].shape[1] // kv.layout.head_dim
        if not can_fuse(heads, rows, kv):
            return super().rope_and_attend(qkv, gate, norms, rotation, scale, rows, kv, is_sigmoid)
        out, splits = self.activations(*qkv[0].shape), self._splits(count, heads, kv, fused_splits(self.gpu, count, kv))
        decode_attention(self.gpu, qkv, norms, rotation, scale, rows, kv, splits)
        self._merge_splits(*splits, gate, is_sigmoid, rows, out)
        return out
