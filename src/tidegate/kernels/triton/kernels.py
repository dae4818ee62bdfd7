"""Launches the kernels that every GPU shares, which are in Triton: norms, the router's logits, RoPE and attention.

Activations are BF16 and lie in the workspace. Sums and the residual stream are fp32.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from triton import next_power_of_2

from tidegate.kernels.delta_net import DeltaNetWeights, StateLayer
from tidegate.kernels.layout import (
    MAX_ATTENTION_SPLITS,
    MAX_DECODE_GRAPH_ROWS,
    MAX_GRAPH_ROWS,
    MAX_STEP_SPLITS,
    PAGE_TOKENS,
    ROUTER_SPLITS,
)
from tidegate.kernels.operands import (
    PREFILL_BLOCK_ROWS,
    BatchRows,
    HeadNorms,
    KvLayer,
    ResidualUpdate,
    Rotation,
    Router,
)
from tidegate.kernels.reference import Kernels
from tidegate.kernels.torch_gpu import Event, TorchGpu
from tidegate.kernels.triton import attention, norm, rope, shared_expert
from tidegate.kernels.triton import router as router_kernels
from tidegate.kernels.triton.delta_net import run_delta_net

BF16, F32 = torch.bfloat16, torch.float32
# Triton spends half of the pipeline's stages on the page table. With fewer, a page's load would overlap nothing.
PREFILL_STAGES = 5
LOG2_E = math.log2(math.e)
MAX_ROUTER_GEMV_ROWS = 8  # The router's GEMV reads its weights again for each row.


class TritonKernels(Kernels):
    def __init__(self, gpu: TorchGpu) -> None:
        super().__init__()
        self.gpu = gpu
        self._side_stream_done: Event | None = None

    def activations(self, count: int, width: int) -> Tensor:
        return self.workspace.take(BF16, count, width)

    def side_stream(self) -> AbstractContextManager[None]:
        return self._side_stream_after(self.gpu.record_event())

    @contextmanager
    def _side_stream_after(self, event: Event) -> Iterator[None]:
        with self.gpu.stream("side", after=event):
            yield
            self._side_stream_done = self.gpu.record_event()

    def join_side_stream(self) -> None:
        self.gpu.wait_event(self._side_stream_done)
        self._side_stream_done = None

    def add_norm(
        self, residual: Tensor, update: ResidualUpdate | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self.join_side_stream()
        update = update or ResidualUpdate(scale=0.0)
        count, hidden = residual.shape
        block = next_power_of_2(hidden)
        self.gpu.run_triton(
            norm.add_norm, (count,), residual, update.dense, update.expert_outputs, update.topk_weights, weight, out,
            update.scale, eps,
            H=hidden, K=0 if update.expert_outputs is None else update.expert_outputs.shape[1], BLOCK=block,
            num_warps=min(max(block // 256, 1), 16),
        )  # fmt: skip

    def gate_rows(self, y: Tensor, x: Tensor, gate: Tensor) -> None:
        self.gpu.run_triton(
            shared_expert.gate_rows, (len(y),), y, x, gate, H=len(gate), BLOCK=next_power_of_2(len(gate))
        )

    def delta_net(self, inputs: Tensor, weights: DeltaNetWeights, segments: Tensor, states: StateLayer) -> Tensor:
        return run_delta_net(self.gpu, self.workspace, inputs, weights, segments, states)

    def router_logits(self, x: Tensor, router: Router) -> Tensor:
        """Returns [T, splits, E], whose sum over the splits is the logits."""
        count, (experts, hidden) = len(x), router.weight.shape
        # A short step needs small blocks, and split-K, to keep many SMs busy.
        block, step = (16, 128) if count <= 128 else (64, 64)
        splits = math.gcd(hidden // step, ROUTER_SPLITS) if MAX_ROUTER_GEMV_ROWS < count <= MAX_GRAPH_ROWS else 1
        logits = self.workspace.take(F32, count, splits, experts)
        if count <= MAX_ROUTER_GEMV_ROWS:
            self.gpu.run_triton(
                router_kernels.decode_logits, (experts, count), x, router.weight, logits,
                H=hidden, E=experts, BLOCK=next_power_of_2(hidden),
            )  # fmt: skip
        else:
            self.gpu.run_triton(
                router_kernels.prefill_logits, (-(-experts // block), -(-count // block), splits), x, router.weight,
                logits, count, H=hidden, E=experts, BLOCK=block, STEP=step, SPLITS=splits,
            )  # fmt: skip
        return logits

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None, rotation: Rotation, rows: BatchRows, kv: KvLayer
    ) -> Tensor:
        assert q.stride() == k.stride() == v.stride()
        heads, block = q.shape[1] // kv.layout.head_dim, max(next_power_of_2(kv.layout.heads), 8)
        out = self.workspace.take(BF16, len(q), heads, kv.layout.head_dim)
        self.gpu.run_triton(
            rope.rope_and_cache, (len(q), 2 + -(-heads // block)), q, k, v,
            *((norms.q, norms.k, norms.eps) if norms else (None, None, 0.0)),
            rotation.cos, rotation.sin, rotation.partners, rows.positions, rows.sequences, out, *pages_of(kv),
            STRIDE=q.stride(0), HEADS=heads, KV_HEADS=kv.layout.heads, D=kv.layout.head_dim,
            KV_TYPE=kv.layout.type.value, BLOCK=block,
        )  # fmt: skip
        return out

    def attend(
        self, q: Tensor, gate: Tensor | None, scale: float, rows: BatchRows, kv: KvLayer, is_sigmoid: bool = False
    ) -> Tensor:
        _, heads, head_dim = q.shape
        out = self.workspace.take(BF16, len(q), heads * head_dim)
        # Heads of 256 take twice the shared memory. They get fewer stages, and on most GPUs half the rows and keys.
        stages = PREFILL_STAGES if head_dim <= 128 else 3
        parts = 1 if head_dim <= 128 or self.gpu.has_large_shared_memory else 2
        cache = {"KV_HEADS": kv.layout.heads, "KV_TYPE": kv.layout.type.value, "WINDOW": kv.window}
        constants = {"HEADS": heads, "D": head_dim, "KEYS": PAGE_TOKENS // parts, **cache}
        gating = _gate_constants(heads, gate, is_sigmoid)
        if rows.blocks is not None:
            self.gpu.run_triton(
                attention.prefill_attention, (heads, parts * len(rows.blocks)), q, gate, out, scale * LOG2_E,
                rows.blocks, rows.positions, rows.sequences, *pages_of(kv), **constants, **gating,
                BLOCK=PREFILL_BLOCK_ROWS // parts, num_warps=8 // parts, num_stages=stages,
            )  # fmt: skip
        if rows.decode_rows:
            # A global layer always gets several splits, since one row may be very long.
            to_fill_gpu = -(-2 * self.gpu.multiprocessors // (rows.decode_rows * kv.layout.heads))
            splits = min(to_fill_gpu, kv.window // PAGE_TOKENS + 1) if kv.window else max(to_fill_gpu, 8)
            partial, lse = self._splits(rows.decode_rows, heads, kv, splits)
            self.gpu.run_triton(
                attention.decode_attention, (kv.layout.heads, lse.shape[2], len(lse)), q, partial, lse, scale * LOG2_E,
                rows.actual_decode_rows, rows.positions, rows.sequences, *pages_of(kv), **constants,
                BLOCK=max(next_power_of_2(heads // kv.layout.heads), 16), num_warps=4, num_stages=3,
            )  # fmt: skip
            self._merge_splits(partial, lse, gate, is_sigmoid, rows, out)
        return out

    def _splits(self, decode_rows: int, heads: int, kv: KvLayer, wanted: int) -> tuple[Tensor, Tensor]:
        """Returns room for the outputs and the log-sum-exps of that many splits, as far as the workspace allows."""
        shape = decode_rows, heads, min(wanted, MAX_ATTENTION_SPLITS, MAX_STEP_SPLITS // decode_rows)
        return self.workspace.take(F32, *shape, kv.layout.head_dim), self.workspace.take(F32, *shape)

    def _merge_splits(
        self, partial: Tensor, lse: Tensor, gate: Tensor | None, is_sigmoid: bool, rows: BatchRows, out: Tensor
    ) -> None:
        decode_rows, heads, splits, head_dim = partial.shape
        # In a large step, a program for each head would take longer to start than to run.
        program_heads = math.gcd(heads, 8) if decode_rows > MAX_DECODE_GRAPH_ROWS else 1
        block = max(next_power_of_2(splits), 4)
        self.gpu.run_triton(
            attention.merge_splits, (heads // program_heads, decode_rows), partial, lse, gate, out, splits,
            rows.actual_decode_rows, HEADS=heads, D=head_dim, **_gate_constants(heads, gate, is_sigmoid),
            BLOCK=block, PROGRAM_HEADS=program_heads, num_warps=max(block * head_dim // 2048, 1),
        )  # fmt: skip


def _gate_constants(heads: int, gate: Tensor | None, is_sigmoid: bool) -> dict[str, object]:
    kind = None if gate is None else "head" if gate.shape[1] == heads else "element"
    return {"GATE": kind, "GATE_STRIDE": 0 if gate is None else gate.stride(0), "SIGMOID": is_sigmoid}


def pages_of(kv: KvLayer) -> tuple[Tensor, Tensor, int, int]:
    return kv.pool, kv.table, kv.table.stride(0), kv.offset
