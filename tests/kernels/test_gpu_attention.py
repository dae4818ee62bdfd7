"""The GPU's norms, routing, RoPE and attention against the reference."""

from dataclasses import replace

import pytest
import torch

from tests.support.gpu_helpers import ROUTERS, assert_close, kernels_on
from tidegate.checkpoint.config import Rope, Yarn
from tidegate.kernels.layout import PAGE_TOKENS, KvLayout, KvType
from tidegate.kernels.operands import (
    PREFILL_BLOCK_ROWS,
    TRANSIENT,
    BatchRows,
    HeadNorms,
    KvLayer,
    ResidualUpdate,
    Router,
)
from tidegate.kernels.reference import Kernels, read_positions
from tidegate.models.rope import Rotary

REFERENCE = Kernels()


@pytest.fixture
def normal(gpu):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(gpu.torch_device)


def test_add_norm(gpu, normal):
    ops, residual, weight = kernels_on(gpu), 1e5 * normal(3, 384), normal(384)
    update = ResidualUpdate(
        0.5, (1e5 * normal(3, 384)).bfloat16(), (1e5 * normal(3, 10, 384)).bfloat16(), normal(3, 10)
    )
    expected_residual, expected, out = residual.clone(), torch.empty_like(residual), ops.activations(3, 384)
    REFERENCE.add_norm(expected_residual, update, weight, 1e-6, expected)
    ops.add_norm(residual, update, weight, 1e-6, out)
    assert_close(residual, expected_residual, 1e-5)
    assert_close(out, expected)


@pytest.mark.parametrize("rows", [2, 67])
@pytest.mark.parametrize(("experts", "top_k", "is_softmax", "softcap", "bias_size"), ROUTERS)
def test_route(gpu, normal, rows, experts, top_k, is_softmax, softcap, bias_size):
    weight = (normal(experts, 256) / 11).bfloat16().float()  # exact in TF32, so that no near-tie flips
    router = Router(weight, bias_size and bias_size * normal(experts) - 1, top_k, is_softmax, softcap, 2.5)
    x = normal(rows, 256).bfloat16()
    (ids, topk_weights), (expected_ids, expected_weights) = kernels_on(gpu).route(x, router), REFERENCE.route(x, router)
    assert ids.tolist() == expected_ids.tolist()
    assert_close(topk_weights, expected_weights, 1e-4)


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_equal_scores_choose_the_first_experts(gpu, normal, value):
    """A graph's padding rows may hold anything, and still need valid ids."""
    x = torch.full((1, 128), value, dtype=torch.bfloat16, device=gpu.torch_device)
    ids, _ = kernels_on(gpu).route(x, Router(normal(70, 128), None, 10, False, None, 2.5))
    assert ids.tolist() == [list(range(10))]


