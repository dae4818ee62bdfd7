"""The forward pass of a decoder-only transformer. Every model family runs through it, by configuration.

Each layer adds two updates to the residual stream, and each update is computed from the stream's RMS norm:

    residual += attention(norm(residual))
    residual += ffn(norm(residual)) + the sum over the K chosen experts of topk_weight * expert(norm(residual))

In a hybrid model, most layers have a gated delta net (`delta_net.py`) in place of attention.

Shapes are written with these letters:

    T  tokens in the step      N  query heads    K  experts chosen per token
    H  hidden width            D  head size      V  vocabulary size
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from tidegate.checkpoint.config import ModelConfig, Rope
from tidegate.kernels.delta_net import StateLayer
from tidegate.kernels.layout import MAX_GEMV_ROWS
from tidegate.kernels.operands import BatchRows, Ffn, HeadNorms, KvLayer, Matrix, ResidualUpdate, Rotation, Router
from tidegate.kernels.reference import Kernels
from tidegate.models.delta_net import DeltaNet
from tidegate.models.rope import Rotary

# Takes a layer's index, hidden [T, H], topk_ids [T, K] and topk_weights [T, K]. Returns the experts' outputs [T, K, H]
# and the weights to sum them with [T, K]. One that has already summed them returns K = 1 and weights of 1.
Experts = Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Taps:
    """Collects the auxiliary hidden states that a drafter reads: the residual stream after some of the layers.

    They are normed at once, because the raw stream reaches a million.
    """

    norms: dict[int, Tensor]  # by the index of the layer
    eps: float
    hidden_states: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Attention:
    projections: tuple[Matrix, ...]  # their rows, in order, produce q, k, v and the output gate
    widths: tuple[int, ...]  # of q, k, v and, if there is one, the output gate
    norms: HeadNorms | None
    output: Matrix
    scale: float
    is_gate_sigmoid: bool = False  # Otherwise the output gate goes through softplus.

    def __call__(self, ops: Kernels, hidden: Tensor, rotation: Rotation, rows: BatchRows, kv: KvLayer) -> Tensor:
        q, k, v, *gate = ops.linear(hidden, self.projections).split(list(self.widths), dim=1)
        # This also writes k and v to the KV cache. Its result is [T, N * D].
        attended = ops.rope_and_attend(
            (q, k, v), gate[0] if gate else None, self.norms, rotation, self.scale, rows, kv, self.is_gate_sigmoid
        )
        return ops.linear(attended, [self.output])  # [T, H]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    attention: Attention | DeltaNet
    ffn_norm: Tensor
    ffn: Ffn | None  # a dense layer's feed-forward network, or a sparse layer's shared expert
    router: Router | None  # None in a dense layer
    ffn_gate: Tensor | None = None  # [H]. The shared expert's output is scaled by sigmoid(ffn_gate . hidden).


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Matrix
    rotaries: dict[Rope, Rotary]

    def __call__(
        self,
        ops: Kernels,
        tokens: Tensor,
        rows: BatchRows,
        kv: Sequence[KvLayer | StateLayer],
        experts: Experts | None,
        taps: Taps | None = None,
        is_unread: Tensor | None = None,
    ) -> Tensor:
        """Takes token ids [T], and returns the final hidden states [T, H], already normed.

        Rows that `is_unread` [T] marks only fill the cache. They skip the last layer's experts, so ignore them.
        """
        config, eps = self.config, self.config.norm_eps
        rotations = self.rotations(rows)
        # `add_norm` adds an update to `residual` and writes the norm of the sum to `hidden`, in one kernel. So each
        # layer ends by applying the norm that the next one begins with.
        input_norms = [*(layer.attention_norm for layer in self.layers), self.norm]

        residual = scaled(ops.embed(tokens, self.embedding), config.embedding_scale)  # [T, H]
        hidden = ops.activations(len(residual), config.hidden)  # [T, H]
        ops.add_norm(residual, None, input_norms[0], eps, out=hidden)
        for index, layer in enumerate(self.layers):
            with ops.workspace.scope():  # a scope frees its temporary tensors when it ends
                attended = self._attend(ops, hidden, index, rotations, rows, kv[index])
                update = ResidualUpdate(config.residual_scale, attended)
                ops.add_norm(residual, update, layer.ffn_norm, eps, out=hidden)
            with ops.workspace.scope():
                is_read_later = index + 1 < len(self.layers) or (taps and index in taps.norms)
                update = self._feed_forward(ops, hidden, index, experts, None if is_read_later else is_unread)
                ops.add_norm(residual, update, input_norms[index + 1], eps, out=hidden)
            if taps and index in taps.norms:
                taps.hidden_states.append(ops.norm(residual, taps.norms[index], taps.eps))
        return hidden

    def accept_drafts(self, ops: Kernels, rows: int, segments: Tensor, kv: Sequence[KvLayer | StateLayer]) -> None:
        """Adds the last step's accepted drafts, which `segments` names among its first `rows`, to the recurrent states.

        A state cannot be rolled back, so that step itself has left all of its drafts out.
        """
        for layer, states in zip(self.layers, kv, strict=True):
            if isinstance(layer.attention, DeltaNet):
                assert isinstance(states, StateLayer)
                with ops.workspace.scope():
                    layer.attention.replay(ops, rows, segments, states)

    def _attend(
        self,
        ops: Kernels,
        hidden: Tensor,
        index: int,
        rotations: dict[Rope, Rotation],
        rows: BatchRows,
        cache: KvLayer | StateLayer,
    ) -> Tensor:
        attention = self.layers[index].attention
        if isinstance(attention, DeltaNet):
            assert isinstance(cache, StateLayer) and rows.segments is not None
            return attention(ops, hidden, rows.segments, cache)
        assert isinstance(cache, KvLayer)
        return attention(ops, hidden, rotations[self.config.layers[index].rope], rows, cache)

    def _feed_forward(
        self, ops: Kernels, hidden: Tensor, index: int, experts: Experts | None, is_skipped: Tensor | None
    ) -> ResidualUpdate:
        layer, scale = self.layers[index], self.config.residual_scale
        if layer.router is None:
            return ResidualUpdate(scale, dense_ffn(ops, hidden, layer))
        assert experts
        # A shared expert runs at the same time as the routed ones. A graph favours the branch that was launched first,
        # so the router comes before it.
        beside_router = ops.side_stream()
        topk_ids, topk_weights = ops.route(hidden, layer.router)  # both [T, K]
        dense = None
        if layer.ffn:
            with beside_router:
                dense = dense_ffn(ops, hidden, layer)
        if is_skipped is not None:
            topk_ids.masked_fill_(is_skipped[:, None], -1)
        expert_outputs, topk_weights = experts(index, hidden, topk_ids, topk_weights)  # [T, K, H], [T, K]
        return ResidualUpdate(scale, dense, expert_outputs, topk_weights)

    def logits(self, ops: Kernels, hidden: Tensor, out: Tensor) -> None:
        """Takes final hidden states [T, H], and writes their logits [T, V] to `out`."""
        for first in range(0, len(hidden), MAX_GEMV_ROWS):  # the output head has only a GEMV kernel
            chunk = slice(first, first + MAX_GEMV_ROWS)
            ops.logits(hidden[chunk], self.head, out[chunk])
        scaled(out, self.config.logit_scale)

    def rotations(self, rows: BatchRows) -> dict[Rope, Rotation]:
        """Returns the rows' cosines and sines, computed once for each kind of RoPE that the layers use."""
        return {rope: rotary.at(rows.positions) for rope, rotary in self.rotaries.items()}


def dense_ffn(ops: Kernels, hidden: Tensor, layer: Layer) -> Tensor:
    """Returns the output [T, H] of a dense layer's feed-forward network, or of a shared expert."""
    assert layer.ffn
    output = ops.ffn(hidden, layer.ffn)
    if layer.ffn_gate is not None:
        ops.gate_rows(output, hidden, layer.ffn_gate)
    return output


def scaled(x: Tensor, scale: float) -> Tensor:
    """Multiplies in place, and launches no kernel for a scale of 1."""
    return x if scale == 1 else x.mul_(scale)
