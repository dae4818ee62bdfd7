"""The CPU back end: every kernel runs in the native library, on fp32 activations."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tidegate.kernels.cpu.library import CpuLibrary
from tidegate.kernels.delta_net import DeltaNetWeights, StateLayer
from tidegate.kernels.layout import FfnLayout
from tidegate.kernels.operands import BatchRows, Ffn, HeadNorms, KvLayer, Matrix, ResidualUpdate, Rotation, Router
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.reference import Kernels


class CpuKernels(Kernels):
    def __init__(self, library: CpuLibrary) -> None:
        super().__init__()
        self.library = library

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        out = torch.empty(len(tokens), table.columns)
        self.library.get_rows(table.data, table.format, table.rows, table.columns, tokens, out)
        return out

    def add_norm(
        self, residual: Tensor, update: ResidualUpdate | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self.library.add_norm(residual, update, weight, eps, out)

    def linear(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor | None = None) -> Tensor:
        widths = [matrix.rows for matrix in matrices]
        if out is None:
            out = torch.empty(len(x), sum(widths))
        for matrix, part in zip(matrices, out.split_with_sizes(widths, dim=1), strict=True):
            self.library.linear(x, matrix.data, matrix.format, matrix.rows, part)
        return out

    def logits(self, x: Tensor, head: Matrix, out: Tensor) -> None:
        self.library.linear(x, head.data, head.format, head.rows, out)

    def ffn(self, x: Tensor, network: Ffn) -> Tensor:
        addresses, out = _repeated(network.data.data_ptr(), len(x)), torch.empty(x.shape)
        self.library.ffn(x, network.layout, addresses, _assignment_tokens(len(x), 1), out)
        return out

    def gate_rows(self, y: Tensor, x: Tensor, gate: Tensor) -> None:
        y.mul_(self.linear(x, [Matrix(gate.view(torch.uint8), Format.F32, 1, len(gate))]).sigmoid_())

    def routed_ffn(self, x: Tensor, layout: FfnLayout, addresses: Tensor) -> Tensor:
        """Sends each token through the experts at its row of `addresses`, and returns their outputs, [T, K, H]."""
        count, top_k = addresses.shape
        out = torch.empty(count * top_k, layout.hidden)
        self.library.ffn(x, layout, addresses.flatten(), _assignment_tokens(count, top_k), out)
        return out.view(count, top_k, -1)

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        count, experts = len(x), len(router.weight)
        logits = torch.empty(count, experts)
        self.library.linear(x, router.weight.view(torch.uint8).flatten(), Format.F32, experts, logits)
        ids, topk_weights = torch.empty(count, router.top_k, dtype=torch.int64), torch.empty(count, router.top_k)
        self.library.topk_experts(logits, router, ids, topk_weights)
        return ids, topk_weights

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None, rotation: Rotation, rows: BatchRows, kv: KvLayer
    ) -> Tensor:
        out = torch.empty(len(q), q.shape[1] // kv.layout.head_dim, kv.layout.head_dim)
        self.library.rope_and_cache((q, k, v), norms, rotation, rows, kv, out)
        return out

    def attend(
        self, q: Tensor, gate: Tensor | None, scale: float, rows: BatchRows, kv: KvLayer, is_sigmoid: bool = False
    ) -> Tensor:
        out = torch.empty(len(q), q.shape[1] * q.shape[2])
        self.library.attend(q, gate, scale, rows, kv, is_sigmoid, out)
        return out

    def delta_net(self, inputs: Tensor, weights: DeltaNetWeights, segments: Tensor, states: StateLayer) -> Tensor:
        out = torch.empty(len(inputs), states.layout.output_width)
        self.library.delta_net(inputs, weights, segments, states, out)
        return out


# These are cached, so that a recorded step does not make them again.
@lru_cache(maxsize=16)
def _assignment_tokens(count: int, top_k: int) -> Tensor:
    return torch.arange(count * top_k) // top_k


@lru_cache(maxsize=256)
def _repeated(address: int, count: int) -> Tensor:
    return torch.full((count,), address)
