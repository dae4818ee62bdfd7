"""The DFlash drafter: a small dense decoder whose past keys and values are made from the target's residual stream.

T tokens, H hidden width, J layers of the target that are tapped, V vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tidegate.kernels.operands import BatchRows, KvLayer, Matrix
from tidegate.kernels.reference import Kernels
from tidegate.models.decoder import Attention, Decoder, Taps


@dataclass(frozen=True)
class DFlash:
    decoder: Decoder  # it shares the target's embedding and output head
    tap_norms: dict[int, Tensor]  # by the index of the target's layer
    mixer: Matrix
    context_norm: Tensor
    kv_projections: tuple[tuple[Matrix, ...], ...]  # each layer's k and v projections
    mask_token: int

    def taps(self) -> Taps:
        """Returns an empty collector, which one forward pass of the target fills."""
        return Taps(self.tap_norms, self.decoder.config.norm_eps)

    def write_context_kv(self, ops: Kernels, taps: Taps, rows: BatchRows, kv: Sequence[KvLayer]) -> None:
        """Writes every drafter layer's keys and values for the rows that the target has just computed."""
        config, eps = self.decoder.config, self.decoder.config.norm_eps
        joined = ops.activations(len(rows.positions), self.mixer.columns)  # [T, J * H]
        torch.cat(taps.hidden_states, dim=1, out=joined)
        context = ops.norm(ops.linear(joined, [self.mixer]), self.context_norm, eps)  # [T, H]
        rotations = self.decoder.rotations(rows)
        for index, layer in enumerate(self.decoder.layers):
            assert isinstance(layer.attention, Attention)
            with ops.workspace.scope():
                normed = ops.norm(context, layer.attention_norm, eps)
                k, v = ops.linear(normed, self.kv_projections[index]).chunk(2, dim=1)
                rotation = rotations[config.layers[index].rope]
                # The kernel needs a query too, so it is given the keys, and its result is dropped.
                ops.rope_and_cache(k, k, v, layer.attention.norms, rotation, rows, kv[index])

    def predict(
        self, ops: Kernels, tokens: Tensor, is_draft: Tensor, rows: BatchRows, kv: Sequence[KvLayer], out: Tensor
    ) -> None:
        """Writes logits [T, V] to `out`. A draft row's logits predict the token at its own position, not the next one.

        The keys and values that this writes are scratch, and `write_context_kv` later replaces them.
        """
        hidden = self.decoder(ops, tokens.masked_fill(is_draft, self.mask_token), rows, kv, experts=None)
        self.decoder.logits(ops, hidden, out)
