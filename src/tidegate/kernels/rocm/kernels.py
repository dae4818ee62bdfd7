"""Launches the kernels of an AMD GPU. All are in Triton, so they also run on NVIDIA's, where they are tested."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tidegate.kernels.layout import GPU_COLUMN_STEP, MAX_GEMV_ROWS, FfnLayout
from tidegate.kernels.operands import Ffn, Matrix, Router
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.rocm import matmul, routing
from tidegate.kernels.triton.kernels import F32, TritonKernels


@dataclass(frozen=True)
class SortedAssignments:
    """This holds a layer's token-expert assignments, sorted by expert."""

    addresses: Tensor  # [E]
    assignments: Tensor
    ranges: Tensor  # [E + 1, 2]: the start and count of the skipped assignments, and then of each expert's


class RocmKernels(TritonKernels):
    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        out = self.workspace.take(F32, len(tokens), table.columns)
        self.gpu.run_triton(
            matmul.get_rows, (len(tokens), table.columns // GPU_COLUMN_STEP), table.data, tokens, out,
            ROWS=table.rows, COLUMNS=table.columns, FORMAT=table.format.name, STEP=GPU_COLUMN_STEP, num_warps=1,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor | None = None) -> Tensor:
        widths = [matrix.rows for matrix in matrices]
        if out is None:
            out = self.activations(len(x), -(-sum(widths) // 16) * 16)[:, : sum(widths)]
        for matrix, part in zip(matrices, out.split(widths, dim=1), strict=True):
            self._matmul(x, matrix.data, part, len(x), (matrix.format, 0))
        return out

    def logits(self, x: Tensor, head: Matrix, out: Tensor) -> None:
        self._matmul(x, head.data, out, len(x), (head.format, 0))

    def ffn(self, x: Tensor, network: Ffn) -> Tensor:
        return self._ffn(x, network.data, network.layout, len(x))

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        logits = self.router_logits(x, router)
        ids, topk_weights = (self.workspace.take(dtype, len(x), router.top_k) for dtype in (torch.int32, F32))
        self.gpu.run_triton(
            routing.topk, (len(x),), logits, router.bias, ids, topk_weights,
            SPLITS=logits.shape[1], E=logits.shape[2], K=router.top_k, SOFTMAX=router.is_softmax,
            SOFTCAP=router.softcap or None, SCALE=router.scale, num_warps=1,
        )  # fmt: skip
        return ids, topk_weights

    def routed_ffn(self, x: Tensor, layout: FfnLayout, addresses: Tensor, ids: Tensor) -> Tensor:
        """Returns the experts' outputs, [T, K, H], which are zero for a negative id. It never waits for the GPU."""
        count, take = ids.numel(), self.workspace.take
        assignments, ranges = take(torch.int32, count), take(torch.int32, len(addresses) + 1, 2)
        self.gpu.run_triton(routing.sort_by_expert, (len(ranges),), ids, count, assignments, ranges, BLOCK=512)
        by_expert = SortedAssignments(addresses, assignments, ranges)
        return self._ffn(x, by_expert, layout, count).view(*ids.shape, -1)

    def _ffn(self, x: Tensor, weights: Tensor | SortedAssignments, layout: FfnLayout, count: int) -> Tensor:
        inner, out = self.activations(count, layout.width), self.activations(count, layout.hidden)
        self._matmul(x, weights, inner, len(x), (layout.gate, 0), (layout.up, layout.up_offset))
        self._matmul(inner, weights, out, len(x), (layout.down, layout.down_offset))
        return out

    def _matmul(
        self,
        x: Tensor,
        weights: Tensor | SortedAssignments,
        out: Tensor,
        step_rows: int,
        top: tuple[Format, int],
        bottom: tuple[Format, int] | None = None,
    ) -> None:
        """`top` and `bottom` are each a matrix's format and its offset in the weights."""
        (count, rows), columns = out.shape, x.shape[1]
        assert x.is_contiguous()
        if step_rows > MAX_GEMV_ROWS:
            tokens, block, step = 64, 64 if bottom else 128, 64
        else:  # Reading weights is all the work, so many small programs take long K steps.
            tokens, block, step = 16 if step_rows <= 16 else MAX_GEMV_ROWS, 16, math.gcd(columns, 256)
        if isinstance(weights, SortedAssignments):
            groups, sources = len(weights.ranges), [None, weights.addresses, weights.assignments, weights.ranges]
            tiles = min(count // tokens + groups, count)
        else:
            groups, sources, tiles = 0, [weights, None, None, None], -(-count // tokens)
        self.gpu.run_triton(
            matmul.matmul, (-(-rows // block), tiles), x, out, count, *sources,
            ROWS=rows, COLUMNS=columns, TOP=top[0].name, TOP_OFFSET=top[1],
            BOTTOM=bottom and bottom[0].name, BOTTOM_OFFSET=bottom and bottom[1],
            GROUPS=groups, ASSIGNMENTS_PER_INPUT=count // len(x), OUT_STRIDE=out.stride(0),
            TOKENS=tokens, BLOCK=block, STEP=step,
        )  # fmt: skip
