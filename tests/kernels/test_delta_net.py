"""The gated delta net's kernels match their reference, and the reference matches transformers."""

import pytest
import torch

from tests.support.delta_nets import errors_of, random_case
from tests.support.gpu_helpers import assert_close, kernels_on
from tidegate.kernels.delta_net import EMPTY, NOWHERE, PREVIOUS, StateLayout
from tidegate.kernels.reference import Kernels

SMALL = StateLayout(key_heads=2, value_heads=6, key_dim=16, value_dim=32)
ONE_KEY_HEAD = StateLayout(key_heads=1, value_heads=2, key_dim=128, value_dim=128)
# Each step is a number of rows and its segments.
DECODE = 16, [
    (0, 1, 0, 0),
    (1, 1, 1, 1), (2, 3, PREVIOUS, NOWHERE),  # a token and its drafts
    (6, 2, EMPTY, 2), (8, 4, PREVIOUS, 3),  # after a row of padding, a new prompt that leaves a snapshot
    (12, 1, 4, 5), (13, 1, 4, 6),  # two sequences that start from one snapshot
]  # fmt: skip
MIXED = 200, [
    (0, 1, 0, 0),
    (1, 2, 1, 1), (3, 1, PREVIOUS, 2), (4, 70, PREVIOUS, NOWHERE),  # segments that are shorter than the convolution
    (74, 3, EMPTY, 3), (77, 2, PREVIOUS, NOWHERE),
    (80, 48, EMPTY, 4), (128, 9, PREVIOUS, 5),  # a snapshot at the end of a tile
    (137, 30, 6, 7),
]  # fmt: skip
PROMPT = 130, [(0, 130, 0, 0)]
STEPS = [
    pytest.param(SMALL, DECODE, False, id="decode, grouped"),
    pytest.param(SMALL, DECODE, True, id="decode, tiled"),
    pytest.param(SMALL, MIXED, False, id="mixed, grouped"),
    pytest.param(SMALL, MIXED, True, id="mixed, tiled"),
    pytest.param(ONE_KEY_HEAD, (1, [(0, 1, 0, 0)]), False, id="one row, heads of 128"),
    pytest.param(ONE_KEY_HEAD, PROMPT, False, id="prompt, heads of 128"),
    pytest.param(ONE_KEY_HEAD, (2, []), False, id="two rows of padding"),
    pytest.param(ONE_KEY_HEAD, (64, []), False, id="64 rows of padding"),
]


@pytest.mark.parametrize(("layout", "step", "is_tiled"), STEPS)
def test_gpu_kernels_match_reference(gpu, layout, step, is_tiled):
    case = random_case(layout, *step, is_tiled, device=gpu.torch_device)
    ops = kernels_on(gpu, layout.workspace_bytes(step[0]) // 16 * 16)
    ops.activations(step[0], layout.input_stride)  # The projected inputs count too.
    output_error, state_error = errors_of(ops, case)
    assert output_error < 6e-3 and state_error < 2e-3


@pytest.mark.parametrize("beta", [-2.0, 0.3, 2.5, 8.0])
def test_chunks_stay_accurate_when_a_token_repeats(gpu, beta):
    case = random_case(ONE_KEY_HEAD, 64, [(0, 64, EMPTY, 0)], device=gpu.torch_device)
    case.inputs[:] = case.inputs[0].clone()
    case.inputs[:, -4:-2] = beta
    case.weights.decay[:] = torch.tensor([-1e-6, -1e-2])
    assert max(errors_of(kernels_on(gpu), case)) < 6e-3


def test_chunks_stay_accurate_after_a_very_strong_decay(gpu):
    case = random_case(ONE_KEY_HEAD, *PROMPT, device=gpu.torch_device)
    case.weights.decay[:] = -1e3
    case.inputs[:, -2:] = -12.0
    case.inputs[::50, -2:] = 1e4
    assert max(errors_of(kernels_on(gpu), case)) < 6e-3


def test_gpu_gates_the_shared_expert(gpu):
    torch.manual_seed(0)
    y, x = torch.randn(2, 5, 384, device=gpu.torch_device).bfloat16()
    gate, expected = torch.randn(384, device=gpu.torch_device) / 10, y.float()
    kernels_on(gpu).gate_rows(y, x, gate)
    Kernels().gate_rows(expected, x, gate)
    assert_close(y, expected)
