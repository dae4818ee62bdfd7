"""The gated delta net's kernels match their reference, and the reference matches transformers."""

from dataclasses import replace

import pytest
import torch
from transformers import Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeGatedDeltaNet

from tests.support.cpu_support import each_library  # noqa: F401
from tests.support.delta_nets import errors_of, random_case
from tests.support.gpu_helpers import assert_close, kernels_on
from tests.support.weights import random_matrix
from tidegate.kernels.cpu.device import CpuDevice
from tidegate.kernels.cpu.kernels import CpuKernels
from tidegate.kernels.cpu.library import CpuLibrary
from tidegate.kernels.delta_net import EMPTY, NOWHERE, PREVIOUS, DeltaNetWeights, gated_delta_net
from tidegate.kernels.layout import StateLayout
from tidegate.kernels.operands import Matrix
from tidegate.kernels.quant.formats import Format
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


def test_reference_matches_transformers_across_steps():
    torch.manual_seed(0)
    config = Qwen3_5MoeTextConfig(
        hidden_size=24,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=16,
        linear_value_head_dim=32,
    )
    layer, x = Qwen3_5MoeGatedDeltaNet(config, 0).requires_grad_(False), torch.randn(70, 24)
    for parameter in layer.parameters():
        parameter.normal_(std=0.5)
    inputs = torch.cat([layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)], dim=1)
    conv, decay = layer.conv1d.weight[:, 0], -layer.A_log.exp()
    weights = DeltaNetWeights(conv, decay, layer.dt_bias, layer.norm.weight, config.rms_norm_eps, is_tiled=False)
    states = random_case(SMALL, 1, []).states
    steps = [(0, 2, EMPTY, 0), (2, 30, PREVIOUS, 1), (32, 5, PREVIOUS, NOWHERE)], [(32, 1, 1, 1)], [(33, 37, 1, 2)]
    first, second, third = (gated_delta_net(inputs, weights, torch.tensor(step), states) for step in steps)
    found = layer.out_proj(torch.cat([first[:32], second[32:33], third[33:]]))
    torch.testing.assert_close(found, layer(x[None])[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("layout", "step", "is_tiled"), STEPS)
def test_cpu_kernel_matches_reference(library, layout, step, is_tiled):
    assert max(errors_of(CpuKernels(library), random_case(layout, *step, is_tiled, dtype=torch.float32))) < 1e-4


def test_a_recorded_cpu_step_reads_the_segments_anew():
    library, results = CpuLibrary(threads=2), []
    ops, case = CpuKernels(library), random_case(SMALL, *DECODE, dtype=torch.float32)
    step = CpuDevice("CPU", library).capture(lambda: results.append(ops.delta_net(*case.arguments)))
    step()
    step()
    case.segments[0] = torch.tensor([0, 1, EMPTY, 7])
    expected = gated_delta_net(*replace(case, states=replace(case.states, pool=case.states.pool.clone())).arguments)
    step()
    assert len(results) == 2
    torch.testing.assert_close(results[-1][:5], expected[:5], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        ([(3, 2, 0, 0)], "outside the rows"),
        ([(0, 1, 8, 0)], "outside the table"),
        ([(0, 1, 0, -2)], "outside the table"),
        ([(0, 1, PREVIOUS, 0)], "does not follow"),
        ([(0, 1, 0, 0), (2, 1, PREVIOUS, 1)], "does not follow"),
    ],
)
def test_cpu_kernel_refuses_bad_segments(segments, message):
    case = replace(random_case(SMALL, 4, [], dtype=torch.float32), segments=torch.tensor(segments))
    with pytest.raises(RuntimeError, match=message):
        CpuKernels(CpuLibrary(threads=1)).delta_net(*case.arguments)


@pytest.mark.parametrize(("layout", "step", "is_tiled"), STEPS)
def test_gpu_kernels_match_reference(gpu, layout, step, is_tiled):
    case = random_case(layout, *step, is_tiled, device=gpu.torch_device)
    ops = kernels_on(gpu, layout.workspace_bytes(step[0]) // 16 * 16)
    ops.activations(step[0], layout.input_stride)  # The projected inputs count too.
    output_error, state_error = errors_of(ops, case)
    assert output_error < 6e-3 and state_error < 2e-3


@pytest.mark.parametrize("beta", [0.3, 2.5, 8.0])
def test_chunks_stay_accurate_when_a_token_repeats(gpu, beta):
    case = random_case(ONE_KEY_HEAD, 64, [(0, 64, EMPTY, 0)], device=gpu.torch_device)
    case.inputs[:] = case.inputs[0].clone()
    case.inputs[:, -4:-2] = beta
    case.weights.decay[:] = torch.tensor([-1e-6, -1e-2])
    output_error, state_error = errors_of(kernels_on(gpu), case)
    assert output_error < 6e-3 and state_error < 2e-3


def test_chunks_stay_accurate_after_a_very_strong_decay(gpu):
    case = random_case(ONE_KEY_HEAD, *PROMPT, device=gpu.torch_device)
    case.weights.decay[:] = -1e3
    case.inputs[:, -2:] = -12.0
    case.inputs[::50, -2:] = 1e4
    assert max(errors_of(kernels_on(gpu), case)) < 6e-3


@pytest.mark.parametrize("rows", [1, 70])
def test_gpu_projects_a_few_rows_of_gates_into_a_given_tensor(gpu, rows):
    shapes = [(Format.Q8_PLANES, 32), (Format.F32, 6), (Format.BF16, 6)]
    matrices = [
        Matrix(random_matrix(format, n, 256, seed=n).to(gpu.torch_device), format, n, 256) for format, n in shapes
    ]
    x = torch.randn(rows, 256, generator=torch.Generator().manual_seed(0)).bfloat16().to(gpu.torch_device)
    kept = gpu.zeros(torch.bfloat16, rows + 1, 48)
    kernels_on(gpu).linear(x, matrices, out=kept[:rows, :44])
    assert_close(kept[:rows, :44], Kernels().linear(x, matrices))
    assert not kept[rows:].any() and not kept[:, 44:].any()


def test_gpu_gates_the_shared_expert(gpu):
    torch.manual_seed(0)
    y, x = torch.randn(2, 5, 384, device=gpu.torch_device).bfloat16()
    gate, expected = torch.randn(384, device=gpu.torch_device) / 10, y.float()
    kernels_on(gpu).gate_rows(y, x, gate)
    Kernels().gate_rows(expected, x, gate)
    assert_close(y, expected)
