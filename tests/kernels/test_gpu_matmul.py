"""The GPU's matmuls against the reference."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.gpu_helpers import assert_close, kernels_on
from tests.support.weights import random_ffn, random_matrix
from tidegate.kernels.cuda.matmul import GEMV_TILE, ResidentChoices, Tiles, routed_tile
from tidegate.kernels.layout import FfnLayout
from tidegate.kernels.operands import Ffn, Matrix
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.reference import Kernels
from tidegate.moe.offload.prefill_stream import ExpertGroup, cut_tiles

REFERENCE = Kernels()


def inputs(gpu, rows, columns, size=1.0):
    return (
        (size * torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows)))
        .bfloat16()
        .to(gpu.torch_device)
    )


def matrix(gpu, format, rows, columns):
    return Matrix(random_matrix(format, rows, columns, seed=1).to(gpu.torch_device), format, rows, columns)


@pytest.mark.parametrize("format", Format)
def test_every_format_multiplies_and_embeds(gpu, format):
    ops, weights, x = kernels_on(gpu), matrix(gpu, format, 137, 512), inputs(gpu, 3, 512)
    assert_close(ops.linear(x, [weights]), REFERENCE.linear(x, [weights]))
    tokens = torch.tensor([136, 0, 77], device=gpu.torch_device)
    assert_close(ops.embed(tokens, weights), REFERENCE.embed(tokens, weights), 2e-3)


@pytest.mark.parametrize("rows", [1, 8, 9, 17, 33, 65])
def test_matrices_of_two_formats_side_by_side(gpu, rows):
    matrices = [matrix(gpu, Format.Q8_PLANES, 24, 9216), matrix(gpu, Format.BF16, 6, 9216)]
    x = inputs(gpu, rows, 9216)
    assert_close(kernels_on(gpu).linear(x, matrices), REFERENCE.linear(x, matrices))


@pytest.mark.parametrize("format", [Format.Q8_0, Format.IQ3_S])
def test_long_rows_of_unaligned_blocks_pass_through_shared_memory_in_rounds(gpu, format):
    weights, x = matrix(gpu, format, 19, 9216), inputs(gpu, 17, 9216)
    assert_close(kernels_on(gpu).linear(x, [weights]), REFERENCE.linear(x, [weights]))


@pytest.mark.parametrize("rows", [1, 70])
def test_rows_of_an_odd_number_of_steps_in_blocks_of_32(gpu, rows):
    """MXFP4's rows then start 4 bytes from a multiple of 8, and a prompt's are read straight from VRAM."""
    layout = FfnLayout(384, 128, Format.MXFP4, Format.Q5_0, Format.Q5_1)
    network, x = Ffn(random_ffn(layout, 0).to(gpu.torch_device), layout), inputs(gpu, rows, 384)
    assert_close(kernels_on(gpu).ffn(x, network), REFERENCE.ffn(x, network))


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize(
    "formats",
    ["Q4_K Q4_K Q6_K", "Q8_0 BF16 Q5_K", "IQ2_S IQ3_XXS Q3_K", "FP8_BLOCK NVFP4 INT4_G32", "IQ1_S IQ1_M Q4_1"],
)
def test_ffn_with_values_past_fp16(gpu, formats, rows):
    layout = FfnLayout(768, 256, *(Format[name] for name in formats.split()))
    network, x = Ffn(random_ffn(layout, 0).to(gpu.torch_device), layout), inputs(gpu, rows, 768, size=1000.0)
    expected = REFERENCE.ffn(x, network)
    assert expected.abs().max() > 65504
    assert_close(kernels_on(gpu).ffn(x, network), expected)


@pytest.mark.parametrize(
    ("tile", "largest_tile", "grid_tiles"),
    [(GEMV_TILE, 64, 96), (GEMV_TILE, 64, 3), (64, 64, 96), (64, 128, 96), (128, 128, 96)],
)
def test_routed_ffn_gives_each_assignment_its_own_expert(gpu, monkeypatch, tile, largest_tile, grid_tiles):
    monkeypatch.setattr("tidegate.kernels.cuda.matmul.gemm_tile", lambda *_: largest_tile)
    monkeypatch.setattr("tidegate.kernels.cuda.matmul.MAX_GRID_TILES", grid_tiles)
    down = Format.Q6_K if tile < 128 else Format.Q4_K  # A large tile of Q6_K fits only in Hopper's shared memory.
    ops, layout = kernels_on(gpu), FfnLayout(512, 256, Format.Q4_K, Format.Q4_K, down)
    experts = [Ffn(random_ffn(layout, seed).to(gpu.torch_device), layout) for seed in range(4)]
    count = tile + 1  # expert 0 takes one token more than a tile, 1 and 3 part of one, and 2 none
    ids = np.array([[0, 1] if token % 3 else [3, 0] for token in range(count)]).ravel()
    x, order = inputs(gpu, count, 512), np.argsort(ids, kind="stable")
    group = ExpertGroup(0, np.arange(4), np.array([expert.data.data_ptr() for expert in experts]))
    starts = np.searchsorted(ids[order], np.arange(5))
    table = cut_tiles(group, np.stack([starts[:-1], np.diff(starts)], axis=1), tile)
    buffers = ops.routed_buffers(x, layout, 2, tile)
    ops.routed_ffn(layout, Tiles(gpu.tensor(table), gpu.tensor(order).int(), tile), buffers)
    each = torch.stack([REFERENCE.ffn(x, expert) for expert in experts])
    assert_close(buffers.outputs, each[ids, np.arange(len(ids)) // 2])


@pytest.mark.parametrize(
    ("uses_wgmma", "experts", "expected"),
    [(True, 256, [8, 64, 64, 128, 128]), (True, 64, [64, 128, 128, 128, 128]), (False, 256, [8, 64, 64, 64, 64])],
)
def test_the_tile_grows_with_an_experts_tokens_but_not_beyond_the_graphs(uses_wgmma, experts, expected):
    gpu, layout = SimpleNamespace(uses_wgmma=uses_wgmma), FfnLayout(512, 256, *[Format.Q4_K] * 3)
    assert [routed_tile(gpu, layout, rows, rows * 10 / experts) for rows in (128, 256, 512, 513, 8192)] == expected


@pytest.mark.parametrize(("rows", "top_k"), [(1, 3), (5, 7), (8, 8)])
def test_a_short_steps_gemv_finds_its_resident_experts_from_the_ids(gpu, rows, top_k):
    """The first assignment is skipped. In the largest step, one expert has a full tile, and the last of 64 bits."""
    ops, layout = kernels_on(gpu), FfnLayout(256, 256, Format.Q4_K, Format.Q4_K, Format.Q6_K)
    memory, rng = torch.stack([random_ffn(layout, seed) for seed in range(10)]), np.random.default_rng(0)
    ids = np.array([[*rng.permutation(np.arange(-2, 9))[: top_k - 1], 9] for _ in range(rows)], np.int32)
    ids[0, 0], memory, x = -1, memory.to(gpu.torch_device), inputs(gpu, rows, 256)
    buffers = ops.routed_buffers(x, layout, top_k, GEMV_TILE)
    ops.routed_ffn(layout, ResidentChoices(gpu.tensor(ids), memory.data_ptr(), layout.nbytes), buffers)
    each = torch.stack([REFERENCE.ffn(x, Ffn(expert, layout)) for expert in memory]).cpu()
    outputs = buffers.outputs.view(rows, top_k, -1).cpu()
    assert_close(outputs[ids >= 0], each[ids.clip(0), np.arange(rows)[:, None]][ids >= 0])
    assert not outputs[ids < 0].any()
