"""Runs each GPU kernel that a model uses, with the model's own shapes and weights, beside its PyTorch reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tidegate.checkpoint.config import LayerConfig, ModelConfig
from tidegate.checkpoint.stored import StoredFfn
from tidegate.kernels.blockwise_reference import BLOCK_ROWS, BlockwiseReference, row_block
from tidegate.kernels.delta_net import EMPTY, PREVIOUS, DeltaNetWeights, StateLayer
from tidegate.kernels.device import Device
from tidegate.kernels.layout import (
    MAX_DECODE_GRAPH_ROWS,
    MAX_GEMV_ROWS,
    MAX_GEMV_TOKENS_PER_EXPERT,
    MAX_GRAPH_ROWS,
    PAGE_TOKENS,
    FfnLayout,
)
from tidegate.kernels.operands import (
    PREFILL_BLOCK_ROWS,
    BatchRows,
    Ffn,
    HeadNorms,
    KvLayer,
    Matrix,
    ResidualUpdate,
    Router,
)
from tidegate.kernels.reference import Kernels, read_positions, write_page
from tidegate.models.decoder import Attention, Decoder
from tidegate.models.delta_net import DeltaNet
from tidegate.models.rope import Rotary
from tidegate.moe.experts import RoutedExperts, StepRows
from tidegate.planning.footprint import Footprint, pages_for

FIRST_POSITION = 590  # past a sliding window of 512, and in the middle of a page


@dataclass(frozen=True)
class Comparison:
    """Holds the outputs of a kernel and of its reference for the same tokens, with one row for each token."""

    actual: Tensor
    expected: Tensor

    @property
    def error(self) -> float:
        """Is the largest relative error of any row, or NaN, so that one wrong token cannot hide among right ones."""
        actual, expected = (values.float().cpu().flatten(1) for values in (self.actual, self.expected))
        return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).max().item()


Check = Callable[[], Iterator[Comparison]]


class KernelChecks:
    """Each check runs one step of each size in `token_counts`, since the size decides which kernel runs."""

    def __init__(
        self, device: Device, ops: Kernels, experts: RoutedExperts, footprint: Footprint, token_counts: Sequence[int]
    ) -> None:
        self._device, self._ops, self._experts, self._footprint = device, ops, experts, footprint
        self._token_counts, self._max_tokens = token_counts, max(token_counts)
        self._reference = BlockwiseReference()
        self._generator = torch.Generator().manual_seed(0)

    def by_name(self, decoders: Sequence[Decoder]) -> dict[str, Check]:
        """Returns the checks. A name holds the shapes and formats, so layers that are alike share one check."""
        stored = self._footprint.model
        layouts = {layer.experts[0].layout: index for index, layer in enumerate(stored.layers) if layer.experts}
        checks = {name: check for decoder in decoders for name, check in self._of_decoder(decoder)}
        for layout, index in layouts.items():
            checks[f"routed experts, {_describe_ffn(layout)}"] = partial(self._routed_experts, index)
        return checks

    def _of_decoder(self, decoder: Decoder) -> Iterator[tuple[str, Check]]:
        config = decoder.config
        yield f"embedding, {_describe(decoder.embedding)}", partial(self._embedding, decoder.embedding)
        yield f"output head, {_describe(decoder.head)}", partial(self._head, decoder.head)
        for layer, layer_config in zip(decoder.layers, config.layers, strict=True):
            attention, has_ffn, top_k = layer.attention, layer.ffn is not None, config.top_k if layer.router else 0
            for matrix in (*attention.projections, attention.output):
                yield f"matmul, {_describe(matrix)}", partial(self._matmul, matrix)
            if isinstance(attention, Attention):
                name = f"attention, widths {attention.widths}, window {layer_config.window}"
                yield f"{name}, {self._footprint.kv_type.value} KV", partial(self._attention, attention, layer_config)
            else:
                order = "tiled" if attention.weights.is_tiled else "grouped"
                name = f"gated delta net, widths {attention.layout.input_widths}, {order} heads"
                yield name, partial(self._delta_net, attention)
            name = f"RMS norm, width {config.hidden}, adding {int(has_ffn)} dense and {top_k} routed outputs"
            yield name, partial(self._norm, config, has_ffn, top_k)
            if layer.ffn:
                yield f"feed-forward network, {_describe_ffn(layer.ffn.layout)}", partial(self._ffn, layer.ffn)
            if layer.ffn_gate is not None:
                yield f"shared expert's gate, width {config.hidden}", partial(self._shared_expert_gate, config.hidden)
            if layer.router:
                yield f"router, {top_k} of {len(layer.router.weight)} experts", partial(self._router, layer.router)

    def _embedding(self, table: Matrix) -> Iterator[Comparison]:
        first = _last_block(table)
        block = row_block(table, first)
        tokens = torch.tensor([0, block.rows // 2, block.rows - 1])
        yield Comparison(self._ops.embed(self._on_gpu(first + tokens), table), self._reference.embed(tokens, block))

    def _head(self, head: Matrix) -> Iterator[Comparison]:
        """Only the head's last rows are compared: the reference would take seconds over all of them."""
        x, first = self._normal(MAX_GEMV_ROWS, head.columns), _last_block(head)
        expected = self._reference.linear(x, [row_block(head, first)])
        for count in self._steps(limit=MAX_GEMV_ROWS):
            logits = self._device.empty(torch.float32, count, head.rows)
            self._ops.logits(self._on_gpu(x[:count]), head, logits)
            yield Comparison(logits[:, first:], expected[:count])

    def _matmul(self, matrix: Matrix) -> Iterator[Comparison]:
        x = self._normal(self._max_tokens, matrix.columns)
        expected = self._reference.linear(x, [matrix])
        for count in self._steps():
            yield Comparison(self._ops.linear(self._on_gpu(x[:count]), [matrix]), expected[:count])

    def _ffn(self, network: Ffn) -> Iterator[Comparison]:
        x = self._normal(self._max_tokens, network.layout.hidden)
        expected = self._reference.ffn(x, network)
        for count in self._steps():
            yield Comparison(self._ops.ffn(self._on_gpu(x[:count]), network), expected[:count])

    def _shared_expert_gate(self, hidden: int) -> Iterator[Comparison]:
        gate = self._normal(hidden).float() / hidden**0.5
        for count in self._steps():
            y, x = self._normal(2, count, hidden)
            actual, expected = self._on_gpu(y), y.float()
            self._ops.gate_rows(actual, self._on_gpu(x), self._on_gpu(gate))
            self._reference.gate_rows(expected, x, gate)
            yield Comparison(actual, expected)

    def _norm(self, config: ModelConfig, has_dense: bool, top_k: int) -> Iterator[Comparison]:
        hidden, weight = config.hidden, self._normal(config.hidden).float()
        for count in self._steps():
            dense = self._normal(count, hidden) if has_dense else None
            routed = (self._normal(count, top_k, hidden), self._normal(count, top_k).float()) if top_k else (None, None)
            residual, expected = self._normal(count, hidden).float(), torch.empty(count, hidden)
            update = ResidualUpdate(0.5, *(None if part is None else self._on_gpu(part) for part in (dense, *routed)))
            out = self._ops.activations(count, hidden)
            self._ops.add_norm(self._on_gpu(residual), update, self._on_gpu(weight), config.norm_eps, out)
            self._reference.add_norm(residual, ResidualUpdate(0.5, dense, *routed), weight, config.norm_eps, expected)
            yield Comparison(out, expected)

    def _router(self, router: Router) -> Iterator[Comparison]:
        """Rounding may swap the last expert that is chosen with the next one, so either is accepted."""
        experts, hidden = router.weight.shape
        weight, bias = self._normal(experts, hidden).float() / hidden**0.5, None
        on_gpu = replace(router, weight=self._on_gpu(weight))
        if router.bias is not None:
            bias = self._normal(experts).float() / 4
            on_gpu = replace(on_gpu, bias=self._on_gpu(bias))
        lenient = replace(router, weight=weight, bias=bias, top_k=min(router.top_k + 2, experts))
        for count in self._steps(also=[MAX_GRAPH_ROWS + 1]):  # a long prompt's router has larger blocks
            x = self._normal(count, hidden)
            ids, weights = (values.cpu() for values in self._ops.route(self._on_gpu(x), on_gpu))
            actual = torch.zeros(count, experts).scatter(1, ids.long(), weights)
            expected = torch.zeros(count, experts).scatter(1, *self._reference.route(x, lenient)) * (actual != 0)
            yield Comparison(actual, router.scale * expected / expected.sum(1, keepdim=True))

    def _attention(self, attention: Attention, config: LayerConfig) -> Iterator[Comparison]:
        """This also checks RoPE and the writes to the KV cache."""
        norms = attention.norms
        cpu_norms = norms and HeadNorms(norms.q.cpu(), norms.k.cpu(), norms.eps)
        cpu_kv, total = self._random_kv(config.window), sum(attention.widths)
        devices = self._device.torch_device, torch.device("cpu")
        rotary, cpu_rotary = (Rotary(config.rope, cpu_kv.layout.head_dim, device) for device in devices)
        for count in self._steps():
            kv = replace(cpu_kv, pool=self._on_gpu(cpu_kv.pool), table=self._on_gpu(cpu_kv.table))
            rows, cpu_rows = (_consecutive_rows(count, device) for device in devices)
            projected = self._normal(count, total + -total % 16)  # padded as the projection's output is
            q, k, v, *gate = self._on_gpu(projected)[:, :total].split(list(attention.widths), dim=1)
            cpu_q, cpu_k, cpu_v, *cpu_gate = projected[:, :total].split(list(attention.widths), dim=1)

            rotation, cpu_rotation = rotary.at(rows.positions), cpu_rotary.at(cpu_rows.positions)
            scale, is_sigmoid = attention.scale, attention.is_gate_sigmoid
            out = self._ops.rope_and_attend(
                (q, k, v), gate[0] if gate else None, norms, rotation, scale, rows, kv, is_sigmoid
            )
            cpu_q = self._reference.rope_and_cache(cpu_q, cpu_k, cpu_v, cpu_norms, cpu_rotation, cpu_rows, cpu_kv)
            written = replace(cpu_kv, pool=kv.pool.cpu())
            stored = (read_positions(cache, 0, FIRST_POSITION, FIRST_POSITION + count) for cache in (written, cpu_kv))
            yield Comparison(*(vectors.movedim(2, 0) for vectors in stored))
            # Both sides round q to BF16, and read the GPU's own keys and values.
            cpu_q = cpu_q.bfloat16()
            yield Comparison(
                out, self._reference.attend(cpu_q, cpu_gate[0] if gate else None, scale, cpu_rows, written, is_sigmoid)
            )

    def _delta_net(self, net: DeltaNet) -> Iterator[Comparison]:
        """A step has a decode row, and then a new prompt that leaves a snapshot half way."""
        layout, weights, width = net.layout, net.weights, sum(net.layout.input_widths)
        conv, decay, dt_bias, norm = (x.cpu() for x in (weights.conv, weights.decay, weights.dt_bias, weights.norm))
        cpu_weights = DeltaNetWeights(conv, decay, dt_bias, norm, weights.eps, weights.is_tiled)
        pool, table = torch.zeros(3, layout.nbytes, dtype=torch.uint8), torch.arange(3) * layout.nbytes
        cpu_states = StateLayer(pool.flatten(), table, layout)
        for count in self._steps():
            inputs, half = self._normal(count, layout.input_stride), count // 2
            cpu_segments = torch.tensor([(0, 1, 0, 0), (1, half, EMPTY, 1), (1 + half, count - 1 - half, PREVIOUS, 2)])
            states = StateLayer(self._on_gpu(cpu_states.pool), self._on_gpu(table), layout)
            yield Comparison(
                self._ops.delta_net(self._on_gpu(inputs)[:, :width], weights, self._on_gpu(cpu_segments), states),
                self._reference.delta_net(inputs[:, :width], cpu_weights, cpu_segments, cpu_states),
            )
            # S and the convolution's inputs are compared apart, since the inputs are far larger.
            parts = (
                data.view(torch.float32)
                .view(-1, layout.head_floats)
                .tensor_split([layout.key_dim * layout.value_dim], 1)
                for data in (states.pool, pool)
            )
            yield from map(Comparison, *parts)
            pool[0] = pool[2]  # The next step's decode row continues this prompt.

    def _routed_experts(self, index: int) -> Iterator[Comparison]:
        """Goes through the expert cache, and so also covers the copies over PCIe and the CPU's share.

        Every token takes the same experts, in its own order. Of those, the first is compared because it is the
        likeliest to be resident, and the last because it is the likeliest to miss the cache.
        """
        model = self._footprint.model
        stored, top_k = model.layers[index].experts, model.config.top_k
        chosen = torch.full((top_k,), -1, dtype=torch.int32)  # a rank may hold fewer experts than a token takes
        chosen[: len(stored)] = torch.linspace(0, len(stored) - 1, min(top_k, len(stored))).round()
        # The more experts a model has, the longer a prompt must be for them to run on the GEMM kernel.
        max_gemv_tokens = max(MAX_GEMV_TOKENS_PER_EXPERT * len(stored) // top_k, MAX_GEMV_ROWS)
        gemm_tokens = min(max_gemv_tokens + 1, MAX_GRAPH_ROWS)
        max_tokens = max(self._max_tokens, gemm_tokens)
        all_ids = torch.stack([chosen.roll(token) for token in range(max_tokens)])
        all_x = self._normal(max_tokens, model.config.hidden)
        expected = {id: self._reference.ffn(all_x, _read(stored[id])) for id in (0, int(chosen.max()))}
        self._experts.begin_step(StepRows())
        for count in self._steps(also=[gemm_tokens] if gemm_tokens > self._max_tokens else []):
            x, ids = self._on_gpu(all_x[:count]), self._on_gpu(all_ids[:count])
            outputs = self._experts.on_demand(index, x, ids).cpu()
            self._experts.check()
            for id, reference in expected.items():
                yield Comparison(outputs[all_ids[:count] == id], reference[:count])

    def _steps(self, limit: int | None = None, also: Sequence[int] = ()) -> Iterator[int]:
        """Yields each step's number of tokens, and then frees the workspace that the step has used."""
        for count in [*self._token_counts, *also]:
            if limit is None or count <= limit:
                with self._ops.workspace.scope():
                    yield count

    def _random_kv(self, window: int | None) -> KvLayer:
        """Returns one sequence's full cache on the CPU, with its pages out of order."""
        layout, pages = self._footprint.kv_layout, pages_for(FIRST_POSITION + self._max_tokens)
        table = torch.randperm(pages, generator=self._generator)[None] * layout.nbytes
        kv = KvLayer(torch.empty(pages * layout.nbytes, dtype=torch.uint8), table, 0, layout, window)
        for entry in table[0].tolist():
            vectors = self._normal(2, layout.heads, PAGE_TOKENS, layout.head_dim).float()
            write_page(kv, entry, torch.arange(PAGE_TOKENS), vectors)
        return kv

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).bfloat16()

    def _on_gpu(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device.torch_device, copy=True)