CASES = {
    "global, groups of 6": (12, 128, None, "head", KvType.BF16, Rope(64, 5e5, Yarn(32, 64, 32, 1, 1.35))),
    "sliding, groups of 9": (18, 128, 70, "head", KvType.BF16, Rope(128, 1e4)),
    "int8, a gate for each element": (4, 128, None, "element", KvType.INT8, Rope(128, 1e4)),
    "heads of 256, a sigmoid gate": (4, 256, None, "element", KvType.BF16, Rope(64, 1e7)),
    "fp8, no gate, no norms": (2, 64, 12, None, KvType.FP8, Rope(64, 1e4, interleaved=True)),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_over_chunks_and_decode_rows(gpu, normal, case):
    heads, head_dim, window, gating, kv_type, rope = CASES[case]
    where, layout, ops = gpu.torch_device, KvLayout(2, head_dim, kv_type), kernels_on(gpu)
    table = torch.tensor([[5, 0, 3, 7], [2, 6, 1, 4]], device=where) * 2 * layout.nbytes
    table[0, 1] += TRANSIENT
    kv = KvLayer(gpu.empty(torch.uint8, 16 * layout.nbytes).fill_(255), table, layout.nbytes, layout, window)
    reference_kv = replace(kv, pool=kv.pool.clone())
    norms = HeadNorms(1 + normal(head_dim) / 4, 1 + normal(head_dim) / 4, 1e-6) if gating else None
    widths = [heads * head_dim, 2 * head_dim, 2 * head_dim, heads * head_dim if gating == "element" else heads]

    # Each step lists (sequence, start, count), decode rows first.
    for step in [
        [(1, 0, 1), (0, 0, 131)],
        [(0, 131, 1), (1, 1, PAGE_TOKENS - 1)],
        [(1, 64, 1), (0, 132, 1), (0, 133, 1)],
    ]:
        places = [(start + i, sequence) for sequence, start, count in step for i in range(count)]
        positions, sequences = (torch.tensor(column, device=where) for column in zip(*places, strict=True))
        decode_rows = sum(count == 1 for *_, count in step)
        blocks = [
            (i, min(len(places) - i, PREFILL_BLOCK_ROWS)) for i in range(decode_rows, len(places), PREFILL_BLOCK_ROWS)
        ]
        rows = BatchRows(positions, sequences, decode_rows, torch.tensor(blocks, device=where) if blocks else None)
        rotation = Rotary(rope, head_dim, where).at(positions)
        q, k, v, gate = normal(len(places), sum(widths)).bfloat16().split(widths, dim=1)
        gate = gate if gating else None

        rotated = ops.rope_and_cache(q, k, v, norms, rotation, rows, kv)
        assert_close(rotated, REFERENCE.rope_and_cache(q, k, v, norms, rotation, rows, reference_kv))
        for sequence, start, count in step:
            stored = (read_positions(each, sequence, start, start + count) for each in (kv, reference_kv))
            assert_close(*stored, 0.03 if kv_type is KvType.FP8 else 0.01)  # a tie may round to either code
        arguments = rotated, gate, 0.1, rows, kv, "sigmoid" in case
        assert_close(ops.attend(*arguments), REFERENCE.attend(*arguments))


@pytest.mark.parametrize(
    ("heads", "head_dim", "window", "rope", "has_norms", "new_tokens"),
    [
        (12, 128, None, Rope(64, 5e5, Yarn(32, 64, 32, 1, 1.35)), True, 2),
        (18, 128, 70, Rope(128, 1e4), True, 2),
        (32, 256, None, Rope(64, 1e7), True, 1),
        (2, 64, 12, Rope(64, 1e4, interleaved=True), False, 15),
    ],
)
def test_fused_decode_attention(gpu, normal, heads, head_dim, window, rope, has_norms, new_tokens):
    """A row sees the earlier rows of its own sequence in the same step, which no page holds yet."""
    where, layout, ops = gpu.torch_device, KvLayout(2, head_dim, KvType.BF16), kernels_on(gpu)
    table = torch.arange(20, device=where).flip(0).view(2, 10) * layout.nbytes
    kv = KvLayer(gpu.empty(torch.uint8, 20 * layout.nbytes).fill_(255), table, 0, layout, window)
    norms = HeadNorms(1 + normal(head_dim) / 4, 1 + normal(head_dim) / 4, 1e-6) if has_norms else None
    widths = [heads * head_dim, 2 * head_dim, 2 * head_dim, 32]

    def step(places):
        sequences, positions = (torch.tensor(column, device=where) for column in zip(*places, strict=True))
        *qkv, gate = normal(len(places), sum(widths)).bfloat16().split(widths, dim=1)
        rows = BatchRows(positions, sequences, len(places), None)
        return qkv, gate[:, :heads], Rotary(rope, head_dim, where).at(positions), rows

    qkv, _, rotation, rows = step([(0, position) for position in range(9 * PAGE_TOKENS - 1)])
    REFERENCE.rope_and_cache(*qkv, norms, rotation, rows, kv)
    reference_kv = replace(kv, pool=kv.pool.clone())
    places = [(1, 0), *((0, 9 * PAGE_TOKENS - 1 + i) for i in range(new_tokens))]
    qkv, gate, rotation, rows = step(places)
    out = ops.rope_and_attend(qkv, gate, norms, rotation, 0.1, rows, kv, head_dim == 256)
    rotated = REFERENCE.rope_and_cache(*qkv, norms, rotation, rows, reference_kv)
    for sequence, position in places:
        stored = (read_positions(each, sequence, position, position + 1) for each in (kv, reference_kv))
        assert_close(*stored, 0.01)
    assert_close(out, REFERENCE.attend(rotated, gate, 0.1, rows, kv, head_dim == 256))
