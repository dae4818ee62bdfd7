"""The gated delta net (Yang et al., 2024): its recurrent state, its operands, and its reference in plain PyTorch.

Each value head keeps a matrix S, [key_dim, value_dim]. For each token, after a short convolution over q, k and v:

    S = decay * S
    S = S + k (beta * (v - S^T k))^T
    output = rms_norm(S^T q) * silu(z)
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tidegate.kernels.layout import CONV_WIDTH, StateLayout

L2_EPS = 1e-6

# A table of segments is [G, 4] in int64. A segment is some consecutive rows of one sequence: its first row, their
# count, the number of the state that it starts from, and that of the state to which its last row's state is written.
#
# A segment whose source is PREVIOUS continues the entry before it, and its rows must follow that entry's directly. Such
# segments form a chain, which may not write a state that another chain reads. Unused entries come last, and have a
# count of 0. A row in no segment is padding, and its output is zero.
FIRST_ROW, COUNT, SOURCE, DESTINATION = range(4)
EMPTY, PREVIOUS = -1, -2  # sources; EMPTY is the state before a sequence's first token
NOWHERE = -1  # a destination


@dataclass(frozen=True)
class StateLayer:
    """This is one layer's view of the recurrent states."""

    pool: Tensor  # bytes
    table: Tensor  # [states], with any stride: the offset in the pool of this layer's part, a multiple of 16
    layout: StateLayout
    # [rows, input_stride], in the activations' dtype. A step of up to so many rows leaves its projected inputs here, so
    # that the drafts which turn out to be right can be added to the state afterwards.
    kept_inputs: Tensor | None = None


@dataclass(frozen=True)
class DeltaNetWeights:
    """These are the layer's weights besides its projections, all in fp32."""

    conv: Tensor  # [conv_channels, CONV_WIDTH]
    decay: Tensor  # [value_heads], negative. S decays by exp(decay * softplus(alpha + dt_bias)).
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float
    # Value head n has key head n % key_heads if the heads are tiled, as in GGUF. Otherwise neighbours share a key head.
    is_tiled: bool


def state_of(states: StateLayer, number: int) -> Tensor:
    """Returns a view of one state, [value_heads, head_floats]."""
    start, layout = int(states.table[number]), states.layout
    return states.pool[start : start + layout.nbytes].view(torch.float32).view(layout.value_heads, -1)


def gated_delta_net(inputs: Tensor, weights: DeltaNetWeights, segments: Tensor, states: StateLayer) -> Tensor:
    """Is the reference of `Kernels.delta_net`. It takes the rows one by one."""
    layout = states.layout
    key_dim, value_dim = layout.key_dim, layout.value_dim
    qkv, z, beta, alpha = inputs.float().split(layout.input_widths, dim=1)
    beta, decay = beta.sigmoid(), torch.exp(weights.decay * F.softplus(alpha + weights.dt_bias))
    channels = _channels_of_heads(layout, weights.is_tiled).to(inputs.device)
    taps = weights.conv[channels].transpose(1, 2)  # [value_heads, CONV_WIDTH, q | k | v]
    out = qkv.new_zeros(len(qkv), layout.value_heads, value_dim)
    for first, count, source, destination in segments[segments[:, COUNT] > 0].tolist():
        if source != PREVIOUS:
            state = qkv.new_zeros(layout.value_heads, layout.head_floats)
            if source != EMPTY:
                state.copy_(state_of(states, source))
            s = state[:, : key_dim * value_dim].unflatten(1, (key_dim, value_dim))
            past = state[:, key_dim * value_dim :].unflatten(1, (CONV_WIDTH - 1, -1))
        for row in range(first, first + count):
            window = torch.cat([past, qkv[row, channels][:, None]], dim=1)
            past.copy_(window[:, 1:])
            q, k, v = F.silu((window * taps).sum(1, keepdim=True)).split([key_dim, key_dim, value_dim], dim=2)
            q, k = _unit_length(q) / key_dim**0.5, _unit_length(k)
            s *= decay[row, :, None, None]
            s += k.mT * (beta[row, :, None, None] * (v - k @ s))
            out[row] = (q @ s)[:, 0]
        if destination != NOWHERE:
            state_of(states, destination).copy_(state)
    return F.rms_norm(out, [value_dim], weights.norm, weights.eps).flatten(1) * F.silu(z)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


def _channels_of_heads(layout: StateLayout, is_tiled: bool) -> Tensor:
    """Returns the convolution's channels that each value head reads, [value_heads, q | k | v]."""
    heads, key_width = torch.arange(layout.value_heads)[:, None], layout.key_heads * layout.key_dim
    key_heads = heads % layout.key_heads if is_tiled else heads // (layout.value_heads // layout.key_heads)
    q = key_heads * layout.key_dim + torch.arange(layout.key_dim)
    return torch.cat([q, key_width + q, 2 * key_width + heads * layout.value_dim + torch.arange(layout.value_dim)], 1)