def _consecutive_rows(count: int, device: torch.device) -> BatchRows:
    """A decode step's tokens attend one by one. So do a longer step's first two, and the others attend in blocks."""
    positions = FIRST_POSITION + torch.arange(count, device=device)
    if count <= MAX_DECODE_GRAPH_ROWS:
        return BatchRows(positions, torch.zeros_like(positions), count, None)
    blocks = [(first, min(count - first, PREFILL_BLOCK_ROWS)) for first in range(2, count, PREFILL_BLOCK_ROWS)]
    return BatchRows(positions, torch.zeros_like(positions), 2, torch.tensor(blocks, device=device))


def _read(expert: StoredFfn) -> Ffn:
    data = np.zeros(expert.layout.nbytes, np.uint8)
    expert.read_into(data)
    return Ffn(torch.from_numpy(data), expert.layout)


def _last_block(matrix: Matrix) -> int:
    """Returns the first row of the matrix's last block of rows."""
    return (matrix.rows - 1) // BLOCK_ROWS * BLOCK_ROWS


def _describe(matrix: Matrix) -> str:
    return f"{matrix.format.name} {matrix.rows} x {matrix.columns}"


def _describe_ffn(layout: FfnLayout) -> str:
    return f"{layout.gate.name}/{layout.up.name}/{layout.down.name} {layout.width} x {layout.hidden}"
