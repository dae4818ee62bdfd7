"""Random inputs, weights and states for the gated delta net's kernels, and a comparison with their reference."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tidegate.kernels.delta_net import DeltaNetWeights, StateLayer, gated_delta_net, state_of
from tidegate.kernels.layout import CONV_WIDTH, StateLayout

HYBRID_KERNELS = {
    "gate_rows",
    *(f"delta_net_{step}" for step in ("decode", "metadata", "conv", "solve", "scan", "norm")),
}


@dataclass
class Case:
    inputs: Tensor
    weights: DeltaNetWeights
    segments: Tensor
    states: StateLayer

    @property
    def arguments(self):
        return self.inputs, self.weights, self.segments, self.states


def random_case(layout, rows, segments, is_tiled=False, states=8, device="cpu", dtype=torch.bfloat16):
    """The heads range from those that hardly decay to those that forget at once. Padding rows are NaNs."""
    generator, heads = torch.Generator(device).manual_seed(rows), layout.value_heads

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=device)

    inputs = torch.full((rows, layout.input_stride), torch.nan, dtype=dtype, device=device)
    inputs = inputs[:, : sum(layout.input_widths)]
    for first, count, _, _ in segments:
        inputs[first : first + count] = normal(count, inputs.shape[1])
    conv, decay = normal(layout.conv_channels, CONV_WIDTH) / 2, -torch.logspace(-3, 2, heads, device=device)
    weights = DeltaNetWeights(conv, decay, normal(heads), 1 + normal(layout.value_dim) / 4, 1e-6, is_tiled)
    stride = layout.nbytes + 16
    table = (stride * torch.arange(states - 1, -1, -1, device=device)[:, None].repeat(1, 3))[:, 1]
    layer = StateLayer((normal(states * stride // 4) / 8).view(torch.uint8), table, layout)
    for number in range(states):
        _share_past_keys(state_of(layer, number), layout, is_tiled)
    return Case(inputs, weights, torch.tensor([*segments, (0, 0, 0, 0)], device=device), layer)


def _share_past_keys(state: Tensor, layout: StateLayout, is_tiled: bool):
    """In a real state, the value heads of one key head have the same past inputs of q and k."""
    past = state[:, layout.key_dim * layout.value_dim :].unflatten(1, (CONV_WIDTH - 1, -1))[..., : 2 * layout.key_dim]
    shared, group = past[: layout.key_heads], layout.value_heads // layout.key_heads
    past.copy_(shared.repeat(group, 1, 1) if is_tiled else shared.repeat_interleave(group, 0))


def errors_of(ops, case):
    """Runs the kernel, and returns the largest relative errors of any row's output and of any head's S.

    Everything else in the pool must be exactly as the reference leaves it, and padding must come out as zeros.
    """
    layout, expected_states = case.states.layout, replace(case.states, pool=case.states.pool.clone())
    expected = gated_delta_net(case.inputs.nan_to_num(), case.weights, case.segments, expected_states)
    output_error, state_error = _error(ops.delta_net(*case.arguments), expected), 0.0
    for number in set(case.segments[case.segments[:, 1] > 0, 3].tolist()) - {-1}:
        s, expected_s = (
            state_of(states, number)[:, : layout.key_dim * layout.value_dim]
            for states in (case.states, expected_states)
        )
        state_error = max(_error(s, expected_s), state_error)
        expected_s.copy_(s)
    assert torch.equal(case.states.pool, expected_states.pool)
    return output_error, state_error


def _error(actual, expected):
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    return errors.nan_to_num(torch.inf).max().item()
